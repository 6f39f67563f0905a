"""The outcome of one evaluation."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmlu_fast.terminal import printable, table


@dataclass(frozen=True)
class QuestionResult:
    subject: str
    index: int  # 0-based row within the subject
    text: str
    choices: tuple[str, ...]
    answer: int  # from 0, like every choice number here
    prediction: int
    probs: tuple[float, ...] | None  # among the choices; None where the model generates its answer
    logprobs: tuple[float, ...] | None  # over the vocabulary; None with logprobs=False
    prediction_norm: int | None = None  # `continuation`: the best log-probability per character
    # permute=True: the choice picked under each rotation, in the question's own numbering. Rotation r
    # shows choice (i + r) % n under letter i, so the first entry is `prediction`.
    rotations: tuple[int, ...] | None = None
    generation: str | None = None  # `unifiedqa`: the model's text

    @property
    def correct(self) -> bool:
        return self.prediction == self.answer


@dataclass(frozen=True)
class Score:
    accuracy: float
    stderr: float  # NaN where no subject has two questions
    count: int


@dataclass(frozen=True)
class ModelInfo:
    name: str
    parameters: int | None
    dtype: str
    revision: str | None = None


@dataclass(frozen=True)
class DataInfo:
    name: str
    source: str
    split: str
    fingerprint: str  # SHA-256 of the questions scored and the shots shown
    is_mmlu: bool
    is_whole_test: bool
    categories: dict[str, str]  # by subject; a subject with none is absent
    subcategories: dict[str, str]


@dataclass(frozen=True)
class Settings:
    protocol: str
    shots: int
    limit: int | None = None
    max_length: int | None = None  # the limit in force, in tokens
    chat: bool = False
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    chat_date: str | None = None  # the date given to a template that prints one
    logprobs: bool = True
    permute: bool = False


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int  # what running each prompt by itself would take
    computed_tokens: int  # what went through the model in this call, the self-check apart
    seconds: float
    peak_memory: int  # bytes: allocated on a GPU, or the process's resident set on the CPU
    path: str  # "fused", "tree", "cached" or "plain"
    path_reason: str = ""  # why no faster path was taken
    device: str = ""
    streamed: bool = False
    shortened_prompts: int = 0


@dataclass(frozen=True, repr=False)
class Result:
    questions: tuple[QuestionResult, ...]
    model: ModelInfo
    data: DataInfo
    settings: Settings
    stats: Stats
    versions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    created: str = ""  # ISO 8601, UTC

    @cached_property
    def subjects(self) -> dict[str, Score]:
        outcomes: dict[str, list[bool]] = {}
        for question in self.questions:
            outcomes.setdefault(question.subject, []).append(question.correct)
        return {subject: sample_score(sum(hits), len(hits)) for subject, hits in outcomes.items()}

    @cached_property
    def categories(self) -> dict[str, Score]:
        return self._grouped(self.data.categories.get)

    @cached_property
    def subcategories(self) -> dict[str, Score]:
        return self._grouped(self.data.subcategories.get)

    @cached_property
    def total(self) -> Score:
        return pooled_score(self.subjects.values())

    @property
    def accuracy(self) -> float:
        """The mean over questions, as a fraction."""
        return self.total.accuracy

    @property
    def stderr(self) -> float:
        return self.total.stderr

    @property
    def macro_accuracy(self) -> float:
        """The mean over subjects."""
        return math.fsum(score.accuracy for score in self.subjects.values()) / len(self.subjects)

    @property
    def accuracy_norm(self) -> float | None:
        """Under `continuation`, the accuracy when each choice's score is divided by its length."""
        if self.questions[0].prediction_norm is None:
            return None
        return sum(q.prediction_norm == q.answer for q in self.questions) / len(self.questions)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `result.json` in `folder`, atomically, and return its path."""
        from mmlu_fast.results.storage import save_result

        return save_result(self, folder)

    def _grouped(self, group_of: Callable[[str], str | None]) -> dict[str, Score]:
        members: dict[str, list[Score]] = {}
        for subject, score in self.subjects.items():
            if (group := group_of(subject)) is not None:
                members.setdefault(group, []).append(score)
        return {group: pooled_score(scores) for group, scores in sorted(members.items())}

    def __str__(self) -> str:
        def row(name: str, score: Score) -> list[str]:
            stderr = "-" if math.isnan(score.stderr) else f"{100 * score.stderr:.2f}"
            return [name, str(score.count), f"{100 * score.accuracy:.2f}", stderr]

        rows = [["", "Questions", "Accuracy %", "Std. error"]]
        for scores in (self.subjects, self.categories):
            if scores:
                rows += [*(row(name, score) for name, score in scores.items()), []]
        rows.append(row("all", self.total))
        rows.append(["mean over subjects", "", f"{100 * self.macro_accuracy:.2f}"])
        if self.accuracy_norm is not None:
            rows.append(["all, length-normalised", "", f"{100 * self.accuracy_norm:.2f}"])
        settings, stats = self.settings, self.stats
        title = (
            f"{self.model.name} on {self.data.name}, {self.data.split} split: "
            f"{settings.protocol} protocol, {settings.shots}-shot{', chat' if settings.chat else ''}"
        )
        work = (
            f"{stats.computed_tokens:,} tokens computed for {stats.prompt_tokens:,} of prompts in "
            f"{stats.seconds:.1f} s, on the {stats.path} path{', streamed' if stats.streamed else ''}"
        )
        return "\n\n".join([printable(title), table(rows), printable(work)])

    __repr__ = __str__


def sample_score(correct: int, count: int) -> Score:
    """One subject's accuracy with its sample standard error."""
    accuracy = correct / count
    return Score(
        accuracy, math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else math.nan, count
    )


def pooled_score(scores: Iterable[Score]) -> Score:
    """Several subjects as one, with the pooled standard error that lm-eval reports for a group."""
    scores = list(scores)
    count = sum(score.count for score in scores)
    correct = sum(round(score.accuracy * score.count) for score in scores)
    spread = math.fsum((s.count - 1) * s.count * s.stderr**2 for s in scores if s.count > 1)
    freedom = count - len(scores)
    return Score(correct / count, math.sqrt(spread / freedom / count) if freedom else math.nan, count)
