"""Data that has been found but not yet read."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mmlu_fast.data.formats import file_records
from mmlu_fast.data.formats.delimited import count_authors_rows
from mmlu_fast.data.options import LAYOUT_OPTIONS, ReadOptions
from mmlu_fast.data.records import Record
from mmlu_fast.data.rows import Quirks, Table, read_rows
from mmlu_fast.data.sources.family import MMLU, Member
from mmlu_fast.data.subjects import mmlu_subjects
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

    def read(self, split: str, only: frozenset[str] | None = None) -> Table:
        """The rows of a split. A single table is asked for its rows of that split, if it has a column for that.

        `only` names some of MMLU's subjects. Rows that surely belong to its other subjects may then be passed over.
        """
        parts = self.splits[next(iter(self.splits)) if self.is_single else split]()
        if self.is_single or not self.settings.given.keys().isdisjoint(LAYOUT_OPTIONS):
            only = None
        # Read in the order stored, since a compressed tar cannot seek back cheaply.
        by_name = {part.name: self._read(part, split, only) for part in parts}
        tables = [by_name[name] for name in sorted(by_name)]
        first_reading, *others = dict.fromkeys(table.reading for table in tables if table.rows) or [""]
        files = f"{len(tables)} files; " if len(tables) > 1 else ""
        return Table(
            rows=[row for table in tables for row in table.rows],
            reading=files + first_reading + (f"; and {len(others)} more layouts" if others else ""),
            skipped=[problem for table in tables for problem in table.skipped],
            has_splits=any(table.has_splits for table in tables),
            passed_over=sum(table.passed_over for table in tables),
        )

    def _read(self, part: Part, split: str, only: frozenset[str] | None) -> Table:
        """Checking every cell is slow beside a fast evaluation, so an unchanged file is checked once."""
        content = part.read()
        if not isinstance(content, bytes) or self.settings.given:
            return self._parse(content, part, split, only)
        digest = hashlib.sha256(content).digest()
        key = digest, part.name, part.subject, self.member, split, only, repr(self.settings.fixed)
        if key in _kept:
            return _kept[key][0]
        with recorded_warnings() as warned:
            table = self._parse(content, part, split, only)
        if not warned:
            _kept[key] = table, len(content)
            while sum(size for _, size in _kept.values()) > _KEPT_BYTES:
                del _kept[next(iter(_kept))]
        return table

    def _parse(self, content: bytes | Iterable[Record], part: Part, split: str, only: frozenset[str] | None) -> Table:
        unwanted = mmlu_subjects().keys() - only if only else set()
        if part.subject in unwanted and isinstance(content, bytes) and (count := count_authors_rows(content)):
            return Table(rows=[], reading="", skipped=[], has_splits=False, passed_over=count)

        records = file_records(content, part.name, self.settings) if isinstance(content, bytes) else content
        passed_over = 0
        if unwanted and self.member is MMLU and split == "test":  # one Parquet file, with a column of subjects
            everything = list(records)
            records = [own for own in everything if str(own.fields.get("subject")) not in unwanted] or everything
            passed_over = len(everything) - len(records)
        quirks = replace(self.member.quirks, known=True) if self.member else Quirks()
        table = read_rows(records, part.name, self.settings, part.subject, quirks, split)
        return table._replace(passed_over=passed_over)
