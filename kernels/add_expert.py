"""One expert of a mixture, on a CPU. It reads its tokens where they lie, and adds its output into their sums."""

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
from mmlu_fast.kernels.storage_checks import check_storage


def add_expert_(
    total: Tensor,
    hidden_states: Tensor,
    rows: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
) -> Tensor:
    """Compute `total[rows] += routing_weights * down(activation(gate(x)) * up(x))`, and return `total`.

    Args:
        total: float32 [tokens, hidden size].
        hidden_states: [tokens, hidden size], of which `x` is the `rows`.
        rows: int64 [routed tokens]. It is fastest when they ascend.
        routing_weights: [routed tokens].
        gate, up: [intermediate size, hidden size].
        down: [hidden size, intermediate size].
    """
    _OPERATOR(total, hidden_states, rows, routing_weights, gate, up, down, activation)
    return total


def _add_expert(
    total: Tensor,
    hidden_states: Tensor,
    rows: Tensor,
    routing_weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
) -> None:
    check_tensor("hidden_states", hidden_states, ("tokens", "hidden size"))
    check_tensor("total", total, tuple(hidden_states.shape))
    check_tensor("up", up, ("intermediate size", hidden_states.shape[1]), like=hidden_states)
    check_tensor("gate", gate, tuple(up.shape), like=hidden_states)
    check_tensor("down", down, tuple(up.shape[::-1]), like=hidden_states)
    check_tensor("routing_weights", routing_weights, (rows.numel(),))
    if total.dtype != torch.float32 or rows.dtype != torch.int64 or rows.ndim != 1 or activation not in ACTIVATIONS:
        raise ValueError(f"total must be float32, rows a vector of int64, and activation one of {ACTIVATIONS}")
    check_storage("rows", rows)
    if not len(rows):
        return
    operands = hidden_states, total, rows, routing_weights, Gate(gate, None, cast(Activation, activation)), up, down
    # A mode that reroutes or traces a model's matmuls has no business with these.
    with torch._C.DisableTorchFunction() if hidden_states.is_cpu else nullcontext():
        order = ["native", "torch"] if _runs_in_place(*operands) else ["torch"]
        _KERNEL(order, (), *operands)


def _runs_in_place(
    hidden_states: Tensor, total: Tensor, rows: Tensor, routing_weights: Tensor, gate: Gate, up: Tensor, down: Tensor
) -> bool:
    """Whether the native matmul takes the tensors as they lie, and is the fastest for both matmuls."""
    if not all(tensor.is_cpu and tensor.is_contiguous() for tensor in (total, hidden_states, rows, routing_weights)):
        return False
    # The rows must be distinct, or two threads could add to one at once.
    if not (rows[0] >= 0 and rows[-1] < len(hidden_states) and (rows.diff() > 0).all()):
        return False
    like_activations = hidden_states.new_zeros(()).expand(len(rows), len(up))
    for_gate_up = fastest_library(hidden_states[: len(rows)], up, gate)
    return for_gate_up == fastest_library(like_activations, down, None) == "native"


def _run(
    backend: str,
    hidden_states: Tensor,
    total: Tensor,
    rows: Tensor,
    routing_weights: Tensor,
    gate: Gate,
    up: Tensor,
    down: Tensor,
) -> Tensor:
    if backend == "torch":
        output = linear(linear(hidden_states.index_select(0, rows), up, gate=gate), down)
        return total.index_add_(0, rows, output.float().mul_(routing_weights[:, None]))
    activations = hidden_states.new_empty((len(rows), len(up)))
    native_matmul(hidden_states, up, activations, gate=gate, from_rows=rows)
    return native_matmul(activations, down, total, adds=True, to_rows=rows, scales=routing_weights.float())


def _examples(noise: Noise) -> Iterator[tuple[Any, ...]]:
    """Ragged in tokens and in both sizes."""
    rows = torch.arange(147, device="cpu") * 2 + 1
    gate, up, down = noise(50, 101) / 10, noise(50, 101) / 10, noise(101, 50) / 7
    # In bfloat16 the reference rounds each term of the float32 sum, so there the terms are small.
    routing_weights = noise(147) * (1 if up.dtype == torch.float32 else 2**-8)
    yield noise(300, 101), noise(300, 101).float(), rows, routing_weights, Gate(gate, None, "silu"), up, down


_KERNEL = Kernel("add_expert_", _run, _examples, overwrites=1)
_OPERATOR = Operator("add_expert_", _add_expert, overwrites="total")
