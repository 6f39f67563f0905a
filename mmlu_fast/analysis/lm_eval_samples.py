"""Reading the folder that `lm_eval --log_samples` writes."""

import json
import math
import re
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from mmlu_fast.analysis.pairing import Side
from mmlu_fast.errors import ResultError
from mmlu_fast.results.record import QuestionResult, grouped

_STAMP = r"(?P<stamp>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(\.\d+)?)"
_SAMPLES_FILE = re.compile(rf"samples_(?P<task>.+)_{_STAMP}\.jsonl")
_RESULTS_FILE = re.compile(rf".*_{_STAMP}\.json")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def find_samples(path: Path) -> dict[str, Path]:
    """One run's samples files by task, or none. `path` is a folder, a results file or a samples file."""
    if path.is_dir():  # lm-eval makes a folder for the model within --output_path
        files = sorted([*path.glob("*.json*"), *path.glob("*/*.json*")])
    elif not path.exists():
        files = []
    elif named := _RESULTS_FILE.fullmatch(path.name):
        files = sorted(path.parent.glob(f"*_{named['stamp']}.json*"))
    else:
        files = [path]
    found = [(file, match) for file in files if (match := _SAMPLES_FILE.fullmatch(file.name))]
    runs = grouped(found, lambda entry: (entry[0].parent, entry[1]["stamp"]))
    if len(runs) > 1:
        names = ", ".join(str(folder / f"results_{stamp}.json") for folder, stamp in runs)
        raise ResultError(f"{path} holds {len(runs)} lm-eval runs. Name the results file of one: {names}")
    if not found and any(_RESULTS_FILE.fullmatch(file.name) for file in files):
        raise ResultError(f"{path} has lm-eval's scores but not its answers. Run lm-eval with --log_samples")
    tasks = {match["task"]: file for file, match in found}
    # A run may hold other benchmarks beside MMLU.
    return {task: file for task, file in tasks.items() if "mmlu" in task} or tasks


def read_samples(files: dict[str, Path]) -> Side:
    by_task = {task: _read_questions(task, file) for task, file in files.items()}
    owners: dict[tuple[str, int], str] = {}
    for task, questions in by_task.items():
        for question in questions:
            if (key := (question.subject, question.index)) in owners:
                raise ResultError(
                    f"{files[task].parent} answers row {question.index} of {question.subject} twice, in "
                    f"{owners[key]} and in {task}. Copy one variant's samples files to a folder of their own"
                )
            owners[key] = task

    first = next(iter(files.values()))
    stamp = first.stem.rpartition("_")[2]
    summary = next(first.parent.glob(f"*_{stamp}.json"), None)
    try:
        return _side(by_task, json.loads(summary.read_bytes()) if summary else {}, files)
    except ResultError:
        raise
    except _MALFORMED as error:
        raise ResultError(f"{summary} is not a sound lm-eval results file: {error!r}") from error


def _side(by_task: dict[str, list[QuestionResult]], summary: dict[str, Any], files: dict[str, Path]) -> Side:
    for task, questions in by_task.items():
        expected = summary.get("n-samples", {}).get(task, {}).get("effective", len(questions))
        if len(questions) < expected:
            raise ResultError(f"{files[task]} is cut short: it has {len(questions)} of {expected} questions")

    categories: dict[str, str] = {}
    for group, members in summary.get("group_subtasks", {}).items():
        category = group.removeprefix("mmlu_").replace(" ", "_")
        categories |= {question.subject: category for task in members for question in by_task.get(task, ())}

    config = summary.get("config", {})
    name = str(summary.get("model_name") or next(iter(files.values())).parent.name)
    shots = sorted({summary.get("n-shot", {}).get(task) for task in by_task} - {None})
    settings = {
        "model": name,
        "harness": f"lm-eval ({summary['model_source']})" if summary.get("model_source") else "lm-eval",
        "protocol": "continuation" if all(task.endswith("_continuation") for task in by_task) else "lm-eval",
        "shots": shots[0] if len(shots) == 1 else shots or None,
        "dtype": str(config.get("model_dtype") or "").removeprefix("torch.") or None,
        "revision": config.get("model_sha") or None,
        "model_args": config.get("model_args"),
        "max_length": summary.get("max_length"),
    }
    if summary:
        settings["chat"] = bool(summary.get("chat_template"))
        settings["system_instruction"] = summary.get("system_instruction") or "none"
        if settings["chat"]:
            settings["shots as turns"] = bool(summary.get("fewshot_as_multiturn"))
    questions = [question for members in by_task.values() for question in members]
    return Side(name, tuple(questions), categories, settings)


def _read_questions(task: str, file: Path) -> list[QuestionResult]:
    questions = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    questions.append(_question(task, json.loads(line)))
            except _MALFORMED as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ResultError(f"cannot read {file}, line {number}: {reason}") from error
    if not questions:
        raise ResultError(f"{file} is empty")
    return sorted(questions, key=lambda question: question.index)  # several GPUs log out of order


def _question(task: str, sample: dict[str, Any]) -> QuestionResult:
    doc = {name.lower(): value for name, value in sample["doc"].items()}
    responses = sample["filtered_resps"]
    if not all(isinstance(response, list) and len(response) == 2 for response in responses):
        raise ValueError("its answers are generated text; only multiple_choice tasks can be compared")
    choices = _choices(doc)
    if "acc_mutual_info" in sample:  # which appends each choice's score without the question
        responses = responses[: len(responses) // 2]
    logprobs = tuple(float(response[0]) for response in responses)
    if len(logprobs) != len(choices):
        raise ValueError(f"it has {len(logprobs)} scores for {len(choices)} choices")
    best = max(logprobs)
    if any(map(math.isnan, logprobs)) or not math.isfinite(best):
        raise ValueError(f"its scores are {list(logprobs)}")

    target = str(sample["target"]).strip()
    scored = [request["arg_1"].strip() for request in sample["arguments"].values()]
    answer = int(target) if target.isdigit() else scored.index(target)
    prediction = logprobs.index(best)
    if answer >= len(choices) or sample.get("acc", prediction == answer) != (prediction == answer):
        raise ValueError(f"its target {target!r} does not agree with its scores and its logged accuracy")
    weights = [math.exp(logprob - best) for logprob in logprobs]
    return QuestionResult(
        subject=str(doc.get("subject") or task.removeprefix("mmlu_").removesuffix("_continuation")),
        index=int(sample["doc_id"]),
        text=str(doc["question"]),
        choices=choices,
        answer=answer,
        prediction=prediction,
        probs=tuple(weight / sum(weights) for weight in weights),
        logprobs=logprobs,
    )


def _choices(doc: dict[str, Any]) -> tuple[str, ...]:
    """The choices' texts, from the columns that MMLU or one of its relatives uses."""
    for name in ("choices", "options"):
        if isinstance(doc.get(name), list):
            return tuple(map(str, doc[name]))
    for prefix in ("option_", ""):
        if f"{prefix}a" in doc:
            return tuple(str(doc[prefix + letter]) for letter in ascii_lowercase if prefix + letter in doc)
    raise KeyError("choices")
