"""The one loop: for each wave, for each layer, for each unit of work.

A path says how tokens are shared, by cutting a job into units. Weights say where a layer is. Neither knows the other's
choice: with resident weights a wave is one unit, and with streamed ones as many as fit, which then share each read.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain

import numpy as np
import torch

from mmlu_fast.engine.layers.head import FusedHead, HeadInput
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.packing.scores import Scored
from mmlu_fast.engine.runtime.tasks import Task
from mmlu_fast.engine.waves import ExecutionPath, Job, Unit, Wave, waves
from mmlu_fast.kernels.backends import upload

_GATHER_SECONDS = 3
_READS_A_PACK = 8  # a read's row takes far less room than a token at work


def run_job(path: ExecutionPath, job: Job) -> Generator[Scored | None, None, None]:
    """Scores as they are queued on the device, and None after each other step, so that the caller has its turn."""
    waiting: list[HeadInput] = []
    since, streamed = time.monotonic(), path.weights.streamed
    most = min(job.pack_tokens * (_READS_A_PACK if streamed else 1), path.head.most_positions)

    def scored(least: int) -> Iterator[Scored]:
        nonlocal since
        overdue = not streamed and time.monotonic() - since > _GATHER_SECONDS
        if waiting and (overdue or sum(len(part.reads) for part in waiting) >= least):
            reads, rows = np.concatenate([part.reads for part in waiting]), torch.cat([part.rows for part in waiting])
            waiting.clear()
            requests, kept = job.requests, None
            if requests.wanted.states:
                kept = rows[upload(np.flatnonzero(requests.is_answer[reads]), rows.device)]
            yield Scored(
                reads,
                path.head.score(rows, requests.targets[reads], requests.wanted),
                kept,
                not isinstance(path.head, FusedHead),
            )
            since = time.monotonic()

    steps = len(path.model.blocks) + 1
    for wave in waves(path, job):
        with closing(run_wave(path, wave)) as turns:
            passed = dict.fromkeys(map(id, chain(*wave.strands)), 0)
            for unit, layer in turns:
                reached = steps if layer is None else layer + 1
                if unit is not wave.trial:
                    job.usage.advance(
                        unit.tokens.size * (reached - passed[id(unit)]) / steps, wave.restored(unit, layer)
                    )
                passed[id(unit)] = reached
                if layer is not None:
                    yield None
                    continue
                for part in unit.finish():
                    waiting.append(part)
                    yield from scored(most)
        yield from scored(1 if streamed else path.least_positions)
        yield None
    yield from scored(1)


def run_wave(path: ExecutionPath, wave: Wave) -> Generator[tuple[Unit, int | None], None, None]:
    """Each unit as it has passed a layer, and then each with None, when it is ready to be finished."""
    units = list(chain(*wave.strands))
    with ExitStack() as stack:
        store = stack.enter_context(closing(path.weights.activation_store()))
        for unit in stack.enter_context(closing(path.weights.embedded(units))):
            stack.callback(unit.close)
            wave.begin(unit)
            store.put(unit)
        yield from wave.restored_turns()
        several_blocks = sum(len(_blocks(own, wave.block_tokens)) for own in wave.strands if own != [wave.trial]) > 1
        for layer in stack.enter_context(closing(path.layers(wave.first_layer, several_blocks))):
            for number, strand in wave.strands_left(layer):
                if path.weights.has_experts(layer) and strand != [wave.trial]:
                    for block in _blocks(strand, wave.block_tokens):
                        _through_experts(block, layer, store)
                        yield from ((unit, layer) for unit in block)
                else:
                    for unit in store.visit(strand):
                        unit.run_layer(layer)
                        store.put(unit)
                        yield unit, layer
                wave.save_if_due(layer, number + 1, store)
        for unit in store.visit(units):
            yield unit, None
            unit.close()
            store.forget(unit)


def _through_experts(block: Sequence[Unit], layer: int, store: ActivationStore) -> None:
    """Each unit goes as far as the experts, they pass over all the units' tokens, and each unit goes on."""
    with ExitStack() as stack:
        asking = []

        def go_on(unit: Unit, task: Task, *answer: torch.Tensor) -> None:
            if (request := task.advance(*answer)) is None:
                store.put(unit)
            else:
                asking.append((unit, task, request))

        for unit in store.visit(block):
            go_on(unit, stack.enter_context(closing(Task(partial(unit.run_layer, layer)))))
        while asking:
            experts = asking[0][2].experts
            turn = [entry for entry in asking if entry[2].experts is experts]
            asking[:] = [entry for entry in asking if entry[2].experts is not experts]
            for answer in experts.answer([request for _, _, request in turn]):
                go_on(*turn.pop(0)[:2], answer)


def _blocks(units: Sequence[Unit], most_tokens: int) -> list[list[Unit]]:
    blocks: list[list[Unit]] = []
    room = 0
    for unit in units:
        if unit.tokens.size > room:
            blocks.append([])
            room = most_tokens
        blocks[-1].append(unit)
        room -= unit.tokens.size
    return blocks
