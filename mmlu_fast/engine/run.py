"""One run of a stream of queries: plan the memory, verify a path, and run the loop, stage after stage."""

import gc
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
import torch

from mmlu_fast.engine.divergence import Projection
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.foresee import for_the_whole_run
from mmlu_fast.engine.inbox import ScoreInbox
from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.loop import run_job
from mmlu_fast.engine.memory.allocator_cap import allocator_capped
from mmlu_fast.engine.memory.pinning import Pinner
from mmlu_fast.engine.memory.plan import TREE_PATHS, MemoryPlan
from mmlu_fast.engine.memory.planner import OverBudget
from mmlu_fast.engine.memory.saved_wave import MEMORY_SLACK, SavedWave, WaveFile
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import Stage
from mmlu_fast.engine.packing.stages import Stages
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.plan import plan_memory
from mmlu_fast.engine.runtime.failures import NotFinite, Overflow, Unsupported, is_out_of_memory
from mmlu_fast.engine.runtime.usage import Usage
from mmlu_fast.engine.verify import Verified, verify, verify_generation
from mmlu_fast.engine.waves import Job
from mmlu_fast.errors import BudgetError, ModelError, warn
from mmlu_fast.queries import Answer, Generated, ProgressSink, Query, Share, Stopping

_SMALLEST_PACK = 16
_FAILURES = (Unsupported, NotFinite, RuntimeError, MemoryError)  # that `_recover_from` may have a remedy for


class Run:
    """The constructor plans for the first queries, so a budget that is too small is refused before any weight is read.

    Then iterate once over `score` or `generate`.
    """

    plan: MemoryPlan
    usage: Usage

    def __init__(self, engine: Engine, queries: QueryStream) -> None:
        self._engine, self._queries = engine, queries
        self._generates = queries.wanted.new_tokens > 0
        self._new_tokens = 0 if engine.handle.encoder_decoder else queries.wanted.new_tokens  # that extend a prompt
        self._weights: Weights | None = None
        self._borrowed = ExitStack()  # the model's evaluation mode and the allocator's cap, while weights are held
        self._verified: Verified | None = None
        self._inbox = ScoreInbox(check_weights=engine.require_same_weights)
        self._wave_file: WaveFile | None = None
        self._saved_wave: SavedWave | None = None  # the first stage's, from an earlier attempt
        self.projection: Projection | None = None  # the fused head, where the queries want its hidden states
        self._start_from_the_fastest_path()
        self._length_limit = None if self._generates else self.fallback.length_limit()
        longest = self._longest_of(next(iter(queries)))
        self._plan_for(min(longest, self._length_limit or longest))
        self._pack_tokens = self.plan.pack_tokens
        self._pinner = Pinner(self.plan, queries)

    def score(self, share: Share, progress: ProgressSink | None) -> Generator[list[Answer], None, None]:
        """Yields answers as they reach the host. Many lists are empty: they give the caller a turn to save or stop."""
        with self._borrowed:
            try:
                for stage in (stages := self._stages(share, progress)):
                    self._require_room_for(stages.longest_put_off)
                    yield from self._score_stage(stage)
                    self._saved_wave = None  # not sooner: it may be of a path that this run has to step down to
                yield self._inbox.receive(wait=True)
            except NotFinite as error:
                raise ModelError(self._not_finite_message(self._first_not_finite(error))) from None
            if self._wave_file:
                self._wave_file.remove()

    def generate(
        self, stopping: Stopping, share: Share, progress: ProgressSink | None
    ) -> Generator[list[Generated], None, None]:
        """Yields each batch's greedy continuations."""
        generator = None
        with self._borrowed:
            for stage in self._stages(share, progress):
                requests, pending = stage.requests, set(stage.pending().tolist())
                while pending:
                    try:
                        if generator is None or self._outgrows_the_plan(requests):
                            weights = self._load_weights(requests)
                            generator = verify_generation(
                                weights, self.fallback, requests=requests, longest=self._longest, stopping=stopping
                            )
                            del weights
                        job = Job(
                            requests=requests,
                            sequences=np.array(sorted(pending)),
                            pack_tokens=self._pack_tokens,
                            usage=self.usage,
                        )
                        for sequences, generated in generator.generate(job):
                            pending -= set(sequences)
                            yield generated
                    except _FAILURES as error:
                        if isinstance(error, NotFinite) and not self._engine.may_upcast:
                            raise ModelError(self._not_finite_message(error.label)) from None
                        generator = None
                        self._recover_from(error)
                    if generator is None:
                        self._free_memory()

    def _score_stage(self, stage: Stage, *, isolate: bool = False) -> Iterator[list[Answer]]:
        """Score a stage. If a check fails, retry on a slower path; if memory runs out, with half the pack."""
        while len(sequences := stage.pending()):
            try:
                first_sequences: Sequence[int] = ()
                if self._verified is None or self._outgrows_the_plan(stage.requests):
                    yield self._inbox.receive(wait=True)
                    first_sequences = self._verify(stage.requests, sequences)
                assert self._verified
                job = self._job(stage.requests, sequences, first_sequences=first_sequences, isolate=isolate)
                with closing(run_job(self._verified.path, job)) as steps:
                    for scored in steps:
                        if scored:
                            self._inbox.expect(stage, scored)
                        # The audit dequantises a block, so it must not begin while the next wave holds a step's.
                        audits_now = bool(scored) and self.plan.stays_quantised and self._inbox.is_auditing
                        yield self._inbox.receive(wait=audits_now)
                # A failed audit or an overflow has to show while this stage can still be scored again.
                yield self._inbox.receive(wait=self._inbox.is_auditing or self._engine.may_upcast)
                return
            except _FAILURES as error:
                self._recover_from(error)
            self._verified = None
            self._inbox.drop_unaudited()
            yield self._inbox.receive(wait=True)
            self._free_memory()

    def _recover_from(self, error: Exception) -> None:
        """Change the dtype, the path or the pack size, or raise. Each can change only so often, so retries end."""
        if isinstance(error, NotFinite | Overflow) and self._engine.may_upcast:
            warn("this bfloat16 model overflows in float16, which this card computes in; going on in float32")
            self._inbox.drop_all()
            self._release_weights()
            self._engine.upcast()
            self._start_from_the_fastest_path()
            self._needs_plan = True  # once the error, which holds the float16 weights, is gone
        elif isinstance(error, Unsupported):
            self.fallback.step_down(error)
            self._needs_plan = True  # each path has its own needs
        elif not is_out_of_memory(error):
            raise error
        elif self._pack_tokens <= _SMALLEST_PACK:
            raise BudgetError(f"out of memory even with packs of {self._pack_tokens} tokens: {error}") from None
        else:
            self._pack_tokens //= 2
            warn(f"ran out of memory; going on with packs of {self._pack_tokens} tokens")

    # Plan

    def _start_from_the_fastest_path(self) -> None:
        self.fallback = self._engine.fallback_order()
        if self._generates:
            self.fallback.skip_tree_paths()

    def _plan_for(self, longest: int) -> None:
        self._longest = max(longest, 4)  # the checks need a few tokens
        self.fallback.skip_unsupported(longest)
        self.plan = self._plan_or_refuse(longest=longest, path=self.fallback.current)
        self._needs_plan = False

    def _plan_or_refuse(self, *, longest: int, path: str) -> MemoryPlan:
        try:
            return plan_memory(self._engine, longest=longest, path=path, generates=self._generates)
        except OverBudget as refusal:
            raise for_the_whole_run(refusal, self._engine, self.fallback, self._queries) from None

    def _require_room_for(self, longest: int) -> None:
        """Prompts that are put off take a slower path. A budget that is too small for it is refused before the rest."""
        if longest > self._longest:
            self._plan_or_refuse(longest=longest, path=self.fallback.path_for(longest=longest))

    def _longest_of(self, queries: Sequence[Query]) -> int:
        longest = max(query.fed_tokens(self._engine.handle.encoder_decoder) for query in queries)
        return min(longest, self._queries.wanted.max_length) + self._new_tokens

    def _outgrows_the_plan(self, requests: Requests) -> bool:
        return requests.longest + self._new_tokens > self._longest

    def _load_weights(self, requests: Requests) -> Weights:
        """Plan again if the path, the dtype or the longest prompt has changed, and have the weights where planned."""
        self._pinner.hand_over()
        if self._needs_plan or self._outgrows_the_plan(requests):
            self._release_weights()
            self._plan_for(max(self._longest, requests.longest + self._new_tokens))
        if self._weights is None:
            engine = self._engine
            size_is_a_guess = engine.loads_through_its_library and not engine.is_resident
            self._weights = engine.load(self.plan, quiet=self._quiet)
            if size_is_a_guess and engine.budget.max_memory:  # only now is it known how much the library dequantised
                self._plan_for(self._longest)
                self._weights = engine.load(self.plan, quiet=self._quiet)
            self._pack_tokens = min(self._pack_tokens, self.plan.pack_tokens)
            self._borrowed.enter_context(self._weights.model.borrowed())
            self._borrowed.enter_context(allocator_capped(self.plan))
        return self._weights

    def _release_weights(self) -> None:
        self._borrowed.close()
        self._weights = self._verified = self.projection = None

    def _free_memory(self) -> None:
        gc.collect()
        if self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)
            torch.cuda.empty_cache()

    # Verify

    def _verify(self, requests: Requests, sequences: np.ndarray) -> Sequence[int]:
        """Load the weights and check the current path. Returns the sequences to score first, for the audit."""
        self._verified = None
        self._verified = verify(
            self._engine,
            self._load_weights(requests),
            self.fallback,
            queries=self._queries,
            requests=requests,
            sequences=sequences,
            longest=self._longest,
            pack_tokens=self._pack_tokens,
        )
        self._inbox.hold_until(self._verified.audit)
        head = self._verified.path.head
        if requests.wanted.states and isinstance(head, FusedHead):
            self.projection = Projection.of(head)
        return self._verified.first_sequences

    # Run

    def _stages(self, share: Share, progress: ProgressSink | None) -> Stages:
        engine, self._quiet = self._engine, progress is None
        engine.handle.announce()
        self.fallback.announce()
        measures_kl = self._queries.wanted.states  # a lower precision would add its rounding to the KL
        if progress and not measures_kl and (hint := engine.speed_hint()):
            progress.note(hint)
        self.usage = Usage(engine.device, weights_held=engine.resident_bytes, progress=progress)
        if share.output:
            folder, fingerprint = share.output
            self._wave_file = WaveFile.of_rank(share.rank, folder=folder, fingerprint=fingerprint, dtype=engine.dtype)
        if self._wave_file and self.plan.streamed:
            self._saved_wave = self._wave_file.resumable(
                done=share.done,
                pack_tokens=self._pack_tokens,
                wave_tokens=max(self._wave_tokens, 2 * self._longest),
                has_cap=engine.budget.max_memory is not None,
            )
        stages = Stages(
            self._queries,
            decoder_start=engine.handle.decoder_start,
            share=share,
            wave_tokens=self._wave_tokens,
            first=self._saved_wave.queries if self._saved_wave else (),
            length_limit=self._length_limit,
        )
        self.usage.later_tokens = lambda: stages.later_tokens(shared=self.fallback.name != "plain")
        return stages

    @property
    def _wave_tokens(self) -> int:
        """Waves that cannot be saved before their end are kept brief, if there is a folder to resume from."""
        if self._wave_file and self.plan.brief_wave_tokens:
            return min(self.plan.wave_tokens, self.plan.brief_wave_tokens)
        return self.plan.wave_tokens

    def _job(self, requests: Requests, sequences: np.ndarray, *, first_sequences: Sequence[int], isolate: bool) -> Job:
        saved = self._saved_wave
        if saved and saved.pack_tokens > MEMORY_SLACK * self._pack_tokens:  # the packs have shrunk since it was read
            saved = None
        return Job(
            requests=requests,
            sequences=sequences,
            pack_tokens=saved.pack_tokens if saved else self._pack_tokens,
            usage=self.usage,
            audited=first_sequences,
            isolate=isolate,
            wave_tokens=max(self._wave_tokens, saved.tokens if saved else 0),
            file=None if self.plan.brief_wave_tokens else self._wave_file,
            saved=saved,
        )

    def _first_not_finite(self, error: NotFinite) -> str:
        """In a pack, a NaN spreads to neighbouring queries. Scoring again with branches isolated finds its source."""
        stage = self._inbox.stage_being_received
        self._inbox.drop_all()
        if stage and self.fallback.current in TREE_PATHS:
            try:
                with suppress(BudgetError):
                    deque(self._score_stage(stage, isolate=True), maxlen=0)
                    self._inbox.receive(wait=True)
            except NotFinite as isolated:
                return isolated.label
        return error.label

    def _not_finite_message(self, label: str) -> str:
        remedy = "Try bfloat16 or float32" if self._engine.dtype == torch.float16 else "Its weights may be damaged"
        return f"the model gives NaN or infinite logits for {label} in {self._engine.dtype_name}. {remedy}"
