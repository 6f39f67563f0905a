"""Rotary position embedding, in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    ceil_div,
    check_tensor,
    jit,
    launch,
    native,
    native_dtype,
    native_heads,
    power_of_two,
    tl,
)
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.primitives import narrow


def rotary_(states: Tensor, cos: Tensor, sin: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Rotate the first `rotated` values of each head of [..., tokens, heads, size], half against half.

    cos and sin are [..., tokens, rotated], as a model's rotary module gives them; a batch may share them.
    """
    _OPERATOR(states, cos, sin, backend)
    return states


def _rotary(states: Tensor, cos: Tensor, sin: Tensor, backend: str) -> None:
    check_tensor("states", states, ("...", "heads", "size"))
    *batch, tokens, heads, size = states.shape
    if batch and isinstance(cos, Tensor) and cos.shape[:-2].numel() == 1:
        batch = list(cos.shape[:-2])
    check_tensor("cos", cos, (*batch, tokens, "rotated"), like=states)
    check_tensor("sin", sin, tuple(cos.shape), like=states)
    rotated = cos.shape[-1]
    if rotated % 2 or not 0 < rotated <= size:
        raise ValueError(f"cos must have an even width of at most the head size, {size}, not {rotated}")
    flat = turned = states.contiguous()
    if states.ndim > 3:
        flat = turned.flatten(0, -3)
        cos, sin = (x.expand(*states.shape[:-2], -1).flatten(0, -2) for x in (cos, sin))
    order = backend_order(backend, states, native_fits=states.dtype in NATIVE_DTYPES)
    _KERNEL(order, (heads, size, rotated), flat, cos.contiguous(), sin.contiguous())
    if turned is not states:
        states.copy_(turned)


def _run(backend: str, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, heads, size), rotated = states.shape, cos.shape[1]
    if backend == "torch" or states.numel() == 0:
        states.copy_(rotary_reference(states, cos, sin))
    elif backend == "native":
        places = native_heads(states), cos.data_ptr(), sin.data_ptr()
        native.rotary(native_dtype(states), *places, tokens, heads, rotated, torch.get_num_threads())
    else:
        tile, head_block, half_block = tuning.tile("rotary", states), power_of_two(heads), power_of_two(rotated // 2)
        together = max(1, tile.columns // (head_block * half_block))  # tokens: a few key heads would not fill a block
        launch(
            _rotary_kernel, (ceil_div(tokens, together),), states, cos, sin, tokens,
            HEADS=heads, SIZE=size, HALF=rotated // 2, TOKENS=together, HEAD_BLOCK=head_block, HALF_BLOCK=half_block,
            num_warps=tile.warps,
            enable_fp_fusion=False,  # a fused multiply-add would skip a rounding that the model makes
        )  # fmt: skip
    return states


def _examples(noise: Noise, heads: int, size: int, rotated: int) -> Iterator[tuple[Any, ...]]:
    tokens = 3 + 8192 // max(heads * rotated, 1)  # more than one block, and a ragged last one
    yield noise(tokens, heads, size), noise(tokens, rotated).cos(), noise(tokens, rotated).sin()


_KERNEL = Kernel("rotary_", _run, _examples, overwrites=0)
_OPERATOR = Operator("rotary_", _rotary, overwrites="states")


@torch.no_grad()
def rotary_reference(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning, resting = states[..., : cos.shape[1]], states[..., cos.shape[1] :]
    low, high = turning.chunk(2, dim=-1)
    return torch.cat([turning * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None], resting], dim=-1)


@jit()
def _scaled(x: tl.tensor, table: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return narrow(x.to(tl.float32) * tl.load(table, mask).to(tl.float32), x.dtype).to(tl.float32)


@jit("tokens")
def _rotary_kernel(
    states: tl.tensor, cos: tl.tensor, sin: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    TOKENS: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    head, d = tl.arange(0, HEAD_BLOCK)[None, :, None], tl.arange(0, HALF_BLOCK)[None, None, :]
    cells, inside = states + (token * HEADS + head) * SIZE + d, (token < tokens) & (d < HALF)
    mask = (head < HEADS) & inside
    low, high = tl.load(cells, mask), tl.load(cells + HALF, mask)
    cosines, sines = cos + token * 2 * HALF + d, sin + token * 2 * HALF + d
    new_low = _scaled(low, cosines, inside) - _scaled(high, sines, inside)
    new_high = _scaled(high, cosines + HALF, inside) + _scaled(low, sines + HALF, inside)
    tl.store(cells, narrow(new_low, low.dtype), mask)
    tl.store(cells + HALF, narrow(new_high, low.dtype), mask)
