"""Pieces of the Triton kernels.

A program dequantises one tile of one matrix, held as [rows, runs, 8]. A run is eight neighbours in a row. They fill
one 16-byte store, and as a rule come from one word of codes and share one scale, which is then loaded once for them.
"""

from __future__ import annotations

from mmlu_fast.kernels.backends import jit, tl
from mmlu_fast.kernels.primitives import downcast


@jit()
def locate(rows: tl.tensor, columns: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's matrix and rows, each run's first column, the places within a run, and which runs exist."""
    across = tl.cdiv(columns, TILE_COLUMNS)
    row = (tl.program_id(0) // across * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None, None]
    first = (tl.program_id(0) % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS // 8) * 8)[None, :, None]
    exists = (row < rows) & (first < columns)
    return tl.program_id(1).to(tl.int64), row.to(tl.int64), first, tl.arange(0, 8)[None, None, :], exists


@jit()
def group_of(first: tl.tensor, within: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each column's group of `SIZE`, where 0 is the whole row. It is one number for a run, if no run is divided."""
    if SIZE == 0:
        group = first * 0
    elif SIZE % 8 == 0:
        group = first // SIZE
    else:
        group = tl.minimum(first + within, columns - 1) // SIZE
    return group


@jit()
def groups_in(columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE == 0:
        groups = 1
    else:
        groups = tl.cdiv(columns, SIZE)
    return groups


@jit()
def store(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    mask: tl.tensor,
) -> None:
    pointers = out + row * row_stride + column.to(tl.int64) * column_stride
    tl.store(pointers, downcast(values, out.dtype.element_ty), mask)


@jit()
def upcast(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To float32. Small floats arrive as bytes and are decoded from their bits, so a card needs no FP8 type."""
    if TYPE == "e4m3":
        bits = x.to(tl.int32)
        half = tl.where((bits & 127) == 127, 0x7E00, (bits & 128) << 8 | (bits & 127) << 7)
        values = float16_of(half) * 256.0
    elif TYPE == "e5m2":
        values = float16_of(x.to(tl.int32) << 8)
    elif TYPE == "e2m1":
        bits = x.to(tl.int32)
        values = float16_of((bits & 8) << 12 | (bits & 7) << 9) * 16384.0
    elif TYPE == "e8m0":  # 0 stands for 2**-127, which float32 holds as a subnormal, and 255 for NaN
        bits = x.to(tl.int32)
        values = (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        values = x.to(tl.float32)
    return values


@jit()
def float16_of(bits: tl.tensor) -> tl.tensor:
    """The float16 with these bits, as float32."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
