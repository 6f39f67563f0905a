"""The plain record of one evaluation: what is stored, and the scores that follow from it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

UNKNOWN_SHOTS = -1  # of another tool's log that gives no one number

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class QuestionResult:
    subject: str
    index: int  # 0-based row within the subject
    text: str
    choices: tuple[str, ...]
    answer: int  # from 0, like every choice number here
    prediction: int | None  # None where a generated answer names no choice
    probs: tuple[float, ...] | None  # among the choices; None where the model generates its answer
    logprobs: tuple[float, ...] | None  # over the vocabulary; None with logprobs=False
    prediction_norm: int | None = None  # `continuation`: the best log-probability per character
    # permute=True: the choice picked under each rotation, in the question's own numbering. Rotation r
    # shows choice (i + r) % n under letter i, so the first entry is `prediction`.
    rotations: tuple[int | None, ...] | None = None
    generation: str | None = None  # the model's text, where it writes its answer
    kl: float | None = None  # KL(reference ‖ model) over the whole vocabulary where the answer is read, in nats
    top_agrees: bool | None = None  # whether the two have the same top token there
    cut_off: bool | None = None  # `cot`: the text was stopped by its limit, and counts as wrong
    missing: tuple[int, ...] | None = None  # choices whose letters were not among a server's top tokens
    filtered: bool | None = None  # True where a server's content filter refused it, which leaves it unanswered

    @property
    def correct(self) -> bool:
        return self.prediction == self.answer

    @property
    def confidence(self) -> float | None:
        """The probability, among the choices, of the model's pick."""
        return None if self.probs is None or self.prediction is None else self.probs[self.prediction]


@dataclass(frozen=True)
class Score:
    accuracy: float
    stderr: float  # NaN where no subject has two questions
    count: int


@dataclass(frozen=True)
class WholeEstimate:
    """The accuracy on all the questions that a subset was drawn from."""

    accuracy: float
    stderr: float
    interval: tuple[float, float]  # 95%
    population: int


@dataclass(frozen=True)
class ModelInfo:
    name: str
    parameters: int | None
    dtype: str
    revision: str | None = None
    fingerprint: str | None = None  # a hash of its weights, ending in "+code" if that is not all; only with output=
    quantisation: str | None = None  # the format of its weights, such as "awq 4-bit"
    weight_bytes: int | None = None
    given_as: str | None = None  # its hub name or path, where the caller chose its `name`
    server: str | None = None  # the URL that it was served at
    series: str | None = None  # the training run that it is a checkpoint of
    step: int | None = None
    # Only with output=, and where it generates: what in its generation config shapes the text, and for a model with
    # "+code", its log-probabilities on a few prompts. Texts alone cannot tell rounding from a change.
    generation_config: dict[str, Any] | None = None
    probe_logprobs: tuple[tuple[float, ...], ...] | None = None

    @property
    def weights_fingerprint(self) -> str | None:
        return self.fingerprint and self.fingerprint.removesuffix("+code")

    @property
    def is_fully_fingerprinted(self) -> bool:
        """Whether equal fingerprints mean equal scores. Otherwise saved answers are checked by asking again."""
        fingerprint = self.fingerprint or ""
        return fingerprint.startswith("files:") and not fingerprint.endswith("+code")

    def at(self, training: tuple[str, int] | None) -> "ModelInfo":
        return self if training is None else replace(self, series=training[0], step=training[1])

    def called(self, name: str | None) -> "ModelInfo":
        return self if name is None else replace(self, name=name, given_as=self.given_as or self.name)

    def has_weights_of(self, other: "ModelInfo") -> bool:
        """As far as records tell. Fingerprints decide if they were taken in one way: both of files, say."""
        ours, theirs = self.fingerprint, other.fingerprint
        if ours and theirs and _fingerprint_form(ours) == _fingerprint_form(theirs):
            return ours == theirs
        origins = {(model.given_as or model.name, model.quantisation, model.parameters) for model in (self, other)}
        return len(origins) == 1 and len({self.revision, other.revision} - {None}) < 2


@dataclass(frozen=True)
class Divergence:
    """Of the questions' KL from the reference, in nats."""

    mean: float
    median: float
    p99: float
    top_agreement: float  # the share of questions with the same top token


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
    sizes: dict[str, int] | None = None  # by subject, before any limit or subset
    reading: str | None = None  # one line on how it was read
    skipped_rows: tuple[str, ...] | None = None  # what was wrong with each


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
    subset: int | None = None  # how many questions were drawn
    seed: int | None = None
    system_prompt: str | None = None
    max_new_tokens: int | None = None
    definition: dict[str, Any] | None = None  # the protocol's templates and rules; `protocol=` takes it


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int  # what running each prompt by itself would take
    computed_tokens: int  # what went through the model in this call, the self-check apart
    seconds: float
    peak_memory: int  # bytes: allocated on a GPU, or on the CPU the weights and the resident set's growth
    path: str  # "fused", "tree", "cached", "plain" or "server"; "lm-eval" for one of its logs
    path_reason: str = ""  # why no faster path was taken
    device: str = ""
    streamed: bool = False
    shortened_prompts: int = 0
    generated_tokens: int | None = None  # in all its attempts, where they are counted
    cut_questions: int | None = None  # the shortened prompts that lost part of the question itself, if any did


@dataclass(frozen=True, repr=False)
class Record:
    """Every question's outcome, and how it was obtained."""

    questions: tuple[QuestionResult, ...]
    model: ModelInfo
    data: DataInfo
    settings: Settings
    stats: Stats
    versions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    created: str = ""  # ISO 8601, UTC
    reference: ModelInfo | None = None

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
    def chance(self) -> float:
        """The accuracy of a uniform guess."""
        return chance_of(self.questions)

    @property
    def accuracy_norm(self) -> float | None:
        """Under `continuation`, the accuracy when each choice's score is divided by its length."""
        if self.questions[0].prediction_norm is None:
            return None
        return sum(q.prediction_norm == q.answer for q in self.questions) / len(self.questions)

    @cached_property
    def divergence(self) -> Divergence | None:
        if not (values := sorted(q.kl for q in self.questions if q.kl is not None)):
            return None
        agreeing = sum(bool(q.top_agrees) for q in self.questions)
        return Divergence(
            math.fsum(values) / len(values), quantile(values, 0.5), quantile(values, 0.99), agreeing / len(values)
        )

    @property
    def estimate(self) -> WholeEstimate | None:
        """None without `subset`."""
        if self.settings.subset is None or not self.data.sizes:
            return None
        return whole_estimate(self.accuracy, self.total.count, sum(self.data.sizes.values()))

    @property
    def cut_off(self) -> int:
        """How many answers were stopped by their limit."""
        return sum(bool(q.cut_off) for q in self.questions)

    @property
    def unanswered(self) -> int:
        """How many of the others name no choice."""
        return sum(q.prediction is None and not q.cut_off for q in self.questions)

    @property
    def missing_letters(self) -> int:
        """How many were not among a server's top tokens."""
        return sum(len(q.missing or ()) for q in self.questions if not q.filtered)

    @property
    def filtered(self) -> int:
        """How many of the unanswered were refused by a server's content filter."""
        return sum(bool(q.filtered) for q in self.questions)

    @property
    def gaps(self) -> str:
        """Those counts and the questions that were cut, in words, as far as there are any."""
        counts = {
            "with no answer, counted as wrong": self.unanswered,
            "of those refused by the server's content filter": self.filtered,
            "cut off, counted as wrong": self.cut_off,
            "letters not among the server's top tokens": self.missing_letters,
            "prompts lost part of the question itself to the length limit": self.stats.cut_questions,
        }
        return "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)

    @property
    def setup(self) -> str:
        settings = self.settings
        return f"{settings.protocol} protocol, {shots_text(settings.shots)}{', chat' if settings.chat else ''}"

    @property
    def title(self) -> str:
        limit = f", first {self.settings.limit:,} of each subject" if self.settings.limit else ""
        limit += f", a subset of {self.settings.subset:,} by seed {self.settings.seed}" if self.settings.subset else ""
        return f"{self.model.name} on {self.data.name}, {self.data.split} split{limit}: {self.setup}"

    @property
    def work(self) -> str:
        stats = self.stats
        if stats.path == "lm-eval":
            return "Read from lm-eval's logs"
        generated = f", and {stats.generated_tokens:,} generated," if stats.generated_tokens else ""
        where = "by the server's count" if stats.path == "server" else f"on the {stats.path} path"
        size, unit = (2**30, "GiB") if stats.peak_memory >= 2**30 else (2**20, "MiB")
        peak = f"; peak memory {stats.peak_memory / size:,.1f} {unit}" if stats.peak_memory else ""
        return (
            f"{stats.computed_tokens:,} tokens computed for {stats.prompt_tokens:,} of prompts{generated} in "
            f"{stats.seconds:.1f} s, {where}{', streamed' if stats.streamed else ''}{peak}"
        )

    def _grouped(self, group_of: Callable[[str], str | None]) -> dict[str, Score]:
        groups = grouped(self.subjects, group_of)
        return {group: pooled_score(self.subjects[name] for name in groups[group]) for group in sorted(groups)}


def _fingerprint_form(fingerprint: str) -> tuple[str, bool]:
    method, _, _ = fingerprint.rpartition(":")
    return method, "+" in fingerprint


def shots_text(shots: int) -> str:
    return "shots not known" if shots == UNKNOWN_SHOTS else f"{shots}-shot"


def quantile(ascending: Any, share: float) -> float:
    """Of a sorted list or array. It is interpolated as NumPy's is, and may be infinite."""
    place = share * (len(ascending) - 1)
    low, high = ascending[math.floor(place)], ascending[math.ceil(place)]
    return float(low if low == high else low + place % 1 * (high - low))


def distinct_labels(models: Sequence[ModelInfo]) -> list[str]:
    """Their names, with the quantisation or dtype where one name has several, and numbered where that is not enough."""
    labels, used = [], Counter[str]()
    for model in models:
        kinds = {other.quantisation or other.dtype for other in models if other.name == model.name}
        label = f"{model.name} ({model.quantisation or model.dtype})" if len(kinds) > 1 else model.name
        used[label] += 1
        labels.append(label if used[label] == 1 else f"{label} #{used[label]}")
    return labels


def remembered(analyse: Callable[[Record], _Item]) -> Callable[[Record], _Item]:
    """Work an analysis out once for each record."""

    @wraps(analyse)
    def recall(record: Record) -> _Item:
        if (key := f"_{analyse.__name__}") not in vars(record):
            vars(record)[key] = analyse(record)
        return vars(record)[key]

    return recall


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key | None]) -> dict[_Key, list[_Item]]:
    """The items by key, in order of first appearance. Those whose key is None are left out."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        if (group := key(item)) is not None:
            groups.setdefault(group, []).append(item)
    return groups


def by_subject(questions: Iterable[QuestionResult]) -> dict[str, list[QuestionResult]]:
    return grouped(questions, lambda question: question.subject)


def chance_of(questions: Sequence[QuestionResult]) -> float:
    return math.fsum(1 / len(question.choices) for question in questions) / len(questions)


def sample_score(correct: int, count: int) -> Score:
    """One subject's accuracy with its sample standard error."""
    accuracy = correct / count
    return Score(accuracy, math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else math.nan, count)


def whole_estimate(accuracy: float, count: int, population: int) -> WholeEstimate:
    """Wilson's interval, corrected for continuity and for the share that was seen. The strata only narrow the truth."""
    if count >= population:
        return WholeEstimate(accuracy, 0.0, (accuracy, accuracy), population)
    worth, z = count * (population - 1) / (population - count), 1.959964  # as many draws with replacement

    def bound(side: int) -> float:
        share = min(max(accuracy + side / (2 * count), 0), 1)
        spread = z * math.sqrt(share * (1 - share) / worth + z**2 / (4 * worth**2))
        return min(max((share + z**2 / (2 * worth) + side * spread) / (1 + z**2 / worth), 0), 1)

    return WholeEstimate(accuracy, math.sqrt(accuracy * (1 - accuracy) / worth), (bound(-1), bound(1)), population)


def pooled_score(scores: Iterable[Score]) -> Score:
    """Several subjects as one, with the pooled standard error that lm-eval reports for a group."""
    scores = list(scores)
    count = sum(score.count for score in scores)
    correct = sum(round(score.accuracy * score.count) for score in scores)
    spread = math.fsum((s.count - 1) * s.count * s.stderr**2 for s in scores if s.count > 1)
    freedom = count - len(scores)
    return Score(correct / count, math.sqrt(spread / freedom / count) if freedom else math.nan, count)
