"""Root-mean-square normalisation, with an optional residual added to its result."""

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
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.primitives import narrow


def rms_norm(
    states: Tensor,
    weight: Tensor,
    eps: float,
    *,
    offset: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """residual + states / rms(states) * (offset + weight), for [..., width]. `out` may be either input.

    It rounds where the models do: Llama before applying its weight, Gemma (offset 1) only after.
    """
    if out is None:
        return _OPERATOR(states, weight, eps, offset, residual, backend)
    _INTO(states, weight, eps, offset, residual, out, backend)
    return out


def _rms_norm(
    states: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None, backend: str
) -> Tensor:
    return _normalise(states, weight, eps, offset, residual, None, backend)


def _rms_norm_into(
    states: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None, out: Tensor, backend: str
) -> None:
    _normalise(states, weight, eps, offset, residual, out, backend)


def _normalise(
    states: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None, out: Tensor | None, backend: str
) -> Tensor:
    check_tensor("states", states, ("...", "width"))
    sizes = tuple(states.shape)
    check_tensor("weight", weight, sizes[-1:])
    check_device("weight", weight, states)
    if residual is not None:
        check_tensor("residual", residual, sizes, like=states)
        residual = as_rows(residual.contiguous())
    if out is None:
        out = states.new_empty(sizes)
    else:
        check_tensor("out", out, sizes, like=states)
        if not out.is_contiguous():
            raise ValueError("out must be contiguous")
    order = backend_order(backend, states, native_fits=states.dtype == weight.dtype in NATIVE_DTYPES)
    shape = (sizes[-1], weight.dtype, offset, residual is not None)
    _KERNEL(order, shape, as_rows(states.contiguous()), weight.contiguous(), eps, offset, residual, as_rows(out))
    return out


def _run(
    backend: str, states: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None, out: Tensor
) -> Tensor:
    rows, width = states.shape
    if backend == "torch" or states.numel() == 0:
        out.copy_(rms_norm_reference(states, weight, eps, offset, residual))
    elif backend == "native":
        tensors = map(address, (states, weight, residual, out))
        native.rms_norm(native_dtype(states), *tensors, rows, width, eps, offset, torch.get_num_threads())
    else:
        tile, block = tuning.tile("rms_norm", states), power_of_two(width)
        block_rows = max(1, tile.columns // block)
        launch(
            _rms_norm_kernel, (ceil_div(rows, block_rows),), states, weight, residual, out, rows, float(eps),
            OFFSET=float(offset), WIDTH=width, BLOCK=block, ROWS=block_rows,
            num_warps=tile.warps * (1 if block <= tile.columns else 2),
        )  # fmt: skip
    return out


def _examples(
    noise: Noise, width: int, weight_dtype: torch.dtype, offset: float, adds: bool
) -> Iterator[tuple[Any, ...]]:
    shape = (3 + 8192 // max(width, 1), width)  # more than one block of rows, and a ragged last one
    yield noise(*shape), noise(width).to(weight_dtype), 0.5, offset, noise(*shape) if adds else None, noise(*shape)


_KERNEL = Kernel("rms_norm", _run, _examples, overwrites=5, elementwise=True)
_OPERATOR = Operator("rms_norm", _rms_norm, lambda states, *_: states.new_empty(states.shape))
_INTO = Operator("rms_norm_into", _rms_norm_into, overwrites="out")


@torch.no_grad()
def rms_norm_reference(states: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    wide = states.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    normed = (unit * (weight.float() + offset) if offset else unit.to(states.dtype) * weight).to(states.dtype)
    return normed if residual is None else residual + normed


@jit("rows")
def _rms_norm_kernel(
    states: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = out.dtype.element_ty
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    cell, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(states + cell, mask, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    if OFFSET == 0:
        x = narrow(x, dtype).to(tl.float32)
    y = narrow(x * (tl.load(weight + column, column < WIDTH).to(tl.float32) + OFFSET), dtype)
    if residual is not None:
        y = narrow(y.to(tl.float32) + tl.load(residual + cell, mask).to(tl.float32), dtype)
    tl.store(out + cell, y, mask)
