"""Several runs against one base: the table, the gates and the report."""

import json
import math
from dataclasses import replace

import lxml.html
import pytest
from markdown_it import MarkdownIt

from mmlu_fast import compare, load_result
from mmlu_fast.analysis.plots import divergence_plot
from mmlu_fast.analysis.report import save_plots, write_report
from mmlu_fast.analysis.sweep import sweep_table
from mmlu_fast.cli import main
from mmlu_fast.errors import ResultError
from tests.analysis.synthetic import HOSTILE, answering, result_of

BASE = result_of(answering("A" * 20))
BASE = replace(BASE, model=replace(BASE.model, weight_bytes=4_000_000))


def variant(picks, kl, size, quantisation, reference=BASE.model):
    questions = [replace(q, kl=kl, top_agrees=q.correct) for q in answering(picks.ljust(20, "A"))]
    model = replace(BASE.model, weight_bytes=size, quantisation=quantisation)
    return replace(result_of(questions), model=model, reference=reference)


@pytest.fixture
def runs(tmp_path):
    made = {"base": BASE, "int8": variant("", 0.001, 1_000_000, "int8"), "int4": variant("BBC", 0.2, 500_000, "int4")}
    return [str(result.save(tmp_path / "runs" / name).parent) for name, result in made.items()]


def test_one_table(runs, tmp_path, capsys):
    assert main(["compare", *runs]) == 0
    header, base, int8, int4 = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:5])
    assert header == "Weights Accuracy % Difference 95% interval Changed % KL Same top %"
    assert base == "tiny (float32) 4 MB 100.00"
    assert int8 == f"tiny (int8) 1 MB 100.00 +0.00 {compare(*runs[:2]).interval_text} 0.0 0.001 100.0"
    assert int4 == f"tiny (int4) 500 kB 85.00 -15.00 {compare(*runs[::2]).interval_text} 15.0 0.2 85.0"
    assert compare(runs[0], tmp_path / "runs").labels == ("tiny (int4)", "tiny (int8)")


def test_markdown_for_a_model_card(runs, capsys):
    def rows(*words):
        assert main(["compare", *words, "--markdown"]) == 0
        page = MarkdownIt().enable("table").render(capsys.readouterr().out)
        return [" ".join(row.text_content().split()) for row in lxml.html.fromstring(page).iter("tr")]

    assert rows(*runs)[3] == f"tiny (int4) 500 kB 85.00 -15.00 {compare(*runs[::2]).interval_text} 15.0 0.2 85.0"
    assert {"KL(a || b) over the vocabulary, nats 0.2", "sums 2 A A C lost"} < set(rows(*runs[::2], "--flips"))


def test_a_sweep_and_the_exports_show_kl(runs, tmp_path, capsys):
    int4 = load_result(runs[2])
    assert "| Mean | 0.2 |" in int4.to_markdown() and "KL" not in BASE.to_markdown()
    assert int4.to_lm_eval()["mmlu_fast"]["divergence"] == pytest.approx(vars(int4.divergence))
    assert list(int4.to_dataframe()["kl"]) == [0.2] * 20 and json.loads(int4.to_jsonl().splitlines()[0])["kl"] == 0.2
    assert main(["export", str(tmp_path / "runs")]) == 0
    header, _, *rows = (line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    assert [row[-1] for row in (header, *rows)] == ["KL, 5-shot |", "- |", "0.2 |", "0.001 |"]
    other = variant("", 0.1, 1, "int2", reference=replace(BASE.model, name="larger"))
    note = " ".join(sweep_table([int4, other]).split())
    assert note.endswith("from tiny for tiny (int4); from larger for tiny (int2).")


@pytest.mark.parametrize(
    ("flag", "failing"),
    [
        ("--fail-if-worse=15", []),
        ("--fail-if-worse=14", ["int4"]),
        ("--fail-if-may-be-worse=20", ["int4"]),
        ("--fail-if-may-be-worse=1", ["int8", "int4"]),  # twenty questions cannot show that even int8 is safe
        ("--fail-if-changed=15", []),
        ("--fail-if-changed=0", ["int4"]),
        ("--fail-if-kl=0.2", []),
        ("--fail-if-kl=0.01", ["int4"]),
    ],
)
def test_gates(runs, capsys, flag, failing):
    assert main(["compare", *runs, flag, "--json"]) == bool(failing)
    printed = capsys.readouterr()
    assert [line.split()[2].strip("()") for line in printed.err.splitlines()] == failing
    assert [run["divergence"]["mean"] for run in json.loads(printed.out)["runs"]] == pytest.approx([0.001, 0.2])


def test_a_kl_from_another_model_passes_no_gate():
    other = variant("", 0.0, 1, "int8", replace(BASE.model, name="another"))
    assert "is from another, not from the base" in " ".join(str(compare(BASE, [other])).split())
    for run, message in ((other, "its KL from another"), (BASE, "no KL over the vocabulary")):
        with pytest.raises(ResultError, match=message):
            compare(BASE, run).failures(kl=1)
    trained, earlier = (replace(BASE.model, fingerprint=mark) for mark in ("after", "before"))
    assert not compare(replace(BASE, model=trained), variant("", 0.0, 1, None, earlier)).reference_is_a


def test_without_a_reference_kl_is_among_the_choices():
    table = compare(BASE, result_of(answering("B" * 20)), BASE).table()
    assert table.header[-1] == "KL among choices" and table.rows[1][-1] == f"{0.6 * math.log(7):.3g}"


def test_the_run_on_other_questions_is_named():
    with pytest.raises(ResultError, match=r"against short \(b\): the runs are on different questions"):
        compare(BASE, BASE, result_of(answering("A"), name="short"))


def test_an_infinite_kl_is_stored(tmp_path):
    result = variant("", math.inf, 1, "masked")
    assert load_result(result.save(tmp_path)) == result and result.divergence.p99 == math.inf
    assert json.loads(json.dumps(compare(BASE, result).to_dict(), allow_nan=False))["divergence"]["mean"] == "inf"


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [('"kl": 0.2', '"kl": -0.2', r"questions\[0\].kl"), ('"kl": 0.2', '"kl": 0.9', "summary.divergence.mean")],
)
def test_a_changed_kl_is_found(runs, tmp_path, old, new, place):
    path = tmp_path / "runs" / "int4" / "result.json"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ResultError, match=place):
        load_result(path)


def test_the_report_has_the_table_and_the_plot(runs, tmp_path):
    variants = compare(*runs)
    assert variants.table().html() in write_report(runs[::-1], tmp_path / "report.html").read_text()
    assert "divergence.svg" in [path.name for path in save_plots(runs, tmp_path / "plots", "svg")]
    points = [line.get_xydata()[0].tolist() for line in divergence_plot(variants).axes[0].lines[:2]]
    assert points == [pytest.approx([1, 0.001]), pytest.approx([0.5, 0.2])]


def test_names_stay_text(tmp_path):
    run = variant("B", 0.1, 1, HOSTILE, replace(BASE.model, name=HOSTILE))
    run = replace(run, model=run.model.called(HOSTILE))
    assert "<script>alert" not in write_report([BASE, run], tmp_path / "report.html").read_text()
    assert "\x1b" not in str(compare(BASE, [run])) + str(compare(BASE, run)) + str(run)
