"""Data that has been found but not yet read."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mmlu_fast.data.formats import file_records
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.records import Record
from mmlu_fast.data.rows import Quirks, Table, read_rows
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
    read: Callable[[], bytes | Iterable[Record]]
    subject: str | None = None  # from the file's path


_KEPT_BYTES = 2**25  # several times MMLU
# Files that were read with no option and no warning: their rows and size, by all that those depend on.
_kept: dict[tuple[object, ...], tuple[Table, int]] = {}


@dataclass(frozen=True)
class Source:
    name: str
    origin: str
    splits: Mapping[str, Callable[[], Sequence[Part]]]  # lazy, so that a split's faults matter only if it is read
    settings: ReadOptions
    member: Member | None = None
    is_single: bool = False  # one table, with no splits to choose among
    may_lack_files: bool = False  # it is read from a cache that does not say which files the hub has

    def read(self, split: str) -> Table:
        """A single table is asked for its rows of that split, if it has a column for that."""
        quirks = replace(self.member.quirks, known=True) if self.member else Quirks()
        parts = self.splits[next(iter(self.splits)) if self.is_single else split]()
        # Read in the order stored, since a compressed tar cannot seek back cheaply.
        by_name = {part.name: self._read(part, quirks, split) for part in parts}
        tables = [by_name[name] for name in sorted(by_name)]
        readings = list(dict.fromkeys(table.reading for table in tables))
        files = f"{len(tables)} files; " if len(tables) > 1 else ""
        return Table(
            [row for table in tables for row in table.rows],
            files + readings[0] + (f"; and {len(readings) - 1} more layouts" if len(readings) > 1 else ""),
            [problem for table in tables for problem in table.skipped],
            any(table.has_splits for table in tables),
        )

    def _read(self, part: Part, quirks: Quirks, split: str) -> Table:
        """Checking every cell is slow beside a fast evaluation, so an unchanged file is checked once."""
        if not isinstance(content := part.read(), bytes) or self.settings.given:
            records = file_records(content, part.name, self.settings) if isinstance(content, bytes) else content
            return read_rows(records, part.name, self.settings, part.subject, quirks, split)
        key = hashlib.sha256(content).digest(), part.name, part.subject, quirks, split, repr(self.settings.fixed)
        if key in _kept:
            return _kept[key][0]
        with recorded_warnings() as warned:
            records = file_records(content, part.name, self.settings)
            table = read_rows(records, part.name, self.settings, part.subject, quirks, split)
        if not warned:
            _kept[key] = table, len(content)
            while sum(size for _, size in _kept.values()) > _KEPT_BYTES:
                del _kept[next(iter(_kept))]
        return table
