from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest

from mmlu_fast.analysis.plots import render, sweep_figures
from mmlu_fast.analysis.sweep import sweeps_of
from mmlu_fast.errors import ResultError, UsageError
from tests.analysis.synthetic import answering, outcomes, question, result_of, varied, without


def texts(figure):
    return ["".join(node.itertext()) for node in ElementTree.fromstring(render(figure, "svg")).findall(".//{*}text")]


def test_the_subject_chart_is_sorted_with_each_subjects_own_chance():
    binary = [question(i, subject="yes_no", probs=(1, 0), answer=i % 2) for i in range(2)]
    result = result_of(outcomes("1" * 9, "best") + outcomes("1000", "worst") + binary)
    (axes,) = result.plot().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["worst", "yes no", "best"]
    assert [(bar.get_width(), bar.get_alpha() < 1) for bar in axes.patches] == [
        (25, True),
        (50, True),
        (100, False),
    ]
    (chance,) = axes.lines
    assert list(chance.get_xdata()[::2]) == [25, 50, 25]

    (axes,) = replace(result, data=replace(result.data, is_mmlu=True)).plot().axes
    assert axes.lines[1].get_xdata()[0] == pytest.approx(89.8)


def test_calibration_plots_put_confidence_across_and_accuracy_up():
    result = result_of(outcomes("1000"))
    assert result.plot("confidence").axes[0].collections[0].get_offsets().tolist() == [[70, 25]]
    assert result.plot("reliability").axes[0].lines[1].get_xydata().tolist() == [[70, 25]]


def test_sweep_curves_follow_shots_and_size():
    (sweep,) = sweeps_of(
        [
            result_of(answering("AAAA"), name="large", parameters=10**9),
            result_of(answering("AABB"), name="small", parameters=10**6),
            result_of(answering("ABBB"), name="small", parameters=10**6, shots=0),
        ]
    )
    curves = {
        kind: [series[0].get_xydata().tolist() for series in figure.axes[0].containers]
        for kind, figure in sweep_figures(sweep).items()
    }
    assert curves["shots"] == [[[0, 25], [5, 50]], [[5, 100]]]
    assert curves["scale"] == [[[10**6, 25]], [[10**6, 50], [10**9, 100]]]


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_whatever_their_matplotlib_settings():
    names = [r"$\frac{a$", r"$x$ \$", "<script>", "数学"]
    questions = [question(subject=name) for name in [*names, "\x1b[0m"]]
    with matplotlib.rc_context({"text.usetex": True, "text.parse_math": False}):
        assert {*names, r"\x1b[0m"} < set(texts(result_of(questions).plot()))
    (sweep,) = sweeps_of([varied(name="_$a$", shots=shots) for shots in (0, 1)])
    assert " _$a$" in texts(sweep_figures(sweep)["shots"])


def test_a_plot_that_cannot_be_made_says_why():
    with pytest.raises(UsageError, match="subjects, confidence, reliability"):
        varied().plot("pie")
    with pytest.raises(ResultError, match="no probabilities"):
        without(varied(), "probs").plot("reliability")
