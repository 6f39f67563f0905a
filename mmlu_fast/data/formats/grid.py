"""Rows of cells, from a text file or a sheet: finding the header, or doing without one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mmlu_fast.data.answers import WrittenAnswer
from mmlu_fast.data.columns import column_key, find_columns, is_header
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import Record, is_blank, quoted
from mmlu_fast.errors import DataError, warn

TITLE_ROWS = 50  # how far down a header is looked for
_COMMA_ADVICE = "A cell that holds the separator needs quotation marks"


@dataclass(frozen=True)
class Line:
    place: str
    cells: Sequence[Any]


def looks_like_question(cells: Sequence[Any]) -> bool:
    """Whether the row reads as a question, its choices and an answer."""
    texts = [str(cell).strip() for cell in cells if not is_blank(cell)]
    return len(texts) >= 4 and WrittenAnswer(texts[-1], tuple(texts[1:-1]), "").may_be_answer()


def grid_records(all_lines: Sequence[Line], settings: ReadOptions) -> Iterator[Record]:
    lines = [line for line in map(_trimmed, all_lines) if line.cells]
    header = settings.use("header")
    if header is not False:
        for at, line in enumerate(lines[:TITLE_ROWS]):
            if is_header(line.cells, settings):
                return _by_name(lines[:at], line, lines[at + 1 :], settings)
            if header is None and sum(looks_like_question(above.cells) for above in lines[: at + 1]) >= 2:
                break
    return _by_position(lines, header, settings)


def _trimmed(line: Line) -> Line:
    end = len(line.cells)
    while end and is_blank(line.cells[end - 1]):
        end -= 1
    return Line(line.place, line.cells[:end])


def _by_name(titles: Sequence[Line], header: Line, lines: Sequence[Line], settings: ReadOptions) -> Iterator[Record]:
    for title in titles:
        if looks_like_question(title.cells) and not settings.peek("header"):
            raise DataError(
                f"{title.place}: this looks like a question, but lies above the header at {header.place}. "
                f"Move it, or pass {named('header', True)} to skip it, "
                f"or {named('header', False)} if both are questions"
            )
    names = [cell if isinstance(cell, str) else "" for cell in header.cells]
    find_columns(names, header.place, settings)  # a repeated name would be lost in a record's mapping
    keys = list(map(column_key, names))
    margin = next(i for i, key in enumerate(keys) if key)  # pandas leaves its index column unnamed
    for line in lines:
        cells = list(line.cells)
        if len(cells) == len(keys) and all(column_key(str(c or "")) == k for c, k in zip(cells, keys, strict=True)):
            continue  # the header again, where files were joined
        for i in range(margin, len(cells)):
            if not is_blank(cells[i]) and (i >= len(keys) or not keys[i]):
                raise DataError(
                    f"{line.place}: {quoted(str(cells[i]))} is in column {i + 1}, which the header "
                    f"does not name. {_COMMA_ADVICE}"
                )
        cells += [None] * (len(names) - len(cells))
        fields = {name: cell for name, key, cell in zip(names, keys, cells, strict=True) if key}
        if all(map(is_blank, fields.values())) and not all(str(cell or 0).isdigit() for cell in cells[:margin]):
            raise DataError(f"{line.place}: this row has text only to the left of the named columns")
        yield Record(line.place, fields)


def _by_position(lines: Sequence[Line], header: bool | None, settings: ReadOptions) -> Iterator[Record]:
    """The authors' layout: question, choices, answer."""
    filled = [sum(not is_blank(cell) for cell in line.cells) for line in lines[:TITLE_ROWS]]
    start = next((at for at, count in enumerate(filled) if count >= 3), 0)
    for title in lines[:start]:
        text = next(str(cell) for cell in title.cells if not is_blank(cell))
        warn(f"{title.place}: {quoted(text)} is taken for a title and skipped")
    if header and lines and looks_like_question(lines[start].cells):
        warn(f"{lines[start].place}: this looks like a question, but {named('header', True)} skips it")
    lines = lines[start + bool(header) :]
    if not lines:
        return
    margin = min(next(i for i, cell in enumerate(line.cells) if not is_blank(cell)) for line in lines)
    rows = [line.cells[margin:] for line in lines]
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    ragged = settings.use("ragged_rows")
    if header is None and usual >= 5:
        _refuse_leading_labels(rows, lines[0].place)
    hint = f". If this row is a header, pass {named('header', True)} or name its {named('columns')}"
    for line, cells in zip(lines, rows, strict=True):
        if len(cells) < 4:
            raise DataError(
                f"{line.place}: expected a question, at least two choices and an answer, but found "
                f"{len(cells)} cell(s), beginning {quoted(str(cells[0]))}"
                + (f". Does the file need its {named('delimiter')}?" if usual == 1 else "")
            )
        if len(cells) != usual and not ragged:
            raise DataError(
                f"{line.place}: {len(cells)} cells where other rows have {usual}. {_COMMA_ADVICE}; "
                f"if the number of choices does vary, pass {named('ragged_rows', True)}"
            )
        fields = {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1]}
        yield Record(line.place, fields, hint if line is lines[0] and not header else "")


def _refuse_leading_labels(rows: Sequence[Sequence[Any]], place: str) -> None:
    """An id or subject before the question would pass for the question, and shift every answer by one."""
    pairs = [(str(row[0]).strip(), str(row[1]).strip()) for row in rows if len(row) > 1]
    numbered = all(first.rstrip(".)").isdigit() for first, _ in pairs)
    labelled = sum(
        not first.endswith(("?", ":"))
        and (second.endswith("?") or (len(first.split()) <= 2 and len(second.split()) >= 4))
        for first, second in pairs
    )
    if numbered or 2 * labelled > len(pairs):
        raise DataError(
            f"{place}: with no header the first column is the question, but {quoted(pairs[0][0])} looks like "
            f"a number or a label. Add a header, or pass {named('header', False)} if it is the question"
        )
