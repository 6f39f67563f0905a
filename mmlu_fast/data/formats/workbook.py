"""xlsx workbooks, read as the text that the sheet shows."""

import datetime
import io
import re
import warnings
import zipfile
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from mmlu_fast.data import limits
from mmlu_fast.data.answers import looks_like_question
from mmlu_fast.data.columns import is_header
from mmlu_fast.data.formats.grid import TITLE_ROWS, Line
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import Unreadable, is_blank
from mmlu_fast.errors import DataError, MMLUFastError, UsageError, import_extra, warn

_NUMBER_FORMAT = re.compile(r"(?P<before>[$£€]?)(?P<group>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<after>%?)")
_RETYPE = "Format the cell as text and type it again"


def workbook_lines(content: bytes, name: str, settings: ReadOptions) -> list[Line]:
    sheets = _read_sheets(content, name)
    option = settings.sheet_option
    if (wanted := settings.use(option)) is not None:
        for title, lines in sheets.items():
            if title.strip().casefold() == wanted.strip().casefold():
                return lines
        raise UsageError(f"{named(option)}: {name} has no sheet {wanted!r}, only {', '.join(map(repr, sheets))}")
    filled = [title for title, lines in sheets.items() if lines]
    tables = [
        title
        for title in filled
        if any(is_header(row.cells, settings) or looks_like_question(row.cells) for row in sheets[title][:TITLE_ROWS])
    ] or filled
    if len(tables) > 1:
        raise DataError(f"{name} has the sheets {', '.join(map(repr, tables))}; choose with {named(option)}")
    if len(filled) > 1:
        warn(f"{name}: only sheet {tables[0]!r} looks like questions and is read; see {named(option)}")
    return sheets[tables[0]] if tables else []


def _read_sheets(content: bytes, name: str) -> dict[str, list[Line]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            limits.check_size(name, sum(member.file_size for member in archive.infolist()))
        openpyxl = import_extra("openpyxl", "xlsx")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            # Read twice: among the values, a formula that was never calculated looks like an empty cell.
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=calculated)
                for calculated in (True, False)
            )
            return {sheet.title: _read_sheet(sheet, formulas[sheet.title], name) for sheet in values.worksheets}
    except MMLUFastError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise DataError(f"{name} is not a readable xlsx workbook ({error}); save it as xlsx or CSV") from error


def _read_sheet(values: Any, formulas: Any, name: str) -> list[Line]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some writers state too small a size, which would drop rows
    lines: list[Line] = []
    for number, (row, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells = [_shown(cell, source) for cell, source in zip(row, sources, strict=True)]
        if not all(map(is_blank, cells)):
            lines.append(Line(f"{name}, sheet {values.title!r}, row {number}", cells))
            limits.check_rows(name, len(lines))
    return lines


def _shown(cell: Any, source: Any) -> str | Unreadable:
    value = cell.value
    if value is None:
        if source.data_type == "f" and cell.data_type != "str":  # "str" marks a formula whose result is ""
            return Unreadable(f"({source.coordinate}) is a formula with no saved result. {_RETYPE}")
        return ""
    if cell.data_type == "e":
        return Unreadable(f"({cell.coordinate}) is the spreadsheet error {value}. {_RETYPE}")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    pattern = re.sub(r'[\\"]|_.', "", cell.number_format.partition(";")[0])
    if isinstance(value, datetime.date) and pattern == "yyyy-mm-dd":
        return value.strftime("%Y-%m-%d")
    if not isinstance(value, int | float):
        return Unreadable(f"({cell.coordinate}) became the date or time {value}, as 1/2 or 3:1 would. {_RETYPE}")
    if pattern in ("General", "@"):
        return f"{value:.15g}"  # a spreadsheet's precision
    if (match := _NUMBER_FORMAT.fullmatch(pattern)) and (value >= 0 or ";" not in cell.number_format):
        places = len(match["decimals"] or "")
        number = abs(Decimal(f"{value:.15g}")) * (100 if match["after"] else 1)
        number = number.quantize(Decimal(10) ** -places, context=Context(400, ROUND_HALF_UP))
        width = len(match["whole"]) + places + bool(places)
        digits = f"{number:0{width}{',' if match['group'] else ''}f}"
        return f"{'-' if value < 0 else ''}{match['before']}{digits}{match['after']}"
    return Unreadable(f"({cell.coordinate}) is the number {value} shown as {cell.number_format!r}. {_RETYPE}")
