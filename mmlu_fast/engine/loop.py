"""Step 3 of a run, the loop: for each wave, for each step (a sublayer or a whole block), for each microbatch.

A path cuts a job into microbatches, and so says how tokens are shared. `Weights` say where each step's weights are.
Neither knows the other's choice.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mmlu_fast.engine.layers.head import FusedHead, HeadInput
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.experts import ExpertChunk, ExpertRequest, StreamedExperts
from mmlu_fast.engine.packing.scores import Scored
from mmlu_fast.engine.runtime.pausing import pause
from mmlu_fast.engine.waves import ExecutionPath, Job, Microbatch, Wave, waves
from mmlu_fast.kernels.backends import upload

_GATHER_SECONDS = 3  # the longest that a resident run's finished positions wait for others
POSITIONS_A_PACK_TOKEN = 8  # a finished position takes far less room than a token at work


class Progress(NamedTuple):
    microbatch: Microbatch
    steps_passed: int
    finished: bool = False  # its tensors are on the device, ready for the head


def run_job(path: ExecutionPath, job: Job) -> Generator[Scored | None, None, None]:
    """Yields scores as they are queued on the device, and None after any other work, to give the caller a turn."""
    head_queue = _HeadQueue(path, job)
    parts = len(path.weights.splits.steps) + 1  # of a token's work, for the progress bar; the head is one
    for wave in waves(path, job):
        counted: dict[int, int] = {}  # by the id of a microbatch: the parts so far
        with closing(run_wave(path, wave)) as progress:
            for microbatch, steps_passed, finished in progress:
                done = parts if finished else steps_passed
                if microbatch is not wave.trial:
                    tokens = microbatch.tokens.size * (done - counted.get(id(microbatch), 0)) / parts
                    job.usage.advance(tokens, restored=done <= wave.steps_restored(microbatch))
                counted[id(microbatch)] = done
                if not finished:
                    yield None
                    continue
                for head_input in microbatch.finish():
                    head_queue.add(head_input)
                    yield from head_queue.score(at_least=head_queue.capacity)
        yield from head_queue.score(at_least=1 if path.weights.streamed else path.least_positions)
        yield None
    yield from head_queue.score(at_least=1)


def run_wave(path: ExecutionPath, wave: Wave) -> Generator[Progress, None, None]:
    """Takes a wave's microbatches through every step, and reports each as it passes one."""
    microbatches = wave.microbatches
    with ExitStack() as stack:
        store = stack.enter_context(closing(path.weights.activation_store()))
        for microbatch in stack.enter_context(closing(path.weights.embedded(microbatches))):
            stack.callback(microbatch.close)
            wave.begin(microbatch)
            store.put(microbatch)
        for microbatch in microbatches:
            if restored := wave.steps_restored(microbatch):
                yield Progress(microbatch, restored)

        steps = stack.enter_context(closing(path.steps(wave.first_step, several_chunks=wave.has_several_chunks)))
        for number, step in enumerate(steps, start=wave.first_step):
            for segment_number, segment in wave.segments_left(number):
                if path.weights.experts_of(step) and segment != [wave.trial]:
                    passing = _through_experts(path, step, wave.chunks(segment, partial(path.rows_at, step)), store)
                else:
                    passing = _through_step(step, segment, store)
                with closing(passing):
                    yield from (Progress(microbatch, number + 1) for microbatch in passing)
                wave.save_if_due(step_number=number, segments_done=segment_number + 1, store=store)

        for microbatch in store.visit(microbatches):
            yield Progress(microbatch, len(path.weights.splits.steps), finished=True)
            microbatch.close()
            store.forget(microbatch)


def _through_step(
    step: Step, microbatches: Sequence[Microbatch], store: ActivationStore
) -> Generator[Microbatch, None, None]:
    for microbatch in store.visit(microbatches):
        microbatch.run(step)
        store.put(microbatch)
        yield microbatch


def _through_experts(
    path: ExecutionPath, step: Step, chunks: Sequence[Sequence[Microbatch]], store: ActivationStore
) -> Generator[Microbatch, None, None]:
    """A chunk takes most of the device in two pieces, so the allocator's cache is emptied before and after it."""
    store.release_device_memory()
    joined = ExpertChunk(tokens=max(sum(path.rows_at(step, each) for each in chunk) for chunk in chunks))
    for chunk in chunks:
        if step.part:
            _run_expert_sublayer(step, chunk, store, joined)
        else:
            _run_block_with_experts(step, chunk, store, path.weights.experts_of(step))
        yield from chunk
    del joined
    store.release_device_memory()


def _run_expert_sublayer(
    step: Step, microbatches: Sequence[Microbatch], store: ActivationStore, chunk: ExpertChunk
) -> None:
    """Route every microbatch, pass the experts over all their tokens, and give each one its sums.

    While the experts pass, the device holds only their inputs and sums. A residual that cannot join its sums, since a
    norm follows them, waits in the store and is fetched a second time.
    """
    routed, needs_residuals = [], False
    for microbatch in store.visit(microbatches):
        if request := microbatch.run(step):
            chunk.add(request)
            routed.append(microbatch)
            needs_residuals = request.residual is None
        del request
        store.put(microbatch)
    if routed:
        for sums, microbatch in zip(chunk.run(), store.visit(routed) if needs_residuals else routed, strict=True):
            microbatch.resume(step, sums)
            store.put(microbatch)


def _run_block_with_experts(
    step: Step, microbatches: Sequence[Microbatch], store: ActivationStore, mixtures: Sequence[StreamedExperts]
) -> None:
    """The same for a block that runs whole. Each microbatch is paused at the experts, and stays on the device."""
    waiting: list[tuple[Microbatch, ExpertRequest]] = []

    def wait_or_put(microbatch: Microbatch, request: ExpertRequest | None) -> None:
        if request:
            waiting.append((microbatch, request))
        else:
            store.put(microbatch)

    with ExitStack() as stack:
        for mixture in mixtures:
            stack.enter_context(mixture.answered_by(pause))
        for microbatch in store.visit(microbatches):
            wait_or_put(microbatch, microbatch.run(step))
        while waiting:  # a block may have several mixtures, which every microbatch reaches in the same order
            paused = [microbatch for microbatch, _ in waiting]
            chunk = ExpertChunk(tokens=sum(len(request.hidden_states) for _, request in waiting))
            while waiting:
                chunk.add(waiting.pop(0)[1])
            for microbatch, sums in zip(paused, chunk.run(), strict=True):
                wait_or_put(microbatch, microbatch.resume(step, sums))


class _HeadQueue:
    """Finished positions wait here, since each call of the head reads all its weights."""

    def __init__(self, path: ExecutionPath, job: Job) -> None:
        self._head, self._requests, self._streamed = path.head, job.requests, path.weights.streamed
        returns_every_state = job.requests.wanted.states and job.requests.wanted.running_text
        room = job.pack_tokens * (POSITIONS_A_PACK_TOKEN if self._streamed and not returns_every_state else 1)
        self.capacity = min(room, path.head.most_positions)
        self._waiting: list[HeadInput] = []
        self._last_scored = time.monotonic()

    def add(self, head_input: HeadInput) -> None:
        self._waiting.append(head_input)

    def score(self, *, at_least: int) -> Iterator[Scored]:
        """Score them all if so many are waiting, or if they have waited too long."""
        overdue = not self._streamed and time.monotonic() - self._last_scored > _GATHER_SECONDS
        if not self._waiting or (sum(len(part.positions) for part in self._waiting) < at_least and not overdue):
            return
        positions = np.concatenate([part.positions for part in self._waiting])
        rows = torch.cat([part.rows for part in self._waiting])
        self._waiting.clear()
        requests, states = self._requests, None
        if requests.wanted.states and requests.wanted.running_text:
            states = rows
        elif requests.wanted.states:
            states = rows[upload(np.flatnonzero(requests.is_answer[positions]), rows.device)]
        yield Scored(
            positions=positions,
            scores=self._head.score(rows, requests.targets[positions], requests.wanted),
            states=states,
            states_are_logits=not isinstance(self._head, FusedHead),
        )
        self._last_scored = time.monotonic()
