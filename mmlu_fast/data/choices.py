"""A row's choices, from a column each or from one list."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from mmlu_fast.data.nesting import by_letter
from mmlu_fast.data.options import named
from mmlu_fast.data.records import cell_text, is_blank, quoted
from mmlu_fast.errors import DataError

MOST_CHOICES = len(ascii_uppercase)

_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
# pandas writes a list as ['a', 'b'] and an array as ['a' 'b'], which Python would join into one string.
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING.pattern})\s*+,?\s*+)*+\]")
_PLURAL = re.compile(r"(answer|choice|option|distract[oe]r)s$", re.I)
_LABELLED = re.compile(r"\s*(?:[(（]([A-Za-z])[)）]|([A-Za-z])[).:．、])\s*(\S.*)", re.S)


def read_choices(cells: Sequence[Any], place: str) -> tuple[str, ...]:
    """Empty cells at the end are no choices, since rows may differ in how many they have."""
    values = list(cells)
    while values and is_blank(values[-1]):
        values.pop()
    if not 2 <= len(values) <= MOST_CHOICES:
        raise DataError(f"{place}: a question needs 2 to 26 choices, and this has {len(values)}")
    for letter, value in zip(ascii_uppercase, values, strict=False):
        if is_blank(value):
            raise DataError(f"{place}: choice {letter} is empty, but a later one is not")
    return tuple(cell_text(value, place, f"choice {ascii_uppercase[i]}") for i, value in enumerate(values))


def unpack_choices(value: Any, place: str) -> list[Any]:
    """The items of one cell that holds all the choices."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        value = _parse_list(cell_text(value, place, "the list of choices").strip(), place)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping) and (items := by_letter(value)) is not None:
        return items
    raise DataError(
        f"{place}: the choices must be a list, or a mapping from A, B, ... to texts; got {quoted(str(value))}"
    )


def choice_scores(value: Any) -> dict[str, float] | None:
    """For a cell such as {"hen": 0, "owl": 1}: each choice's score. None for any other cell."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        if not isinstance(value, Mapping):
            return None
        # Parquet gives every row the keys of all rows, with nulls.
        scores = {str(choice): float(score) for choice, score in value.items() if score is not None}
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
    return scores if scores and all(map(math.isfinite, scores.values())) else None


def right_and_wrong(right: Any, wrong_cells: Mapping[str, Any], place: str) -> list[Any]:
    """The right answer, then the wrong ones. `wrong_cells` are by column; a single one may hold a list."""
    if is_blank(right):
        raise DataError(f"{place}: the answer is empty")
    text, wrong = cell_text(right, place, "the answer").strip(), []
    for name, cell in wrong_cells.items():
        is_bracketed = isinstance(cell, str) and cell.lstrip().startswith("[") and not text.startswith("[")
        is_printed_list = len(wrong_cells) == 1 and (is_bracketed or _PLURAL.search(name.strip()))
        wrong += unpack_choices(cell, place) if isinstance(cell, list | tuple) or is_printed_list else [cell]
    if text in (str(item).strip() for item in wrong):
        raise DataError(f"{place}: the right answer {quoted(text)} is also among the wrong ones")
    return [right, *(item for item in wrong if not is_blank(item))]


def without_labels(choices: Sequence[str]) -> tuple[str, ...] | None:
    """None unless each begins with its own letter, as `(A)two` and `B. three` do."""
    bare = []
    for letter, choice in zip(ascii_uppercase, choices, strict=False):
        if not (found := _LABELLED.fullmatch(choice)) or (found[1] or found[2]).upper() != letter:
            return None
        bare.append(found[3])
    return tuple(bare)


def _parse_list(text: str, place: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        pass
    try:
        if _PRINTED_LIST.fullmatch(text):
            with warnings.catch_warnings(action="error"):  # an unknown escape: Python did not print this
                return [ast.literal_eval(item) for item in _STRING.findall(text)]
    except (SyntaxError, ValueError):
        pass
    raise DataError(
        f'{place}: the choices {quoted(text)} are not a list such as ["one", "two"]. '
        f"If each choice has its own column, list those with {named('columns')}"
    )
