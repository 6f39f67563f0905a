"""Four-bit floats, two to a byte: MXFP4 with a power of two for each 32, and NVFP4 with an FP8 scale for each 16."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import jit, tl
from mmlu_fast.kernels.dequantise.bits import e2m1_values, fields
from mmlu_fast.kernels.dequantise.layout import COLUMNS, ROWS, Layout, Part
from mmlu_fast.kernels.dequantise.tiles import locate, store, upcast


@jit("scales_stride", "factor_stride")
def _dequantise_fp4_kernel(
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
    factor: tl.tensor,
    factor_stride: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GLOBAL_SCALE: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    pair, group = first // 2 + tl.arange(0, 4)[None, None, :], first // GROUP_SIZE
    if BY_COLUMNS:
        pair_at, scale_at = pair.to(tl.int64) * rows + row, group.to(tl.int64) * rows + row
    else:
        pair_at, scale_at = row * (columns // 2) + pair, row * (columns // GROUP_SIZE) + group
    pairs = tl.load(codes + matrix * codes_stride + pair_at, exists)
    scale = upcast(tl.load(scales + matrix * scales_stride + scale_at, exists), SCALE_TYPE)
    if factor is not None:
        global_scale = tl.load(factor + matrix * factor_stride).to(tl.float32)
        if GLOBAL_SCALE == "divides":
            scale = tl.div_rn(scale, tl.full(scale.shape, 1.0, tl.float32) * global_scale)
        else:
            scale *= global_scale
    values = upcast(tl.interleave(pairs & 15, pairs >> 4), "e2m1") * scale
    store(out + matrix * matrix_stride, values, row, first + within, row_stride, column_stride, exists)


@dataclass(frozen=True, kw_only=True)
class Fp4(Layout):
    """A byte's low half comes first. NVFP4's scales are themselves scaled, by one `factor` for the whole matrix."""

    group_size: int
    scale_type: str  # as in `Scaled`
    global_scale: Literal["multiplies", "divides"] | None = None
    by_columns: bool = False  # the codes and the scales are stored transposed

    PART_NAMES = ("codes", "scales", "factor")
    CODE_DTYPE = torch.uint8
    kernel = _dequantise_fp4_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        def part(entries: int) -> Part:
            return Part((entries, rows), COLUMNS) if self.by_columns else Part((rows, entries), ROWS)

        if columns % self.group_size:
            raise ValueError(f"{columns} columns are not whole groups of {self.group_size}")
        factor = {"factor": Part((1,), None)} if self.global_scale else {}
        return {"codes": part(columns // 2), "scales": part(columns // self.group_size)} | factor

    def has_kernel(self, rows: int, columns: int) -> bool:
        return self.group_size % 8 == 0

    def reference(self, rows: int, columns: int, codes: Tensor, scales: Tensor, factor: Tensor | None = None) -> Tensor:
        if self.by_columns:
            codes, scales = codes.T, scales.T
        scales = scales.float()
        if factor is not None:
            scales = scales / factor.float() if self.global_scale == "divides" else scales * factor.float()
        return e2m1_values(fields(codes, 4)).view(rows, -1, self.group_size).mul_(scales[..., None]).flatten(1)
