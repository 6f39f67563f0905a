"""The microbatches of `cached` and `plain`: right-padded batches of similar length, through the model's `forward`."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.head import HeadInput, ModelHead, find_head
from mmlu_fast.engine.layers.paused_forward import PausedForward
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.experts import ExpertRequest
from mmlu_fast.engine.memory.footprint import TOKENS_A_ROW
from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.engine.runtime.pausing import pause, tensors_among
from mmlu_fast.engine.waves import ExecutionPath, Job
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload

_MOST_ROWS = 64


class BatchPath(ExecutionPath):
    least_positions = 256

    def findings(self) -> Findings:
        """Nothing but that it passed: its self-check is short, and is made at every call."""
        return Findings()

    def matmuls(self) -> AbstractContextManager[Any]:
        return fastest_matmuls(self.model)

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        """With resident weights there is nothing to wait for, and each batch runs in one go when it is finished."""
        if self.weights.streamed:
            yield from super().steps(first, several_chunks=several_chunks)

    def most_rows(self, job: Job) -> int:
        most = rows_a_batch(job.pack_tokens, forks_states=self.weights.streamed and self.shares_tokens)
        for_the_head = self.head.most_positions // job.requests.scored_counts.max()
        return int(np.clip(for_the_head, 1, most))

    def check(self, batch: "Batch", probe: np.ndarray) -> None:
        """Learn the head from a batch. Unless the weights are streamed, also run the path's trial now."""
        with self.model.positions_forgotten():
            self.head = find_head(self.model, batch.output, self.weights.head)
        if self.weights.head and isinstance(self.head, ModelHead):
            raise Unsupported(self.head.reason)
        if not self.weights.streamed and (microbatch := self.trial(probe)):
            with closing(microbatch):
                microbatch.begin()
                microbatch.finish()


class Batch:
    """One call of the model's forward, on whole sequences or on their ends."""

    def __init__(self, path: BatchPath, sequences: Sequence[np.ndarray]) -> None:
        self.path, self.rows = path, padded(sequences)[0]
        self.tokens = self.rows.ravel()
        self._paused: PausedForward | None = None  # only with streamed weights
        self._scoring: tuple[Requests, np.ndarray] | None = None

    def forward(self, tokens: Tensor) -> Any:
        # Padding on the right needs no mask in a causal model, and attention is faster without one.
        return self.path.model.forward(input_ids=tokens, attention_mask=torch.ones_like(tokens))

    def scoring(self, requests: Requests, sequences: np.ndarray) -> "Batch":
        """Say which of the requests' sequences its rows are."""
        self._scoring = requests, sequences
        return self

    def output(self) -> Any:
        """The model's output, in one go. Streamed weights are not loaded for it, so it shows only what follows them."""
        model = self.path.model
        skips_blocks = self.path.weights.streamed and not model.encoder_decoder
        with self._running(), _only_the_first_of(model.blocks) if skips_blocks else nullcontext():
            return self._forward_rows()

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        if self.path.weights.streamed:
            self._paused = PausedForward(
                self._forward_rows, blocks=self.path.model.blocks, device=self.path.model.device
            )
            with self._running():
                self._paused.begin(skipped=notes or ())

    def run(self, step: Step) -> ExpertRequest | None:
        assert self._paused is not None
        with self._running():
            return self._paused.run_to(step.block + 1)

    def resume(self, step: Step, expert_sums: Tensor) -> ExpertRequest | None:
        assert self._paused is not None
        with self._running():
            return self._paused.run_to(step.block + 1, expert_sums)

    def run_to_the_end(self) -> Any:
        """The model's output, from wherever the call has got to."""
        with self._running():
            return self._forward_rows() if self._paused is None else self._paused.finish()

    def finish(self) -> Iterable[HeadInput]:
        assert self._scoring
        requests, sequences = self._scoring
        positions, lengths = requests.scored_positions(sequences), requests.lengths[sequences]
        rows = np.repeat(np.arange(len(sequences)), requests.scored_counts[sequences])
        # Counted from the right, since a cached prefix is missing on the left, or an adapter adds tokens there.
        columns = positions - (requests.first_scored[sequences + 1] + lengths.max() - lengths)[rows]

        def select(hidden_states: Tensor) -> Tensor:
            if hidden_states.shape[1] < -columns.min():
                raise ModelError("the model gives logits for its last token only, so it cannot score several tokens")
            return hidden_states[upload(rows, hidden_states.device), upload(columns, hidden_states.device)]

        return [HeadInput(positions, self.path.head.take(self.run_to_the_end, select))]

    def tensors(self) -> dict[str, Tensor]:
        return {} if self._paused is None else tensors_among(self._paused.variables())

    def notes(self) -> Any:
        return None if self._paused is None else self._paused.output_shapes

    def close(self) -> None:
        if self._paused is not None:
            self._paused.close()
        self._paused = None

    def _forward_rows(self) -> Any:
        return self.forward(upload(self.rows, self.path.model.device))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Dynamic RoPE would remember this batch's length for the next."""
        model = self.path.model
        with self.path.matmuls(), nullcontext() if model.rope_threshold is None else model.positions_forgotten():
            yield


class Trial:
    """A path's self-check: a few small batches that run as one microbatch, and raise if the path is not right."""

    what: str  # it does, as an error would name it

    def __init__(self, path: BatchPath, batches: Sequence[Batch]) -> None:
        self.path, self._batches = path, batches
        self.tokens = np.concatenate([batch.tokens for batch in batches])
        self.running: Batch | None = None

    def judge_block(self, index: int) -> None:
        """After each streamed block."""

    def judge(self) -> None:
        raise NotImplementedError

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        with trial(self.what), self.path.model.positions_forgotten():
            for number, batch in enumerate(self._batches):
                batch.begin(skipped_steps, notes and notes[number])

    def run(self, step: Step) -> None:
        """The batches stop at streamed experts and go on in turn, as a wave's do. One expert stands in for all."""
        with trial(self.what), ExitStack() as stack:
            for experts in self.path.weights.experts_of(step):
                stack.enter_context(experts.answered_by(pause))
            waiting = deque[tuple[Batch, ExpertRequest | None]]((batch, None) for batch in self._batches)
            while waiting:
                batch, request = waiting.popleft()
                self.running = batch
                if request:
                    request = batch.resume(step, request.experts.first_expert_for_all(request))
                else:
                    request = batch.run(step)
                if request:
                    waiting.append((batch, request))
            self.running = None
            self.judge_block(step.block)

    def resume(self, step: Step, expert_sums: Tensor) -> None:
        raise AssertionError("a trial never waits for experts: one stands in for them all")

    def finish(self) -> Iterable[HeadInput]:
        with trial(self.what):
            self.judge()
        return ()

    def tensors(self) -> dict[str, Tensor]:
        return {f"{i}.{name}": x for i, batch in enumerate(self._batches) for name, x in batch.tensors().items()}

    def notes(self) -> Any:
        return [batch.notes() for batch in self._batches]

    def close(self) -> None:
        for batch in self._batches:
            batch.close()


@contextmanager
def _only_the_first_of(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """The others repeat its output. With blank weights all give NaN, and a large model would take minutes over that."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output)))
        for block in blocks[1:]:
            stack.enter_context(replaced_forward(block, lambda *_, **__: outputs[-1]))
        yield


def rows_a_batch(pack_tokens: int, *, forks_states: bool) -> int:
    """At most. A streamed batch that `forks_states` has room for only so many copies of its prefix's."""
    return max(1, min(pack_tokens // TOKENS_A_ROW, _MOST_ROWS)) if forks_states else _MOST_ROWS


def by_length(
    lengths: np.ndarray, most_tokens: int, *, most_rows: int = _MOST_ROWS, exact_past: int | None = None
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
