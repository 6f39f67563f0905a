"""The middle of a gated MLP, in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    as_rows,
    ceil_div,
    check_tensor,
    jit,
    launch,
    native,
    native_dtype,
    tl,
)
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.primitives import narrow

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")


def gated_activation_(gate: Tensor, up: Tensor, activation: Activation, *, backend: Backend = "auto") -> Tensor:
    """gate = activation(gate) * up, for [..., width]."""
    _OPERATOR(gate, up, activation, backend)
    return gate


def _gated_activation(gate: Tensor, up: Tensor, activation: str, backend: str) -> None:
    check_tensor("gate", gate, ("...", "width"))
    check_tensor("up", up, tuple(gate.shape), like=gate)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    order = backend_order(backend, gate, native_fits=gate.dtype in NATIVE_DTYPES)
    opened = gate.contiguous()
    _KERNEL(order, (gate.shape[-1], activation), as_rows(opened), as_rows(up.contiguous()), activation)
    if opened is not gate:
        gate.copy_(opened)


def _run(backend: str, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    (rows, width), gelu = gate.shape, activation == "gelu_tanh"
    if backend == "torch" or gate.numel() == 0:
        gate.copy_(gated_activation_reference(gate, up, activation))
    elif backend == "native":
        threads = torch.get_num_threads()
        native.gated_activation(native_dtype(gate), gate.data_ptr(), up.data_ptr(), rows, width, gelu, threads)
    else:
        tile = tuning.tile("gated_activation", gate)
        launch(
            _gated_activation_kernel, (ceil_div(rows * width, tile.columns),), gate, up, rows,
            WIDTH=width, GELU=gelu, BLOCK=tile.columns, num_warps=tile.warps,
        )  # fmt: skip
    return gate


def _examples(noise: Noise, width: int, activation: Activation) -> Iterator[tuple[Any, ...]]:
    shape = (3 + 8192 // max(width, 1), width)
    yield 3 * noise(*shape), noise(*shape), activation


_KERNEL = Kernel("gated_activation_", _run, _examples, overwrites=0, elementwise=True)
_OPERATOR = Operator("gated_activation_", _gated_activation, overwrites="gate")


@torch.no_grad()
def gated_activation_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


@jit("rows")
def _gated_activation_kernel(
    gate: tl.tensor, up: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    dtype: tl.constexpr = gate.dtype.element_ty
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = cell < tl.cast(rows, tl.int64) * WIDTH
    x = tl.load(gate + cell, mask).to(tl.float32)
    inner = x
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        inner = (x + 0.044715 * x * x * x) * 1.5957691216
    opened = narrow(x * tl.sigmoid(inner), dtype).to(tl.float32)
    tl.store(gate + cell, narrow(opened * tl.load(up + cell, mask).to(tl.float32), dtype), mask)
