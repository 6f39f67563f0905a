"""Reading the folder that `lm_eval --log_samples` writes."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlu_fast.analysis.lm_eval_rows import NoChoices, WrongTarget, logged_question
from mmlu_fast.analysis.pairing import Side
from mmlu_fast.data.identity import genuine_subjects
from mmlu_fast.data.subjects import mmlu_subjects
from mmlu_fast.errors import ResultError, recorded_warnings, warn
from mmlu_fast.results.record import (
    UNKNOWN_SHOTS,
    DataInfo,
    ModelInfo,
    QuestionResult,
    Record,
    Settings,
    Stats,
    by_subject,
    grouped,
)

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
    by_task, others = {}, []
    with recorded_warnings() as warnings:
        for task, file in files.items():
            try:
                by_task[task] = _read_questions(task, file)
            except NoChoices as reason:
                others.append(f"{file} is left out, since {reason}")
        if not by_task:
            raise ResultError(f"there is no multiple-choice task: {others[0]}")
        for message in others:
            warn(message)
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
        return _side(by_task, json.loads(summary.read_bytes()) if summary else {}, files, warnings)
    except ResultError:
        raise
    except _MALFORMED as error:
        raise ResultError(f"{summary} is not a sound lm-eval results file: {error!r}") from error


def _side(
    by_task: dict[str, list[QuestionResult]], summary: dict[str, Any], files: dict[str, Path], warnings: list[str]
) -> Side:
    for task, questions in by_task.items():
        expected = summary.get("n-samples", {}).get(task, {}).get("effective", len(questions))
        if len(questions) < expected:
            raise ResultError(f"{files[task]} is cut short: it has {len(questions)} of {expected} questions")

    categories: dict[str, str] = {}
    for group, members in summary.get("group_subtasks", {}).items():
        category = re.sub(r"^mmlu_((cot_)?llama_)?|_generative$", "", group).replace(" ", "_")
        if category != "pro":  # MMLU-Pro has no groups but the whole
            categories |= {question.subject: category for task in members for question in by_task.get(task, ())}

    config = summary.get("config", {})
    name = str(summary.get("model_name") or next(iter(files.values())).parent.name)
    shots = sorted({summary.get("n-shot", {}).get(task) for task in by_task} - {None})
    questions = [question for members in by_task.values() for question in members]
    protocol = "continuation" if all(task.endswith("_continuation") for task in by_task) else "lm-eval"
    protocol += ", generated" * any(question.generation is not None for question in questions)
    settings = {
        "model": name,
        "harness": f"lm-eval ({summary['model_source']})" if summary.get("model_source") else "lm-eval",
        "protocol": protocol,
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
    about = Settings(protocol, shots[0] if len(shots) == 1 else UNKNOWN_SHOTS, chat=bool(settings.get("chat")))
    record = Record(
        tuple(questions),
        ModelInfo(name, config.get("model_num_parameters"), settings["dtype"] or "", settings["revision"]),
        _data_info(by_task, categories, next(iter(files.values())).parent),
        replace(about, system_prompt=summary.get("system_instruction")),
        Stats(0, 0, 0.0, 0, "lm-eval"),
        warnings=tuple(warnings),
    )
    return Side(name, record.questions, categories, settings, record=record)


def _data_info(by_task: dict[str, list[QuestionResult]], categories: dict[str, str], folder: Path) -> DataInfo:
    questions = [question for members in by_task.values() for question in members]
    subjects: Any = by_subject(questions)
    is_mmlu = genuine_subjects(subjects, "test") == subjects.keys()
    tasks = os.path.commonprefix(list(by_task)).rpartition("_")[0] if len(by_task) > 1 else ""
    content = json.dumps([(q.subject, q.index, q.text, q.choices, q.answer) for q in questions])
    return DataInfo(
        name="MMLU" if is_mmlu else tasks or ", ".join(by_task),
        source=str(folder),
        split="test" if is_mmlu else "logged",
        fingerprint=hashlib.sha256(content.encode()).hexdigest(),
        is_mmlu=is_mmlu,
        is_whole_test=is_mmlu and len(subjects) == len(mmlu_subjects()),
        categories=categories,
        subcategories={},
    )


def _read_questions(task: str, file: Path, by_text: bool = False) -> list[QuestionResult]:
    questions, filters = [], list[str | None]()
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if not line.strip():
                    continue
                sample = json.loads(line)
                filters += [] if sample.get("filter") in filters else [sample.get("filter")]
                if sample.get("filter") == filters[0]:
                    questions.append(logged_question(task, sample, by_text))
            except _MALFORMED as error:
                if isinstance(error, NoChoices):
                    raise
                if isinstance(error, WrongTarget) and not by_text:
                    with suppress(ResultError):
                        return _read_questions(task, file, by_text=True)
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ResultError(f"cannot read {file}, line {number}: {reason}") from error
    if not questions:
        raise ResultError(f"{file} is empty")
    if len(filters) > 1:
        warn(f"lm-eval read the answers with the filters {', '.join(map(str, filters))}; the first is used")
    return sorted(questions, key=lambda question: question.index)  # several GPUs log out of order
