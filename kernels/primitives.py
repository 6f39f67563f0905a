"""Pieces of Triton that several kernels use."""

from __future__ import annotations

from mmlu_fast.kernels.backends import INTERPRETED, jit, tl

_INTERPRETED = tl.constexpr(INTERPRETED) if tl else False


@jit()
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, accumulated in float32 and never through TF32."""
    if _INTERPRETED or a.dtype != b.dtype:  # the interpreter would multiply bfloat16's bit patterns as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@jit()
def downcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounded to the nearest."""
    if _INTERPRETED and dtype == tl.bfloat16:  # the interpreter would cut the low bits off
        bits = x.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, nearest, x)
    return x.to(dtype)


@jit()
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap). Near 0 the sigmoid's form cancels, so a series takes over."""
    x = x * (1.0 / cap)
    square = x * x
    series = x + x * square * (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3)
    return cap * tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)
