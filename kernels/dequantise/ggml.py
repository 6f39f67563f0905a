"""GGUF's common block types. A block holds its own scales, and then the codes of 32 or 256 neighbours in a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.kernels.backends import jit, tl, upload
from mmlu_fast.kernels.dequantise.bits import e2m1_values, fields, looked_up
from mmlu_fast.kernels.dequantise.layout import ROWS, Layout, Part
from mmlu_fast.kernels.dequantise.tiles import float16_of, locate, store, upcast


@jit()
def _load_float16(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return float16_of(tl.load(at, mask).to(tl.int32) | tl.load(at + 1, mask).to(tl.int32) << 8)


@jit()
def _load_plane(
    start: tl.tensor, index: tl.tensor, within: tl.tensor, mask: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Values `index + within` of what `_planes` makes of the bytes at `start`."""
    VALUES: tl.constexpr = RUN * 8 // BITS
    raw = tl.load(start + (index // VALUES * RUN + index % RUN) + within, mask).to(tl.int32)
    return raw >> (index % VALUES // RUN * BITS) & 2**BITS - 1


@jit()
def _iq4_level(code: tl.tensor) -> tl.tensor:
    """`_IQ4_LEVELS`, from four words of four signed bytes."""
    low = tl.where(code < 4, -0x4052677F, -0x09152231)
    high = tl.where(code < 12, 0x26190D01, 0x71594535)
    return (tl.where(code < 8, low, high) << (24 - code % 4 * 8) >> 24).to(tl.float32)


@jit()
def _values_of_32(block: tl.tensor, at: tl.tensor, within: tl.tensor, mask: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "Q8_0":
        values = tl.load(block + 2 + at + within, mask).to(tl.int8, bitcast=True).to(tl.float32)
        values *= _load_float16(block, mask)
    elif TYPE == "MXFP4":
        values = upcast(_load_plane(block + 1, at, within, mask, 4, 16), "e2m1") * upcast(tl.load(block, mask), "e8m0")
    elif TYPE == "IQ4_NL":
        values = _iq4_level(_load_plane(block + 2, at, within, mask, 4, 16)) * _load_float16(block, mask)
    else:
        HAS_MINIMUM: tl.constexpr = TYPE == "Q4_1" or TYPE == "Q5_1"
        FIVE_BITS: tl.constexpr = TYPE == "Q5_0" or TYPE == "Q5_1"
        after_scales = block + (4 if HAS_MINIMUM else 2)
        codes = _load_plane(after_scales + (4 if FIVE_BITS else 0), at, within, mask, 4, 16)
        if FIVE_BITS:
            codes |= (tl.load(after_scales + at // 8, mask).to(tl.int32) >> within & 1) << 4
        if HAS_MINIMUM:
            values = codes.to(tl.float32) * _load_float16(block, mask) + _load_float16(block + 2, mask)
        else:
            values = (codes - (16 if FIVE_BITS else 8)).to(tl.float32) * _load_float16(block, mask)
    return values


@jit()
def _values_of_256(
    block: tl.tensor, at: tl.tensor, within: tl.tensor, mask: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if TYPE == "Q2_K":
        both = tl.load(block + at // 16, mask).to(tl.int32)
        scale = (both & 15).to(tl.float32) * _load_float16(block + 80, mask)
        minimum = (both >> 4).to(tl.float32) * _load_float16(block + 82, mask)
        values = _load_plane(block + 16, at, within, mask, 2, 32).to(tl.float32) * scale - minimum
    elif TYPE == "Q3_K":
        factor = (
            _load_plane(block + 96, at // 16, 0, mask, 4, 8) | _load_plane(block + 104, at // 16, 0, mask, 2, 4) << 4
        )
        codes = _load_plane(block + 32, at, within, mask, 2, 32) | _load_plane(block, at, within, mask, 1, 32) << 2
        values = (codes - 4).to(tl.float32) * ((factor - 32).to(tl.float32) * _load_float16(block + 108, mask))
    elif TYPE == "Q6_K":
        factor = tl.load(block + 192 + at // 16, mask).to(tl.int8, bitcast=True)
        codes = _load_plane(block, at, within, mask, 4, 64) | _load_plane(block + 128, at, within, mask, 2, 32) << 4
        values = (codes - 32).to(tl.float32) * (factor.to(tl.float32) * _load_float16(block + 208, mask))
    elif TYPE == "IQ4_XS":
        factor = _load_plane(block + 4, at // 32, 0, mask, 4, 1) | _load_plane(block + 2, at // 32, 0, mask, 2, 1) << 4
        scale = (factor - 32).to(tl.float32) * _load_float16(block, mask)
        values = _iq4_level(_load_plane(block + 8, at, within, mask, 4, 16)) * scale
    else:  # Q4_K or Q5_K
        packed = block + 4 + at // 32 % 4
        first, second = tl.load(packed, mask).to(tl.int32), tl.load(packed + 4, mask).to(tl.int32)
        third = tl.load(packed + 8, mask).to(tl.int32)
        factor = tl.where(at < 128, first & 63, third & 15 | first >> 6 << 4)
        offset = tl.where(at < 128, second & 63, third >> 4 | second >> 6 << 4)
        codes = _load_plane(block + (48 if TYPE == "Q5_K" else 16), at, within, mask, 4, 32)
        if TYPE == "Q5_K":
            codes |= _load_plane(block + 16, at, within, mask, 1, 32) << 4
        scale = factor.to(tl.float32) * _load_float16(block, mask)
        values = codes.to(tl.float32) * scale - offset.to(tl.float32) * _load_float16(block + 2, mask)
    return values


@jit()
def _dequantise_ggml_kernel(
    out: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    blocks_stride: tl.tensor,
    TYPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    PAIRED_HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    matrix, row, first, within, exists = locate(rows, columns, TILE_ROWS, TILE_COLUMNS)
    block = blocks + matrix * blocks_stride + (row * (columns // BLOCK_VALUES) + first // BLOCK_VALUES) * BLOCK_BYTES
    if BLOCK_VALUES == 32:
        values = _values_of_32(block, first % 32, within, exists, TYPE)
    else:
        values = _values_of_256(block, first % 256, within, exists, TYPE)
    if PAIRED_HEAD_SIZE:
        in_head = row % PAIRED_HEAD_SIZE
        row += in_head % 2 * (PAIRED_HEAD_SIZE // 2) + in_head // 2 - in_head
    store(out + matrix * matrix_stride, values, row, first + within, row_stride, column_stride, exists)


@dataclass(frozen=True, kw_only=True)
class Ggml(Layout):
    """Make one with `of`."""

    type: str
    block_values: int
    block_bytes: int
    paired_head_size: int = 0  # of heads whose rows are to be put back from `halves_from_pairs`' order

    PART_NAMES = ("blocks",)
    CODE_DTYPE = torch.uint8
    kernel = _dequantise_ggml_kernel

    @classmethod
    def of(cls, name: str) -> Ggml:
        return cls(type=name, block_values=BLOCK_TYPES[name].values, block_bytes=BLOCK_TYPES[name].nbytes)

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        if columns % self.block_values:
            raise ValueError(f"{columns} columns are not whole blocks of {self.block_values}")
        return {"blocks": Part((rows, columns // self.block_values * self.block_bytes), ROWS)}

    def rows_together(self, columns: int) -> int:
        return self.paired_head_size or 1

    def reference(self, rows: int, columns: int, blocks: Tensor) -> Tensor:
        values = BLOCK_TYPES[self.type].reference(blocks.reshape(-1, self.block_bytes)).reshape(rows, columns)
        return halves_from_pairs(values, head_size=self.paired_head_size) if self.paired_head_size else values

    def random_part(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        part = super().random_part(name, shape, dtype, generator)
        blocks = part.view(-1, self.block_bytes)
        for at in BLOCK_TYPES[self.type].exponents_at:
            blocks[:, at] = blocks[:, at] % 8 + (124 if self.type == "MXFP4" else 40)
        return part


def halves_from_pairs(rows: Tensor, *, head_size: int) -> Tensor:
    """llama.cpp rotates neighbouring pairs, and orders a Llama's queries and keys to suit. This undoes that."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


# The references take uint8 [blocks, bytes].

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def _float16_at(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _planes(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives that many values from its lowest bits, then as many from the next, and so on."""
    runs = raw.unflatten(1, (-1, 1, run))
    return torch.cat([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _iq4_levels(raw: Tensor) -> Tensor:
    return looked_up(upload(_IQ4_LEVELS, raw.device), _planes(raw, 4, 16))


def _blocks_of_32(blocks: Tensor, *, bits: int, has_minimum: bool) -> Tensor:
    codes = _planes(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= fields(blocks[:, -20:-16], 1) << 4
    if has_minimum:
        return codes.float().mul_(_float16_at(blocks, 0)).add_(_float16_at(blocks, 2))
    return codes.float().sub_(1 << bits - 1).mul_(_float16_at(blocks, 0))


def _q8_0(blocks: Tensor) -> Tensor:
    return blocks[:, 2:].view(torch.int8) * _float16_at(blocks, 0)


def _mxfp4(blocks: Tensor) -> Tensor:
    return e2m1_values(_planes(blocks[:, 1:], 4, 16)).mul_(blocks[:, :1].view(torch.float8_e8m0fnu).float())


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _iq4_levels(blocks[:, 2:]).mul_(_float16_at(blocks, 0))


def _iq4_xs(blocks: Tensor) -> Tensor:
    factors = _planes(blocks[:, 4:8], 4, 1) | _planes(blocks[:, 2:4], 2, 1) << 4
    scales = factors.float().sub_(32).mul_(_float16_at(blocks, 0))
    return _iq4_levels(blocks[:, 8:]).view(-1, 8, 32).mul_(scales[..., None])


def _q2_k(blocks: Tensor) -> Tensor:
    scales, minimums = (blocks[:, :16] & 15) * _float16_at(blocks, 80), (blocks[:, :16] >> 4) * _float16_at(blocks, 82)
    return _planes(blocks[:, 16:80], 2, 32).view(-1, 16, 16).float().mul_(scales[..., None]).sub_(minimums[..., None])


def _q3_k(blocks: Tensor) -> Tensor:
    factors = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    scales = factors.float().sub_(32).mul_(_float16_at(blocks, 108))
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    return codes.view(-1, 16, 16).float().sub_(4).mul_(scales[..., None])


def _q4_or_q5_k(blocks: Tensor, *, bits: int) -> Tensor:
    """Eight sub-blocks of 32 values, each with a scale and a minimum of six bits."""
    first, second, third = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1) * _float16_at(blocks, 0)
    minimums = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1) * _float16_at(blocks, 2)
    codes = _planes(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    return codes.view(-1, 8, 32).float().mul_(scales[..., None]).sub_(minimums[..., None])


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    scales = blocks[:, 192:208].view(torch.int8) * _float16_at(blocks, 208)
    return codes.view(-1, 16, 16).float().sub_(32).mul_(scales[..., None])


class BlockType(NamedTuple):
    values: int
    nbytes: int
    exponents_at: tuple[int, ...]  # the bytes that hold its scales' exponents, which a random block must keep small
    reference: Callable[[Tensor], Tensor]


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, (1,), partial(_blocks_of_32, bits=4, has_minimum=False)),
    "Q4_1": BlockType(32, 20, (1, 3), partial(_blocks_of_32, bits=4, has_minimum=True)),
    "Q5_0": BlockType(32, 22, (1,), partial(_blocks_of_32, bits=5, has_minimum=False)),
    "Q5_1": BlockType(32, 24, (1, 3), partial(_blocks_of_32, bits=5, has_minimum=True)),
    "Q8_0": BlockType(32, 34, (1,), _q8_0),
    "MXFP4": BlockType(32, 17, (0,), _mxfp4),
    "IQ4_NL": BlockType(32, 18, (1,), _iq4_nl),
    "IQ4_XS": BlockType(256, 136, (1,), _iq4_xs),
    "Q2_K": BlockType(256, 84, (81, 83), _q2_k),
    "Q3_K": BlockType(256, 110, (109,), _q3_k),
    "Q4_K": BlockType(256, 144, (1, 3), partial(_q4_or_q5_k, bits=4)),
    "Q5_K": BlockType(256, 176, (1, 3), partial(_q4_or_q5_k, bits=5)),
    "Q6_K": BlockType(256, 210, (209,), _q6_k),
}
