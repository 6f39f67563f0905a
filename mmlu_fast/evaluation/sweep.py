"""Several models at several numbers of shots."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlu_fast.engine import EngineOptions, PassedChecks
from mmlu_fast.errors import UsageError, recorded_warnings
from mmlu_fast.evaluation.checkpoints import entries_of
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.reference import Reference
from mmlu_fast.evaluation.run import run_task
from mmlu_fast.evaluation.scorers import open_scorer
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.result import Result
from mmlu_fast.scorers.server.address import Server


@recorded_warnings()  # a warning that many runs give is raised once; each result still keeps it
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
    revisions: Sequence[str] = (),
) -> list[Result]:
    """Each model is loaded once. Every config and tokenizer is read first, so a slip in the last name costs nothing."""
    if names is not None and (len(names) != len(models) or not all(name.strip() for name in names)):
        raise UsageError(f"there are {len(models)} models, so give --name with some text {len(models)} times")
    if revisions and loading["revision"]:
        raise UsageError("give --revision or --revisions, not both")
    named = zip(models, names or [None] * len(models), strict=True)
    entries = [own for model, name in named for own in entries_of(model, name, revisions, bool(loading["tokenizer"]))]
    if len({entry.folder for entry in entries}) < len(entries):
        raise UsageError("the same model is named twice, or two names differ only in punctuation")
    data = replace(options, shots=max(shots)).load()
    passed = PassedChecks()
    scorers: list[Any] = [
        open_scorer(own.model, {**loading, **own.loading}, engine, reference, passed) for own in entries
    ]
    tasks = [
        [Task(replace(options, shots=n), data, own, has_reference=bool(reference)) for n in shots] for own in scorers
    ]
    base = Reference(reference, scorers[0], engine, loading, output) if reference else None
    if base:
        base.require_comparable(scorers, tasks[0][0])
    results = []
    for entry in entries:
        called: dict[str, Any] = {"name": entry.name, "training": entry.training}
        scorer, own = scorers.pop(0), tasks.pop(0)
        if base:
            base.expect(own)
        for task in own:
            place = output and Path(output, f"{entry.folder}.{task.settings.shots}shot")
            with Ranks(distributed) as ranks:
                results.append(run_task(task, scorer, ranks, output=place, progress=progress, reference=base, **called))
        del scorer
        gc.collect()  # its weights go before the next model's come
    if base and ranks.rank == 0:
        base.discard_journals()
    return results
