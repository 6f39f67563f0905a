"""A byte for each value, times a scale for its block: FP8 in every variant, and int8."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import ceil_div, jit, tl
from mmlu_fast.kernels.dequantise.bits import byte_values, spread
from mmlu_fast.kernels.dequantise.layout import ROWS, Cut, Layout, Part
from mmlu_fast.kernels.dequantise.tiles import group_of, groups_in, locate, store, upcast

FLOAT8_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e8m0fnu: "e8m0"}


@jit("scales_stride", "zeros_stride")
def _dequantise_scaled_kernel(
    out: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    codes: tl.tensor,
    codes_stride: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    zeros: tl.tensor,
    zeros_stride: tl.tensor,
    CODE_TYPE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    ZERO_TYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    DIVIDES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    column = first + within
    inside = (row < rows) & (column < columns)
    values = upcast(tl.load(codes + matrix * codes_stride + row * columns + column, inside), CODE_TYPE)
    block = group_of(first, within, columns, BLOCK_COLUMNS)
    if BLOCK_ROWS == 0:
        block = block + row * 0
    else:
        block = block + row // BLOCK_ROWS * groups_in(columns, BLOCK_COLUMNS)
    if zeros is not None:
        values -= upcast(tl.load(zeros + matrix * zeros_stride + block, exists), ZERO_TYPE)
    scale = upcast(tl.load(scales + matrix * scales_stride + block, exists), SCALE_TYPE)
    if DIVIDES:
        values = tl.div_rn(values, tl.broadcast_to(scale, values.shape))
    else:
        values *= scale
    store(out + matrix * matrix_stride, values, row, column, row_stride, column_stride, inside)


@dataclass(frozen=True, kw_only=True)
class Scaled(Layout):
    """A type is one of `FLOAT8_TYPES`, or "plain" for any other dtype. A block's size of 0 is the whole side."""

    code_type: str
    scale_type: str = "plain"
    zero_type: str | None = None
    block_rows: int = 0
    block_columns: int = 0
    divides: bool = False

    PART_NAMES = ("codes", "scales", "zeros")
    CODE_DTYPE = None
    kernel = _dequantise_scaled_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        by_block = Part(
            shape=(ceil_div(rows, self.block_rows or rows), ceil_div(columns, self.block_columns or columns)),
            cut=Cut(per_row=Fraction(1, self.block_rows)) if self.block_rows else None,
        )
        zeros = {"zeros": by_block} if self.zero_type else {}
        return {"codes": Part((rows, columns), ROWS), "scales": by_block} | zeros

    def reference(self, rows: int, columns: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        # Where blocks fill the rows, a view of the values takes the place of repeating each scale for every row.
        together = self.block_rows if self.block_rows and rows % self.block_rows == 0 else 1
        values = byte_values(codes).view(rows // together, together, columns)

        def by_value(by_block: Tensor) -> Tensor:
            block = (self.block_rows // together, self.block_columns)
            return spread(by_block.float(), (len(values), columns), block)[:, None]

        if zeros is not None:
            values -= by_value(zeros)
        return (values.div_ if self.divides else values.mul_)(by_value(scales)).view(rows, columns)
