import math

import numpy as np
import pytest

from tests.analysis.synthetic import question, result_of, varied, without


def forecasts(subject, confidence, right, count):
    probs = (confidence, 1 - confidence)
    return [question(i, subject=subject, probs=probs, answer=int(i >= right)) for i in range(count)]


def test_a_case_worked_out_on_paper():
    calibration = result_of(
        [
            question(0, probs=(0.95, 0.05), answer=0),  # squared error 0.005
            question(1, probs=(1.0, 0.0), answer=1),  # 2
            question(2, probs=(0.25, 0.5, 0.25), answer=1),  # 0.375
            question(3, probs=(0.55, 0.45), answer=1),  # 0.605
        ]
    ).calibration
    assert calibration.confidence == pytest.approx(0.75)
    assert calibration.brier == pytest.approx(2.985 / 4)
    # 0.5 closes its bin, so the bins are {0.5}, {0.55} and {0.95, 1}.
    assert [(part.count, part.accuracy) for part in calibration.bins] == [(1, 1), (1, 0), (2, 0.5)]
    assert calibration.ece == pytest.approx((0.5 + 0.55 + 2 * 0.475) / 4)
    assert calibration.rms == pytest.approx(0.25)


def test_rms_is_the_root_of_the_mean_squared_gap_in_bins_of_a_hundred():
    assert result_of(forecasts("a", 0.9, 70, 100)).calibration.rms == pytest.approx(0.2)
    mixed = result_of(forecasts("a", 0.9, 50, 100) + forecasts("b", 0.6, 70, 100)).calibration
    assert mixed.rms == pytest.approx(math.sqrt((0.4**2 + 0.1**2) / 2))
    assert mixed.ece == pytest.approx(0.25)


def test_tied_confidences_are_not_ordered_by_outcome():
    questions = [question(i, probs=(0.5, 0.3, 0.2), answer=i % 2) for i in range(400)]
    assert result_of(questions).calibration.rms == pytest.approx(0)


def test_subjects_give_a_correlation_and_a_largest_gap():
    questions = forecasts("a", 0.6, 10, 10) + forecasts("b", 0.7, 5, 10) + forecasts("c", 0.9, 6, 10)
    calibration = result_of(questions).calibration
    assert calibration.subjects["c"].gap == pytest.approx(0.3)
    assert calibration.largest_gap == ("a", pytest.approx(-0.4))
    assert calibration.correlation == pytest.approx(np.corrcoef([0.6, 0.7, 0.9], [1, 0.5, 0.6])[0, 1])


def test_no_correlation_is_claimed_from_two_subjects_or_a_constant():
    assert result_of(forecasts("a", 0.6, 1, 3) + forecasts("b", 0.7, 2, 3)).calibration.correlation is None
    constant = [q for count in (3, 7, 11) for q in forecasts(f"s{count}", 0.7, 2, count)]
    assert result_of(constant).calibration.correlation is None


def test_calibration_needs_probabilities_but_not_logprobs():
    assert without(varied(), "logprobs").calibration == varied().calibration
    assert without(varied(), "probs").calibration is None
