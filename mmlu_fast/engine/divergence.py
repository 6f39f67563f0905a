"""The KL divergence from a reference, given both models' last hidden states and heads. No logits are kept."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.runtime.sizes import MIB, free_memory
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.divergence import scan_divergence
from mmlu_fast.kernels.head import Head, transform_logits
from mmlu_fast.kernels.scan import Sums, tile_matmuls, value_of
from mmlu_fast.queries import Answer, States, floats_to_text

# For the hidden states that share a pass over the heads, and again for a slice of a head. The plan leaves this room.
_STATE_BYTES = {"cuda": 32 * MIB, "cpu": 4 * MIB}
_LEAST_ROWS, _MOST_ROWS = 128, 4096  # in a pass
_MOST_SECONDS = 60  # that an answer waits for others before it can be journalled
_HEAD_SHARE = 1 / 8  # at most, of a GPU's free memory, for holding the reference's head there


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

    def on_device_if_room(self, device: torch.device) -> "Projection":
        """Otherwise its slices are sent again for each pass."""
        if not isinstance(self.weight, Tensor) or self.weight.nbytes > _HEAD_SHARE * free_memory(device):
            return self
        return self._replace(weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))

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

    states_of: Callable[[int], States]  # by query number
    head: Projection | None  # None where the states are logits already


class _Outputs(NamedTuple):
    """One model's outputs at some scored positions: hidden states with their head, or logits with none."""

    rows: Tensor
    head: Projection | None

    @classmethod
    def of(cls, states: States, rows: slice, head: Projection | None, device: torch.device) -> Self:
        if head is None and not states.is_logits:
            raise ModelError("the reference's saved states are from a head that it no longer has; delete its folder")
        values = torch.from_numpy(states.rows[rows]).view(getattr(torch, states.dtype))
        return cls(rows=values.to(device), head=None if states.is_logits else head)

    @property
    def vocabulary_size(self) -> int:
        return self.head.weight.shape[0] if self.head else self.rows.shape[1]

    def logits(self, tokens: slice, reader: Reader) -> Tensor:
        """float32 [rows, tokens]."""
        if self.head is None:
            return self.rows[:, tokens].float()
        head = self.head.sliced(self.rows, tokens, reader)
        return transform_logits(tile_matmuls("torch", head.hidden, head.weight), head.bias, head.scale, head.softcap)


class _Waiting(NamedTuple):
    """An answer that waits for a pass over the heads, with both models' states."""

    answer: Answer
    reference: States
    model: States

    @classmethod
    def of(cls, answer: Answer, reference: ReferenceStates) -> Self:
        states = answer.state.decoded() if answer.state else answer.chunk_states
        assert states
        return cls(answer=answer, reference=reference.states_of(answer.number), model=states)

    @property
    def form(self) -> list[tuple[str, bool]]:
        """A run that changes its path or its dtype also changes this."""
        return [(states.dtype, states.is_logits) for states in (self.reference, self.model)]

    def rows_per_pass(self, work_bytes: int) -> int:
        row_bytes = max(self.reference.rows.shape[1], self.model.rows.shape[1])
        return int(np.clip(work_bytes // row_bytes, _LEAST_ROWS, _MOST_ROWS))

    def compared(self, kl: np.ndarray, top_agrees: np.ndarray) -> Answer:
        """The answer, with its positions' divergence in place of their states."""
        if self.answer.state:
            return self.answer._replace(state=None, divergence=(kl.item(), top_agrees.item()))
        return self.answer._replace(chunk_states=None, chunk_kl=floats_to_text(kl), same_top=int(top_agrees.sum()))


def with_divergence(
    batches: Generator[list[Answer], None, None],
    reference: ReferenceStates,
    *,
    model_head: Callable[[], Projection | None],
    token_count: int,
    device: torch.device,
    may_hold_head: bool = False,
) -> Generator[list[Answer], None, None]:
    """The same answers, each with its divergence in place of its states.

    Answers are held back until there are enough for a pass over both heads to be worth making.

    Args:
        model_head: gives the scored model's head, which is known once its first answers have come.
        token_count: the tokenizer's tokens. Heads that are padded to different sizes are compared on these alone.
        may_hold_head: the reference's head may stay on the device, if there is room once the model is loaded.
    """
    work_bytes = _STATE_BYTES["cuda" if device.type == "cuda" else "cpu"]

    @cache
    def reference_head() -> Projection | None:
        return reference.head.on_device_if_room(device) if reference.head and may_hold_head else reference.head

    def compared(waiting: Sequence[_Waiting]) -> Iterator[Answer]:
        for _, group in groupby(waiting, key=attrgetter("form")):
            alike = list(group)
            p, q = _joined([each.reference for each in alike]), _joined([each.model for each in alike])
            kl, top_agrees = np.empty(len(q.rows)), np.empty(len(q.rows), bool)
            passes = math.ceil(len(q.rows) / alike[0].rows_per_pass(work_bytes))
            for start, stop in pairwise(len(q.rows) * number // passes for number in range(passes + 1)):
                rows = slice(start, stop)
                kl[rows], top_agrees[rows] = _kl_and_top_agreement(
                    _Outputs.of(p, rows, reference_head(), device),
                    _Outputs.of(q, rows, model_head(), device),
                    token_count=token_count,
                    work_bytes=work_bytes,
                )
            bounds = np.cumsum([len(each.model.rows) for each in alike[:-1]], dtype=int)
            yield from map(_Waiting.compared, alike, np.split(kl, bounds), np.split(top_agrees, bounds))

    waiting: list[_Waiting] = []
    waiting_rows, last_pass = 0, time.monotonic()
    with closing(batches):
        for answers in batches:
            done: list[Answer] = []
            for answer in answers:
                waiting.append(latest := _Waiting.of(answer, reference))
                waiting_rows += len(latest.model.rows)
                if waiting_rows + len(latest.model.rows) > latest.rows_per_pass(work_bytes):  # no room for another
                    done += compared(waiting)
                    waiting, waiting_rows, last_pass = [], 0, time.monotonic()
            if waiting and time.monotonic() - last_pass > _MOST_SECONDS:
                done += compared(waiting)
                waiting, waiting_rows, last_pass = [], 0, time.monotonic()
            yield done
    yield list(compared(waiting))


def _joined(parts: Sequence[States]) -> States:
    return parts[0]._replace(rows=np.concatenate([part.rows for part in parts]))


@torch.no_grad()
def _kl_and_top_agreement(
    p: _Outputs, q: _Outputs, *, token_count: int, work_bytes: int
) -> tuple[list[float], list[bool]]:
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
    return value_of(total).tolist(), top_agrees.tolist()
