"""Data that has been found but not yet read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mmlu_fast.data.options import Settings
from mmlu_fast.data.records import Record
from mmlu_fast.data.rows import Quirks, Row, read_rows
from mmlu_fast.data.sources.family import Member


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


@dataclass(frozen=True)
class Source:
    name: str
    origin: str
    splits: Mapping[
        str, Callable[[], Sequence[Part]]
    ]  # lazy, so that a split's faults matter only if it is read
    settings: Settings
    member: Member | None = None
    is_single: bool = False  # one table, with no splits to choose among

    def rows(self, split: str) -> list[Row]:
        quirks = self.member.quirks if self.member else Quirks()
        # Read in the order stored, since a compressed tar cannot seek back cheaply.
        tables = [
            (part.name, read_rows(part.records(), part.name, self.settings, part.subject, quirks))
            for part in self.splits[split]()
        ]
        return [row for _, rows in sorted(tables, key=lambda table: table[0]) for row in rows]


def split_name(word: str) -> str:
    word = word.strip().lower()
    return "validation" if word in ("val", "valid") else word
