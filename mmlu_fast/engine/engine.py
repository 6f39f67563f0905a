"""Runs requests on the fastest path that the self-check finds right for the model."""

import gc
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from mmlu_fast.engine.agreement import Disagreement, Unfit, is_out_of_memory
from mmlu_fast.engine.cached_path import CachedPath
from mmlu_fast.engine.generation import generate
from mmlu_fast.engine.memory import MemoryPlan, capped
from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.paths import PATHS, Job, Meter, Path, why_no_tree, why_unshared
from mmlu_fast.engine.plain_path import PlainPath
from mmlu_fast.engine.requests import Requests
from mmlu_fast.engine.tally import NotFinite, Outcome, Tally
from mmlu_fast.engine.transfer import Download
from mmlu_fast.engine.tree_path import TreePath
from mmlu_fast.engine.weights.streaming import StreamedWeights, refusal
from mmlu_fast.errors import BudgetError, ModelError
from mmlu_fast.kernels.backends import upload

Deliver = Callable[[list[Outcome]], None]
DeliverTokens = Callable[[list[tuple[int, list[int]]]], None]  # each query's number, and what was generated


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        plan: MemoryPlan,
        caution: Callable[[str], None],
        streamed: StreamedWeights | None = None,
        fastest: str = PATHS[0],
    ) -> None:
        self.model, self.plan, self.streamed = model, plan, streamed
        self.pack_tokens = plan.pack_tokens
        self.reasons: list[str] = []  # why each faster path was given up
        self._caution = caution
        self._allowed = list(PATHS[PATHS.index(fastest) :])
        self._path: Path | None = None
        self._checked_length = 0
        self._arriving: deque[tuple[Tally, np.ndarray, Download]] = deque()

    @property
    def path(self) -> str:
        return self._allowed[0]

    def run(self, stages: Iterable[Tally], meter: Meter, deliver: Deliver) -> None:
        """Score every query. A GPU is still at work on one stage while the next is being made."""
        with self.model.borrowed(), capped(self.plan):
            try:
                for tally in stages:
                    self._launch(tally, meter, deliver)
                self._receive(deliver, wait=True)
            except NotFinite as first:
                raise ModelError(self.model.not_finite(self._culprit(first, meter, deliver))) from None
            finally:
                self._arriving.clear()

    def generate(self, tally: Tally, meter: Meter, deliver: DeliverTokens) -> None:
        self._allowed = ["plain"]
        with self.model.borrowed(), capped(self.plan):
            pending = set(tally.pending().tolist())
            while pending:
                try:
                    job = Job(tally.requests, np.array(sorted(pending)), self.pack_tokens, meter)
                    for sequences, tokens in generate(self.model, job):
                        deliver([(tally.requests.numbers[s], ids) for s, ids in zip(sequences, tokens, strict=True)])
                        pending -= set(sequences)
                except (RuntimeError, MemoryError) as error:
                    self._halve_pack(error)

    def _launch(self, tally: Tally, meter: Meter, deliver: Deliver, isolate: bool = False) -> None:
        while len(sequences := tally.pending()):
            try:
                path = self._checked_path(tally.requests)
                steps: Any = path.run(Job(tally.requests, sequences, self.pack_tokens, meter, isolate))
                with closing(steps):
                    for reads, scores in steps:
                        self._arriving.append((tally, reads, Download(scores)))
                        self._receive(deliver, wait=False)
                return
            except Unfit as reason:  # a streamed model is checked as it runs
                self._step_down("tree", reason)
            except (RuntimeError, MemoryError) as error:
                self._halve_pack(error)
            self._path = None
            self._receive(deliver, wait=True)
            gc.collect()
            if self.model.device.type == "cuda":
                torch.cuda.synchronize(self.model.device)
                torch.cuda.empty_cache()

    def _halve_pack(self, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        if self.pack_tokens <= 16:
            raise BudgetError(f"out of memory even with packs of {self.pack_tokens} tokens: {error}") from None
        self.pack_tokens //= 2
        self._caution(f"ran out of memory; going on with packs of {self.pack_tokens} tokens")

    def _receive(self, deliver: Deliver, *, wait: bool) -> None:
        while self._arriving and (wait or self._arriving[0][2].ready()):
            tally, reads, scores = self._arriving.popleft()
            deliver(tally.add(reads, scores.result()))

    def _culprit(self, first: NotFinite, meter: Meter, deliver: Deliver) -> str:
        """In a pack, a NaN spreads to neighbouring queries. Running again with branches isolated finds its own."""
        self._arriving.clear()
        if isinstance(self._path, TreePath):
            try:
                with suppress(BudgetError):
                    self._launch(first.tally, meter, deliver, isolate=True)
                    self._receive(deliver, wait=True)
            except NotFinite as isolated:
                return isolated.label
        return first.label

    def _checked_path(self, requests: Requests) -> Path:
        longest = max(requests.longest, 4)
        if self._path is not None and longest <= self._checked_length:
            return self._path
        self._checked_length, probe = longest, self._probe(requests, longest)
        if not self.streamed:
            self.model.wake(upload(probe[None, :2].astype(np.int64), self.model.device))
        while True:
            name = "tree" if self.path == "fused" else self.path
            try:
                self._path = self._start(name, probe, longest)
                return self._path
            except Unfit as reason:
                self._step_down(name, reason)

    def _start(self, name: str, probe: np.ndarray, longest: int) -> Path:
        if name == "plain":
            return PlainPath(self.model, probe, lambda _, reason: self._caution(f"self-check: {reason}"))
        if reason := why_unshared(self.model, longest) or (name == "tree" and why_no_tree(self.model)):
            raise Unfit(reason)
        if name == "cached":
            return CachedPath(self.model, probe)
        return TreePath(self.model, self.streamed, probe, longest, fuse=self.path == "fused", step_down=self._step_down)

    def _step_down(self, name: str, reason: Exception) -> None:
        if self.streamed and name == "tree":
            raise refusal(str(reason)) from reason
        self._allowed = list(PATHS[PATHS.index(name) + 1 :])
        if str(reason) not in self.reasons:
            self.reasons.append(str(reason))
        if isinstance(reason, Disagreement):
            if name == "tree":  # whatever joins its tokens is unknown, so no cache is trusted to hold it
                self._allowed = ["plain"]
            self._caution(f"self-check: the {name} path is not right for this model ({reason}); using a slower one")

    def _probe(self, requests: Requests, longest: int) -> np.ndarray:
        """Real tokens, as many as cost next to nothing: a thousandth of the run, or two GFLOP."""
        affordable = max(requests.offsets[-1] // 8000, 10**9 // max(self.plan.layer_parameters, 1))
        length = min(max(24, min(affordable, 1024, self.pack_tokens // 4)), longest)
        number = int(requests.input_lengths.argmax())
        return np.resize(requests.sequence(number) if requests.sources is None else requests.sources[number], length)
