"""The middle of a gated MLP, in place."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.backends import (
    Backend,
    ceil_div,
    check_tensor,
    choose_backend,
    jit,
    launch,
    native,
    tl,
)
from mmlu_fast.kernels.primitives import narrow

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")
_BLOCK = 2048


def gated_activation_(gate: Tensor, up: Tensor, activation: Activation, *, backend: Backend = "auto") -> Tensor:
    """gate = activation(gate) * up, for [rows, width]."""
    check_tensor("gate", gate, ("rows", "width"))
    check_tensor("up", up, tuple(gate.shape), like=gate)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    chosen = choose_backend(backend, gate, native_fits=gate.dtype == torch.float32)
    if chosen == "torch" or gate.numel() == 0:
        return gate.copy_(gated_activation_reference(gate, up, activation))
    if not gate.is_contiguous():
        return gate.copy_(gated_activation_(gate.contiguous(), up, activation, backend=backend))
    (rows, width), up, gelu = gate.shape, up.contiguous(), activation == "gelu_tanh"
    if chosen == "native":
        native.gated_activation(gate.data_ptr(), up.data_ptr(), rows, width, gelu, torch.get_num_threads())
    else:
        grid = (rows, ceil_div(width, _BLOCK))
        launch(_gated_activation_kernel, grid, gate, up, WIDTH=width, GELU=gelu, BLOCK=_BLOCK, num_warps=4)
    return gate


@torch.no_grad()
def gated_activation_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


@jit()
def _gated_activation_kernel(
    gate: tl.tensor, up: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    dtype: tl.constexpr = gate.dtype.element_ty
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cell, mask = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(gate + cell, mask).to(tl.float32)
    inner = x
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        inner = (x + 0.044715 * x * x * x) * 1.5957691216
    opened = narrow(x * tl.sigmoid(inner), dtype).to(tl.float32)
    tl.store(gate + cell, narrow(opened * tl.load(up + cell, mask).to(tl.float32), dtype), mask)
