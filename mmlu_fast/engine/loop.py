"""The one loop: for each wave, for each layer, for each unit of work.

A path says how tokens are shared, by cutting a job into units. Weights say where a layer is. Neither knows the other's
choice: with resident weights a wave is one unit, and with streamed ones as many as fit, which then share each read.
"""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from mmlu_fast.engine.layers.head import Head, HeadInput
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import Scored
from mmlu_fast.engine.runtime.usage import Usage

_GATHER_SECONDS = 3


@dataclass(frozen=True)
class Job:
    requests: Requests
    sequences: np.ndarray  # those to run
    pack_tokens: int
    usage: Usage
    audited: Sequence[int] = ()  # sequences to run first, since other scores are held back until theirs are checked
    isolate: bool = False  # keep a NaN within its own branch of the tree


class Unit(Protocol):
    """A pack of the tree, or a padded batch with its forked cache."""

    @property
    def tokens(self) -> np.ndarray:
        """All that go through the layers, padding included."""

    def begin(self) -> None:
        """What comes before the layers."""

    def run_layer(self, index: int) -> None: ...

    def finish(self) -> Iterable[HeadInput]:
        """What comes after the layers, up to the head."""

    def close(self) -> None: ...


class ExecutionPath:
    """A path that has been constructed has passed its self-check, or will make it as the first wave goes."""

    head: Head
    least_reads = 1  # that are worth a call of the head, which reads all its weights

    def __init__(self, weights: Weights) -> None:
        self.weights, self.model = weights, weights.model

    def waves(self, job: Job) -> Iterator[Sequence[Unit]]:
        raise NotImplementedError

    def layers(self) -> Generator[int, None, None]:
        """Each layer that units take by itself, once it is ready for them."""
        return self.weights.layers()

    def activation_store(self) -> ActivationStore:
        return ActivationStore()


def run_job(path: ExecutionPath, job: Job) -> Generator[Scored | None, None, None]:
    """Scores as they are queued on the device, and None after each other step, so that the caller has its turn."""
    waiting: list[HeadInput] = []
    since, most = time.monotonic(), min(job.pack_tokens, path.head.most_reads)

    def scored(least: int) -> Iterator[Scored]:
        nonlocal since
        if waiting and (
            sum(len(part.reads) for part in waiting) >= least or time.monotonic() - since > _GATHER_SECONDS
        ):
            reads, rows = np.concatenate([part.reads for part in waiting]), torch.cat([part.rows for part in waiting])
            waiting.clear()
            yield Scored(reads, path.head.score(rows, job.requests.targets[reads], job.requests.wanted))
            since = time.monotonic()

    steps = len(path.model.layers or ()) + 1
    for wave in path.waves(job):
        with closing(run_wave(path, wave)) as turns:
            counted = 0
            for unit, layer in turns:
                if layer is not None:
                    counted = layer + 1
                    job.usage.advance(unit.tokens.size / steps)
                    yield None
                    continue
                for part in unit.finish():
                    waiting.append(part)
                    yield from scored(most)
                job.usage.advance(unit.tokens.size * (steps - counted) / steps)
        yield from scored(1 if path.weights.streamed else path.least_reads)
        yield None
    yield from scored(1)


def run_wave(path: ExecutionPath, wave: Sequence[Any]) -> Generator[tuple[Unit, int | None], None, None]:
    """Each unit as it has passed each layer, and then each with None, when it is ready to be finished."""
    with ExitStack() as stack:
        store = stack.enter_context(closing(path.activation_store()))
        if path.model.rope_threshold is not None:
            stack.enter_context(path.model.positions_forgotten())
        for unit in stack.enter_context(closing(path.weights.embedded(wave))):
            stack.callback(unit.close)
            unit.begin()
            store.put(unit)
        for layer in stack.enter_context(closing(path.layers())):
            for unit in store.visit(wave):
                unit.run_layer(layer)
                yield unit, layer
        for unit in store.visit(wave, last=True):
            yield unit, None
