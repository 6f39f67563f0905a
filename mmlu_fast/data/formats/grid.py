"""Rows of cells, from a text file or a sheet: finding the header, or doing without one."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mmlu_fast.data.answers import WrittenAnswer, looks_like_question
from mmlu_fast.data.choices import MOST_CHOICES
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


def grid_records(all_lines: Sequence[Line], settings: ReadOptions) -> Iterator[Record]:
    lines = [line for line in map(_trimmed, all_lines) if line.cells]
    header, chosen = (
        settings.use("header"),
        [name for names in (settings.peek("columns") or {}).values() for name in names],
    )
    is_named = header is not False and any({*chosen} <= {*map(str, line.cells)} for line in lines[:1])
    if chosen and all(map(str.isdigit, chosen)) and not is_named:
        return _by_number(lines[bool(header) :])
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
        unnamed = [i for i in range(margin, len(cells)) if not is_blank(cells[i]) and not "".join(keys[i : i + 1])]
        cells += [None] * (len(names) - len(cells))
        fields, problem = {name: cell for name, key, cell in zip(names, keys, cells, strict=False) if key}, ""
        if unnamed:
            place = f"{quoted(str(cells[unnamed[0]]))} is in column {unnamed[0] + 1}"
            problem = f"{place}, which the header does not name. {_COMMA_ADVICE}"
        elif all(map(is_blank, fields.values())) and not all(str(cell or 0).isdigit() for cell in cells[:margin]):
            problem = "this row has text only to the left of the named columns"
        yield Record(line.place, fields, problem=problem)


def _by_number(lines: Sequence[Line]) -> Iterator[Record]:
    width = max((len(line.cells) for line in lines), default=0)
    for line in lines:
        yield Record(line.place, {str(number + 1): (*line.cells[number:], None)[0] for number in range(width)})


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
        _refuse_other_readings([row for row in rows if len(row) == usual], lines[0].place)
    hint = f". If this row is a header, pass {named('header', True)} or name its {named('columns')}"
    for line, cells in zip(lines, rows, strict=True):
        problem = ""
        if len(cells) < 4:
            problem = (
                f"expected a question, at least two choices and an answer, but found "
                f"{len(cells)} cell(s), beginning {quoted(str(cells[0]))}"
                + (f". Does the file need its {named('delimiter')}?" if usual == 1 else "")
            )
        elif len(cells) > MOST_CHOICES + 2 and line is lines[0]:
            problem = f"{len(cells)} cells are too many for a question, its choices and an answer{hint}"
        elif len(cells) != usual and not ragged:
            problem = (
                f"{len(cells)} cells where other rows have {usual}. {_COMMA_ADVICE}; "
                f"if the number of choices does vary, pass {named('ragged_rows', True)}"
            )
        fields = {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1]}
        yield Record(line.place, fields, hint if line is lines[0] and not header else "", problem)


def _refuse_other_readings(rows: Sequence[Sequence[Any]], place: str) -> None:
    """An id before the question would pass for the question, and a second answer for one more choice."""
    texts = [[str(cell).strip() for cell in row] for row in rows]
    numbered = all(re.fullmatch(r"[A-Za-z_#-]*[0-9][\w-]*[.)]?", row[0], re.A) for row in texts)
    labelled = sum(any(_is_more_of_a_question(cell, row[0]) for cell in row[1:-3]) for row in texts)
    width = len(texts[0])
    if numbered or 2 * labelled > len(texts):
        doubt = f"the first column is the question, but {quoted(texts[0][0])} looks like a number or a label"
        at, end = (
            next((n for n, cell in enumerate(texts[0][:-3], 1) if _is_more_of_a_question(cell, texts[0][0])), 2),
            width,
        )
    elif all(map(_has_a_second_answer, texts)):
        doubt, at, end = (
            f"column {width - 1} is one more choice, but {quoted(texts[0][-2])} looks like an answer",
            1,
            width - 1,
        )
    else:
        return
    choices = "+".join(map(str, range(at + 1, end)))
    raise DataError(
        f"{place}: with no header {doubt}. Add a header, or number the columns as in "
        f"{named('columns', f'question={at},choices={choices},answer={width}')}, or pass {named('header', False)} "
        "if it is that"
    )


def _is_more_of_a_question(cell: str, first: str) -> bool:
    ends = ("?", "？")
    return not first.endswith((*ends, ":")) and (
        cell.endswith(ends) or (len(first.split()) <= 2 and len(cell.split()) >= 4)
    )


def _has_a_second_answer(row: Sequence[str]) -> bool:
    """Before the last cell: a letter among choices that are none, or the right choice's text again."""
    choices = tuple(row[1:-2])
    named_last = WrittenAnswer(row[-1], choices, "").readings()
    if len(row[-2]) == 1 and WrittenAnswer(row[-2], choices, "").as_letter() is not None:
        return row[-2].isupper() and not any(len(choice) == 1 and choice.isupper() for choice in choices)
    return len(set(choices)) == len(choices) and any(choices[position] == row[-2] for position in named_last)
