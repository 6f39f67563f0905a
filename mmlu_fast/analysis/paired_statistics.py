"""Statistics for two models on the same questions. `gained` and `lost` count those that one gets right."""

import math
from collections.abc import Sequence

from mmlu_fast.analysis.accuracy import SIGNIFICANCE
from mmlu_fast.errors import import_extra
from mmlu_fast.results.record import QuestionResult


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    stats = import_extra("scipy.stats", "analysis")
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def difference_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """Tango's 95% score interval for (gained - lost) / count.

    Close runs flip few answers, and there the usual normal interval is too narrow: with none, it is a point.
    """
    return -_upper_limit(lost, gained, count), _upper_limit(gained, lost, count)


def _upper_limit(gained: int, lost: int, count: int) -> float:
    if gained == count:
        return 1.0
    z = import_extra("scipy.stats", "analysis").norm.isf(SIGNIFICANCE / 2)

    def excess(difference: float) -> float:
        # The likeliest rate of losses, were this the true difference, is the root of a quadratic.
        spread = difference * (1 - difference)
        linear = (2 * count - gained + lost) * difference - gained - lost
        loss_rate = (math.sqrt(max(0.0, linear**2 + 8 * count * lost * spread)) - linear) / (4 * count)
        return count * difference - (gained - lost) - z * math.sqrt(max(0.0, count * (2 * loss_rate + spread)))

    # With no flips the estimate itself is a root, so the search starts just beyond it.
    return float(import_extra("scipy.optimize", "analysis").brentq(excess, (gained - lost) / count + 1e-9, 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values, in the order given, that bound the chance of even one false finding."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[position])
        adjusted[position] = min(1.0, highest)
    return adjusted


def kl_divergence(a: QuestionResult, b: QuestionResult) -> float | None:
    """KL(a ‖ b) among the choices, in nats; None where a run has no probabilities."""
    first, second = _choice_logprobs(a), _choice_logprobs(b)
    if first is None or second is None:
        return None
    terms = [
        math.inf if y == -math.inf else math.exp(x) * (x - y)
        for x, y in zip(first, second, strict=True)
        if x != -math.inf
    ]
    return max(0.0, sum(terms))


def _choice_logprobs(question: QuestionResult) -> list[float] | None:
    # A long choice's probability can round to 0 and make the divergence infinite; its logarithm cannot.
    if question.logprobs is not None and math.isfinite(best := max(question.logprobs)):
        total = best + math.log(sum(math.exp(x - best) for x in question.logprobs))
        return [x - total for x in question.logprobs]
    if question.probs is None:
        return None
    return [math.log(p) if p else -math.inf for p in question.probs]
