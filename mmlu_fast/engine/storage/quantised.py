"""A weight that is stored as codes and scales, and how to dequantise any range of its rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mmlu_fast.engine.runtime.sizes import large_empty
from mmlu_fast.engine.storage.stored import FileTensor, Stored
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise import dequantise_into
from mmlu_fast.kernels.dequantise.layout import ROWS, Cut, Layout

DEQUANTISE_BYTES = 24  # held at most, for each value that plain PyTorch is dequantising


@dataclass(frozen=True)
class Quantised:
    """A quantised weight: the stored tensors that make it, how each is cut by rows, and how to dequantise them.

    The rows of a stack of matrices, such as a mixture's experts, are the matrices.
    """

    name: str
    shape: tuple[int, ...]  # once dequantised
    parts: tuple[Stored, ...]
    cuts: tuple[Cut | None, ...]  # by part; None for one that every row needs whole
    # A layout, which has a kernel, or a function that takes the parts of some rows and gives those rows in float32.
    dequantise: Layout | Callable[..., Tensor]
    rows_together: int = 1  # rows that cannot be dequantised apart, beyond what the cuts imply
    transposed: bool = False  # each matrix is the transpose of the layout's
    flat_rows: bool = False  # the layout's matrix has all but the first dimension as its columns

    @classmethod
    def of(
        cls, name: str, shape: Sequence[int], layout: Layout, parts: Sequence[Stored], *, transposed: bool = False
    ) -> Self:
        """A matrix or a stack of them. Raises a ModelError that names any part whose shape is not the layout's."""
        if len(shape) not in (2, 3):
            raise ModelError(f"{name} is quantised and has shape {list(shape)}, which is neither a matrix nor a stack")
        stack, (rows, columns) = tuple(shape[:-2]), shape[-2:][::-1] if transposed else shape[-2:]
        shaped, cuts = [], []
        for part, expected in zip(parts, layout.parts(rows, columns).values(), strict=True):
            is_shared = bool(stack) and math.prod(part.shape) == 1 and stack != (1,)
            shaped.append(_with_shape(part, expected.shape if is_shared else stack + expected.shape))
            cuts.append(None if is_shared else ROWS if stack else expected.cut)
        return cls(name, tuple(shape), tuple(shaped), tuple(cuts), dequantise=layout, transposed=transposed)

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
        """So many rows of the weight in `dtype`, from their parts on the device."""
        return self.dequantise_into(large_empty((rows, *self.shape[1:]), dtype, parts[0].device), parts, most_values)

    def dequantise_into(self, out: Tensor, parts: Sequence[Tensor], most_values: int) -> Tensor:
        """Overwrite `out`, which may be any view. Plain PyTorch dequantises about `most_values` at a time."""
        if isinstance(self.dequantise, Layout):
            matrices = out.view(len(out), -1) if self.flat_rows else out.mT if self.transposed else out
            dequantise_into(matrices, self.dequantise, parts, most_values=most_values)
            return out
        step = max(1, most_values // (math.prod(self.shape[1:]) * self.step)) * self.step
        for start in range(0, len(out), step):
            stop = min(start + step, len(out))
            pieces = (cut.take(part, start, stop) if cut else part for part, cut in zip(parts, self.cuts, strict=True))
            out[start:stop] = self.dequantise(*pieces).reshape(stop - start, *self.shape[1:])
        return out


Weight = Stored | Quantised


def stored_by_rows(weight: Weight) -> bool:
    """Whether any one row can be read by itself."""
    return not isinstance(weight, Quantised) or (
        weight.step == 1 and all(not cut or cut.dim == 0 for cut in weight.cuts)
    )


def transformed(weight: Weight, change: Callable[[Tensor], Tensor], *, rows_together: int = 1) -> Quantised:
    """The weight with a change made to its float32 rows, which it must see `rows_together` at a time.

    Its first part must have a row for each of the weight's, as in GGUF.
    """
    if not isinstance(weight, Quantised):
        weight = Quantised(name=weight.name, shape=weight.shape, parts=(weight,), cuts=(ROWS,), dequantise=Tensor.float)
    unchanged = weight

    def dequantise(*parts: Tensor) -> Tensor:
        rows = len(parts[0])  # which are already few enough for the work space
        return change(unchanged.dequantised(parts, rows, torch.float32, rows * math.prod(unchanged.shape[1:])))

    together = math.lcm(weight.rows_together, rows_together)
    return replace(weight, dequantise=dequantise, rows_together=together, transposed=False)


def _with_shape(part: Stored, shape: tuple[int, ...]) -> Stored:
    """Makers differ in where they put dimensions of size 1."""
    if part.shape == shape or not isinstance(part, FileTensor):
        return part
    if [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
        raise ModelError(
            f"{part.name} in {part.file.name} has shape {list(part.shape)}, but the tensors beside it "
            f"call for {list(shape)}"
        )
    return replace(part, shape=shape)
