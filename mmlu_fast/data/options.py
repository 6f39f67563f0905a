"""The keyword arguments that say how to read the data."""

import codecs
import difflib
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

from mmlu_fast.errors import UsageError


class DataOptions(TypedDict, total=False):
    """None leaves an option unset. docs/data.md describes each."""

    shots_data: Any  # anything that `data` may be
    data_revision: str | None
    language: str | None
    sound_only: bool | None
    data_as_is: bool | None
    answer_base: Literal[0, 1] | None
    answer_format: Literal["letter", "text"] | None
    columns: Mapping[str, str | Sequence[str]] | str | None
    header: bool | None
    ragged_rows: bool | None
    skip_bad_rows: bool | None
    delimiter: str | None
    encoding: str | None
    sheet: str | None
    shots_sheet: str | None


_APPLIES_TO = {
    "data_revision": "data sets on the hub",
    "language": "data with a file or folder for each language, such as Global-MMLU and MMMLU",
    "sound_only": "data with an error_type column, such as MMLU-Redux",
    "answer_base": "your own questions, where answers are numbers",
    "answer_format": "your own questions",
    "columns": "your own questions, where columns have the names that it gives",
    "header": "your own CSV, TSV and xlsx files",
    "ragged_rows": "your own CSV, TSV and xlsx files without a header",
    "skip_bad_rows": "your own questions",
    "delimiter": "your own CSV and TSV files",
    "encoding": "your own CSV, TSV and JSON files",
    "sheet": "an xlsx workbook",
    "shots_sheet": "an xlsx workbook given as shots_data (--shots-data)",
}
# A relative of MMLU and the sample have a known layout, which these must not disturb.
LAYOUT_OPTIONS = tuple(key for key, scope in _APPLIES_TO.items() if scope.startswith("your own"))


def named(key: str, *values: object) -> str:
    """An option as Python and the command line spell it, such as `answer_base=0 (--answer-base 0)`."""
    flag = "--" + key.replace("_", "-")

    def spelled(value: object) -> str:
        if isinstance(value, bool):
            return f"{key}={value} ({flag if value else '--no-' + flag[2:]})"
        return f"{key}={value!r} ({flag} {shlex.quote(str(value))})"

    return " or ".join(map(spelled, values)) or f"{key} ({flag})"


def nearest(word: str, known: Iterable[str]) -> str:
    """A suggestion to end a message with, or nothing."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, 1) or [name for name in names if word and word in name]
    return f" Did you mean {close[0]!r}?" if close else ""


@dataclass(frozen=True)
class ReadOptions:
    """Checked options that note which of them a reader consulted, so that none is ignored silently."""

    given: Mapping[str, Any]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    sheet_option: str = "sheet"

    def peek(self, key: str) -> Any:
        return self.fixed[key] if key in self.fixed else self.given.get(key)

    def use(self, key: str) -> Any:
        if key not in self.fixed:
            self.used.add(key)
        return self.peek(key)

    def fixing(self, **values: Any) -> "ReadOptions":
        return replace(self, fixed={**self.fixed, **values})

    def refuse_unused(self, name: str) -> None:
        for key in sorted(self.given.keys() - self.used):
            raise UsageError(f"{named(key)} does not apply to {name}: it is for {_APPLIES_TO[key]}")


def check_options(options: Mapping[str, Any]) -> ReadOptions:
    known = DataOptions.__annotations__
    for key in sorted(options.keys() - known.keys()):
        raise UsageError(f"unknown argument {key!r}.{nearest(key, known)} Data options: {', '.join(known)}")
    given = {key: value for key, value in options.items() if value is not None}
    for key, (wanted, accepts) in _VALUES.items():
        if key in given and not accepts(given[key]):
            raise UsageError(f"{named(key)} must be {wanted}, not {given[key]!r}")
    if "answer_base" in given and "answer_format" in given:
        raise UsageError(f"{named('answer_base')} says that answers are numbers; drop {named('answer_format')}")
    if "columns" in given:
        given["columns"] = _column_names(given["columns"])
    if given.get("delimiter") in _TAB:
        given["delimiter"] = "\t"
    for switch in ("sound_only", "data_as_is", "ragged_rows", "skip_bad_rows"):
        if given.get(switch) is False:
            del given[switch]
    return ReadOptions(given)


def _column_names(value: Any) -> dict[str, tuple[str, ...]]:
    if isinstance(value, str):
        pairs = [part.partition("=") for part in value.split(",")]
        value = {role.strip(): names.split("+") if role.strip() in _JOINED else names for role, _, names in pairs}
    if isinstance(value, Mapping) and value and value.keys() <= {"question", "choices", "answer", "subject"}:
        names = {
            role: tuple(name) if role in _JOINED and isinstance(name, list | tuple) else (name,)
            for role, name in value.items()
        }
        if all(group and all(map(_is_name, group)) for group in names.values()):
            return names
    raise UsageError(
        f"{named('columns')} names the columns for question, choices, answer or subject, "
        f"as in 'question=Frage,choices=Eins+Zwei,answer=Richtig'; got {value!r}"
    )


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_encoding(value: Any) -> bool:
    try:
        return isinstance("".encode(codecs.lookup(value).name), bytes)
    except (LookupError, TypeError, ValueError):
        return False


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and (value in _TAB or (len(value) == 1 and value not in '"\r\n'))


_JOINED = ("question", "choices")  # may be several columns
_TAB = ("tab", "\\t")
_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("data_revision", "language", "sheet", "shots_sheet"), ("a name", _is_name)),
    **dict.fromkeys(
        ("sound_only", "data_as_is", "header", "ragged_rows", "skip_bad_rows"),
        ("True or False", lambda v: isinstance(v, bool)),
    ),
    "answer_base": ("0 or 1", lambda value: type(value) is int and value in (0, 1)),
    "answer_format": ("'letter' or 'text'", lambda value: value in ("letter", "text")),
    "delimiter": ("one character or 'tab'", _is_delimiter),
    "encoding": ("a text encoding such as 'cp1251'", _is_encoding),
}
