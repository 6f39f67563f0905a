"""One run: stage after stage through the loop, stepping down a path or halving the pack where it must."""

import gc
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from mmlu_fast import __version__
from mmlu_fast.engine.divergence import Projection, ReferenceStates, with_divergence
from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.loop import run_job
from mmlu_fast.engine.memory.plan import TREE_PATHS, MemoryPlan, capped
from mmlu_fast.engine.memory.saved_wave import SavedWave, WaveFile
from mmlu_fast.engine.memory.streaming import refusal
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.user_hooks import has_classes_of_its_own
from mmlu_fast.engine.packing.arrivals import Arrival
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import NotFinite, Outcome, ScoreAccumulator
from mmlu_fast.engine.packing.stages import Stages
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.audit import Audit, AuditFailed
from mmlu_fast.engine.paths.generation import Writer
from mmlu_fast.engine.placement import Placement
from mmlu_fast.engine.runtime.failures import Unsupported, is_out_of_memory
from mmlu_fast.engine.runtime.usage import Usage
from mmlu_fast.engine.waves import ExecutionPath, Job
from mmlu_fast.errors import BudgetError, ModelError, recorded_warnings, warn
from mmlu_fast.kernels.backends import upload
from mmlu_fast.queries import Generated, ProgressSink, Query, Share, Stopping

_WAVE_PROBE = 64


class Session:
    """Making one plans for the first queries, so a budget that is too small is refused before any weight is read."""

    plan: MemoryPlan
    weights: Weights

    def __init__(self, placement: Placement, queries: QueryStream) -> None:
        self._placement, self._queries, self.ladder = placement, queries, placement.ladder()
        self._longest = 0  # that the plan and the path's check hold for
        self._room = 0 if placement.handle.encoder_decoder else queries.wanted.new_tokens  # after a prompt
        if queries.wanted.new_tokens:
            self.ladder.leave_the_tree()
        self._plan_for(self._longest_of(next(iter(queries))))
        if queries.wanted.new_tokens:
            self._require_resident()
        self._pack_tokens = self.plan.pack_tokens
        self._borrowed = ExitStack()
        self._placed = False
        self._file: WaveFile | None = None
        self._saved: SavedWave | None = None  # the first stage's, from an earlier attempt
        self._path: ExecutionPath | None = None
        self._audit: Audit | None = None
        self._keep_findings: Callable[[], None] | None = None  # for when the audit has passed
        self._arriving: deque[Arrival] = deque()
        self._held: list[Arrival] = []  # until the audit has passed
        self.projection: Projection | None = None  # of the states that are wanted, once a path has a fused head

    def score(self, share: Share, sink: ProgressSink | None) -> Generator[list[Outcome], None, None]:
        """Outcomes as they arrive, and often none, so that the caller has its turn. A GPU is not waited for."""
        with self._borrowed:
            try:
                for stage in self._stages(share, sink):
                    yield from self._score_stage(stage)
                yield self._receive(wait=True)
                if self._file:
                    self._file.remove()
            except NotFinite as first:
                raise ModelError(self.weights.model.not_finite(self._culprit(first))) from None

    def score_against(
        self, reference: ReferenceStates, share: Share, sink: ProgressSink | None
    ) -> Generator[list[Outcome], None, None]:
        with closing(self.score(share, sink)) as steps:
            yield from with_divergence(steps, reference, lambda: self.projection, self._placement.device)

    def generate(
        self, stopping: Stopping, share: Share, sink: ProgressSink | None
    ) -> Generator[list[Generated], None, None]:
        writer = None
        with self._borrowed:
            for stage in self._stages(share, sink):
                pending, requests = set(stage.pending().tolist()), stage.requests
                while pending:
                    try:
                        if writer is None or requests.longest + self._room > self._longest:
                            writer = self._start_writer(requests, stopping)
                        job = Job(requests, np.array(sorted(pending)), self._pack_tokens, self.usage)
                        for sequences, generated in writer.write(job):
                            pending -= set(sequences)
                            yield generated
                    except Unsupported as reason:
                        self.ladder.step_down(reason)
                        self._plan_for(self._longest)
                        writer = None
                    except (RuntimeError, MemoryError) as error:
                        self._halve_pack(error)

    def _start_writer(self, requests: Requests, stopping: Stopping) -> Writer:
        self._place(requests)
        self._require_resident()
        model, probe = self.weights.model, np.resize(requests.source(0), min(24, self._longest))
        if self.ladder.rung == "cached":
            model.wake(upload(probe[None, :2].astype(np.int64), model.device))
            self.ladder.start(self.weights, probe, self._longest, None)  # which checks its cache
        return Writer(model, stopping, self.ladder.rung, probe, self._longest)

    def _require_resident(self) -> None:
        if self.plan.streamed:
            raise refusal("this protocol generates text, which would read every weight for each token")

    def _stages(self, share: Share, sink: ProgressSink | None) -> Stages:
        self._placement.handle.announce()
        self.ladder.announce()
        if sink and (hint := self._placement.hint()):
            sink.note(hint)
        self.usage, self._quiet = Usage(self._placement.device, self._placement.weights_held(), sink), sink is None
        if share.output:
            folder, model = share.output
            self._file = WaveFile(folder / f"wave-{share.rank}.pt", f"{model} {self._placement.dtype} {__version__}")
            self._saved = self._resumable(self._file.read(), share) if self.plan.streamed else None
        first = self._saved.queries if self._saved else ()
        stages = Stages(self._queries, self._placement.handle.decoder_start, share, self._wave_tokens, first)
        self.usage.later_tokens = lambda: stages.later_tokens(shared=self.ladder.name != "plain")
        return stages

    def _resumable(self, saved: SavedWave | None, share: Share) -> SavedWave | None:
        """Free memory differs a little from one attempt to the next, which matters only where there is a promise."""
        if saved is None or all(number in share.done for number in saved.queries):
            return None
        slack = 1 if self._placement.capped else 1.25
        if saved.pack_tokens > slack * self._pack_tokens or saved.tokens > slack * max(
            self._wave_tokens, 2 * self._longest
        ):
            warn("the wave that was saved needs more memory than this attempt has, so its work is done again")
            return None
        return saved

    @property
    def _wave_tokens(self) -> int:
        brief = self.plan.brief_wave_tokens if self._file else 0
        return min(self.plan.wave_tokens, brief or self.plan.wave_tokens)

    def _score_stage(self, stage: ScoreAccumulator, *, isolate: bool = False) -> Iterator[list[Outcome]]:
        """Every attempt that fails goes a rung down or halves the pack, and both end in an error."""
        while len(sequences := stage.pending()):
            try:
                audited: Sequence[int] = ()
                if self._path is None or stage.requests.longest > self._longest:
                    yield self._receive(wait=True)
                    audited = self._start_path(stage.requests, sequences)
                assert self._path
                saved, self._saved = self._saved, None
                job = Job(
                    stage.requests, sequences, saved.pack_tokens if saved else self._pack_tokens, self.usage, audited,
                    isolate, max(self._wave_tokens, saved.tokens if saved else 0),
                    None if self.plan.brief_wave_tokens else self._file, saved,
                )  # fmt: skip
                with closing(run_job(self._path, job)) as steps:
                    for scored in steps:
                        if scored:
                            are_logits = not isinstance(self._path.head, FusedHead)
                            self._arriving.append(Arrival(stage, scored, are_logits=are_logits))
                        yield self._receive(wait=False)
                yield self._receive(wait=self._audit is not None)
                return
            except Unsupported as reason:
                self.ladder.step_down(reason, may_be_the_fusing=isinstance(reason, AuditFailed))
                self._plan_for(self._longest)  # each path has its own needs
            except (RuntimeError, MemoryError) as error:
                self._halve_pack(error)
            if self._audit:  # what it has not cleared is computed again
                self._arriving.clear()
                self._held.clear()
            self._path = self._audit = None
            yield self._receive(wait=True)
            gc.collect()
            if self._placement.device.type == "cuda":
                torch.cuda.synchronize(self._placement.device)
                torch.cuda.empty_cache()

    def _start_path(self, requests: Requests, sequences: np.ndarray) -> Sequence[int]:
        """Returns the audit's sequences. They go first even if it is not made again, so that scores repeat exactly."""
        self._path = None
        self._place(requests)
        model, checked = self.weights.model, self.ladder.rung != "own"
        # Checks take real tokens, as many as cost next to nothing: a small part of the run, or two GFLOP.
        free = 10**9 // max(self.plan.layer_parameters, 1)
        run = requests.tree_tokens() * self._queries.count // len(requests.queries)
        length = max(24, min(max(run // 1000, free), 1024, self._pack_tokens // 4))
        if self.weights.streamed and self.ladder.rung not in TREE_PATHS:  # each wave has it, whatever else it holds
            length = _WAVE_PROBE
        unvouched = bool(self._placement.user_hooks) or has_classes_of_its_own(model)
        if unvouched:  # it may act only on late rows
            length = max(length, self._pack_tokens, self.plan.audit_length)
        probe = requests.source(int(requests.input_lengths.argmax()))
        if checked:
            probe = np.resize(probe, min(length, self._longest))
        if checked and not self.weights.streamed:
            model.wake(upload(probe[None, :2].astype(np.int64), model.device))
        passed, kind = self._placement.passed_checks, (self.ladder.rung, replace(requests.wanted, max_length=0))
        audited, self._keep_findings = checked and not self.weights.streamed, None
        known = passed.recall(model, kind, self._longest) if audited and not unvouched else None
        # On a CPU the check's many small products would each wait for a core that the tokeniser has.
        pause = self._queries.held_back() if model.device.type == "cpu" and not known else nullcontext()
        with pause, recorded_warnings() as doubts:
            self._path = path = self.ladder.start(self.weights, probe, self._longest, known)
        if requests.wanted.states and isinstance(path.head, FusedHead):
            self.projection = Projection.of(path.head)
        if not audited:
            return ()
        audit = Audit(path, requests, sequences, max(run // 150, free))
        if not known:
            self._audit = audit if audit.sequences else None
            if not (unvouched or doubts):
                self._keep_findings = partial(passed.keep, model, kind, audit.longest, path.findings())
            if not audit.sequences:
                warn("the scores were not audited, since no whole prompt fits in the memory beside the weights")
        return audit.sequences

    def _place(self, requests: Requests) -> None:
        """Have the weights where the plan says, planning again for a prompt longer than any before."""
        if requests.longest + self._room > self._longest:
            self._plan_for(requests.longest + self._room)
        if not self._placed:
            self._borrowed.close()
            vars(self).pop("weights", None)
            self.weights = self._placement.load(self.plan, self._longest, self.ladder.rung, quiet=self._quiet)
            self.plan, self._placed = self.weights.plan, True
            self._pack_tokens = min(self._pack_tokens, self.plan.pack_tokens)
            self._borrowed.enter_context(self.weights.model.borrowed())
            self._borrowed.enter_context(capped(self.plan))

    def _plan_for(self, longest: int) -> None:
        self._longest, self._placed = max(longest, 4), False
        self.ladder.rule_out(longest)
        try:
            self.plan = self._placement.plan(longest, self.ladder.rung)
        except BudgetError:  # the least budget that it names has to do for every query
            if (of_all := max(map(self._longest_of, self._queries))) > longest:
                self._plan_for(of_all)
            raise

    def _longest_of(self, queries: Sequence[Query]) -> int:
        encoder_decoder = self._placement.handle.encoder_decoder
        longest = max(query.fed_tokens(encoder_decoder) for query in queries)
        return min(longest, self._queries.wanted.max_length) + self._room

    def _halve_pack(self, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        if self._pack_tokens <= 16:
            raise BudgetError(f"out of memory even with packs of {self._pack_tokens} tokens: {error}") from None
        self._pack_tokens //= 2
        warn(f"ran out of memory; going on with packs of {self._pack_tokens} tokens")

    def _receive(self, *, wait: bool) -> list[Outcome]:
        while self._arriving and (wait or self._arriving[0].ready()):
            self._held.append(arrival := self._arriving.popleft())
            if self._audit and self._audit.passes(arrival.reads, arrival.scores()):
                if self._keep_findings and self._audit.compared:
                    self._keep_findings()
                self._audit = None
        if self._audit or not self._held:
            return []
        self._placement.require_same_weights()
        held, self._held = self._held, []
        return [outcome for arrival in held for outcome in arrival.outcomes()]

    def _culprit(self, first: NotFinite) -> str:
        """In a pack, a NaN spreads to neighbouring queries. Running again with branches isolated finds its own."""
        self._arriving.clear()
        if self.ladder.rung in TREE_PATHS:
            try:
                with suppress(BudgetError):
                    deque(self._score_stage(first.stage, isolate=True), maxlen=0)
                    self._receive(wait=True)
            except NotFinite as isolated:
                return isolated.label
        return first.label
