"""Rotary position embedding (RoPE), in place, after an optional RMS norm of each head in the same pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast, get_args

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
from mmlu_fast.kernels.rms_norm import apply_weight, rms_norm, rms_norm_reference

# Which two values turn together. "halves": the first half of the rotated values against the second (Llama).
# "neighbours": each even value against the next (GLM). "neighbours to halves": the same, left as halves (DeepSeek-V3).
Pairing = Literal["halves", "neighbours", "neighbours to halves"]


class HeadNorm(NamedTuple):
    """The arguments of an `rms_norm` over each head."""

    weight: Tensor
    eps: float
    offset: float = 0.0
    round_once: bool = False


class _Form(NamedTuple):
    pairing: Pairing
    half_tables: bool
    norm: HeadNorm | None


def rotary_(
    states: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: Pairing = "halves",
    half_tables: bool = False,
    norm: HeadNorm | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Rotate the first `rotated` values of each head, in place, and return `states`.

    Args:
        states: Queries or keys, [..., tokens, heads, head size]. To rotate the end of each head, pass a slice.
        cos, sin: [..., tokens, rotated], as a model's rotary module gives them: a column for the first value of each
            pair, then one for the second. A batch may share them. They have the dtype of `states`, or else float32
            (OLMo 2), and then only the result is rounded.
        pairing: "halves", "neighbours" or "neighbours to halves".
        half_tables: `cos` and `sin` have one column for each pair, [..., tokens, rotated / 2] (gpt-oss).
        norm: Applied to the whole of each head first. Its weight is [head size].
    """
    _OPERATOR(states, cos, sin, pairing, half_tables, *(norm or (None, 0.0, 0.0, False)), backend)
    return states


def _rotary(
    states: Tensor,
    cos: Tensor,
    sin: Tensor,
    pairing: str,
    half_tables: bool,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    round_once: bool,
    backend: str,
) -> None:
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
    if pairing not in get_args(Pairing):
        raise ValueError(f"pairing must be one of {get_args(Pairing)}, not {pairing!r}")
    norm = norm_kind = None
    if norm_weight is not None:
        check_tensor("the norm's weight", norm_weight, (head_size,))
        check_device("the norm's weight", norm_weight, states)
        norm = HeadNorm(norm_weight.contiguous(), eps, offset, round_once)
        norm_kind = norm_weight.dtype, offset, round_once

    target = states if _has_separate_heads(states) else states.contiguous()
    if states.ndim > 3:
        cos, sin = (table.expand(*states.shape[:-2], -1).flatten(0, -2) for table in (cos, sin))
    order = backend_order(backend, states, native_fits=cos.dtype in NATIVE_DTYPES)
    specialisation = (heads, head_size, rotated, cos.dtype, pairing, half_tables, norm_kind)
    form = _Form(cast(Pairing, pairing), half_tables, norm)
    _KERNEL(order, specialisation, target.flatten(0, -3), cos.contiguous(), sin.contiguous(), form)
    if target is not states:
        states.copy_(target)


def _has_separate_heads(states: Tensor) -> bool:
    """Whether it is [tokens, heads, head size] in that order, with gaps at most, so that it can be written as it is."""
    if states.ndim != 3:
        return False
    token_stride, head_stride, value_stride = states.stride()
    return value_stride == 1 and head_stride >= states.shape[2] and token_stride >= states.shape[1] * head_stride


def _run(backend: str, states: Tensor, cos: Tensor, sin: Tensor, form: _Form) -> Tensor:
    if backend == "torch" or states.numel() == 0:
        return states.copy_(rotary_reference(states, cos, sin, **form._asdict()))
    if backend == "native":
        return _run_native(states, cos, sin, form)

    tokens, heads, head_size = states.shape
    pairs = cos.shape[1] if form.half_tables else cos.shape[1] // 2
    tile = tuning.tile("rotary", states)
    norm = form.norm
    half_block = power_of_two(head_size // 2 if norm else pairs)
    # Splitting neighbours takes more registers, and a whole tile of them spills on sm_90.
    columns = tile.columns if form.pairing == "halves" else tile.columns // 2
    block_heads = min(power_of_two(heads), max(1, columns // half_block))
    block_tokens = max(1, columns // (block_heads * half_block))  # a few key heads would not fill a block
    launch(
        _rotary_kernel,
        (ceil_div(tokens, block_tokens), ceil_div(heads, block_heads)),
        states,
        cos=cos,
        sin=sin,
        norm_weight=norm.weight if norm else None,
        eps=float(norm.eps) if norm else None,
        tokens=tokens,
        token_stride=states.stride(0),
        head_stride=states.stride(1),
        HEADS=heads,
        HEAD_SIZE=head_size,
        PAIRS=pairs,
        READS_NEIGHBOURS=form.pairing != "halves",
        WRITES_NEIGHBOURS=form.pairing == "neighbours",
        HALF_TABLES=form.half_tables,
        OFFSET=float(norm.offset) if norm else 0.0,
        ROUND_ONCE=bool(norm and (norm.round_once or norm.offset)),
        BLOCK_TOKENS=block_tokens,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=power_of_two(pairs),
        BLOCK_REST=power_of_two(max(1, head_size - 2 * pairs)),
        num_warps=tile.warps,
        enable_fp_fusion=False,  # a fused multiply-add would skip a rounding that the model makes
    )
    return states


def _run_native(states: Tensor, cos: Tensor, sin: Tensor, form: _Form) -> Tensor:
    """The native loop pairs halves, with whole tables in the heads' dtype. Any other form goes through a copy."""
    if form.norm:
        normed = rms_norm(states, **form.norm._asdict(), out=states if states.is_contiguous() else None)
        if normed is not states:
            states.copy_(normed)
    if form.half_tables:
        cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
    (tokens, heads, _), rotated = states.shape, cos.shape[1]
    halves = states
    if form.pairing != "halves" or cos.dtype != states.dtype:
        halves = _pairs_in(states, rotated, neighbours=form.pairing != "halves")
        halves = halves.to(cos.dtype, memory_format=torch.contiguous_format, copy=True)
    tensors = native_heads(halves.flatten(2)), address(cos), address(sin)
    native.rotary(native_dtype(halves), *tensors, tokens, heads, rotated, torch.get_num_threads())
    if halves is not states:
        _pairs_in(states, rotated, neighbours=form.pairing == "neighbours").copy_(halves)
    return states


def _pairs_in(states: Tensor, rotated: int, *, neighbours: bool) -> Tensor:
    """A view of the rotated values, [tokens, heads, 2, pairs]: the first value of each pair, then the second."""
    values = states[..., :rotated]
    return values.unflatten(2, (-1, 2)).mT if neighbours else values.unflatten(2, (2, -1))


def _examples(
    noise: Noise,
    heads: int,
    head_size: int,
    rotated: int,
    table_dtype: torch.dtype,
    pairing: Pairing,
    half_tables: bool,
    norm_kind: tuple[torch.dtype, float, bool] | None,
) -> Iterator[tuple[Any, ...]]:
    tokens = 3 + 8192 // max(heads * rotated, 1)  # more than one block, and a ragged last one
    angles = noise(2, tokens, rotated // 2 if half_tables else rotated).to(table_dtype)
    norm = None
    if norm_kind:
        weight_dtype, offset, round_once = norm_kind
        # A small weight, or a rounding of the normed values would show where the rotation's two terms cancel.
        norm = HeadNorm((noise(head_size).tanh() / 2 - offset).to(weight_dtype), 0.5, offset, round_once)
    yield noise(tokens, heads, head_size), angles[0].cos(), angles[1].sin(), _Form(pairing, half_tables, norm)


_KERNEL = Kernel("rotary_", _run, _examples, overwrites=0)
_OPERATOR = Operator("rotary_", _rotary, overwrites="states")


@torch.no_grad()
def rotary_reference(
    states: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: Pairing = "halves",
    half_tables: bool = False,
    norm: HeadNorm | None = None,
) -> Tensor:
    """`rotary_` in plain PyTorch, for [tokens, heads, head size], as a new tensor."""
    first_cos, second_cos = (cos[:, None],) * 2 if half_tables else cos[:, None].chunk(2, dim=2)
    first_sin, second_sin = (sin[:, None],) * 2 if half_tables else sin[:, None].chunk(2, dim=2)
    result = rms_norm_reference(states, **norm._asdict()) if norm else states.clone()
    rotated = 2 * first_cos.shape[2]
    first, second = _pairs_in(result, rotated, neighbours=pairing != "halves").unbind(2)
    turned = torch.stack([first * first_cos - second * first_sin, second * second_cos + first * second_sin], dim=2)
    _pairs_in(result, rotated, neighbours=pairing == "neighbours").copy_(turned)
    return result


@jit()
def _times(x: tl.tensor, table: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """x times a table's values, rounded to the table's dtype as the model's own product is."""
    factor = tl.load(table, mask)
    return downcast(x.to(tl.float32) * factor.to(tl.float32), factor.dtype).to(tl.float32)


@jit()
def _sum_of_squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 2)[:, :, None]


@jit("tokens")
def _rotary_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    READS_NEIGHBOURS: tl.constexpr,
    WRITES_NEIGHBOURS: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUND_ONCE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    dtype: tl.constexpr = states.dtype.element_ty
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None, None]
    head = (tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[None, :, None]
    states += token * token_stride + head * head_stride
    live = (token < tokens) & (head < HEADS)
    pair = tl.arange(0, BLOCK_PAIRS)[None, None, :]
    column = tl.arange(0, 2 * BLOCK_PAIRS)[None, None, :]
    if READS_NEIGHBOURS:  # both at once, in wide loads
        first_column, second_column = 2 * pair, 2 * pair + 1
        neighbours = tl.load(states + column, live & (column < 2 * PAIRS), other=0.0)
        first, second = tl.split(tl.reshape(neighbours, (BLOCK_TOKENS, BLOCK_HEADS, BLOCK_PAIRS, 2)))
    else:
        first_column, second_column = pair, PAIRS + pair
        first = tl.load(states + first_column, live & (pair < PAIRS), other=0.0)
        second = tl.load(states + second_column, live & (pair < PAIRS), other=0.0)

    if norm_weight is not None:
        squares = _sum_of_squares(first) + _sum_of_squares(second)
        if HEAD_SIZE > 2 * PAIRS:
            rest_column = 2 * PAIRS + tl.arange(0, BLOCK_REST)[None, None, :]
            in_rest = rest_column < HEAD_SIZE
            rest = tl.load(states + rest_column, live & in_rest, other=0.0)
            squares += _sum_of_squares(rest)
        factor = tl.rsqrt(squares / HEAD_SIZE + eps)
        first, second = first.to(tl.float32) * factor, second.to(tl.float32) * factor
        first = apply_weight(first, norm_weight, first_column, pair < PAIRS, dtype, OFFSET, ROUND_ONCE)
        second = apply_weight(second, norm_weight, second_column, pair < PAIRS, dtype, OFFSET, ROUND_ONCE)
        if HEAD_SIZE > 2 * PAIRS:
            rest = apply_weight(
                rest.to(tl.float32) * factor, norm_weight, rest_column, in_rest, dtype, OFFSET, ROUND_ONCE
            )
            tl.store(states + rest_column, rest, live & in_rest)

    TO_SECOND: tl.constexpr = 0 if HALF_TABLES else PAIRS
    in_table = (token < tokens) & (pair < PAIRS)
    cos += token * (PAIRS + TO_SECOND) + pair
    sin += token * (PAIRS + TO_SECOND) + pair
    new_first = downcast(_times(first, cos, in_table) - _times(second, sin, in_table), dtype)
    new_second = downcast(_times(second, cos + TO_SECOND, in_table) + _times(first, sin + TO_SECOND, in_table), dtype)

    if WRITES_NEIGHBOURS:
        tl.store(states + column, tl.interleave(new_first, new_second), live & (column < 2 * PAIRS))
    else:
        if READS_NEIGHBOURS:
            tl.debug_barrier()  # a thread is about to write where another has read
        tl.store(states + pair, new_first, live & (pair < PAIRS))
        tl.store(states + PAIRS + pair, new_second, live & (pair < PAIRS))
