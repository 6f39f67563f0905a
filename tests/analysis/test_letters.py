from dataclasses import astuple

import pytest

from tests.analysis.synthetic import question, result_of, without

QUESTIONS = [
    question(0, probs=(0.6, 0.4), answer=0, mass=1.0),
    question(1, probs=(0.8, 0.2), answer=1, mass=0.5),
    question(2, probs=(0.5, 0.2, 0.3), answer=1, mass=0.2),
    question(3, probs=(0.1, 0.9, 0.0), answer=1, mass=0.7),
]


def test_letter_bias_in_a_case_worked_out_on_paper():
    bias = result_of(QUESTIONS).letter_bias
    assert astuple(bias.letters["A"]) == pytest.approx((0.75, 0.25, 1, 0.5))
    assert astuple(bias.letters["B"]) == pytest.approx((0.25, 0.75, 1 / 3, 0.425))
    assert astuple(bias.letters["C"]) == pytest.approx((0, 0, None, 0.075))
    assert bias.letters["A"].bias == 0.5
    assert bias.outside == pytest.approx((0 + 0.5 + 0.8 + 0.3) / 4)


def test_probability_outside_the_letters_needs_letters_and_logprobs():
    assert result_of(QUESTIONS, protocol="continuation").letter_bias.outside is None
    bare = without(result_of(QUESTIONS), "probs", "logprobs").letter_bias
    assert (bare.outside, bare.letters["A"].probability, bare.letters["A"].picked) == (None, None, 0.75)


def test_a_model_that_always_says_b_never_keeps_its_answer():
    robustness = result_of([question(probs=(0, 1, 0, 0), rotations=(1, 2, 3, 0))]).robustness
    assert (robustness.survival, robustness.consistent, robustness.accuracy) == (0, 0, 0.25)
    assert robustness.picked == {"A": 0, "B": 1, "C": 0, "D": 0}


def test_questions_weigh_the_same_whatever_their_number_of_rotations():
    robustness = result_of(
        [
            question(0, probs=(1, 0), answer=0, rotations=(0, 0)),
            question(1, probs=(1, 0), answer=1, rotations=(0, 0)),
            question(2, answer=3, rotations=(0, 3, 0, 3)),
        ]
    ).robustness
    assert astuple(robustness)[:4] == pytest.approx(((1 + 1 + 1 / 3) / 3, 2 / 3, 0.5, 1 / 3))
    assert result_of(QUESTIONS).robustness is None
