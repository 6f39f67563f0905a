"""JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from mmlu_fast.data import limits
from mmlu_fast.data.formats.objects import object_records, unwrap
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.records import Record
from mmlu_fast.errors import DataError

_BETWEEN = re.compile(r"[\s,\ufeff]*")


def json_records(text: str, name: str, settings: ReadOptions) -> Iterable[Record]:
    values = list(_values(text, 0, name))
    if len(values) == 1:
        place, value = values[0]
        if isinstance(value, dict):
            return object_records(unwrap(value, name, place), settings)
        if isinstance(value, list) and not (value and all(isinstance(item, str) for item in value)):
            values = list(_values(text, text.index("[") + 1, name))  # again, to learn each item's line
    return object_records(values, settings)


def _values(text: str, start: int, name: str) -> Iterator[tuple[str, Any]]:
    """Each value from `start` to the end of the text, or of the array that `start` is inside."""
    # Numbers stay as written, so that a choice of 1.50 keeps its zero.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)
    line, counted, at, count = 1, 0, start, 0
    while (gap := _BETWEEN.match(text, at)) and (at := gap.end()) < len(text):
        if start and text[at] == "]":
            return
        line, counted, count = line + text.count("\n", counted, at), at, count + 1
        limits.check_rows(name, count)
        place = f"{name}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A row that is cut short shows only at the start of the next.
            cut_short = (error.lineno, error.colno) == (line + 1, 1)
            where = place if cut_short else f"{name}, line {error.lineno}, column {error.colno}"
            raise DataError(f"{where}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise DataError(f"{place}: the JSON is nested too deeply") from None
        except KeyError as error:
            raise DataError(f"{place}: an object that begins here or below has the key {error} twice") from None
        yield f"{place}, item {count}" if start else place, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields
