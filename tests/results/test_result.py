import math
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.analysis.synthetic import HOSTILE, hostile, outcomes, question, result_of, varied, without


@pytest.fixture
def result():
    questions = outcomes("1110", "sums") + outcomes("10", "shapes") + outcomes("0", "loose")
    return result_of(questions, categories={"sums": "stem", "shapes": "stem"})


def test_accuracy_is_over_questions_and_macro_accuracy_over_subjects(result):
    assert result.accuracy == 4 / 7
    assert result.macro_accuracy == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert {name: (score.accuracy, score.count) for name, score in result.categories.items()} == {"stem": (4 / 6, 6)}


def test_standard_errors_are_pooled_over_subjects(result):
    assert result.subjects["sums"].stderr == pytest.approx(statistics.stdev([1, 1, 1, 0]) / 2)
    assert math.isnan(result.subjects["loose"].stderr)
    # The squared deviations within subjects are 3/4, 1/2 and 0, on 7 - 3 degrees of freedom.
    assert result.stderr == pytest.approx(math.sqrt(1.25 / 4 / 7))


def test_the_printed_table_has_the_scores_and_how_they_were_obtained(result):
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert lines[0] == "tiny on made-up, test split: lm-eval protocol, 5-shot"
    rows = {"sums 4 75.00 25.00 25.00", "loose 1 0.00 - 25.00", "all 7 57.14 21.13 25.00", "mean over subjects 41.67"}
    assert rows < set(lines)
    assert lines[-1].endswith("on the tree path; peak memory 1.0 MiB")
    assert "rotation" not in str(result)
    assert "first 4 of each subject" in str(replace(result, settings=replace(result.settings, limit=4)))


def test_chance_follows_each_questions_number_of_choices(result):
    *others, loose = result.questions
    result = replace(result, questions=(*others, replace(loose, choices=("yes", "no"))))
    assert result.chance == pytest.approx((6 / 4 + 1 / 2) / 7)
    chances = {line.split()[0]: line.split()[-1] for line in str(result).splitlines() if line}
    assert (chances["loose"], chances["stem"], chances["all"]) == ("50.00", "25.00", "28.57")


def test_rotations_and_normalised_accuracy_are_printed():
    result = result_of(
        [
            question(0, rotations=(0, 0, 0, 0), prediction_norm=1),
            question(1, rotations=(0, 1, 0, 2), prediction_norm=0),
        ]
    )
    text = " ".join(str(result).split())
    assert "all, length-normalised 50.00 mean over rotations 75.00 right under every rotation 50.00" in text
    assert "survives 66.67% of rotations, and all of them in 50.00% of questions" in text


def test_users_text_stays_text_in_a_terminal_and_a_notebook():
    result = hostile()
    assert "\x1b" not in str(result) and "\\x1b[31m" in str(result)
    page = result._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "\x1b" not in page
    assert "mathjax_ignore" in page and result.model.name == HOSTILE


def test_the_notebook_shows_calibration_only_where_there_are_probabilities():
    assert "Brier" in varied()._repr_html_()
    page = without(varied(), "probs", "logprobs")._repr_html_()
    assert "Brier" not in page and "<td>birds</td>" in page


def test_everyday_use_needs_neither_the_analysis_extra_nor_torch(tmp_path):
    varied().save(tmp_path)
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "pandas", "matplotlib", "jinja2"]))
import mmlu_fast
from mmlu_fast.analysis.sweep import sweep_table
result = mmlu_fast.load_result(sys.argv[1])
print(result, result._repr_html_(), result.calibration.ece, sweep_table([result]))
result.save(sys.argv[1]), result.to_csv(), result.to_jsonl(), result.to_markdown(), result.to_lm_eval()
for needs_extra in (result.to_dataframe, result.plot, lambda: mmlu_fast.compare(result, result)):
    try:
        needs_extra()
    except mmlu_fast.MMLUFastError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count('pip install -e ".[analysis]"') == 3
