"""A row of any format, before its columns have meanings."""

import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmlu_fast.data import limits
from mmlu_fast.errors import DataError


@dataclass(frozen=True)
class Record:
    place: str  # for messages: "quiz.csv, line 7"
    fields: Mapping[str, Any]
    hint: str = ""  # ends a message about this row's answer
    problem: str = ""  # why it has no fields
    from_pandas: bool = False  # which reads the texts None, NA and null as missing values


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is lost. It is an error only in a column that is needed."""

    reason: str


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # NaN is pandas' empty cell


def joined_lines(value: Any) -> Any:
    """A passage may be given as a list of its lines."""
    return "\n".join(value) if isinstance(value, list | tuple) and all(isinstance(x, str) for x in value) else value


def cell_text(value: Any, place: str, what: str) -> str:
    """A cell as text; an empty cell is the empty string."""
    if isinstance(value, str):
        if len(value) > limits.FIELD_CHARACTERS:
            raise limits.long_field(place)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(f"{place}: {what} holds half of a surrogate pair, which is not text") from None
        return value
    if is_blank(value):
        return ""
    if isinstance(value, Unreadable):
        raise DataError(f"{place}: {what} {value.reason}")
    if isinstance(value, numbers.Number):
        return str(value)
    raise DataError(f"{place}: {what} must be text, not the {type(value).__name__} {reprlib.repr(value)}")


def quoted(text: str) -> str:
    """A user's text, short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
