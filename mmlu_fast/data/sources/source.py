"""Data that has been found but not yet read."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mmlu_fast.data.formats import file_records
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.records import Record
from mmlu_fast.data.rows import Quirks, Row, read_rows
from mmlu_fast.data.sources.family import Member
from mmlu_fast.errors import recorded_warnings


@dataclass(frozen=True)
class File:
    name: str  # for messages
    read: Callable[[], bytes]


@dataclass(frozen=True)
class Part:
    """One table of a split."""

    name: str
    records: Callable[[], Iterable[Record]]
    subject: str | None = None  # from the file's name
    content: Callable[[], bytes] | None = None  # where the records come from a file


_KEPT_BYTES = 2**25  # several times MMLU
# Files that were read with no option and no warning: their rows and size, by all that those depend on.
_kept: dict[tuple[object, ...], tuple[list[Row], int]] = {}


@dataclass(frozen=True)
class Source:
    name: str
    origin: str
    splits: Mapping[str, Callable[[], Sequence[Part]]]  # lazy, so that a split's faults matter only if it is read
    settings: ReadOptions
    member: Member | None = None
    is_single: bool = False  # one table, with no splits to choose among

    def rows(self, split: str) -> list[Row]:
        quirks = self.member.quirks if self.member else Quirks()
        # Read in the order stored, since a compressed tar cannot seek back cheaply.
        tables = [(part.name, self._read(part, quirks)) for part in self.splits[split]()]
        return [row for _, rows in sorted(tables, key=lambda table: table[0]) for row in rows]

    def _read(self, part: Part, quirks: Quirks) -> list[Row]:
        """Checking every cell is slow beside a fast evaluation, so an unchanged file is checked once."""
        if part.content is None or self.settings.given:
            return read_rows(part.records(), part.name, self.settings, part.subject, quirks)
        content = part.content()
        key = hashlib.sha256(content).digest(), part.name, part.subject, quirks, repr(self.settings.fixed)
        if key in _kept:
            return _kept[key][0]
        with recorded_warnings() as warned:
            records = file_records(content, part.name, self.settings)
            rows = read_rows(records, part.name, self.settings, part.subject, quirks)
        if not warned:
            _kept[key] = rows, len(content)
            while sum(size for _, size in _kept.values()) > _KEPT_BYTES:
                del _kept[next(iter(_kept))]
        return rows


def split_name(word: str) -> str:
    word = word.strip().lower()
    return "validation" if word in ("val", "valid") else word
