import json
import math
from dataclasses import replace

import pytest

from mmlu_fast import compare
from mmlu_fast.errors import ResultError, UsageError
from tests.analysis.synthetic import answering, hostile, outcomes, question, result_of, varied, without


def test_a_case_worked_out_on_paper():
    categories = {"sums": "stem", "birds": "stem"}
    a = result_of(
        answering("AAAAAAAB", "sums") + answering("ABB", "birds") + answering("A", "loose"),
        categories=categories,
    )
    b = result_of(
        answering("BBBBBBBA", "sums") + answering("ABC", "birds") + answering("A", "loose"),
        categories=categories,
    )
    comparison = compare(a, b)
    assert (comparison.gained, comparison.lost, comparison.changed) == (1, 7, 9)
    assert (comparison.accuracy_a, comparison.accuracy_b, comparison.difference) == (9 / 12, 3 / 12, -0.5)
    assert comparison.interval[0] < -0.5 < comparison.interval[1]
    assert comparison.p_value == pytest.approx(18 / 256)
    # Each changed answer moves 0.6 between two choices, of probabilities 0.7 and 0.1.
    assert comparison.kl_divergence == pytest.approx(9 / 12 * 0.6 * math.log(7))
    assert comparison.subjects["sums"].adjusted_p_value == pytest.approx(3 * 18 / 256)
    assert comparison.subjects["birds"].p_value == 1
    assert {name: part.difference for name, part in comparison.categories.items()} == {"stem": -6 / 11}
    assert [(flip.index, flip.prediction_b) for flip in comparison.flips] == [
        *((i, 1) for i in range(7)),
        (7, 0),
    ]
    assert str(comparison).endswith("cannot be told from noise.")


def test_a_subject_is_marked_only_if_it_survives_the_correction():
    a = result_of(answering("A" * 12, "clear") + answering("A" * 6, "lucky") + answering("A", "same"))
    b = result_of(answering("B" * 12, "clear") + answering("B" * 6, "lucky") + answering("A", "same"))
    comparison = compare(a, b)
    assert comparison.subjects["lucky"].p_value < 0.05
    assert [line.split()[0] for line in str(comparison).splitlines() if line.endswith("*")] == ["clear"]
    assert str(comparison).endswith("b is worse than a.")
    assert str(compare(b, a)).endswith("b is better than a.")


def test_saved_runs_and_the_order_of_questions_change_nothing(tmp_path):
    a, b = varied(1), varied(2)
    a.save(tmp_path / "a")
    backwards = replace(b, questions=b.questions[::-1]).save(tmp_path / "b")
    assert compare(str(tmp_path / "a"), backwards) == compare(a, b)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"index": 9}, "only a has 1 of sums from row 1; only b has 1 of sums from row 9"),
        ({"subject": "birds"}, "only b has 1 of birds"),
        (
            {"text": "Made-up question 1 about pies?"},
            "row 1 of sums has the text .*sums.* in a and .*pies.* in b",
        ),
        (
            {"choices": ("choice 0", "other", "choice 2", "choice 3")},
            "choice B 'choice 1' in a and 'other' in b",
        ),
        ({"choices": ("choice 0", "choice 1")}, "4 choices in a and 2 in b"),
        ({"answer": 2}, "the right answer A in a and C in b"),
    ],
)
def test_different_questions_are_refused_by_name(changes, complaint):
    first, second = outcomes("11")
    with pytest.raises(ResultError, match=complaint):
        compare(result_of([first, second]), result_of([first, replace(second, **changes)]))


def test_outer_white_space_and_line_ends_are_no_difference():
    assert compare(result_of([question(text=" a\r\nb ")]), result_of([question(text="a\nb")])).count == 1


def test_differing_settings_are_shown():
    comparison = compare(varied(shots=0), varied(name="tuned", chat=True))
    assert comparison.differing_settings == {
        "model": ("tiny", "tuned"),
        "shots": (0, 5),
        "chat": (False, True),
    }
    assert "shots 0 5" in " ".join(str(comparison).split())
    other_shots = replace(varied(), data=replace(varied().data, fingerprint="1" * 64))
    assert list(compare(varied(), other_shots).differing_settings) == ["fingerprint of questions and shots"]


def test_a_drop_of_exactly_the_allowance_passes():
    comparison = compare(result_of(answering("A" * 100)), result_of(answering("A" * 93 + "B" * 7)))
    assert comparison.is_worse(6.99) and not comparison.is_worse(7)
    with pytest.raises(UsageError, match="0 or more"):
        comparison.is_worse(math.nan)


def test_missing_and_infinite_divergences_can_be_printed_and_serialised():
    assert compare(varied(), without(varied(), "probs", "logprobs")).to_dict()["kl_divergence"] is None
    infinite = compare(result_of([question(probs=(0.5, 0.5))]), result_of([question(probs=(1, 0))]))
    assert json.loads(json.dumps(infinite.to_dict(), allow_nan=False))["subjects"]["sums"]["kl_divergence"] == "inf"
    assert " inf" in str(infinite)


def test_users_text_stays_text():
    comparison = compare(hostile(), replace(hostile(), model=varied().model))
    assert "\x1b" not in str(comparison)
    assert "<script>" not in comparison._repr_html_() and "&lt;script&gt;" in comparison._repr_html_()
