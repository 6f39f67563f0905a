"""KL from a reference over the whole vocabulary, given both models' last states and heads. No logits are kept."""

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
from mmlu_fast.kernels.divergence import scan_divergence, value_of
from mmlu_fast.kernels.head import Head, transform_logits
from mmlu_fast.kernels.scan import Sums, tile_matmuls
from mmlu_fast.queries import Answer, LastState

# Of states that share a pass over the heads, and the most for a slice of one. They fit in what a plan sets aside.
_STATE_BYTES = {"cuda": 32 * MIB, "cpu": 4 * MIB}
_MOST_SECONDS = 60  # that an answer waits for others, and so for the journal


class Projection(NamedTuple):
    """A fused head, apart from its model."""

    weight: Tensor | Weight
    bias: Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, head: FusedHead) -> Self:
        return cls(*head.weights.whole_head(), head.scale, head.softcap)

    def on_host(self) -> "Projection":
        """A copy that keeps nothing of the model alive."""
        weight, bias = (x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x for x in self[:2])
        return self._replace(weight=weight, bias=bias)  # type: ignore[arg-type]

    def part(self, states: Tensor, tokens: slice, reader: Reader) -> Head:
        if isinstance(self.weight, Tensor):
            weight = self.weight[tokens].to(states.device)
        else:
            with reader.holding([stored := self.weight.rows(tokens.start, tokens.stop)], only_remote=True):
                weight = reader.read(stored, states.dtype)
        bias = None if self.bias is None else self.bias[tokens].to(states.device)
        return Head(states, weight, bias, self.scale, self.softcap)


class ReferenceStates(NamedTuple):
    states: Mapping[int, LastState]  # by query number
    head: Projection | None  # None where they are logits already


class _Side(NamedTuple):
    rows: Tensor
    head: Projection | None

    @classmethod
    def of(cls, states: Sequence[LastState], head: Projection | None, device: torch.device) -> Self:
        raw = torch.from_numpy(np.stack([np.frombuffer(b64decode(state.data), np.uint8) for state in states]))
        if head is None and not states[0].is_logits:
            raise ModelError("the reference's saved states are from a head that it no longer has; delete its folder")
        return cls(raw.view(getattr(torch, states[0].dtype)).to(device), None if states[0].is_logits else head)

    @property
    def vocabulary(self) -> int:
        return self.head.weight.shape[0] if self.head else self.rows.shape[1]

    def logits(self, tokens: slice, reader: Reader) -> Tensor:
        if self.head is None:
            return self.rows[:, tokens].float()
        part = self.head.part(self.rows, tokens, reader)
        return transform_logits(tile_matmuls("torch", part.hidden, part.weight), *part[2:])


def with_divergence(
    steps: Generator[list[Answer], None, None],
    reference: ReferenceStates,
    own_head: Callable[[], Projection | None],
    device: torch.device,
) -> Generator[list[Answer], None, None]:
    """The same answers, with their divergence in place of their states. They wait until a pass is worth making."""
    budget, held = _STATE_BYTES["cuda" if device.type == "cuda" else "cpu"], list[Answer]()

    def pair(answer: Answer) -> tuple[LastState, LastState]:
        assert answer.state
        return reference.states[answer.number], answer.state

    def most(answer: Answer) -> int:
        return int(np.clip(budget // max(state.nbytes for state in pair(answer)), 128, 4096))

    def released() -> Iterator[Answer]:
        for _, members in groupby(held, key=lambda answer: [state[:2] for state in pair(answer)]):
            alike = list(members)
            for start in range(0, len(alike), step := most(alike[0])):
                block = alike[start : start + step]
                theirs, ours = zip(*map(pair, block), strict=True)
                found = _divergences(
                    _Side.of(theirs, reference.head, device), _Side.of(ours, own_head(), device), budget
                )
                yield from (o._replace(state=None, divergence=own) for o, own in zip(block, found, strict=True))
        held.clear()

    since = time.monotonic()
    with closing(steps):
        for answers in steps:
            held += answers
            if held and (len(held) >= most(held[0]) or time.monotonic() - since > _MOST_SECONDS):
                yield list(released())
                since = time.monotonic()
            else:
                yield []
    yield list(released())


@torch.no_grad()
def _divergences(p: _Side, q: _Side, budget: int) -> list[tuple[float, bool]]:
    """Each row's KL, and whether the top tokens agree."""
    if p.vocabulary != q.vocabulary:
        raise ModelError(f"the reference's head has {p.vocabulary:,} tokens, and the model's has {q.vocabulary:,}")
    reader, whole = Reader(p.rows.device, budget // 8, budget // 2), None
    widths = [side.rows.shape[1] for side in (p, q) if side.head]
    step = max(budget // (4 * max(widths) if len(widths) == 2 else 8 * max([len(p.rows), *widths])), 1)
    for first in range(0, p.vocabulary, step):
        tokens = slice(first, first + step)
        if p.head and q.head:
            _, sums = scan_divergence(
                p.head.part(p.rows, tokens, reader), q.head.part(q.rows, tokens, reader), argmax=True
            )
        else:
            sums = Sums.of([p.logits(tokens, reader), q.logits(tokens, reader)], 0, True, True)
        assert sums.top_id is not None and sums.moment is not None
        # Joining hundreds of slices one by one would gather float32's rounding.
        sums = Sums(sums.row_max.double(), sums.sum_exp.double(), sums.top_id + first, sums.moment.double())
        whole = sums if whole is None else Sums.cat([whole, sums], 2).joined()
    assert whole and whole.top_id is not None
    return list(zip(value_of(whole).tolist(), (whole.top_id[0] == whole.top_id[1])[:, 0].tolist(), strict=True))
