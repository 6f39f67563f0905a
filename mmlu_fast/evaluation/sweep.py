"""Several models at several numbers of shots."""

import gc
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlu_fast.engine import EngineOptions, PassedChecks
from mmlu_fast.errors import UsageError
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.reference import Reference
from mmlu_fast.evaluation.run import run_task
from mmlu_fast.evaluation.scorers import open_scorer
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.result import Result
from mmlu_fast.scorers.server.address import Server


def sweep(
    models: Sequence[str | Server],
    shots: Sequence[int],
    options: TaskOptions,
    engine: EngineOptions,
    loading: Mapping[str, Any],
    *,
    output: str | None,
    progress: bool,
    distributed: bool | None,
    reference: str | None = None,
    names: Sequence[Any] | None = None,
) -> list[Result]:
    """Each model is loaded once. Every config and tokenizer is read first, so a slip in the last name costs nothing."""
    given = [f"{model.url} {model.model or ''}" if isinstance(model, Server) else model for model in models]
    folders = [re.sub(r"[^\w.-]+", "--", model).strip("-.") for model in given]
    if len(set(folders)) < len(folders):
        raise UsageError("the same model is named twice, or two names differ only in punctuation")
    if names is not None and (len(names) != len(models) or not all(name.strip() for name in names)):
        raise UsageError(f"there are {len(models)} models, so give --name with some text {len(models)} times")
    data = replace(options, shots=max(shots)).load()
    passed = PassedChecks()
    scorers: list[Any] = [open_scorer(model, loading, engine, reference, passed) for model in models]
    tasks = [
        [Task(replace(options, shots=n), data, own, has_reference=bool(reference)) for n in shots] for own in scorers
    ]
    base = Reference(reference, scorers[0], engine, loading, output) if reference else None
    if base:
        base.require_comparable(scorers, tasks[0][0])
    results = []
    for folder, name in zip(folders, names or [None] * len(models), strict=True):
        scorer, own = scorers.pop(0), tasks.pop(0)
        if base:
            base.expect(own)
        for task in own:
            place = output and Path(output, f"{folder}.{task.settings.shots}shot")
            with Ranks(distributed) as ranks:
                results.append(
                    run_task(task, scorer, ranks, output=place, progress=progress, reference=base, name=name)
                )
        del scorer
        gc.collect()  # its weights go before the next model's come
    if base and ranks.rank == 0:
        base.discard_journals()
    return results
