"""The model that the variants are measured against. It runs once, and only its last hidden states and head are kept."""

import hashlib
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock

from mmlu_fast import __version__
from mmlu_fast.engine import Engine, Projection, ReferenceStates, Run, free_memory, with_divergence
from mmlu_fast.errors import ModelError, recorded_warnings, said_of
from mmlu_fast.evaluation.perplexity.chunk_run import plan_run, score_chunks
from mmlu_fast.evaluation.perplexity.kept_states import KeptStates
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.reference import release_weights
from mmlu_fast.prompts.chunks import Chunks
from mmlu_fast.queries import Answer, floats_from_text
from mmlu_fast.results.journal import REFERENCE_FOLDER, lock_or_refuse
from mmlu_fast.scorers.local import model_info, require_logits_to_fit
from mmlu_fast.scorers.scorer import Answers

_HOST_SHARE = 1 / 4  # of the free RAM, for the hidden states if there is no `max_host_memory`


class TextReference:
    """Each rank keeps the states of the chunks that it scores, so none are sent between ranks.

    With an `output` they are saved under it, for a later attempt, if a hash covers all that they depend on.
    """

    def __init__(self, engine: Engine, chunks: Chunks, *, fingerprint: str | None, output: Path | None, rank: int):
        self._engine: Engine | None = engine  # until it has run
        self._chunks, self._rank = chunks, rank
        self.info = replace(model_info(engine), fingerprint=fingerprint)
        self.warnings: list[str] = []
        self._head: Projection | None = None
        self._memory: tempfile.SpooledTemporaryFile[bytes] | None = None
        self._folder: Path | None = None
        self._stack = ExitStack()
        known_by = (fingerprint, engine.dtype_name, chunks.info.fingerprint, chunks.settings.context, __version__)
        self._run_id = hashlib.sha256(repr(known_by).encode()).hexdigest()[:32]
        if output and self.info.is_fully_fingerprinted:
            self._folder = output / REFERENCE_FOLDER / self._run_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: type | None, *_: object) -> None:
        """After a success every result is saved, and the states are deleted."""
        self._stack.close()
        if self._folder and error_class is None:
            with suppress(OSError):  # other ranks' files keep the folders
                for path in self._folder.glob(f"states-{self._rank}.*"):
                    path.unlink()
                self._folder.rmdir()
                self._folder.parent.rmdir()

    def compute(self, numbers: Collection[int], *, progress: bool) -> None:
        """Get the states of all the chunks that will be needed, and let go of the weights. Call it once."""
        engine, self._engine = self._engine, None
        assert engine
        if numbers:
            if progress:
                ProgressBar().note("First the reference")
            with recorded_warnings(silent=self._rank > 0) as self.warnings, said_of("the reference"):
                self._compute(engine, numbers, progress=progress)
        del engine
        release_weights()

    def logprob_of(self, number: int) -> float:
        return self._kept.logprobs[number]

    def compared(self, batches: Answers, engine: Engine, run: Run) -> Answers:
        """A variant's answers, each with its divergence in place of its states."""
        self._make_room_for(run)
        with_kl = with_divergence(
            batches,
            ReferenceStates(states_of=self._kept.states_of, head=self._head),
            model_head=lambda: run.projection,
            token_count=engine.handle.token_count,
            device=engine.device,
            may_hold_head=engine.budget.max_memory is None and not run.plan.streamed,
        )
        with closing(with_kl):
            for batch in with_kl:
                yield list(map(self._completed, batch))

    def _completed(self, answer: Answer) -> Answer:
        if not (floats_from_text(str(answer.chunk_kl)) >= 0).all():
            raise ModelError(f"chunk {answer.number} has NaN logits in one of the models")
        return answer._replace(reference_logprob=self.logprob_of(answer.number))

    def _compute(self, engine: Engine, numbers: Collection[int], *, progress: bool) -> None:
        self._kept = self._open_states(engine)
        # The head is learnt by using it, so one chunk is scored even if all were saved.
        missing = (set(numbers) - self._kept.logprobs.keys()) or {min(numbers)}
        run = plan_run(engine, self._chunks, states=True)
        self._make_room_for(run)
        output = (self._folder, self._run_id) if self._folder else None
        batches = score_chunks(run, self._chunks, missing, progress=progress, rank=self._rank, output=output)
        with closing(batches):
            for answer in chain.from_iterable(batches):
                assert answer.chunk_states and answer.logprobs
                if answer.chunk_states.is_logits:
                    require_logits_to_fit(answer.chunk_states.rows.nbytes * len(numbers), "score fewer chunks")
                self._kept.add(answer.number, answer.logprobs[0], answer.chunk_states)
        self._head = run.projection.on_host() if run.projection and not engine.handle.loaded else run.projection
        self.info = replace(model_info(engine), fingerprint=self.info.fingerprint)

    def _open_states(self, engine: Engine) -> KeptStates:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"states-{self._rank}.bin"
            lock = FileLock(path.with_suffix(".lock"))
            lock_or_refuse(lock, self._folder)
            self._stack.callback(lock.release)
            return KeptStates(self._stack.enter_context(path.open("a+b")), run=self._run_id, place=str(path))
        room = engine.budget.max_host_memory or int(_HOST_SHARE * free_memory(torch.device("cpu")))
        self._memory = tempfile.SpooledTemporaryFile(max_size=max(room, 1))  # noqa: SIM115
        return KeptStates(self._stack.enter_context(self._memory), run=self._run_id, place=tempfile.gettempdir())

    def _make_room_for(self, run: Run) -> None:
        """A streamed run is planned with all the host memory for its waves, so the states go to disk."""
        if self._memory and run.plan.streamed:
            self._memory.rollover()
