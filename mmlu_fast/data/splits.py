"""The names of splits, and a table that has a column for them."""

import unicodedata
from collections import Counter

from mmlu_fast.data.options import named
from mmlu_fast.data.records import Record
from mmlu_fast.errors import DataError, warn

SPLITS = {"test", "dev", "validation", "train"}
SPLIT_WORDS = "auxiliary_train|test|dev|val|valid|validation|train"  # in the names of files, as a pattern


def split_name(word: str) -> str:
    word = unicodedata.normalize("NFKC", word).strip().rstrip(".").lower()
    return "validation" if word in ("val", "valid") else word


def rows_of_split(records: list[Record], name: str, split: str) -> tuple[list[Record], bool]:
    """Those of that split, and whether they had to be chosen. A column with one value throughout chooses nothing."""
    names = {key for own in {tuple(record.fields) for record in records} for key in own}
    column = next((key for key in sorted(names) if key.strip().lower() == "split"), None)
    own = [split_name(str(record.fields.get(column) or "")) for record in records] if column else []
    counts = Counter(word for word, record in zip(own, records, strict=False) if not record.problem)
    if len(counts) < 2 or not SPLITS & counts.keys():
        return records, False
    if split not in counts:
        raise DataError(
            f"{name} has no {split} rows; choose among {', '.join(filter(None, counts))} with {named('split')}"
        )
    others = ", ".join(f"{count:,} {word or 'with no split'}" for word, count in counts.items() if word != split)
    warn(f"{name}: its {counts[split]:,} {split} rows are read, by the column {column!r}; left out are {others}")
    return [record for record, word in zip(records, own, strict=True) if word == split or record.problem], True
