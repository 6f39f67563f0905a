"""The activation of a gated MLP (SwiGLU or GeGLU), in place."""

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
    address,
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
from mmlu_fast.kernels.primitives import downcast

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")


def gated_activation_(gate: Tensor, up: Tensor, activation: Activation, *, backend: Backend = "auto") -> Tensor:
    """Overwrite `gate` with `activation(gate) * up`, and return it.

    Args:
        gate, up: The outputs of the two projections, [..., intermediate size].
        activation: "silu" or "gelu_tanh".
    """
    _OPERATOR(gate, up, activation, backend)
    return gate


def _gated_activation(gate: Tensor, up: Tensor, activation: str, backend: str) -> None:
    check_tensor("gate", gate, ("...", "intermediate size"))
    check_tensor("up", up, tuple(gate.shape), like=gate)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    order = backend_order(backend, gate, native_fits=gate.dtype in NATIVE_DTYPES)
    target = gate.contiguous()
    _KERNEL(order, (gate.shape[-1], activation), as_rows(target), as_rows(up.contiguous()), activation)
    if target is not gate:
        gate.copy_(target)


def _run(backend: str, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    rows, columns = gate.shape
    gelu = activation == "gelu_tanh"
    if backend == "torch" or gate.numel() == 0:
        gate.copy_(gated_activation_reference(gate, up, activation))
    elif backend == "native":
        threads = torch.get_num_threads()
        native.gated_activation(native_dtype(gate), address(gate), address(up), rows, columns, gelu, threads)
    else:
        tile = tuning.tile("gated_activation", gate)
        launch(
            _gated_activation_kernel,
            (ceil_div(rows * columns, tile.columns),),
            gate,
            up=up,
            rows=rows,
            COLUMNS=columns,
            GELU=gelu,
            BLOCK=tile.columns,
            num_warps=tile.warps,
        )
    return gate


def _examples(noise: Noise, columns: int, activation: Activation) -> Iterator[tuple[Any, ...]]:
    shape = (3 + 8192 // max(columns, 1), columns)  # more than one block, and a ragged last one
    yield 3 * noise(*shape), noise(*shape), activation


_KERNEL = Kernel("gated_activation_", _run, _examples, overwrites=0, elementwise=True)
_OPERATOR = Operator("gated_activation_", _gated_activation, overwrites="gate")


@torch.no_grad()
def gated_activation_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`gated_activation_` in plain PyTorch, as a new tensor."""
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


@jit()
def activate(x: tl.tensor, GELU: tl.constexpr, SLOPE: tl.constexpr = 1.0) -> tl.tensor:
    """Of float32 values: GELU's tanh form, or else `x * sigmoid(SLOPE * x)`, which is SiLU at a slope of 1."""
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        logit = (x + 0.044715 * x * x * x) * 1.5957691216
    else:
        logit = x * SLOPE
    return x * tl.sigmoid(logit)


@jit("rows")
def _gated_activation_kernel(
    gate: tl.tensor, up: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    dtype: tl.constexpr = gate.dtype.element_ty
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = cell < tl.cast(rows, tl.int64) * COLUMNS
    activated = downcast(activate(tl.load(gate + cell, mask).to(tl.float32), GELU), dtype).to(tl.float32)
    tl.store(gate + cell, downcast(activated * tl.load(up + cell, mask).to(tl.float32), dtype), mask)
