"""Rotary position embedding (RoPE), in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    address,
    ceil_div,
    check_device,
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
from mmlu_fast.kernels.primitives import downcast


def rotary_(
    states: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Rotate the first `rotated` values of each head, in place, and return `states`.

    Args:
        states: Queries or keys, [..., tokens, heads, head size]. To rotate the end of each head, pass a slice.
        cos, sin: [..., tokens, rotated], as a model's rotary module gives them: a column for the first value of each
            pair, then one for the second. A batch may share them. They have the dtype of `states`, or else float32
            (OLMo 2), and then only the result is rounded.
        interleaved: Pair each value with its neighbour (DeepSeek, GLM). Otherwise the first half of the rotated values
            is paired with the second.
        half_tables: `cos` and `sin` have one column for each pair, [..., tokens, rotated / 2] (gpt-oss).
    """
    _OPERATOR(states, cos, sin, interleaved, half_tables, backend)
    return states


def _rotary(states: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, half_tables: bool, backend: str) -> None:
    check_tensor("states", states, ("...", "heads", "head size"))
    *batch, tokens, heads, head_size = states.shape
    if batch and isinstance(cos, Tensor) and cos.shape[:-2].numel() == 1:
        batch = list(cos.shape[:-2])
    check_tensor("cos", cos, (*batch, tokens, "rotated"))
    check_device("cos", cos, states)
    if cos.dtype not in (states.dtype, torch.float32):
        raise TypeError(f"cos has dtype {cos.dtype}, but must have float32 or the input's, {states.dtype}")
    check_tensor("sin", sin, tuple(cos.shape), like=cos)
    rotated = 2 * cos.shape[-1] if half_tables else cos.shape[-1]
    if rotated % 2 or not 0 < rotated <= head_size:
        raise ValueError(f"cos must cover an even number of values, at most the head size, {head_size}, not {rotated}")

    target = states if _has_separate_heads(states) else states.contiguous()
    if states.ndim > 3:
        cos, sin = (table.expand(*states.shape[:-2], -1).flatten(0, -2) for table in (cos, sin))
    order = backend_order(backend, states, native_fits=cos.dtype in NATIVE_DTYPES)
    specialisation = (heads, head_size, rotated, cos.dtype, interleaved, half_tables)
    _KERNEL(order, specialisation, target.flatten(0, -3), cos.contiguous(), sin.contiguous(), interleaved, half_tables)
    if target is not states:
        states.copy_(target)


def _has_separate_heads(states: Tensor) -> bool:
    """Whether it is [tokens, heads, head size] in that order, with gaps at most, so that it can be written as it is."""
    if states.ndim != 3:
        return False
    token_stride, head_stride, value_stride = states.stride()
    return value_stride == 1 and head_stride >= states.shape[2] and token_stride >= states.shape[1] * head_stride


def _run(backend: str, states: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, half_tables: bool) -> Tensor:
    if backend == "torch" or states.numel() == 0:
        return states.copy_(rotary_reference(states, cos, sin, interleaved=interleaved, half_tables=half_tables))
    if backend == "native":
        return _run_native(states, cos, sin, interleaved, half_tables)

    tokens, heads, _ = states.shape
    pairs = cos.shape[1] if half_tables else cos.shape[1] // 2
    tile = tuning.tile("rotary", states)
    block_pairs = power_of_two(pairs)
    block_heads = min(power_of_two(heads), max(1, tile.columns // block_pairs))
    block_tokens = max(1, tile.columns // (block_heads * block_pairs))  # a few key heads would not fill a block
    launch(
        _rotary_kernel,
        (ceil_div(tokens, block_tokens), ceil_div(heads, block_heads)),
        states,
        cos=cos,
        sin=sin,
        tokens=tokens,
        token_stride=states.stride(0),
        head_stride=states.stride(1),
        HEADS=heads,
        PAIRS=pairs,
        INTERLEAVED=interleaved,
        HALF_TABLES=half_tables,
        BLOCK_TOKENS=block_tokens,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=block_pairs,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # a fused multiply-add would skip a rounding that the model makes
    )
    return states


def _run_native(states: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, half_tables: bool) -> Tensor:
    """The native loop pairs halves, with whole tables in the heads' dtype. Any other form goes through a copy."""
    if half_tables:
        cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
    (tokens, heads, _), rotated = states.shape, cos.shape[1]
    halves = states
    if interleaved or cos.dtype != states.dtype:
        halves = _by_halves(states, rotated, interleaved).to(
            cos.dtype, memory_format=torch.contiguous_format, copy=True
        )
    tensors = native_heads(halves.flatten(2)), address(cos), address(sin)
    native.rotary(native_dtype(halves), *tensors, tokens, heads, rotated, torch.get_num_threads())
    if halves is not states:
        _by_halves(states, rotated, interleaved).copy_(halves)
    return states


def _by_halves(states: Tensor, rotated: int, interleaved: bool) -> Tensor:
    """A view of the rotated values, [tokens, heads, 2, pairs]: the first value of each pair, then the second."""
    values = states[..., :rotated]
    return values.unflatten(2, (-1, 2)).mT if interleaved else values.unflatten(2, (2, -1))


def _examples(
    noise: Noise,
    heads: int,
    head_size: int,
    rotated: int,
    table_dtype: torch.dtype,
    interleaved: bool,
    half_tables: bool,
) -> Iterator[tuple[Any, ...]]:
    tokens = 3 + 8192 // max(heads * rotated, 1)  # more than one block, and a ragged last one
    angles = noise(2, tokens, rotated // 2 if half_tables else rotated).to(table_dtype)
    yield noise(tokens, heads, head_size), angles[0].cos(), angles[1].sin(), interleaved, half_tables


_KERNEL = Kernel("rotary_", _run, _examples, overwrites=0)
_OPERATOR = Operator("rotary_", _rotary, overwrites="states")


@torch.no_grad()
def rotary_reference(
    states: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, half_tables: bool = False
) -> Tensor:
    """`rotary_` in plain PyTorch, for [tokens, heads, head size], as a new tensor."""
    first_cos, second_cos = (cos[:, None],) * 2 if half_tables else cos[:, None].chunk(2, dim=2)
    first_sin, second_sin = (sin[:, None],) * 2 if half_tables else sin[:, None].chunk(2, dim=2)
    result = states.clone()
    halves = _by_halves(result, 2 * first_cos.shape[2], interleaved)
    first, second = halves.unbind(2)
    halves.copy_(torch.stack([first * first_cos - second * first_sin, second * second_cos + first * second_sin], 2))
    return result


@jit()
def _times(x: tl.tensor, table: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """x times a table's values, rounded to the table's dtype as the model's own product is."""
    factor = tl.load(table, mask)
    return downcast(x.to(tl.float32) * factor.to(tl.float32), factor.dtype).to(tl.float32)


@jit("tokens")
def _rotary_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = states.dtype.element_ty
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None, None]
    head = (tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[None, :, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, None, :]
    states += token * token_stride + head * head_stride
    in_table = (token < tokens) & (pair < PAIRS)
    if INTERLEAVED:  # neighbours are read and written together, in wide accesses
        column = tl.arange(0, 2 * BLOCK_PAIRS)[None, None, :]
        mask = (token < tokens) & (head < HEADS) & (column < 2 * PAIRS)
        neighbours = tl.load(states + column, mask)
        first, second = tl.split(tl.reshape(neighbours, (BLOCK_TOKENS, BLOCK_HEADS, BLOCK_PAIRS, 2)))
    else:
        mask = in_table & (head < HEADS)
        first = tl.load(states + pair, mask)
        second = tl.load(states + PAIRS + pair, mask)

    TO_SECOND: tl.constexpr = 0 if HALF_TABLES else PAIRS
    cos += token * (PAIRS + TO_SECOND) + pair
    sin += token * (PAIRS + TO_SECOND) + pair
    new_first = downcast(_times(first, cos, in_table) - _times(second, sin, in_table), dtype)
    new_second = downcast(_times(second, cos + TO_SECOND, in_table) + _times(first, sin + TO_SECOND, in_table), dtype)

    if INTERLEAVED:
        tl.store(states + column, tl.interleave(new_first, new_second), mask)
    else:
        tl.store(states + pair, new_first, mask)
        tl.store(states + PAIRS + pair, new_second, mask)
