"""lm-eval's logs of generative tasks and of other multiple-choice tasks. The rows are model-written."""

import json

import pytest

from mmlu_fast import compare
from mmlu_fast.analysis.runs import load_run
from mmlu_fast.cli import main
from mmlu_fast.errors import ResultError
from tests.analysis.synthetic import question, result_of


def log(folder, task, samples):
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"doc_id": number} | sample) + "\n" for number, sample in enumerate(samples))
    (folder / f"samples_{task}_2026-01-02T03-04-05.000006.jsonl").write_text("".join(lines))
    return folder


def scored(doc, target, pairs, scores, **metrics):
    arguments = {f"gen_args_{i}": {"arg_0": pair[0], "arg_1": pair[1]} for i, pair in enumerate(pairs)}
    return {
        "doc": doc,
        "target": target,
        "arguments": arguments,
        "filtered_resps": [[str(x), "False"] for x in scores],
    } | metrics


def written(doc, target, filtered, right, **more):
    arguments = {"gen_args_0": {"arg_0": "Question: ...", "arg_1": {"until": ["."]}}}
    responses = {"resps": [[f"So the answer is {filtered}"]], "filtered_resps": [filtered]}
    return {"doc": doc, "target": target, "arguments": arguments, **responses, "exact_match": right} | more


ARC = {"question": "What do bees make?", "choices": {"text": ["milk", "honey"], "label": ["A", "B"]}}
HELLASWAG = {"ctx": "A bee lands. It", "endings": ["swims", "drinks"]}


@pytest.mark.parametrize(
    ("doc", "target", "pairs", "choices"),
    [
        (ARC, "1", [("Q", " milk"), ("Q", " honey")], ("milk", "honey")),
        (HELLASWAG, "1", [("Q", " swims"), ("Q", " drinks")], ("swims", "drinks")),
        ({"passage": "Bees."}, "yes", [("Q", " no"), ("Q", " yes")], ("no", "yes")),
        ({"sentence": "_ hums."}, "hums.", [("A cow", " hums."), ("A bee", " hums.")], ("A cow", "A bee")),
    ],
)
def test_any_multiple_choice_task(tmp_path, doc, target, pairs, choices):
    a = log(tmp_path / "a", "bees", [scored(doc, target, pairs, [-2, -1], acc=1.0)])
    b = log(tmp_path / "b", "bees", [scored(doc, target, pairs, [-1, -2], acc=0.0)])
    assert (compare(a, b).accuracy_a, compare(a, b).accuracy_b) == (1, 0)
    assert (load_run(a).questions[0].choices, load_run(a).questions[0].answer) == (choices, 1)


def pro(number):
    return {
        "question": f"Made up {number}?",
        "options": [" one", "two", "three", "N/A"],
        "category": "computer science",
    }


def test_generated_mmlu_pro_pairs_with_ours_and_keeps_lm_evals_verdicts(tmp_path, capsys):
    replies = [("B", 1.0), ("C", 0.0), ("[invalid]", 0.0), ("b", 0.0)]
    folder = log(tmp_path, "mmlu_pro_computer_science", [written(pro(i), "B", *x) for i, x in enumerate(replies)])
    assert [q.prediction for q in load_run(folder).questions] == [1, 2, None, None]
    content = {"subject": "computer science", "choices": ("one", "two", "three"), "answer": 1, "probs": [0.1, 0.8, 0.1]}
    ours = result_of([question(i, text=f"Made up {i}?", **content) for i in range(4)])
    assert (compare(folder, ours).accuracy_a, compare(folder, ours).gained) == (0.25, 3)
    assert main(["show", str(folder)]) == main(["report", str(folder), "-o", str(tmp_path / "r.html")]) == 0
    assert "2 with no answer" in capsys.readouterr().out and "Made up 1?" in (tmp_path / "r.html").read_text()


def test_llamas_form_and_several_filters(tmp_path):
    doc = {"question": "Made up?", "choices": list("wxyz"), "subject": "anatomy"}
    rows = [written(doc, "D.", "D", 1.0, filter="strict"), written(doc, "D.", "A", 0.0, filter="loose", doc_id=0)]
    with pytest.warns(UserWarning, match="filters strict, loose; the first is used"):
        run = load_run(log(tmp_path, "mmlu_llama_anatomy", rows))
    assert [(q.subject, q.answer, q.correct) for q in run.questions] == [("anatomy", 3, True)]


def test_a_task_with_no_choices_is_named(tmp_path):
    log(tmp_path, "sums", [written({"question": "1 + 1?"}, "2", "2", 1.0)])
    with pytest.raises(ResultError, match=r"no multiple-choice task.*free text"):
        load_run(tmp_path)
    log(tmp_path, "bees", [scored(ARC, "1", [("Q", " milk"), ("Q", " honey")], [-2, -1])])
    with pytest.warns(UserWarning, match="samples_sums.* is left out"):
        assert list(load_run(tmp_path).subjects) == ["bees"]


@pytest.mark.parametrize("metric", ["acc", "acc_norm"])
def test_a_target_that_is_a_numeric_choices_text(tmp_path, metric):
    pairs = [("Q", f" {text}") for text in "3210"]
    rows = [scored({}, target, pairs, [-1, -2, -3, -4], **{metric: float(target == "3")}) for target in "13"]
    assert [q.answer for q in load_run(log(tmp_path, "sums", rows)).questions] == [2, 0]


def test_targets_in_lists(tmp_path):
    pairs = [("Q", " milk"), ("Q", " honey")]
    log(tmp_path, "one", [scored(ARC, "[1]", pairs, [-2, -1], acc=1.0)])
    log(tmp_path, "many", [scored(ARC, target, pairs, [-2, -1], acc=1.0) for target in ("[1]", "[0, 1]")])
    with pytest.warns(UserWarning, match="several right answers"):
        assert list(load_run(tmp_path).subjects) == ["one"]
