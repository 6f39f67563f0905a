"""bitsandbytes' NF4 and FP4: codes into a table, with a scale for each block that may itself be quantised."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import ceil_div, jit, tl
from mmlu_fast.kernels.dequantise.bits import looked_up
from mmlu_fast.kernels.dequantise.layout import Cut, Layout, Part
from mmlu_fast.kernels.dequantise.tiles import locate, store


@jit("scales_stride", "table_stride", "nested_scales_stride", "nested_table_stride", "offset_stride")
def _dequantise_bnb_kernel(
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
    table: tl.tensor,
    table_stride: tl.tensor,
    nested_scales: tl.tensor,
    nested_scales_stride: tl.tensor,
    nested_table: tl.tensor,
    nested_table_stride: tl.tensor,
    offset: tl.tensor,
    offset_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    NESTED_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    start = row * columns + first
    pairs = tl.load(codes + matrix * codes_stride + start // 2 + tl.arange(0, 4)[None, None, :], exists, other=0)
    values = tl.load(table + matrix * table_stride + tl.interleave(pairs >> 4, pairs & 15).to(tl.int32))
    block = start // BLOCK_SIZE
    stored_scale = tl.load(scales + matrix * scales_stride + block, exists, other=0)
    if NESTED_SIZE:
        scale = tl.load(nested_table + matrix * nested_table_stride + stored_scale.to(tl.int32)).to(tl.float32)
        scale *= tl.load(nested_scales + matrix * nested_scales_stride + block // NESTED_SIZE, exists).to(tl.float32)
        scale += tl.load(offset + matrix * offset_stride)
    else:
        scale = stored_scale.to(tl.float32)
    values = values.to(tl.float32) * scale
    store(out + matrix * matrix_stride, values, row, first + within, row_stride, column_stride, exists)


@dataclass(frozen=True, kw_only=True)
class Bnb(Layout):
    """The matrix is one run of values, so a block may span rows. A byte's high half comes first."""

    block_size: int
    nested_size: int = 0  # how many of the scales share a scale, if they are codes into a table too

    PART_NAMES = ("codes", "scales", "table", "nested_scales", "nested_table", "offset")
    CODE_DTYPE = torch.uint8
    kernel = _dequantise_bnb_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        def one_for(values: int) -> Part:
            return Part((ceil_div(rows * columns, values),), Cut(per_row=Fraction(columns, values)))

        parts = {"codes": one_for(2), "scales": one_for(self.block_size), "table": Part((16,), None)}
        if self.nested_size:
            parts["nested_scales"] = one_for(self.block_size * self.nested_size)
            parts |= {"nested_table": Part((256,), None), "offset": Part((1,), None)}
        return parts

    def has_kernel(self, rows: int, columns: int) -> bool:
        return columns % 8 == 0 and self.block_size % 8 == 0

    def reference(
        self, rows: int, columns: int, codes: Tensor, scales: Tensor, table: Tensor, **nested: Tensor
    ) -> Tensor:
        if nested:
            scales = looked_up(nested["nested_table"].float(), scales)
            scales = _scaled_by_block(scales, nested["nested_scales"], self.nested_size) + nested["offset"]
        values = looked_up(table.float(), torch.stack([codes >> 4, codes & 15], -1).flatten())[: rows * columns]
        return _scaled_by_block(values, scales, self.block_size).view(rows, columns)


def _scaled_by_block(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    return values.mul_(scales.repeat_interleave(block_size)[: len(values)])
