"""Does the model know when it is wrong? Confidence is the probability, among the choices, of its pick."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mmlu_fast.results.record import QuestionResult, Record, by_subject, remembered

ECE_BINS = 10
RMS_BIN_SIZE = 100


class _Forecast(NamedTuple):
    confidence: float
    correct: bool
    squared_error: float  # summed over the choices


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    count: int

    @property
    def gap(self) -> float:
        """Positive where the model is overconfident."""
        return self.confidence - self.accuracy


@dataclass(frozen=True)
class Calibration(Bin):
    ece: float
    rms: float
    brier: float
    bins: tuple[Bin, ...] = field(repr=False)  # the reliability diagram: ECE's bins that hold a question
    subjects: dict[str, "Calibration"] = field(default_factory=dict, repr=False)  # empty within a subject

    @property
    def correlation(self) -> float | None:
        """Pearson's r between the subjects' confidences and accuracies; None where it says nothing."""
        confidences = [subject.confidence for subject in self.subjects.values()]
        accuracies = [subject.accuracy for subject in self.subjects.values()]
        # Two points always lie on a line, and a spread that is only rounding would give an arbitrary r.
        if len(self.subjects) < 3 or any(max(x) - min(x) < 1e-9 for x in (confidences, accuracies)):
            return None
        return statistics.correlation(confidences, accuracies)

    @property
    def largest_gap(self) -> tuple[str, float] | None:
        """The subject whose confidence is furthest from its accuracy, with its signed gap."""
        gaps = [(name, subject.gap) for name, subject in self.subjects.items()]
        return max(gaps, key=lambda entry: abs(entry[1]), default=None)


@remembered
def calibration_of(result: Record) -> Calibration | None:
    """None where the protocol gives no probabilities."""
    questions = result.questions
    if any(question.probs is None for question in questions):
        return None
    subjects = {name: _measure(members) for name, members in by_subject(questions).items()}
    return replace(_measure(questions), subjects=subjects)


def _measure(questions: Sequence[QuestionResult]) -> Calibration:
    # The key leaves ties in the questions' order: sorting them by outcome would invent a gap.
    forecasts = sorted(map(_forecast, questions), key=lambda forecast: forecast.confidence)
    count = len(forecasts)

    by_width: dict[int, list[_Forecast]] = {}
    for forecast in forecasts:
        by_width.setdefault(min(math.ceil(forecast.confidence * ECE_BINS), ECE_BINS), []).append(forecast)
    bins = tuple(map(_bin, by_width.values()))

    parts = max(1, round(count / RMS_BIN_SIZE))
    by_size = [_bin(forecasts[i * count // parts : (i + 1) * count // parts]) for i in range(parts)]

    whole = _bin(forecasts)
    return Calibration(
        confidence=whole.confidence,
        accuracy=whole.accuracy,
        count=count,
        ece=math.fsum(part.count * abs(part.gap) for part in bins) / count,
        rms=math.sqrt(math.fsum(part.count * part.gap**2 for part in by_size) / count),
        brier=statistics.fmean(forecast.squared_error for forecast in forecasts),
        bins=bins,
    )


def _forecast(question: QuestionResult) -> _Forecast:
    assert question.probs is not None
    error = sum((p - (choice == question.answer)) ** 2 for choice, p in enumerate(question.probs))
    return _Forecast(question.confidence or max(question.probs), question.correct, error)


def _bin(forecasts: Sequence[_Forecast]) -> Bin:
    confidence = statistics.fmean(forecast.confidence for forecast in forecasts)
    return Bin(confidence, sum(forecast.correct for forecast in forecasts) / len(forecasts), len(forecasts))
