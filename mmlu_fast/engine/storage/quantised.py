"""A weight that is stored as codes and scales, and how to dequantise any range of its rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mmlu_fast.engine.runtime.sizes import large_empty
from mmlu_fast.engine.storage.stored import Stored

DEQUANTISE_BYTES = 24  # held at most, for each value that is being dequantised


class Cut(NamedTuple):
    """Which entries of a part belong to which rows of the weight."""

    dim: int = 0
    per_row: Fraction = Fraction(1)

    def of(self, start: int, stop: int) -> slice:
        return slice(int(start * self.per_row), math.ceil(stop * self.per_row))


ROWS, COLUMNS = Cut(), Cut(1)


@dataclass(frozen=True)
class Quantised:
    """A quantised weight: the stored tensors that make it, how each is cut by rows, and how to dequantise them."""

    name: str
    shape: tuple[int, ...]  # once dequantised
    parts: tuple[Stored, ...]
    cuts: tuple[Cut | None, ...]  # by part; None for one that every row needs whole
    # Given the parts, cut to the same rows, it returns those rows in float32 and leaves the parts as they are.
    dequantise: Callable[..., Tensor]
    rows_together: int = 1  # rows that cannot be dequantised apart, beyond what the cuts imply

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def step(self) -> int:
        """A range of rows begins at a multiple of this."""
        return math.lcm(self.rows_together, *(cut.per_row.denominator for cut in self.cuts if cut))

    def rows(self, start: int, stop: int) -> Self:
        """These rows as a weight, with nothing read. The weight must be `stored_by_rows`."""
        stop = min(stop, self.shape[0])
        spans = [cut and cut.of(start, stop) for cut in self.cuts]
        parts = tuple(part.rows(s.start, s.stop) if s else part for part, s in zip(self.parts, spans, strict=True))
        return replace(self, shape=(stop - start, *self.shape[1:]), parts=parts)

    def dequantised(self, parts: Sequence[Tensor], rows: int, dtype: torch.dtype, most_values: int) -> Tensor:
        """The weight in `dtype`, from its parts on the device. About `most_values` are dequantised at a time."""
        weight = large_empty((rows, *self.shape[1:]), dtype, parts[0].device)
        step = max(1, most_values // (math.prod(self.shape[1:]) * self.step)) * self.step
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            cut_parts = (
                part[(slice(None),) * cut.dim + (cut.of(start, stop),)] if cut else part
                for part, cut in zip(parts, self.cuts, strict=True)
            )
            weight[start:stop] = self.dequantise(*cut_parts).reshape(stop - start, *self.shape[1:])
        return weight


Weight = Stored | Quantised


def stored_by_rows(weight: Weight) -> bool:
    """Whether any one row can be read by itself."""
    return not isinstance(weight, Quantised) or (
        weight.step == 1 and all(not cut or cut.dim == 0 for cut in weight.cuts)
    )


def transformed(weight: Weight, change: Callable[[Tensor], Tensor], *, rows_together: int = 1) -> Quantised:
    """The weight with a change made to its float32 rows, which it must see `rows_together` at a time."""
    if not isinstance(weight, Quantised):
        weight = Quantised(name=weight.name, shape=weight.shape, parts=(weight,), cuts=(ROWS,), dequantise=Tensor.float)
    dequantise, rest = weight.dequantise, weight.shape[1:]
    return replace(
        weight, dequantise=lambda *parts: change(dequantise(*parts).reshape(-1, *rest)), rows_together=rows_together
    )


def fields(words: Tensor, bits: int) -> Tensor:
    """Unpack the unsigned numbers of `bits` bits that fill the last dimension, lowest bits first, as uint8."""
    raw = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits == 0:
        return torch.stack([raw >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    count = raw.shape[-1] * 8 // bits
    first = torch.arange(count, device=raw.device) * bits
    low, high = (raw.index_select(-1, (first // 8 + i).clamp(max=raw.shape[-1] - 1)).short() for i in (0, 1))
    return ((low | high << 8) >> (first % 8).short() & (1 << bits) - 1).to(torch.uint8)


def looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, with no int64 copy of the codes."""
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def spread(scale: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Repeat one value for each block of the last two dimensions, so that it broadcasts over `shape`."""
    for dim in (-1, -2):
        if scale.shape[dim] > 1 and block[dim] > 1:
            scale = scale.repeat_interleave(block[dim], dim).narrow(dim, 0, shape[dim])
    return scale
