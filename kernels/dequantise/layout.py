"""What every quantised format states about itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """Which entries of a part belong to which rows of the weight."""

    dim: int = 0
    per_row: Fraction = Fraction(1)

    def of(self, start: int, stop: int) -> slice:
        return slice(int(start * self.per_row), math.ceil(stop * self.per_row))

    def take(self, part: Tensor, start: int, stop: int) -> Tensor:
        return part[(slice(None),) * self.dim + (self.of(start, stop),)]


ROWS, COLUMNS = Cut(), Cut(1)


class Part(NamedTuple):
    """One of the stored tensors that make a matrix."""

    shape: tuple[int, ...]
    cut: Cut | None  # None where every row needs all of it


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a matrix of [rows, columns], which are a projection's outputs and inputs, lies in its stored tensors.

    The kernel takes each field as a constant of the same name in upper case, and each of `PART_NAMES` as a pointer
    with the stride from one matrix to the next. A part that the layout does without is None.
    """

    PART_NAMES: ClassVar[tuple[str, ...]]
    CODE_DTYPE: ClassVar[torch.dtype | None]  # of the first part, where the kernel depends on it
    kernel: ClassVar[Any]

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        raise NotImplementedError

    def reference(self, rows: int, columns: int, *args: Any, **parts: Any) -> Tensor:
        """The matrix in float32, from its parts by name. They are left as they are."""
        raise NotImplementedError

    def has_kernel(self, rows: int, columns: int) -> bool:
        return True

    def rows_together(self, columns: int) -> int:
        """A range of rows can be dequantised by itself if it begins at a multiple of this."""
        return math.lcm(*(part.cut.per_row.denominator for part in self.parts(1, columns).values() if part.cut))

    @property
    def example_columns(self) -> int:
        return 512

    def random_parts(self, dtypes: Sequence[torch.dtype], *, matrices: int, rows: int, columns: int) -> list[Tensor]:
        """Seeded parts on the CPU, each [matrices, ...], that hold every code and give finite values."""
        generator = torch.Generator().manual_seed(0)
        return [
            self.random_part(name, (matrices, *part.shape), dtype, generator)
            for (name, part), dtype in zip(self.parts(rows, columns).items(), dtypes, strict=True)
        ]

    def random_part(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if dtype.is_floating_point:
            values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values * 8 - 4 if name == "codes" else values + 0.25).to(dtype)
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, generator=generator, dtype=torch.uint8, device="cpu").view(dtype)
