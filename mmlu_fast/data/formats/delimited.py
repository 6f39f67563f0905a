"""CSV and TSV, with whichever separator."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mmlu_fast.data import limits
from mmlu_fast.data.answers import looks_like_question
from mmlu_fast.data.columns import is_header
from mmlu_fast.data.formats.grid import TITLE_ROWS, Line
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.errors import DataError


def delimited_lines(text: str, name: str, settings: ReadOptions) -> list[Line]:
    first_line = 1
    delimiter = settings.use("delimiter")
    if excel_hint := re.match(r'"?sep=([^"\n])"?\W*?\n', text):
        delimiter, text, first_line = delimiter or excel_hint[1], text[excel_hint.end() :], 2
    start = text[: 1 << 18]
    delimiter = delimiter or max(",\t;|", key=lambda candidate: _fit(start, candidate, settings))
    # A cell's own leading space is kept, unless the writer put one after every separator.
    widest = next((row for row in _first_rows(start, delimiter) if sum(map(bool, row)) >= 3), [])
    spaced = bool(widest) and all(cell.startswith(" ") for cell in widest[1:] if cell)
    try:
        return list(_parse(text, name, first_line, delimiter=delimiter, skipinitialspace=spaced))
    except DataError:
        # Many TSV writers never quote, so a cell may begin with a quotation mark of its own.
        if delimiter != "\t" or re.search(r'(^|\t)"[^\t\n]*""[^\t\n]*"(\t|$)', text, re.M):
            raise
        lines = list(_parse(text, name, first_line, delimiter="\t", quoting=csv.QUOTE_NONE))
        if any(cell.count('"') % 2 for line in lines for cell in line.cells if cell.startswith('"')):
            raise
        return lines


def count_authors_rows(content: bytes) -> int | None:
    """The number of rows, if each is a question, four choices and a letter, as in the authors' files.

    Such a file has no header, and so no column that could give a row another subject than the file's.
    """
    try:
        rows = list(csv.reader(io.StringIO(content.decode(), newline=""), strict=True))
    except (UnicodeDecodeError, csv.Error):
        return None
    is_authors = rows and all(len(row) == 6 and row[-1] in ("A", "B", "C", "D") for row in rows)
    return len(rows) if is_authors else None


def _parse(text: str, name: str, first_line: int, **dialect: Any) -> Iterator[Line]:
    finished = 0  # lines of the rows read so far

    def physical_lines() -> Iterator[str]:
        # Joined files have a byte-order mark at each seam. Inside a cell it is content, as it is in MMLU.
        for number, line in enumerate(io.StringIO(text, newline="")):
            yield line.lstrip("\ufeff") if number == finished else line

    reader = csv.reader(physical_lines(), strict=True, **dialect)
    place = f"{name}, line {first_line}"
    try:
        for count, cells in enumerate(reader, 1):
            limits.check_rows(name, count)
            yield Line(place, cells)
            finished = reader.line_num
            place = f"{name}, line {first_line + finished}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise DataError(f"{limits.long_field(place)}, or a quotation mark is never closed") from None
        raise DataError(
            f"{place}: a quotation mark is misplaced or never closed ({error}). "
            'Inside a quoted cell, write each " as ""'
        ) from None


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the real parse reports it, with the line
        rows.extend(islice(filter(any, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)), TITLE_ROWS))
    return rows


def _fit(text: str, delimiter: str, settings: ReadOptions) -> tuple[int, ...]:
    """How well a separator explains the first rows. csv.Sniffer counts characters, which prose misleads."""
    rows = _first_rows(text, delimiter)
    has_header = any(is_header(row, settings) for row in rows)
    questions = sum(map(looks_like_question, rows))
    # Tabs are rare inside cells, and pass for spaces around them when the text is split at commas.
    return has_header, questions, bool(questions) and delimiter == "\t", sum(len(row) >= 3 for row in rows)
