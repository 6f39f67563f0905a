"""Python's lists and dicts, given directly or parsed from JSON."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from mmlu_fast.data.columns import is_header
from mmlu_fast.data.formats.grid import Line, grid_records
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.questions import Question
from mmlu_fast.data.records import Record, quoted
from mmlu_fast.errors import DataError

Placed = Iterable[tuple[str, Any]]

_OF_EVERY_QUESTION = ("subject", "task_prefix")  # beside a list of questions. The second is BIG-bench's instruction


def numbered(items: Iterable[Any], name: str) -> Placed:
    return ((f"{name}, item {count}", item) for count, item in enumerate(items, 1))


def object_records(items: Placed, settings: ReadOptions) -> Iterator[Record]:
    rest = iter(items)
    for first in rest:
        everything = chain([first], rest)
        if isinstance(first[1], list | tuple):
            lines = [Line(place, _expect(list | tuple, item, place)) for place, item in everything]
            yield from grid_records(lines, settings)
        else:
            yield from (_record(place, item) for place, item in everything)


def unwrap(value: Mapping[Any, Any], name: str, place: str) -> Placed:
    """The questions in a mapping: one question, a mapping of columns, or a list under some key."""
    parts = list(value.values())
    if is_header(list(value), ReadOptions({})) or len(parts) >= 3:
        if all(isinstance(part, list | tuple) and not _holds_objects(part) for part in parts):
            if len(set(map(len, parts))) > 1:
                raise DataError(f"{name}: the columns differ in length")
            return numbered((dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)), name)
        if is_header(list(value), ReadOptions({})) and all(isinstance(part, Mapping) for part in parts):
            labels = dict.fromkeys(label for part in parts for label in part)  # pandas' default layout
            return numbered(({key: part.get(label) for key, part in value.items()} for label in labels), name)
    if parts and all(isinstance(part, list) and not part for part in parts):
        return []
    lists = [key for key, part in value.items() if _holds_objects(part)]
    if len(lists) > 1 and not _is_one_question(value):
        raise DataError(f"{name} has several lists ({', '.join(map(str, lists))}); keep one in each file")
    if lists and not is_header(list(value), ReadOptions({})) and not _is_one_question(value):
        shared = {key: value[key] for key in _OF_EVERY_QUESTION if key in value}
        return numbered(({**shared, **item} if isinstance(item, Mapping) else item for item in value[lists[0]]), name)
    if parts and all(isinstance(part, Mapping) for part in parts):
        return [(f"{name}, item {quoted(str(key))}", part) for key, part in value.items()]
    return [(place, value)]


def _is_one_question(value: Mapping[Any, Any]) -> bool:
    return isinstance(value.get("question"), str | Mapping)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _record(place: str, item: Any) -> Record:
    if isinstance(item, Question):
        answer = f"({chr(ord('A') + item.answer)})"
        return Record(
            place, {"subject": item.subject, "question": item.text, "choices": item.choices, "answer": answer}
        )
    if not isinstance(item, Mapping):
        return Record(place, {}, problem=f"expected a question with its choices and answer, not {quoted(str(item))}")
    return Record(place, {str(key): value for key, value in item.items()})


def _expect(kind: Any, item: Any, place: str) -> Any:
    if not isinstance(item, kind):
        raise DataError(f"{place}: expected a question with its choices and answer, not {quoted(str(item))}")
    return item
