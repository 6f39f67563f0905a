"""The outcome of one evaluation."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mmlu_fast.errors import UsageError
from mmlu_fast.terminal import printable, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from mmlu_fast.analysis.accuracy import Breakdown
    from mmlu_fast.analysis.calibration import Calibration
    from mmlu_fast.analysis.letters import LetterBias, Robustness

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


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

    @property
    def confidence(self) -> float | None:
        """The probability, among the choices, of the model's pick."""
        return None if self.probs is None else self.probs[self.prediction]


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
    fingerprint: str | None = None  # of its weights and config; taken only with output=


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
    tokens_fingerprint: str | None = None  # of the tokens fed and scored; taken only with output=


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
    peak_memory: int  # bytes: allocated on a GPU, or on the CPU the weights and the resident set's growth
    path: str  # "fused", "tree", "cached" or "plain"
    path_reason: str = ""  # why no faster path was taken
    device: str = ""
    streamed: bool = False
    shortened_prompts: int = 0


@dataclass(frozen=True, repr=False)
class Result:
    """Every question's outcome, and how it was obtained. Analyses are imported and computed on first use."""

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
        return {
            subject: sample_score(sum(question.correct for question in members), len(members))
            for subject, members in by_subject(self.questions).items()
        }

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

    @cached_property
    def calibration(self) -> "Calibration | None":
        """Confidence against accuracy; None where the protocol gives no probabilities."""
        from mmlu_fast.analysis.calibration import calibration_of

        return calibration_of(self.questions)

    @cached_property
    def breakdown(self) -> "Breakdown":
        """Accuracies with 95% intervals and tests against chance. Needs the `analysis` extra."""
        from mmlu_fast.analysis.accuracy import breakdown_of

        return breakdown_of(self)

    @cached_property
    def letter_bias(self) -> "LetterBias":
        from mmlu_fast.analysis.letters import letter_bias_of

        return letter_bias_of(self)

    @cached_property
    def robustness(self) -> "Robustness | None":
        """How the answers stand up to rotating the choices; None without permute=True."""
        from mmlu_fast.analysis.letters import robustness_of

        return robustness_of(self.questions)

    @property
    def other_scores(self) -> list[tuple[str, float]]:
        """The figures that are printed under the accuracy, with their labels."""
        scores = [("mean over subjects", self.macro_accuracy)]
        if self.accuracy_norm is not None:
            scores.append(("all, length-normalised", self.accuracy_norm))
        if self.robustness is not None:
            scores.append(("mean over rotations", self.robustness.accuracy))
            scores.append(("right under every rotation", self.robustness.always_correct))
        return scores

    @property
    def setup(self) -> str:
        settings = self.settings
        return f"{settings.protocol} protocol, {settings.shots}-shot{', chat' if settings.chat else ''}"

    @property
    def title(self) -> str:
        limit = f", first {self.settings.limit:,} of each subject" if self.settings.limit else ""
        return f"{self.model.name} on {self.data.name}, {self.data.split} split{limit}: {self.setup}"

    @property
    def work(self) -> str:
        stats = self.stats
        return (
            f"{stats.computed_tokens:,} tokens computed for {stats.prompt_tokens:,} of prompts in "
            f"{stats.seconds:.1f} s, on the {stats.path} path{', streamed' if stats.streamed else ''}"
        )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `result.json` in `folder`, atomically, and return its path."""
        from mmlu_fast.results.storage import save_result

        return save_result(self, folder)

    def report(self, path: str | os.PathLike[str], *, mistakes: int = 500) -> Path:
        """Write the HTML report, listing the `mistakes` most confident wrong answers."""
        from mmlu_fast.analysis.report import write_report

        return write_report(self, path, mistakes=mistakes)

    def plot(self, kind: str = "subjects") -> "Figure":
        """A matplotlib figure: "subjects", "confidence" or "reliability"."""
        from mmlu_fast.analysis.plots import RESULT_PLOTS

        if kind not in RESULT_PLOTS:
            raise UsageError(f"there is no plot called {kind!r}. Choose from {', '.join(RESULT_PLOTS)}")
        return RESULT_PLOTS[kind](self)

    def to_dataframe(self) -> "DataFrame":
        """One row a question."""
        from mmlu_fast.analysis.exports import to_dataframe

        return to_dataframe(self)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """One row a question. Like the exports below, it returns the text, and writes it if given a path."""
        return self._export("csv", path)

    def to_jsonl(self, path: str | os.PathLike[str] | None = None) -> str:
        return self._export("jsonl", path)

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        return self._export("markdown", path)

    def to_lm_eval(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The contents of lm-eval's results file, also written as JSON if given a path."""
        return json.loads(self._export("lm-eval", path))

    def _export(self, kind: str, path: str | os.PathLike[str] | None) -> str:
        from mmlu_fast.analysis.exports import EXPORTS
        from mmlu_fast.results.storage import write_atomically

        text = EXPORTS[kind](self)
        if path is not None:
            write_atomically(Path(path).expanduser(), text)
        return text

    def _grouped(self, group_of: Callable[[str], str | None]) -> dict[str, Score]:
        groups = grouped(self.subjects, group_of)
        return {group: pooled_score(self.subjects[name] for name in groups[group]) for group in sorted(groups)}

    def _repr_html_(self) -> str:
        from mmlu_fast.analysis.notebook import result_html

        return result_html(self)

    def __str__(self) -> str:
        def row(name: str, score: Score) -> list[str]:
            stderr = "-" if math.isnan(score.stderr) else f"{100 * score.stderr:.2f}"
            return [name, str(score.count), f"{100 * score.accuracy:.2f}", stderr]

        rows = [["", "Questions", "Accuracy %", "Std. error"]]
        for scores in (self.subjects, self.categories):
            if scores:
                rows += [*(row(name, score) for name, score in scores.items()), []]
        rows.append(row("all", self.total))
        rows += [[name, "", f"{100 * score:.2f}"] for name, score in self.other_scores]
        parts = [printable(self.title), table(rows)]
        if self.robustness is not None:
            parts.append(
                f"The answer survives {self.robustness.survival:.2%} of rotations, "
                f"and all of them in {self.robustness.consistent:.2%} of questions"
            )
        return "\n\n".join([*parts, printable(self.work)])

    __repr__ = __str__


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key | None]) -> dict[_Key, list[_Item]]:
    """The items by key, in order of first appearance. Those whose key is None are left out."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        if (group := key(item)) is not None:
            groups.setdefault(group, []).append(item)
    return groups


def by_subject(questions: Iterable[QuestionResult]) -> dict[str, list[QuestionResult]]:
    return grouped(questions, lambda question: question.subject)


def sample_score(correct: int, count: int) -> Score:
    """One subject's accuracy with its sample standard error."""
    accuracy = correct / count
    return Score(accuracy, math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else math.nan, count)


def pooled_score(scores: Iterable[Score]) -> Score:
    """Several subjects as one, with the pooled standard error that lm-eval reports for a group."""
    scores = list(scores)
    count = sum(score.count for score in scores)
    correct = sum(round(score.accuracy * score.count) for score in scores)
    spread = math.fsum((s.count - 1) * s.count * s.stderr**2 for s in scores if s.count > 1)
    freedom = count - len(scores)
    return Score(correct / count, math.sqrt(spread / freedom / count) if freedom else math.nan, count)
