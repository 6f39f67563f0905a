import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import xlogy

from mmlu_fast.analysis.paired_statistics import difference_interval, holm, kl_divergence, mcnemar
from tests.analysis.synthetic import question

Z = 1.959963984540054


@pytest.mark.parametrize(
    ("gained", "lost", "expected"), [(1, 7, 2 * (1 + 8) / 256), (6, 0, 2 / 64), (4, 4, 1), (0, 0, 1)]
)
def test_mcnemar_counts_coin_tosses(gained, lost, expected):
    assert mcnemar(gained, lost) == pytest.approx(expected)


@pytest.mark.parametrize(("gained", "lost", "count"), [(1, 7, 21), (150, 86, 1600), (3, 0, 10)])
def test_the_score_statistic_is_critical_at_each_end_of_the_interval(gained, lost, count):
    for end, sign in zip(difference_interval(gained, lost, count), (1, -1), strict=True):
        # Find the likeliest rate of losses by search, and not by the closed form under test.
        rates = np.linspace(max(0, -end), (1 - end) / 2, 100_001)[1:-1]
        likelihood = xlogy(gained, rates + end) + xlogy(lost, rates) + xlogy(count - gained - lost, 1 - 2 * rates - end)
        variance = 2 * rates[likelihood.argmax()] + end - end**2
        assert (gained - lost - count * end) / math.sqrt(count * variance) == pytest.approx(sign * Z, rel=1e-3)


def test_no_flips_still_leave_doubt():
    assert difference_interval(0, 0, 50) == pytest.approx((-(Z**2) / (50 + Z**2), Z**2 / (50 + Z**2)))


@settings(max_examples=60)
@given(st.tuples(*[st.integers(0, 3) | st.integers(0, 20_000)] * 3).filter(any))
def test_the_interval_holds_the_estimate_and_stays_in_range(counts):
    gained, lost, _ = counts
    low, high = difference_interval(gained, lost, sum(counts))
    assert -1 <= low <= (gained - lost) / sum(counts) <= high <= 1 and low < high


def test_holm_steps_down_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])


def test_divergence_runs_from_a_to_b_among_the_choices():
    a, b = question(probs=(0.5, 0.5, 0), mass=0.1), question(probs=(0.25, 0.5, 0.25), mass=0.9)
    assert kl_divergence(a, b) == pytest.approx(0.5 * math.log(2))
    assert kl_divergence(replace(a, logprobs=None), b) == pytest.approx(0.5 * math.log(2))
    assert kl_divergence(b, a) == math.inf
    assert kl_divergence(a, replace(b, probs=None, logprobs=None)) is None


def test_a_probability_that_rounded_to_zero_leaves_the_divergence_finite():
    sure = question(probs=(1.0, 0.0), logprobs=(-900.0, -1900.0))
    assert kl_divergence(question(probs=(0.5, 0.5)), sure) == pytest.approx(500 - math.log(2))
