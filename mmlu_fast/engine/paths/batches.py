"""Right-padded batches of similar length, through the model's own `forward`: the units of `cached` and `plain`."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.head import HeadInput, OwnHead, find_head, maker_of
from mmlu_fast.engine.layers.paused_forward import PausedForward, tensors_among
from mmlu_fast.engine.memory.footprint import TOKENS_A_FORK
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.engine.runtime.tasks import while_running
from mmlu_fast.engine.waves import ExecutionPath, Job
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload


class BatchPath(ExecutionPath):
    least_positions = 256

    def findings(self) -> Findings:
        return Findings(maker_of(self.head))

    def products(self) -> AbstractContextManager[Any]:
        return fastest_matmuls(self.model)

    def layers(self, first: int = 0, several_blocks: bool = False) -> Generator[int, None, None]:
        """Resident layers need no turns, so there the forward is left alone."""
        if self.weights.streamed:
            yield from super().layers(first, several_blocks)

    def most_rows(self, job: Job) -> int:
        most = job.pack_tokens // TOKENS_A_FORK if self.weights.streamed and self.shares_tokens else 64
        return int(np.clip(min(self.head.most_positions // job.requests.scored_counts.max(), most), 1, 64))

    def check(self, batch: "Batch", probe: np.ndarray) -> None:
        """Learn the head from a batch, and unless the weights are streamed, make the path's trial now."""
        with self.model.positions_forgotten():
            self.head = find_head(self.model, batch.output, self.weights.head)
        if self.weights.head and isinstance(self.head, OwnHead):
            raise Unsupported(self.head.reason)
        if not self.weights.streamed and (unit := self.trial(probe)):
            with closing(unit):
                unit.begin()
                unit.finish()


class Batch:
    """One call of the model's forward, on whole sequences or on their ends."""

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
        """The model's, in one go. Streamed weights are not loaded for it, so there it shows only what follows them."""
        with self._running():
            return self.forward(upload(self.rows, self.path.model.device))

    def begin(self, layers: int = 0, notes: Any = None) -> None:
        device = self.path.model.device
        self._call = PausedForward(
            lambda: self.forward(upload(self.rows, device)), self.path.weights.swapped_layers, device
        )
        with self._running():
            self._call.begin(notes or ())

    def run_layer(self, index: int) -> None:
        assert self._call
        with while_running(self._running):
            self._call.run_layer(index)

    def resume(self) -> Any:
        assert self._call
        with self._running():
            return self._call.finish()

    def finish(self) -> Iterable[HeadInput]:
        assert self._reading
        requests, sequences = self._reading
        reads, lengths = requests.scored_positions(sequences), requests.lengths[sequences]
        rows = np.repeat(np.arange(len(sequences)), requests.scored_counts[sequences])
        # Counted from the right, since a cached prefix is missing on the left, or an adapter adds tokens there.
        columns = reads - (requests.first_scored[sequences + 1] + lengths.max() - lengths)[rows]

        def select(states: Tensor) -> Tensor:
            if states.shape[1] < -columns.min():
                raise ModelError("the model gives logits for its last token only, so it cannot score several tokens")
            return states[upload(rows, states.device), upload(columns, states.device)]

        return [HeadInput(reads, self.path.head.take(self.resume, select))]

    def tensors(self) -> dict[str, Tensor]:
        return tensors_among(self._call.values()) if self._call else {}

    def notes(self) -> Any:
        return self._call and self._call.outlines

    def close(self) -> None:
        if self._call:
            self._call.close()
        self._call = None

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Dynamic RoPE would remember this batch's length for the next."""
        model = self.path.model
        with self.path.products(), nullcontext() if model.rope_threshold is None else model.positions_forgotten():
            yield


class Trial:
    """A few small batches that go through the layers as one unit, and raise if the path is not right for the model."""

    what: str  # it does, as an error would name it

    def __init__(self, path: BatchPath, batches: Sequence[Batch]) -> None:
        self.path, self._batches, self.tokens = path, batches, np.concatenate([batch.tokens for batch in batches])
        self.running: Batch | None = None

    def judge_layer(self, index: int) -> None:
        """After each streamed layer."""

    def judge(self) -> None:
        raise NotImplementedError

    def begin(self, layers: int = 0, notes: Any = None) -> None:
        with trial(self.what), self.path.model.positions_forgotten():
            for i, batch in enumerate(self._batches):
                batch.begin(layers, notes and notes[i])

    def run_layer(self, index: int) -> None:
        with trial(self.what):
            for batch in self._batches:
                self.running = batch
                batch.run_layer(index)
            self.running = None
            self.judge_layer(index)

    def finish(self) -> Iterable[HeadInput]:
        with trial(self.what):
            self.judge()
        return ()

    def tensors(self) -> dict[str, Tensor]:
        return {f"{i}.{key}": x for i, batch in enumerate(self._batches) for key, x in batch.tensors().items()}

    def notes(self) -> Any:
        return [batch.notes() for batch in self._batches]

    def close(self) -> None:
        for batch in self._batches:
            batch.close()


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
