"""Accuracy with exact intervals, and whether it can be told from guessing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mmlu_fast.errors import import_extra
from mmlu_fast.results.record import QuestionResult, Record, by_subject, chance_of, grouped, remembered

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    interval: tuple[float, float]  # 95%, Clopper-Pearson
    count: int
    chance: float  # the mean of 1 / choices
    p_value: float  # two-sided, against a uniform guess at every question

    @property
    def versus_chance(self) -> str:
        """One of "above", "below" and "near", which means that it cannot be told from chance."""
        if self.p_value >= SIGNIFICANCE:
            return "near"
        return "above" if self.accuracy > self.chance else "below"


@dataclass(frozen=True)
class Breakdown:
    total: Estimate
    categories: dict[str, Estimate]
    subcategories: dict[str, Estimate]
    subjects: dict[str, Estimate]

    @property
    def near_chance(self) -> list[str]:
        return [name for name, subject in self.subjects.items() if subject.versus_chance == "near"]


@remembered
def breakdown_of(result: Record) -> Breakdown:
    def estimates(group_of: Callable[[str], str | None]) -> dict[str, Estimate]:
        groups = grouped(result.questions, lambda question: group_of(question.subject))
        return {name: estimate(groups[name]) for name in sorted(groups)}

    return Breakdown(
        total=estimate(result.questions),
        categories=estimates(result.data.categories.get),
        subcategories=estimates(result.data.subcategories.get),
        subjects={name: estimate(members) for name, members in by_subject(result.questions).items()},
    )


def estimate(questions: Sequence[QuestionResult]) -> Estimate:
    stats = import_extra("scipy.stats", "analysis")
    count, correct = len(questions), sum(question.correct for question in questions)
    low, high = stats.binomtest(correct, count).proportion_ci(1 - SIGNIFICANCE, method="exact")

    # A guesser's number of right answers is a sum of binomials, one for each number of choices.
    widths = Counter(len(question.choices) for question in questions)
    guesser = np.ones(1)
    for width, rows in widths.items():
        guesser = np.convolve(guesser, stats.binom.pmf(np.arange(rows + 1), rows, 1 / width))
    # Doubling the smaller tail is the test that the Clopper-Pearson interval inverts, so the two agree.
    tail = min(guesser[: correct + 1].sum(), guesser[correct:].sum())

    return Estimate(
        accuracy=correct / count,
        interval=(float(low), float(high)),
        count=count,
        chance=chance_of(questions),
        p_value=min(1.0, 2 * float(tail)),
    )
