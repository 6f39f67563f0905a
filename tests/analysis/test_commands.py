import json
import subprocess
import sys
from pathlib import Path

import pytest

from mmlu_fast import load_result
from mmlu_fast.cli import main
from tests.analysis.synthetic import answering, hostile, result_of, varied, without


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command beside two saved runs, `b` 20 points the worse; return status, output and errors."""
    monkeypatch.chdir(tmp_path)
    result_of(answering("AAAAA")).save("runs/a")
    result_of(answering("AAAAB"), shots=0).save("runs/b")

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("runs/a runs/b", 0),
        ("runs/a runs/b --fail-if-worse 0", 1),
        ("runs/a runs/b --fail-if-worse 19.9 --json", 1),
        ("runs/a runs/b --fail-if-worse 20", 0),
        ("runs/b runs/a --fail-if-worse 0", 0),
        ("runs/a runs/b --fail-if-worse nan", 2),
        ("runs/a runs/b --fail-if-worse -1", 2),
        ("runs/a absent --fail-if-worse 1", 2),
    ],
)
def test_the_exit_status_of_compare(run, words, status):
    assert run(f"compare {words}")[0] == status


def test_compare_prints_json_or_lists_the_flips(run):
    _, output, errors = run("compare runs/a runs/b --json --fail-if-worse 1")
    assert json.loads(output)["difference"] == -0.2
    assert "20 points worse" in errors
    assert "sums 4 A A B lost" in " ".join(run("compare runs/a runs/b --flips")[1].split())


def test_show_prints_the_analysis(run):
    text = " ".join(run("show runs/b")[1].split())
    assert "all 5 80.0 28.4 to 99.5 25.0 0.031 above" in text
    assert "50.0% of the probability falls outside the letters" in text
    assert json.loads(run("show runs/b --json")[1])["calibration"]["ece"] == pytest.approx(0.1)


@pytest.mark.parametrize("result", [hostile(), without(varied(), "probs", "logprobs")], ids=["markup", "bare"])
def test_unusual_runs_are_shown_as_plain_text(run, result):
    result.save("odd")
    for command in ("show odd", "show odd --json", "export odd", "compare odd odd --flips"):
        status, output, _ = run(command)
        assert status == 0 and output.replace("\n", "").isprintable()


def test_export_takes_its_format_from_the_flag_or_the_suffix(run):
    result = load_result("runs/b")
    assert run("export runs/b")[1] == result.to_markdown()
    assert run("export runs/b --format csv")[1] == result.to_csv()
    run("export runs/b -o out/rows.jsonl")
    assert Path("out/rows.jsonl").read_text() == result.to_jsonl()
    run("export runs/b -o results.json --format lm-eval")
    assert json.loads(Path("results.json").read_text()) == result.to_lm_eval()


def test_csv_on_a_terminal_is_escaped(run, monkeypatch):
    hostile().save("odd")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\\x1b[31m" in run("export odd --format csv")[1]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("export runs/a -o rows.xyz", "Add --format"),
        ("export runs/a -o runs/a/result.json --format lm-eval", "would replace a saved run"),
        ("report runs -o runs", "is a folder"),
        ("report runs --mistakes -1", "0 or more"),
        ("report runs --plot-format svg", "needs --plots"),
        ("report runs absent", "no result at absent"),
    ],
)
def test_a_mistaken_command_says_what_to_do(run, command, complaint):
    status, _, errors = run(command)
    assert status == 2 and complaint in errors
    assert not Path("report.html").exists()


def test_report_takes_a_folder_of_runs_and_warns_of_unfinished_ones(run):
    Path("runs/c").mkdir()
    Path("runs/c/journal.jsonl").touch()
    status, output, errors = run("report runs runs/a --plots plots --plot-format svg")
    assert status == 0 and "c is unfinished" in errors
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<h1>2 runs</h1>" in page and page.count("<img") == 7
    assert sorted(map(Path, output.split()[1:])) == sorted(Path("plots").iterdir())
    assert {"shots.svg", "1-tiny-0-shot-subjects.svg"} < {path.name for path in Path("plots").iterdir()}
    assert "Run the same command again" in run("report runs/c")[2]


def test_a_report_and_a_comparison_import_no_torch(tmp_path):
    varied().save(tmp_path)
    program = """
import sys
from mmlu_fast.cli import main
assert main(["report", ".", "--plots", "."]) == main(["compare", ".", "."]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", f"import os, mmlu_fast; os.chdir({str(tmp_path)!r})" + program], check=True)
    assert (tmp_path / "subjects.png").read_bytes().startswith(b"\x89PNG")


def test_a_gate_does_not_pass_over_an_unfinished_run(run):
    assert run("compare runs/a runs --fail-if-worse 100")[0] == 0
    Path("runs/c").mkdir()
    Path("runs/c/journal.jsonl").touch()
    status, _, errors = run("compare runs/a runs --fail-if-worse 100")
    assert status == 2 and "c is unfinished" in errors
