"""The KL divergence from a reference, given both models' last hidden states and heads. No logits are kept."""

import time
from base64 import b64decode
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.runtime.sizes import MIB
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.divergence import scan_divergence
from mmlu_fast.kernels.head import Head, transform_logits
from mmlu_fast.kernels.scan import Sums, tile_matmuls, value_of
from mmlu_fast.queries import Answer, LastState

# For the hidden states that share a pass over the heads, and again for a slice of a head. The plan leaves this room.
_STATE_BYTES = {"cuda": 32 * MIB, "cpu": 4 * MIB}
_LEAST_ROWS, _MOST_ROWS = 128, 4096  # in a pass
_MOST_SECONDS = 60  # that an answer waits for others before it can be journalled


class Projection(NamedTuple):
    """A fused head, apart from its model. A streamed model's weight is still in its file."""

    weight: Tensor | Weight
    bias: Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, head: FusedHead) -> Self:
        weight, bias = head.weights.whole_head()
        return cls(weight=weight, bias=bias, scale=head.scale, softcap=head.softcap)

    def on_host(self) -> "Projection":
        """A copy that keeps nothing of the model alive."""
        weight = self.weight.detach().to("cpu", copy=True) if isinstance(self.weight, Tensor) else self.weight
        bias = None if self.bias is None else self.bias.detach().to("cpu", copy=True)
        return self._replace(weight=weight, bias=bias)

    def sliced(self, hidden: Tensor, tokens: slice, reader: Reader) -> Head:
        """The kernels' arguments for a slice of the vocabulary, on the device of the hidden states."""
        if isinstance(self.weight, Tensor):
            weight = self.weight[tokens].to(hidden.device)
        else:
            stored = self.weight.rows(tokens.start, tokens.stop)
            with reader.holding([stored], only_remote=True):
                weight = reader.read(stored, hidden.dtype)
        bias = None if self.bias is None else self.bias[tokens].to(hidden.device)
        return Head(hidden=hidden, weight=weight, bias=bias, scale=self.scale, softcap=self.softcap)


class ReferenceStates(NamedTuple):
    """All that is kept of a reference once it has run."""

    states: Mapping[int, LastState]  # by query number
    head: Projection | None  # None where the states are logits already


class _Outputs(NamedTuple):
    """One model's outputs at some scored positions: hidden states with their head, or logits with none."""

    rows: Tensor
    head: Projection | None

    @classmethod
    def of(cls, states: Sequence[LastState], head: Projection | None, device: torch.device) -> Self:
        if head is None and not states[0].is_logits:
            raise ModelError("the reference's saved states are from a head that it no longer has; delete its folder")
        raw = torch.from_numpy(np.stack([np.frombuffer(b64decode(state.data), np.uint8) for state in states]))
        return cls(
            rows=raw.view(getattr(torch, states[0].dtype)).to(device), head=None if states[0].is_logits else head
        )

    @property
    def vocabulary_size(self) -> int:
        return self.head.weight.shape[0] if self.head else self.rows.shape[1]

    def logits(self, tokens: slice, reader: Reader) -> Tensor:
        """float32 [rows, tokens]."""
        if self.head is None:
            return self.rows[:, tokens].float()
        head = self.head.sliced(self.rows, tokens, reader)
        return transform_logits(tile_matmuls("torch", head.hidden, head.weight), head.bias, head.scale, head.softcap)


def with_divergence(
    batches: Generator[list[Answer], None, None],
    reference: ReferenceStates,
    *,
    model_head: Callable[[], Projection | None],
    token_count: int,
    device: torch.device,
) -> Generator[list[Answer], None, None]:
    """The same answers, each with its divergence in place of its state.

    Answers are held back until there are enough for a pass over both heads to be worth making.

    Args:
        model_head: gives the scored model's head, which is known once its first answers have come.
        token_count: the tokenizer's tokens. Heads that are padded to different sizes are compared on these alone.
    """
    work_bytes = _STATE_BYTES["cuda" if device.type == "cuda" else "cpu"]

    def states_of(answer: Answer) -> tuple[LastState, LastState]:
        assert answer.state
        return reference.states[answer.number], answer.state

    def rows_per_pass(answer: Answer) -> int:
        row_bytes = max(state.nbytes for state in states_of(answer))
        return int(np.clip(work_bytes // row_bytes, _LEAST_ROWS, _MOST_ROWS))

    def compared(answers: Sequence[Answer]) -> Iterator[Answer]:
        # A run that changes its path or its dtype also changes the form of its states.
        for _, group in groupby(answers, key=lambda answer: [(s.dtype, s.is_logits) for s in states_of(answer)]):
            alike = list(group)
            rows = rows_per_pass(alike[0])
            for start in range(0, len(alike), rows):
                in_pass = alike[start : start + rows]
                reference_states, model_states = zip(*map(states_of, in_pass), strict=True)
                divergences = _kl_and_top_agreement(
                    _Outputs.of(reference_states, reference.head, device),
                    _Outputs.of(model_states, model_head(), device),
                    token_count=token_count,
                    work_bytes=work_bytes,
                )
                for answer, divergence in zip(in_pass, divergences, strict=True):
                    yield answer._replace(state=None, divergence=divergence)

    waiting: list[Answer] = []
    last_pass = time.monotonic()
    with closing(batches):
        for answers in batches:
            waiting += answers
            if waiting and (len(waiting) >= rows_per_pass(waiting[0]) or time.monotonic() - last_pass > _MOST_SECONDS):
                yield list(compared(waiting))
                waiting, last_pass = [], time.monotonic()
            else:
                yield []
    yield list(compared(waiting))


@torch.no_grad()
def _kl_and_top_agreement(p: _Outputs, q: _Outputs, *, token_count: int, work_bytes: int) -> list[tuple[float, bool]]:
    """For each row, KL(p || q) and whether the two top tokens agree. The heads are scanned slice by slice."""
    vocabulary_size = p.vocabulary_size
    if q.vocabulary_size != vocabulary_size:
        vocabulary_size = min(token_count, p.vocabulary_size, q.vocabulary_size)
    hidden_sizes = [outputs.rows.shape[1] for outputs in (p, q) if outputs.head]
    # With two heads the kernel makes no logits, and a token costs only its row of weights.
    token_bytes = 4 * max(hidden_sizes) if p.head and q.head else 8 * max([len(p.rows), *hidden_sizes])
    slice_tokens = max(work_bytes // token_bytes, 1)

    reader = Reader(p.rows.device, chunk_bytes=work_bytes // 8, dequantise_bytes=work_bytes // 2)
    total = None
    for first in range(0, vocabulary_size, slice_tokens):
        tokens = slice(first, min(first + slice_tokens, vocabulary_size))
        if p.head and q.head:
            _, sums = scan_divergence(
                p.head.sliced(p.rows, tokens, reader), q.head.sliced(q.rows, tokens, reader), argmax=True
            )
        else:
            sums = Sums.of([p.logits(tokens, reader), q.logits(tokens, reader)], 0, argmax=True, moment=True)
        assert sums.top_id is not None and sums.moment is not None
        # In float32, joining hundreds of slices one by one would add up their rounding errors.
        sums = Sums(
            row_max=sums.row_max.double(),
            sum_exp=sums.sum_exp.double(),
            top_id=sums.top_id + first,
            moment=sums.moment.double(),
        )
        total = sums if total is None else Sums.cat([total, sums], dim=2).joined()
    assert total and total.top_id is not None
    top_agrees = total.top_id[0, :, 0] == total.top_id[1, :, 0]
    return list(zip(value_of(total).tolist(), top_agrees.tolist(), strict=True))
