"""A Result in the shape of lm-eval's `results_*.json`, for the dashboards that read those."""

import math
import re
from dataclasses import asdict
from datetime import datetime
from typing import Any

from mmlu_fast.analysis.published import with_anatomy_in
from mmlu_fast.data.subjects import mmlu_subjects
from mmlu_fast.errors import ResultError
from mmlu_fast.results.record import Record, by_subject, grouped, pooled_score, sample_score
from mmlu_fast.results.storage import divergence_record

# The number of subjects in each of lm-eval's MMLU groups; "" is the whole.
_FULL_GROUPS = {"": 57, "stem": 19, "humanities": 13, "social_sciences": 12, "other": 13}
_TASK_VERSION, _GROUP_VERSION = 1.0, "2"


def lm_eval_results(result: Record) -> dict[str, Any]:
    result = with_anatomy_in(result, "stem")
    metrics = {"acc": result.subjects}
    if result.accuracy_norm is not None:
        metrics["acc_norm"] = {
            subject: sample_score(sum(q.prediction_norm == q.answer for q in members), len(members))
            for subject, members in by_subject(result.questions).items()
        }
    entries: dict[str, dict[str, Any]] = {}

    def add(name: str, alias: str, subjects: list[str]) -> str:
        if name in entries:
            raise ResultError(f"two subjects or categories would both be lm-eval's {name!r}; rename one of them")
        entry = entries[name] = {"name": name, "alias": alias}
        for metric, scores in metrics.items():
            score = pooled_score(scores[subject] for subject in subjects)
            entry["sample_len"] = score.count
            entry[f"{metric},none"] = score.accuracy
            entry[f"{metric}_stderr,none"] = "N/A" if math.isnan(score.stderr) else score.stderr
        return name

    tasks = {subject: add(_task_name(result, subject), subject, [subject]) for subject in result.subjects}
    children = {}
    for category, subjects in grouped(tasks, result.data.categories.get).items():
        name = _group_name(result, category, len(subjects))
        name += "_group" if name in entries else ""  # MMLU-Pro's subjects are also its categories
        children[add(name, category, subjects)] = [tasks[subject] for subject in subjects]
    loose = [task for subject, task in tasks.items() if subject not in result.data.categories]
    whole = _group_name(result, "", len(tasks))
    children[add(whole, whole, list(tasks))] = [*children, *loose]

    model, settings = result.model, result.settings
    ours: dict[str, Any] = {"data": result.data.name, "settings": asdict(settings), "versions": result.versions}
    if result.reference:
        ours |= {"reference": result.reference.name, "divergence": divergence_record(result.divergence)}
    return {
        "results": entries,
        "groups": {name: entries[name] for name in children},
        "group_subtasks": children,
        "configs": {
            task: {
                "task": task,
                "dataset_name": subject,
                "test_split": result.data.split,
                "num_fewshot": settings.shots,
            }
            for subject, task in tasks.items()
        },
        "versions": {name: _GROUP_VERSION if name in children else _TASK_VERSION for name in entries},
        "n-shot": dict.fromkeys(entries, settings.shots),
        "higher_is_better": {name: dict.fromkeys(metrics, True) for name in entries},
        "n-samples": {
            tasks[subject]: {
                "original": _size(result, subject),
                "effective": score.count,
            }
            for subject, score in result.subjects.items()
        },
        "config": {
            "model": "mmlu-fast",
            "model_args": f"pretrained={model.name}",
            "model_num_parameters": model.parameters,
            "model_dtype": model.dtype,
            "model_revision": model.revision,
            "device": result.stats.device,
            "limit": settings.limit,
        },
        "date": _timestamp(result.created),
        "max_length": settings.max_length,
        "model_source": "mmlu-fast",
        "model_name": model.name,
        "model_name_sanitized": re.sub(r'["<>:/|\\?*\[\]]+', "__", model.name),
        "total_evaluation_time_seconds": str(result.stats.seconds),
        "mmlu_fast": ours,
    }


def _size(result: Record, subject: str) -> int:
    """Before any limit. Older results do not record it."""
    if result.data.sizes:
        return result.data.sizes[subject]
    known = mmlu_subjects().get(subject) if result.data.is_mmlu and result.data.split == "test" else None
    return known.test_questions if known and result.settings.limit else result.subjects[subject].count


def _task_name(result: Record, part: str) -> str:
    """Other data gets a prefix of its own, so that no dashboard files its score under MMLU."""
    own = re.sub(r"\W+", "_", result.data.name.lower()).strip("_")
    prefix = "mmlu" if result.data.is_mmlu else own if own not in ("", "mmlu") else "custom"
    suffix = "continuation" if result.settings.protocol == "continuation" else ""
    return "_".join(filter(None, [prefix, part, suffix]))


def _group_name(result: Record, category: str, subjects: int) -> str:
    name = _task_name(result, category)
    if not result.data.is_mmlu:
        return name
    if subjects < _FULL_GROUPS.get(category, 0) or result.settings.subset:
        return f"{name}_subset"
    # lm-eval's mmlu_continuation calls its categories by their bare names.
    return category.replace("_", " ") if category and result.settings.protocol == "continuation" else name


def _timestamp(created: str) -> float | None:
    try:
        return datetime.fromisoformat(created).timestamp()
    except ValueError:
        return None
