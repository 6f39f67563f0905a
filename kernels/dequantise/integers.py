"""Integers in 32-bit words, with a scale and a zero for each group of inputs: GPTQ, AWQ and compressed-tensors.

A value is `(code - zero) * scale`. A group size of 0 is the whole row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import ceil_div, jit, tl
from mmlu_fast.kernels.dequantise.bits import fields, spread
from mmlu_fast.kernels.dequantise.layout import COLUMNS, ROWS, Cut, Layout, Part
from mmlu_fast.kernels.dequantise.tiles import group_of, groups_in, locate, store


@jit()
def _load_field(
    words: tl.tensor,
    index: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
    PLUS: tl.constexpr = 0,
) -> tl.tensor:
    """Number `index` of those in words that lie `stride` apart, with `PLUS` added as GPTQ's loaders add it."""
    word_at, shift = index * BITS // 32, (index * BITS % 32).to(tl.int32)
    word = tl.load(words + word_at.to(tl.int64) * stride, mask)
    if 32 % BITS == 0:
        field = word + PLUS * ((2**32 - 1) // (2**BITS - 1)) >> shift
    else:  # it may run over into the next word
        following = tl.load(words + (word_at + 1).to(tl.int64) * stride, mask & (shift + BITS > 32), other=0)
        both = following.to(tl.int64) << 32 | word.to(tl.uint32, bitcast=True).to(tl.int64)
        field = (both >> shift).to(tl.int32) + PLUS
    return field & 2**BITS - 1


@jit()
def _load_codes(
    words: tl.tensor,
    first: tl.tensor,
    within: tl.tensor,
    stride: tl.tensor,
    exists: tl.tensor,
    inside: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    if 4 % BITS == 0:  # a run is in one word
        word = tl.load(words + (first * BITS // 32).to(tl.int64) * stride, exists)
        codes = word >> (first * BITS % 32 + within * BITS) & 2**BITS - 1
    else:
        codes = _load_field(words, first + within, stride, inside, BITS)
    return codes


@jit()
def _load_groups(
    order: tl.tensor, first: tl.tensor, within: tl.tensor, columns: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Each column's group, and whether there is such a group. A damaged `order` thus gives NaN, not a stray read."""
    if order is None:
        group = group_of(first, within, columns, GROUP_SIZE)
    else:
        group = tl.load(order + first + within, first + within < columns, other=0).to(tl.int32)
    return group, (group >= 0) & (group < groups_in(columns, GROUP_SIZE))


@jit("zeros_stride", "order_stride")
def _dequantise_gptq_kernel(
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
    order: tl.tensor,
    order_stride: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    REORDERED: tl.constexpr,
    ZERO_OFFSET: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    inside = (row < rows) & (first + within < columns)
    if REORDERED:
        order += matrix * order_stride
    group, is_group = _load_groups(order, first, within, columns, GROUP_SIZE)
    code = _load_codes(codes + matrix * codes_stride + row, first, within, rows, exists, inside, BITS)
    group_zeros = zeros + matrix * zeros_stride + group.to(tl.int64) * tl.cdiv(rows * BITS, 32)
    zero = _load_field(group_zeros, row, 1, exists & is_group, BITS, ZERO_OFFSET)
    scale = tl.load(scales + matrix * scales_stride + group.to(tl.int64) * rows + row, exists & is_group)
    values = (code - zero).to(tl.float32) * tl.where(is_group, scale.to(tl.float32), float("nan"))
    store(out + matrix * matrix_stride, values, row, first + within, row_stride, column_stride, inside)


@jit("zeros_stride")
def _dequantise_awq_kernel(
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
    GROUP_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # Its words run along the outputs, so the tile is of the transposed matrix.
    matrix, column, first, within, exists = locate(columns, rows, TILE_COLUMNS, TILE_ROWS)
    if GROUP_SIZE == 0:
        group = column * 0
    else:
        group = column // GROUP_SIZE
    shift = (within // 2 + within % 2 * 4) * 4
    code = tl.load(codes + matrix * codes_stride + column * (rows // 8) + first // 8, exists) >> shift & 15
    zero = tl.load(zeros + matrix * zeros_stride + group * (rows // 8) + first // 8, exists) >> shift & 15
    scale = tl.load(scales + matrix * scales_stride + group * rows + first + within, exists)
    values = (code - zero).to(tl.float32) * scale.to(tl.float32)
    store(out + matrix * matrix_stride, values, column, first + within, column_stride, row_stride, exists)


@jit("scales_stride", "zeros_stride", "order_stride")
def _dequantise_compressed_kernel(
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
    order: tl.tensor,
    order_stride: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    REORDERED: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    inside = (row < rows) & (first + within < columns)
    if REORDERED:
        order += matrix * order_stride
    group, is_group = _load_groups(order, first, within, columns, GROUP_SIZE)
    groups = groups_in(columns, GROUP_SIZE)
    row_codes = codes + matrix * codes_stride + row * tl.cdiv(columns * BITS, 32)
    code = _load_codes(row_codes, first, within, 1, exists, inside, BITS)
    if HAS_ZEROS:
        zero = _load_field(zeros + matrix * zeros_stride + group, row, groups, exists & is_group, BITS)
    else:
        zero = 2 ** (BITS - 1)
    scale = tl.load(scales + matrix * scales_stride + row * (0 if ONE_SCALE else groups) + group, exists & is_group)
    values = (code - zero).to(tl.float32) * tl.where(is_group, scale.to(tl.float32), float("nan"))
    store(out + matrix * matrix_stride, values, row, first + within, row_stride, column_stride, inside)


@dataclass(frozen=True, kw_only=True)
class _Grouped(Layout):
    group_size: int

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def random_part(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if name == "order":
            return torch.randint(self.groups(shape[-1]), shape, generator=generator, dtype=dtype, device="cpu")
        return super().random_part(name, shape, dtype, generator)


@dataclass(frozen=True, kw_only=True)
class Gptq(_Grouped):
    """Stored as [inputs, outputs], with the codes' words along the inputs and the zeros' along the outputs."""

    bits: int
    reordered: bool = False  # `order` gives each input's group
    zero_offset: int = 0  # the format's first version stores each zero less 1

    PART_NAMES = ("codes", "scales", "zeros", "order")
    CODE_DTYPE = torch.int32
    kernel = _dequantise_gptq_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        groups, by_word = self.groups(columns), Cut(dim=1, per_row=Fraction(self.bits, 32))
        return {
            "codes": Part((ceil_div(columns * self.bits, 32), rows), COLUMNS),
            "scales": Part((groups, rows), COLUMNS),
            "zeros": Part((groups, ceil_div(rows * self.bits, 32)), by_word),
        } | ({"order": Part((columns,), None)} if self.reordered else {})

    def reference(
        self, rows: int, columns: int, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None
    ) -> Tensor:
        bits, values = self.bits, fields(codes.T, self.bits)[:, :columns].float()
        if order is None:
            order = torch.arange(columns, device=codes.device) // (self.group_size or columns)
        if 32 % bits:
            zeros = fields(zeros, bits) + self.zero_offset & (1 << bits) - 1
        else:  # the ones were taken from the whole word, so a zero of 0 has borrowed from its neighbour
            zeros = fields(zeros + self.zero_offset * (2**32 - 1) // (2**bits - 1), bits)
        return values.sub_(zeros.T[:rows].index_select(1, order)).mul_(scales.T.index_select(1, order))


@dataclass(frozen=True, kw_only=True)
class Awq(_Grouped):
    """Four bits, stored as [inputs, outputs]. A word holds its four even outputs and then its four odd ones."""

    PART_NAMES = ("codes", "scales", "zeros")
    CODE_DTYPE = torch.int32
    kernel = _dequantise_awq_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        groups, words, by_word = self.groups(columns), ceil_div(rows, 8), Cut(dim=1, per_row=Fraction(1, 8))
        return {
            "codes": Part((columns, words), by_word),
            "scales": Part((groups, 8 * words), COLUMNS),
            "zeros": Part((groups, words), by_word),
        }

    def has_kernel(self, rows: int, columns: int) -> bool:
        return rows % 8 == 0

    @property
    def example_columns(self) -> int:
        return math.lcm(256, 2 * self.group_size or 1)

    def reference(self, rows: int, columns: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        def in_order(words: Tensor) -> Tensor:
            return fields(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)[:, :rows]

        values = in_order(codes).float().unflatten(0, (len(scales), -1))
        return values.sub_(in_order(zeros)[:, None]).mul_(scales[:, None]).flatten(0, 1).T


@dataclass(frozen=True, kw_only=True)
class CompressedIntegers(_Grouped):
    """The codes' words run along the inputs, and the zeros' along the outputs. Both have half their range added."""

    bits: int
    reordered: bool = False  # `order` gives each input's group
    has_zeros: bool = False
    one_scale: bool = False  # for the whole matrix

    PART_NAMES = ("codes", "scales", "zeros", "order")
    CODE_DTYPE = torch.int32
    kernel = _dequantise_compressed_kernel

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        groups = self.groups(columns)
        parts = {
            "codes": Part((rows, ceil_div(columns * self.bits, 32)), ROWS),
            "scales": Part((1, groups), None) if self.one_scale else Part((rows, groups), ROWS),
        }
        if self.has_zeros:
            parts["zeros"] = Part((ceil_div(rows * self.bits, 32), groups), Cut(per_row=Fraction(self.bits, 32)))
        if self.reordered:
            parts["order"] = Part((columns,), None)
        return parts

    def reference(
        self,
        rows: int,
        columns: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Tensor:
        def by_column(of_groups: Tensor) -> Tensor:
            if order is not None:
                return of_groups.index_select(1, order)
            return spread(of_groups, (rows, columns), (1, self.group_size))

        zero = 1 << self.bits - 1 if zeros is None else by_column(fields(zeros.T, self.bits).T[:rows])
        return fields(codes, self.bits)[:, :columns].float().sub_(zero).mul_(by_column(scales))
