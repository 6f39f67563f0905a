"""Reading and writing lm-eval's formats, against files from its own evaluator and logger."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mmlu_fast import compare
from mmlu_fast.errors import ResultError
from tests.analysis.synthetic import outcomes, question, result_of, varied

lm_eval = pytest.importorskip("lm_eval")

MMLU_TASKS = Path(lm_eval.__file__).parent / "tasks" / "mmlu"
ROWS = {"anatomy": 12, "astronomy": 9}


def document(subject, row):
    choices = [f"{subject} {row}\u2028{word}" for word in ("é", "bb", "ccc", "dddd")]
    return {
        "question": f" Made-up question {row}? ",
        "subject": subject,
        "choices": choices,
        "answer": row % 4,
    }


def run_lm_eval(folder, task, definitions):
    """Run the dummy model on lm-eval's own MMLU task definitions, with made-up rows."""
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    rows = {subject: [document(subject, row) for row in range(count)] for subject, count in ROWS.items()}
    source = "from datasets import Dataset, DatasetDict\n"
    for subject in ROWS:
        source += f"def {subject}(**_):\n    rows = Dataset.from_list({rows[subject]!a})\n"
        source += "    return DatasetDict(test=rows, dev=rows)\n"
        original = MMLU_TASKS / definitions / f"mmlu_{subject}.yaml"
        name = f"mmlu_{subject}" + ("" if definitions == "default" else f"_{definitions}")
        (folder / original.name).write_text(
            f"include: {original}\ntask: {name}\ncustom_dataset: !function made_up.{subject}"
        )
    (folder / "made_up.py").write_text(source)
    shutil.copy(MMLU_TASKS / "default" / "_mmlu_stem.yaml", folder)
    tracker = EvaluationTracker(output_path=str(folder / "out"))
    with pytest.MonkeyPatch.context() as patch:
        # These only describe the machine, and take seconds.
        patch.setattr("lm_eval.evaluator.add_env_info", lambda *_: None)
        patch.setattr("lm_eval.evaluator.add_tokenizer_info", lambda *_: None)
        output = lm_eval.simple_evaluate(
            "dummy",
            model_args="pretrained=org/dummy",
            tasks=[task],
            num_fewshot=1,
            task_manager=TaskManager(include_path=str(folder), include_defaults=False),
            evaluation_tracker=tracker,
        )
    samples = output.pop("samples")
    scores = {name: [[r[0] for r in s["filtered_resps"]] for s in rows] for name, rows in samples.items()}
    tracker.save_results_aggregated(results=output, samples=samples)
    for name, rows in samples.items():
        tracker.save_results_samples(task_name=name, samples=rows)
    return folder / "out", output, scores


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """The folder of a 1-shot run, what the evaluator returned, and each task's log-probabilities."""
    return run_lm_eval(tmp_path_factory.mktemp("lm_eval"), "mmlu_stem", "default")


@pytest.fixture
def folder(logged, tmp_path):
    return shutil.copytree(logged[0], tmp_path / "out")


@pytest.fixture
def ours(logged):
    """The same answers as a Result, grouped as the paper does."""
    questions = []
    for subject in ROWS:
        for row, logprobs in enumerate(logged[2][f"mmlu_{subject}"]):
            doc, weights = document(subject, row), [math.exp(x) for x in logprobs]
            content = {
                "text": doc["question"].strip(),
                "choices": tuple(doc["choices"]),
                "answer": doc["answer"],
            }
            questions.append(question(row, subject=subject, probs=[w / sum(weights) for w in weights], **content))
    result = result_of(questions, categories={"anatomy": "other", "astronomy": "stem"}, protocol="original")
    return replace(result, data=replace(result.data, is_mmlu=True))


def test_the_same_answers_from_both_tools_do_not_differ(logged, folder, ours):
    comparison = compare(folder, ours)
    assert (comparison.count, comparison.changed) == (21, 0)
    assert comparison.kl_divergence == pytest.approx(0, abs=1e-12)
    assert comparison.accuracy_a == pytest.approx(logged[1]["results"]["mmlu_stem"]["acc,none"])
    assert comparison.differing_settings == {
        "model": ("org/dummy", "tiny"),
        "harness": ("lm-eval (dummy)", "mmlu-fast"),
        "protocol": ("lm-eval", "original"),
        "shots": (1, 5),
        "category of anatomy": ("stem", "other"),
    }


def test_a_continuation_run_is_read_too(tmp_path, ours):
    folder, output, _ = run_lm_eval(tmp_path, "mmlu_stem_continuation", "continuation")
    comparison = compare(folder, ours)
    assert comparison.subjects["anatomy"].accuracy_a == output["results"]["mmlu_anatomy_continuation"]["acc,none"]
    assert comparison.differing_settings["protocol"] == ("continuation", "original")


def test_both_sides_are_grouped_as_the_first_is(folder, ours):
    assert {name: part.count for name, part in compare(folder, ours).categories.items()} == {"stem": 21}
    assert {name: part.count for name, part in compare(ours, folder).categories.items()} == {
        "other": 12,
        "stem": 9,
    }


def test_rows_with_other_content_are_refused(folder, ours):
    edited = replace(ours, questions=(replace(ours.questions[0], text="Another?"), *ours.questions[1:]))
    with pytest.raises(ResultError, match="row 0 of anatomy has the text 'Another"):
        compare(edited, folder)


def test_one_of_several_runs_is_chosen_by_its_results_file(folder, ours):
    (results_file,) = folder.glob("*/results_*.json")
    (results_file.parent / "samples_mmlu_anatomy_2020-01-01T00-00-00.1.jsonl").write_text("an older run")
    with pytest.raises(ResultError, match=f"holds 2 lm-eval runs.*{results_file.name}"):
        compare(folder, ours)
    assert compare(results_file, ours).count == 21


def test_other_benchmarks_are_ignored_and_the_results_file_is_optional(folder, ours):
    (results_file,) = folder.glob("*/results_*.json")
    results_file.rename(results_file.with_name(results_file.name.replace("results", "samples_piqa") + "l"))
    comparison = compare(results_file.parent, ours)
    assert comparison.count == 21 and "shots" not in comparison.differing_settings


def test_two_variants_of_a_subject_are_refused(folder):
    (file,) = folder.glob("*/samples_mmlu_anatomy*")
    shutil.copy(file, file.with_name(file.name.replace("anatomy", "anatomy_continuation")))
    with pytest.raises(ResultError, match="row 0 of anatomy twice"):
        compare(folder, folder)


def test_a_run_without_samples_says_which_flag_it_needed(folder):
    for file in folder.glob("*/samples_*"):
        file.unlink()
    with pytest.raises(ResultError, match="--log_samples"):
        compare(folder, folder)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda line: "", "cut short: it has 11 of 12"),
        (lambda line: line[:50], "line 1"),
        (lambda line: line.replace('"doc"', '"other"'), "line 1: it has no 'doc'"),
        (lambda line: json.dumps(json.loads(line) | {"filtered_resps": ["B"]}), "1 answers for 4 requests"),
        (lambda line: json.dumps(json.loads(line) | {"filtered_resps": [["nan", "False"]] * 4}), "nan"),
        (lambda line: json.dumps((s := json.loads(line)) | {"acc": 1 - s["acc"]}), "logged accuracy"),
    ],
)
def test_damaged_samples_are_refused(folder, damage, complaint):
    (file,) = folder.glob("*/samples_mmlu_anatomy*")
    first, rest = file.read_text(encoding="utf-8").split("\n", 1)
    file.write_text(f"{damage(first)}\n{rest}", encoding="utf-8")
    with pytest.raises(ResultError, match=complaint):
        compare(folder, folder)


def test_the_export_has_lm_evals_own_numbers_and_grouping(logged, ours):
    from lm_eval.utils import make_table

    theirs, exported = logged[1], ours.to_lm_eval()
    for task in ("mmlu_anatomy", "mmlu_astronomy"):
        assert exported["results"][task] == pytest.approx(theirs["results"][task])
    for metric in ("acc,none", "acc_stderr,none"):
        assert exported["groups"]["mmlu_stem_subset"][metric] == pytest.approx(theirs["groups"]["mmlu_stem"][metric])
    assert exported["n-samples"] == theirs["n-samples"]
    assert "mmlu" not in exported["results"]
    assert "- astronomy" in make_table(exported)


@pytest.mark.parametrize(
    ("protocol", "names"),
    [
        ("lm-eval", ["mmlu", "mmlu_social_sciences", "mmlu_social_sciences0"]),
        ("continuation", ["mmlu_continuation", "social sciences", "mmlu_social_sciences0_continuation"]),
    ],
)
def test_complete_groups_get_lm_evals_names(protocol, names):
    sizes = {"stem": 19, "humanities": 13, "social_sciences": 12, "other": 13}
    categories = {f"{category}{i}": category for category, size in sizes.items() for i in range(size)}
    questions = [replace(q, prediction_norm=0) for subject in categories for q in outcomes("10", subject)]
    exported = result_of(questions, categories=categories, whole=True, protocol=protocol).to_lm_eval()
    assert [exported["results"][name]["sample_len"] for name in names] == [114, 24, 2]
    assert exported["results"][names[0]]["acc_norm,none"] == 0.5
    assert names[1] in exported["group_subtasks"][names[0]]


def test_other_data_is_not_exported_as_mmlu():
    exported = varied().to_lm_eval()
    assert exported["group_subtasks"]["made_up"] == ["made_up_stem", "made_up_other", "made_up_loose"]
    assert exported["results"]["made_up_single"]["acc_stderr,none"] == "N/A"
