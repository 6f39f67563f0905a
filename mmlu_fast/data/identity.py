"""Whether questions are MMLU's own, judged by their content: anyone may use its layout and subject names."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

from mmlu_fast.data.rows import Row
from mmlu_fast.data.subjects import mmlu_subjects


@lru_cache(128)
def digest(rows: tuple[Row, ...]) -> str:
    """Blind to white space, in which faithful copies differ."""
    content = [[*("".join(text.split()) for text in (row.text, *row.choices)), row.answer] for row in rows]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def genuine_subjects(by_subject: Mapping[str, Sequence[Row]], split: str) -> set[str]:
    """The subjects whose rows are exactly those of MMLU's test or dev split."""
    known = mmlu_subjects()
    return {
        name
        for name, rows in by_subject.items()
        if name in known and known[name].digests.get(split) == digest(tuple(rows))
    }
