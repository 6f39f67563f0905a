"""What every reader produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Question:
    subject: str
    index: int  # 0-based row within its subject, counted before any filter
    text: str  # as stored: protocols decide what to strip
    choices: tuple[str, ...]  # 2 to 26
    answer: int  # from 0


@dataclass(frozen=True)
class QuestionSet:
    """The questions to score, in order, with the examples that may precede them."""

    name: str  # for people: "MMLU", "sample (not MMLU)", "MMLU-Pro", a file's name
    source: str  # the hub name with its revision, or the path
    is_mmlu: bool  # drawn from MMLU itself: not the sample, a relative or a user's own questions
    is_whole_test: bool  # all 14,042 questions of MMLU's test split
    split: str
    questions: tuple[Question, ...]
    examples: Mapping[str, tuple[Question, ...]]  # by subject; empty where the data has no shots
    categories: Mapping[str, str]  # by subject; a subject with none is absent
    subcategories: Mapping[str, str]
    warnings: tuple[str, ...] = ()  # raised while reading, and saved with a result
    sizes: Mapping[str, int] = field(default_factory=dict)  # by subject, before any limit or subset
    reading: str = ""  # one line on how it was read
    skipped_rows: tuple[str, ...] = ()  # with what is wrong with each
    # For a question that is among its subject's examples: their indices. Its prompt leaves those out.
    withheld_shots: Mapping[Question, frozenset[int]] = field(default_factory=dict)
