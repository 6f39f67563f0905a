"""Root-mean-square normalisation, whose result may be gated, or added to a residual, in the same pass."""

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
    as_rows,
    ceil_div,
    check_device,
    check_tensor,
    jit,
    launch,
    native,
    native_dtype,
    power_of_two,
    tl,
)
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.gated_activation import activate, gated_activation_reference
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.primitives import downcast

# The native loop rounds before the weight exactly when the offset is 0. This one is lost in any real weight.
_NEGLIGIBLE_OFFSET = 1e-30


def rms_norm(
    states: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    offset: float = 0.0,
    round_once: bool = False,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Compute `residual + states / rms(states) * (offset + weight) * silu(gate)`.

    Args:
        states: [..., hidden size].
        weight: [hidden size], or None for a norm that has none.
        eps: Added to the mean square.
        offset: Added to the weight. Gemma 1 to 3 and Qwen3.5 have 1.
        round_once: Apply the weight in float32, as OLMo 2, gpt-oss and Gemma 4 do. Llama rounds to the dtype of
            `states` first. A norm with an offset always rounds once.
        gate: Like `states`, as in a gated delta-rule block. The native back end does not take it.
        residual: Like `states`.
        out: A contiguous tensor like `states` that takes the result. It may be `states`, `gate` or `residual`.

    Returns:
        [..., hidden size], in the dtype of `states`.
    """
    if out is None:
        return _OPERATOR(states, weight, eps, offset, round_once, gate, residual, backend)
    _OPERATOR_INTO(states, weight, eps, offset, round_once, gate, residual, out, backend)
    return out


def _rms_norm(
    states: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_once: bool,
    gate: Tensor | None,
    residual: Tensor | None,
    backend: str,
) -> Tensor:
    check_tensor("states", states, ("...", "hidden size"))
    out = states.new_empty(states.shape)
    _rms_norm_into(states, weight, eps, offset, round_once, gate, residual, out, backend)
    return out


def _rms_norm_into(
    states: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_once: bool,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    backend: str,
) -> None:
    check_tensor("states", states, ("...", "hidden size"))
    shape = tuple(states.shape)
    if weight is not None:
        check_tensor("weight", weight, shape[-1:])
        check_device("weight", weight, states)
        weight = weight.contiguous()
    elif offset:
        raise ValueError(f"an offset of {offset} needs a weight to be added to")
    if gate is not None:
        check_tensor("gate", gate, shape, like=states)
        gate = as_rows(gate.contiguous())
    if residual is not None:
        check_tensor("residual", residual, shape, like=states)
        residual = as_rows(residual.contiguous())
    check_tensor("out", out, shape, like=states)
    if not out.is_contiguous():
        raise ValueError("out must be contiguous")

    rows = as_rows(states if states.stride(-1) == 1 else states.contiguous())
    weight_dtype = None if weight is None else weight.dtype
    native_fits = states.dtype in NATIVE_DTYPES and weight_dtype in (None, states.dtype) and gate is None
    order = backend_order(backend, states, native_fits=native_fits)
    specialisation = (shape[-1], weight_dtype, offset, round_once, gate is not None, residual is not None)
    _KERNEL(order, specialisation, rows, weight, eps, offset, round_once, gate, residual, as_rows(out))


def _run(
    backend: str,
    states: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_once: bool,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    rows, hidden_size = states.shape
    if backend == "torch" or states.numel() == 0:
        out.copy_(rms_norm_reference(states, weight, eps, offset, residual, round_once=round_once, gate=gate))
    elif backend == "native":
        states = states.contiguous()
        weight = states.new_ones(hidden_size) if weight is None else weight
        if round_once and not offset:
            offset = _NEGLIGIBLE_OFFSET
        addresses = map(address, (states, weight, residual, out))
        native.rms_norm(native_dtype(states), *addresses, rows, hidden_size, eps, offset, torch.get_num_threads())
    else:
        tile = tuning.tile("rms_norm", states)
        block_columns = power_of_two(hidden_size)
        block_rows = max(1, tile.columns // block_columns)
        launch(
            _rms_norm_kernel,
            (ceil_div(rows, block_rows),),
            states,
            weight=weight,
            gate=gate,
            residual=residual,
            out=out,
            rows=rows,
            row_stride=states.stride(0),
            eps=float(eps),
            OFFSET=float(offset),
            ROUND_ONCE=round_once or offset != 0,
            HIDDEN_SIZE=hidden_size,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            num_warps=tile.warps if block_columns <= tile.columns else 2 * tile.warps,
        )
    return out


def _examples(
    noise: Noise,
    hidden_size: int,
    weight_dtype: torch.dtype | None,
    offset: float,
    round_once: bool,
    gated: bool,
    adds: bool,
) -> Iterator[tuple[Any, ...]]:
    shape = (3 + 8192 // max(hidden_size, 1), hidden_size)  # more than one block of rows, and a ragged last one
    weight = None if weight_dtype is None else noise(hidden_size).to(weight_dtype)
    gate = noise(*shape) if gated else None
    residual = noise(*shape) if adds else None
    yield noise(*shape), weight, 0.5, offset, round_once, gate, residual, noise(*shape)


_KERNEL = Kernel("rms_norm", _run, _examples, overwrites=7, elementwise=True)
_OPERATOR = Operator("rms_norm", _rms_norm, lambda states, *_: states.new_empty(states.shape))
_OPERATOR_INTO = Operator("rms_norm_into", _rms_norm_into, overwrites="out")


@torch.no_grad()
def rms_norm_reference(
    states: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    residual: Tensor | None = None,
    *,
    round_once: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    """`rms_norm` in plain PyTorch."""
    upcast = states.float()
    normed = upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + eps)
    if weight is not None and (round_once or offset):
        normed = normed * (weight.float() + offset)
    elif weight is not None:
        normed = normed.to(states.dtype) * weight
    normed = normed.to(states.dtype)
    if gate is not None:
        normed = gated_activation_reference(gate.float(), normed, "silu").to(states.dtype)
    return normed if residual is None else residual + normed


@jit()
def apply_weight(
    x: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUND_ONCE: tl.constexpr,
) -> tl.tensor:
    """The end of a norm: from float32 values of unit mean square to its result in `dtype`."""
    if weight is not None:
        if not ROUND_ONCE:
            x = downcast(x, dtype).to(tl.float32)
        x *= tl.load(weight + column, mask).to(tl.float32) + OFFSET
    return downcast(x, dtype)


@jit("rows")
def _rms_norm_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ROUND_ONCE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = (row < rows) & (column < HIDDEN_SIZE)
    x = tl.load(states + row * row_stride + column, mask, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / HIDDEN_SIZE + eps)[:, None]
    y = apply_weight(x, weight, column, column < HIDDEN_SIZE, dtype, OFFSET, ROUND_ONCE)
    cell = row * HIDDEN_SIZE + column
    if gate is not None:
        y = downcast(y.to(tl.float32) * activate(tl.load(gate + cell, mask).to(tl.float32), False), dtype)
    if residual is not None:
        y = downcast(y.to(tl.float32) + tl.load(residual + cell, mask).to(tl.float32), dtype)
    tl.store(out + cell, y, mask)
