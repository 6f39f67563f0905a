"""One run of a task on a model: resumed from its folder, shared among ranks, and made into a Result."""

import os
import platform
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from mmlu_fast import __version__
from mmlu_fast.engine.fingerprint import model_fingerprint
from mmlu_fast.engine.model import dtype_name
from mmlu_fast.engine.packs import share_of
from mmlu_fast.engine.placement import Placement
from mmlu_fast.engine.requests import Requests
from mmlu_fast.engine.tally import Outcome, Tally
from mmlu_fast.errors import RankError, warn
from mmlu_fast.evaluation.answers import Answer, cautions_about, question_results
from mmlu_fast.evaluation.progress import Progress
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.task import Task
from mmlu_fast.result import Result
from mmlu_fast.results.journal import Journal, first_difference, run_identity
from mmlu_fast.results.record import DataInfo, ModelInfo, Stats
from mmlu_fast.results.storage import RESULT_FILE, record_from_json, record_to_json


class Run:
    def __init__(self, task: Task, placement: Placement, ranks: Ranks, started: float | None = None) -> None:
        self._task, self._placement, self._ranks = task, placement, ranks
        self._started = started or time.perf_counter()
        self._answers: dict[int, Answer] = {}
        self._resumed: dict[int, Answer] = {}
        self._reports: dict[str, dict[int, Any]] = {"start": {}, "done": {}}  # by kind and rank
        self._cautions = list(task.data.warnings)
        self._journal: Journal | None = None

    def result(self, *, output: str | os.PathLike[str] | None = None, progress: bool = False) -> Result:
        task, placement, ranks = self._task, self._placement, self._ranks
        for message in task.prompter.cautions():
            self._caution(message)
        alone = output is None and ranks.size == 1
        stages = task.stages(several=alone and self._overlaps())
        first = next(stages)
        placement.plan(first.longest)  # a budget that is too small is refused before any folder is made
        model = ModelInfo(
            placement.handle.name,
            placement.parameters(),
            dtype_name(placement.dtype),
            placement.handle.revision,
            None if output is None else model_fingerprint(placement.handle),  # it reads every weight
        )
        data = task.data_info if alone else replace(task.data_info, tokens_fingerprint=first.fingerprint())

        with ExitStack() as stack:
            if output is not None and ranks.rank == 0:
                self._journal = stack.enter_context(Journal(output, run_identity(model, data, task.settings)))
            if not alone and (finished := self._agree(model, data)):
                for message in finished.warnings:
                    self._caution(message)
                seconds = time.perf_counter() - self._started
                return replace(finished, stats=replace(finished.stats, computed_tokens=0, seconds=seconds))
            tallies = map(Tally, chain([first], stages)) if alone else [self._own_share(first)]
            stats = self._compute(tallies, first, progress and ranks.rank == 0)
            questions = question_results(task, self._answers)
            for message in cautions_about(task, questions):
                self._caution(message)
            result = Result(
                questions,
                replace(model, parameters=placement.parameters()),
                data,
                task.settings,
                replace(stats, seconds=time.perf_counter() - self._started),
                versions=dict(library_versions()),
                warnings=tuple(self._cautions),
                created=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            if self._journal:
                self._journal.finish(result)
            return result

    def _overlaps(self) -> bool:
        """Whether tokenising can hide behind a GPU's work, with no weights whose loading it should precede."""
        scored = self._task.protocol.answers != "generated"
        return (
            scored and self._placement.in_place and self._placement.device.type == "cuda" and not self._placement.capped
        )

    def _agree(self, model: ModelInfo, data: DataInfo) -> Result | None:
        """Make sure that all ranks are in the same run, and share what is already done: maybe all of it."""
        if self._ranks.size > 1:  # copies of a large checkpoint differ in their files' times
            model = replace(model, fingerprint=model_fingerprint(self._placement.handle, portable=True))
        identity, journal = run_identity(model, data, self._task.settings), self._journal
        finished = journal and journal.finished and record_to_json(journal.finished)
        reports = self._gather(
            "start", {"run": identity, "finished": finished, "entries": journal.entries if journal else []}
        )
        for rank, report in reports.items():
            if difference := first_difference(identity, report["run"]):
                raise RankError(
                    f"rank {rank} was given another run than rank {self._ranks.rank}: they differ in {difference}"
                )
        self._resumed = {entry[0]: Answer(*entry) for entry in reports[0]["entries"]}
        self._answers |= self._resumed
        return (
            Result.of(record_from_json(reports[0]["finished"], Path(RESULT_FILE))) if reports[0]["finished"] else None
        )

    def _own_share(self, requests: Requests) -> Tally:
        remaining = Tally(requests, [number for number in requests.numbers if number not in self._resumed])
        return Tally(requests, share_of(requests, remaining.pending(), self._ranks.rank, self._ranks.size))

    def _compute(self, tallies: Iterable[Tally], first: Requests, show: bool) -> Stats:
        placement = self._placement
        held = placement.weights_held()
        with Progress(placement.device, show=show, on_step=self._receive) as progress:
            engine = placement.start(first.longest, self._caution, quiet=not show)
            if self._task.protocol.answers == "generated":
                engine.generate(next(iter(tallies)), progress, self._deliver_tokens)
            else:
                engine.run(tallies, progress, self._deliver)
        own = {
            "tokens": progress.tokens,
            "peak": progress.peak_memory(0 if engine.streamed else held),
            "path": engine.path,
            "reason": "; ".join(engine.reasons),
            "cautions": self._cautions,
        }
        reports = self._gather("done", own).values()
        for message in [message for report in reports for message in report["cautions"]]:
            self._caution(message)
        busiest = max(reports, key=lambda report: report["tokens"])
        device = placement.device
        return Stats(
            prompt_tokens=self._task.prompt_tokens(),
            computed_tokens=sum(report["tokens"] for report in reports),
            seconds=0.0,
            peak_memory=max(report["peak"] for report in reports),
            path=busiest["path"],
            path_reason=busiest["reason"],
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            streamed=engine.streamed is not None,
            shortened_prompts=self._task.shortened(),
        )

    def _deliver_tokens(self, batch: list[tuple[int, list[int]]]) -> None:
        decode = self._placement.handle.tokenizer.decode
        self._ranks.send("answers", [Answer(n, None, None, decode(ids, skip_special_tokens=True)) for n, ids in batch])
        self._receive()

    def _deliver(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self._ranks.send("answers", [Answer(*outcome[:3]) for outcome in outcomes])
            self._receive()

    def _gather(self, kind: str, report: Any) -> dict[int, Any]:
        self._ranks.send(kind, report)
        while len(self._reports[kind]) < self._ranks.size:
            self._receive(wait=True)
        return self._reports[kind]

    def _receive(self, *, wait: bool = False) -> None:
        for sender, kind, content in self._ranks.receive(wait=wait):
            if kind == "answers":
                if self._journal:
                    self._journal.append(content)
                self._answers.update((entry[0], Answer(*entry)) for entry in content)
            elif kind in self._reports:
                self._reports[kind][sender] = content

    def _caution(self, message: str) -> None:
        if message not in self._cautions:
            self._cautions.append(message)
            if self._ranks.rank == 0:
                warn(message)


@cache
def library_versions() -> dict[str, str]:
    versions = {"mmlu_fast": __version__, "python": platform.python_version()}
    for name in ("torch", "triton", "transformers", "tokenizers"):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
