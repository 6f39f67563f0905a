"""Right-padded batches of similar length, through the model's own `forward`: the units of `cached` and `plain`."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.head import HeadInput, maker_of
from mmlu_fast.engine.layers.own_products import fastest_products
from mmlu_fast.engine.layers.paused_forward import PausedForward
from mmlu_fast.engine.loop import ExecutionPath, Job, run_wave
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.kernels.backends import upload


class BatchPath(ExecutionPath):
    least_reads = 256

    def findings(self) -> Findings:
        return Findings(maker_of(self.head))

    def products(self) -> AbstractContextManager[Any]:
        return fastest_products(self.model)

    def batches(self, job: Job) -> Iterator["Batch"]:
        raise NotImplementedError

    def waves(self, job: Job) -> Iterator[list["Batch"]]:
        wave: list[Batch] = []
        plan = self.weights.plan  # resident weights have no room in a wave; it shrinks when the pack has had to
        room = plan.wave_tokens * job.pack_tokens // plan.pack_tokens
        for batch in self.batches(job):
            if wave and sum(unit.tokens.size for unit in wave) + batch.tokens.size > room:
                yield wave
                wave = []
            wave.append(batch)
            if batch.ends_wave or not room:
                yield wave
                wave = []
        if wave:
            yield wave

    def layers(self) -> Generator[int, None, None]:
        """Resident layers need no turns, so there the forward is left alone."""
        if self.weights.streamed:
            yield from self.weights.layers()

    def most_rows(self, requests: Requests) -> int:
        return int(np.clip(self.head.most_reads // requests.read_counts.max(), 1, 64))


class Batch:
    """One call of the model's forward, on whole sequences or on their ends."""

    ends_wave = False  # later units need what it makes

    def __init__(self, path: BatchPath, sequences: Sequence[np.ndarray]) -> None:
        self.path, self.rows = path, padded(sequences)[0]
        self.tokens = self.rows.ravel()
        self._call: PausedForward | None = None
        self._reading: tuple[Requests, np.ndarray] | None = None

    def forward(self, tokens: Tensor) -> Any:
        # Padding on the right needs no mask in a causal model, and attention is faster without one.
        return self.path.model.forward(input_ids=tokens, attention_mask=torch.ones_like(tokens))

    def reading(self, requests: Requests, sequences: np.ndarray) -> "Batch":
        """Say which of the requests' sequences its rows are."""
        self._reading = requests, sequences
        return self

    def output(self) -> Any:
        """The model's, with this batch run as a wave of its own."""
        with closing(run_wave(self.path, [self])) as turns:
            return next(self.resume() for _, layer in turns if layer is None)

    def begin(self) -> None:
        tokens = upload(self.rows, self.path.model.device)
        self._call = PausedForward(lambda: self.forward(tokens), self.path.weights.swapped_layers)
        with self.path.products():
            self._call.begin()

    def run_layer(self, index: int) -> None:
        assert self._call
        with self.path.products():
            self._call.run_layer(index)

    def resume(self) -> Any:
        assert self._call
        with self.path.products():
            return self._call.finish()

    def finish(self) -> Iterable[HeadInput]:
        assert self._reading
        requests, sequences = self._reading
        reads, lengths = requests.reads(sequences), requests.lengths[sequences]
        rows = np.repeat(np.arange(len(sequences)), requests.read_counts[sequences])
        # Counted from the right, since a cached prefix is missing on the left, or an adapter adds tokens there.
        columns = reads - (requests.first_read[sequences + 1] + lengths.max() - lengths)[rows]
        taken = self.path.head.take(self.resume, lambda x: x[upload(rows, x.device), upload(columns, x.device)])
        return [HeadInput(reads, taken)]

    def close(self) -> None:
        if self._call:
            self._call.close()
        self._call = None


def by_length(
    lengths: np.ndarray, most_tokens: int, *, most_rows: int = 64, exact_past: int | None = None
) -> Iterator[np.ndarray]:
    """Positions in `lengths`, shortest first. Sequences longer than `exact_past` are never padded."""
    order = lengths.argsort(kind="stable")
    ascending, first = lengths[order].tolist(), 0
    for i, length in enumerate(ascending):
        exact = exact_past is not None and length > exact_past
        similar = length <= (ascending[first] if exact else 1.2 * ascending[first] + 2)
        if i > first and not (similar and (i - first + 1) * length <= most_tokens and i - first < most_rows):
            yield order[first:i]
            first = i
    if ascending:
        yield order[first:]


def padded(sequences: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """int64 tokens and their attention mask. Padding repeats a sequence's last token, which is sure to be valid."""
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.stack([np.pad(sequence, (0, lengths.max() - len(sequence)), "edge") for sequence in sequences])
    return tokens.astype(np.int64), (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)


def unaudited(job: Job, sequences: np.ndarray) -> bool:
    """A key that sorts what holds an audited sequence first."""
    return not (job.audited and np.isin(job.audited, sequences).any())
