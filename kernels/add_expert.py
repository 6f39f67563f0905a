"""One expert of a mixture on a CPU. It reads its tokens where they lie, and adds its share into their sums."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import check_tensor
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation
from mmlu_fast.kernels.linear import Gate, fastest_library, linear, native_matmul
from mmlu_fast.kernels.operators import Operator


def add_expert_(
    total: Tensor, states: Tensor, rows: Tensor, shares: Tensor,
    gate: Tensor, up: Tensor, down: Tensor, activation: Activation,
) -> Tensor:  # fmt: skip
    """total[rows] += shares * down(activation(gate(x)) * up(x)), where x is states[rows]. `total` is float32."""
    _OPERATOR(total, states, rows, shares, gate, up, down, activation)
    return total


def _add_expert(
    total: Tensor, states: Tensor, rows: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str
) -> None:
    check_tensor("states", states, ("tokens", "width"))
    check_tensor("total", total, tuple(states.shape))
    check_tensor("up", up, ("inner", states.shape[1]), like=states)
    check_tensor("gate", gate, tuple(up.shape), like=states)
    check_tensor("down", down, tuple(up.shape[::-1]), like=states)
    check_tensor("shares", shares, (rows.numel(),))
    if total.dtype != torch.float32 or rows.dtype != torch.int64 or rows.ndim != 1 or activation not in ACTIVATIONS:
        raise ValueError(f"total must be float32, rows a vector of int64, and activation one of {ACTIVATIONS}")
    if not len(rows):
        return
    opening = Gate(gate, None, cast(Activation, activation))
    operands = states, total, rows, shares, opening, up, down
    with torch._C.DisableTorchFunction() if states.is_cpu else nullcontext():  # as `linear` does
        _KERNEL(["native", "torch"] if _runs_in_place(*operands) else ["torch"], (), *operands)


def _runs_in_place(
    states: Tensor, total: Tensor, rows: Tensor, shares: Tensor, gate: Gate, up: Tensor, down: Tensor
) -> bool:
    """The rows must be distinct, or two threads could add to one at once."""
    if not all(x.is_cpu and x.is_contiguous() for x in (total, states, rows, shares)):
        return False
    if not (rows[0] >= 0 and rows[-1] < len(states) and (rows.diff() > 0).all()):
        return False
    opened = states.new_zeros(()).expand(len(rows), len(up))
    return fastest_library(states[: len(rows)], up, gate) == fastest_library(opened, down, None) == "native"


def _run(
    backend: str, states: Tensor, total: Tensor, rows: Tensor, shares: Tensor, gate: Gate, up: Tensor, down: Tensor
) -> Tensor:
    if backend == "torch":
        made = linear(linear(states.index_select(0, rows), up, gate=gate), down)
        return total.index_add_(0, rows, made.float().mul_(shares[:, None]))
    opened = native_matmul(states, up, states.new_empty((len(rows), len(up))), gate=gate, from_rows=rows)
    return native_matmul(opened, down, total, adds=True, to_rows=rows, scales=shares.float())


def _examples(noise: Noise) -> Iterator[tuple[Any, ...]]:
    """Ragged in tokens and in both widths. In bfloat16 the reference rounds each term, so the shares are small."""
    rows, gate, up = torch.arange(147, device="cpu") * 2 + 1, noise(50, 101) / 10, noise(50, 101) / 10
    shares = noise(147) * (1 if up.dtype == torch.float32 else 2**-8)
    yield noise(300, 101), noise(300, 101).float(), rows, shares, Gate(gate, None, "silu"), up, noise(101, 50) / 7


_KERNEL = Kernel("add_expert_", _run, _examples, overwrites=1)
_OPERATOR = Operator("add_expert_", _add_expert, overwrites="total")
