import itertools
import math

import pytest

from mmlu_fast.analysis.accuracy import estimate
from tests.analysis.synthetic import outcomes, question, result_of


def at_least(right, count, rate):
    return sum(math.comb(count, k) * rate**k * (1 - rate) ** (count - k) for k in range(right, count + 1))


def test_each_end_of_the_interval_leaves_two_and_a_half_per_cent():
    low, high = estimate(outcomes("1" * 7 + "0" * 13)).interval
    assert at_least(7, 20, low) == pytest.approx(0.025)
    assert 1 - at_least(8, 20, high) == pytest.approx(0.025)


def test_one_question_has_a_wide_interval():
    single = estimate(outcomes("1"))
    assert (single.interval, single.versus_chance) == (pytest.approx((0.025, 1)), "near")


def test_the_verdict_agrees_with_the_interval():
    verdicts = set()
    for right in range(41):
        score = estimate(outcomes("1" * right + "0" * (40 - right)))
        low, high = score.interval
        assert score.versus_chance == ("above" if low > 0.25 else "below" if high < 0.25 else "near")
        verdicts.add(score.versus_chance)
    assert len(verdicts) == 3


def test_chance_follows_each_rows_number_of_choices():
    widths, answers = [2, 2, 3, 10, 26], [0, 1, 0, 0, 0]
    score = estimate([question(probs=[1.0] + [0.0] * (n - 1), answer=a) for n, a in zip(widths, answers, strict=True)])
    guesses = list(itertools.product(*map(range, widths)))
    assert score.chance == pytest.approx(sum(guess.count(0) for guess in guesses) / len(guesses) / 5)
    assert score.p_value == pytest.approx(2 * sum(guess.count(0) >= 4 for guess in guesses) / len(guesses))


def test_the_breakdown_groups_subjects_and_lists_those_near_chance():
    questions = outcomes("1" * 12, "sums") + outcomes("1000", "shapes") + outcomes("0", "loose")
    breakdown = result_of(questions, categories={"sums": "stem", "shapes": "stem"}).breakdown
    assert breakdown.near_chance == ["shapes", "loose"]
    assert breakdown.total.count == 17
    assert breakdown.categories == {"stem": estimate(questions[:16])}
    assert breakdown.subcategories == {"part of stem": estimate(questions[:16])}
