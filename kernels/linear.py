"""A linear layer's product, by the fastest library for this processor, with a gate or a residual in the same pass."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import matmul_library
from mmlu_fast.kernels.backends import NATIVE_DTYPES, address, check_tensor, native, native_dtype
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_
from mmlu_fast.kernels.operators import Operator, is_traced

_SAMPLE_ROWS = 512
_SAMPLE_OPERATIONS = 5e8  # for each thread


class Gate(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation


def linear(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Gate | None = None,
    add_into: Tensor | None = None,
    wide: bool = False,
    backend: Literal["auto", "native", "onednn", "torch"] = "auto",
) -> Tensor:
    """states @ weight.T + bias for [rows, width], times the gate's activated product, and added into a tensor.

    A `wide` result is the float32 sums themselves.
    """
    if not is_traced(states):
        return _linear(states, weight, bias, gate, add_into, wide, backend)
    output = _OPERATOR(states, weight, bias, *(gate or (None, None, "silu")), wide, backend)
    return output if add_into is None else add_into.add_(output)


def _from_tensors(
    states: Tensor, weight: Tensor, bias: Tensor | None,
    gate_weight: Tensor | None, gate_bias: Tensor | None, activation: str, wide: bool, backend: str,
) -> Tensor:  # fmt: skip
    gate = None if gate_weight is None else Gate(gate_weight, gate_bias, cast(Activation, activation))
    return _linear(states, weight, bias, gate, None, wide, backend)


def _fake(states: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return states.new_empty((states.shape[0], weight.shape[0]), dtype=torch.float32 if rest[-2] else states.dtype)


def _linear(
    states: Tensor, weight: Tensor, bias: Tensor | None,
    gate: Gate | None, add_into: Tensor | None, wide: bool, backend: str,
) -> Tensor:  # fmt: skip
    check_tensor("states", states, ("rows", "width"))
    check_tensor("weight", weight, ("outputs", states.shape[1]), like=states)
    for name, tensor in (("bias", bias), ("the gate's bias", gate and gate.bias)):
        if tensor is not None:
            check_tensor(name, tensor, (weight.shape[0],), like=states)
    if gate:
        check_tensor("the gate's weight", gate.weight, tuple(weight.shape), like=states)
        if gate.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, not {gate.activation!r}")
    wide = wide and states.dtype != torch.float32
    if add_into is not None:
        check_tensor("add_into", add_into, (states.shape[0], weight.shape[0]), like=states)
        if wide or not add_into.is_contiguous():
            raise ValueError("add_into must be contiguous, and cannot take a wide result")

    # A mode that reroutes or traces a model's products has no business with these, nor with their check.
    with torch._C.DisableTorchFunction() if states.is_cpu else nullcontext():
        return _KERNEL(_order(backend, states, weight, gate, wide), (wide,), states, weight, bias, gate, add_into, wide)


def _order(backend: str, states: Tensor, weight: Tensor, gate: Gate | None, wide: bool) -> list[str]:
    if backend == "auto":
        return list(dict.fromkeys([fastest_library(states, weight, gate, wide), "torch"]))
    if backend not in (fitting := _libraries(states, weight, gate, wide)):
        raise ValueError(f"backend {backend!r} does not take these tensors; {' and '.join(fitting)} would")
    return [backend]


def fastest_library(states: Tensor, weight: Tensor, gate: Gate | None, wide: bool = False) -> str:
    work = (states.dtype, *weight.shape, weight.stride(1) == 1, gate is not None, wide)
    fitting, sample = _libraries(states, weight, gate, wide), partial(_sample, states, weight, gate, wide)
    return matmul_library.fastest(fitting, states.shape[0], weight.numel(), work, sample)


def _libraries(states: Tensor, weight: Tensor, gate: Gate | None, wide: bool) -> list[str]:
    """Those that take the operands as they lie, in order of preference."""
    if not (states.is_cpu and states.dtype in NATIVE_DTYPES and states.numel() and weight.numel()):
        return ["torch"]
    weights = [weight, gate.weight] if gate else [weight]
    by_rows = all(w.stride(1) == 1 for w in weights)
    gapless = all(w.is_contiguous() or w.T.is_contiguous() for w in weights)  # or oneDNN is a thousand times slower
    onednn = gapless and matmul_library.has_onednn(torch.float32 if wide else states.dtype)
    return ["native"] * by_rows + ["torch"] + ["onednn"] * onednn


def _sample(states: Tensor, weight: Tensor, gate: Gate | None, wide: bool, library: str) -> Callable[[], Tensor]:
    """Enough of the product to time it."""
    states = states[:_SAMPLE_ROWS].contiguous()
    outputs = max(192, int(_SAMPLE_OPERATIONS * torch.get_num_threads() / (2 * states.numel())) // 192 * 192)

    def part(whole: Tensor) -> Tensor:
        """A slice of a weight that lies by columns has gaps, which its copy has not."""
        return whole[:outputs] if whole.stride(1) == 1 else whole[:outputs].clone()

    gate = gate and Gate(part(gate.weight), None, gate.activation)
    return partial(_run, library, states, part(weight), None, gate, None, wide)


def _run(
    backend: str, states: Tensor, weight: Tensor, bias: Tensor | None,
    gate: Gate | None, add_into: Tensor | None, wide: bool,
) -> Tensor:  # fmt: skip
    if backend == "native":
        dtype = torch.float32 if wide else states.dtype
        output = states.new_empty((states.shape[0], weight.shape[0]), dtype=dtype) if add_into is None else add_into
        return native_matmul(states, weight, output, bias=bias, gate=gate, adds=add_into is not None)
    return _with_library(backend, states, weight, bias, gate, add_into, wide)


def native_matmul(
    states: Tensor, weight: Tensor, output: Tensor, *, bias: Tensor | None = None, gate: Gate | None = None,
    adds: bool = False, from_rows: Tensor | None = None, to_rows: Tensor | None = None, scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`Product` of csrc/cpu_ops.h, on operands that the caller has checked."""
    states = states if states.stride(1) == 1 else states.contiguous()
    bias, gate_bias = (x if x is None else x.contiguous() for x in (bias, gate and gate.bias))
    native.linear(
        native_dtype(states), native_dtype(output), states.data_ptr(), states.stride(0),
        (weight.data_ptr(), weight.stride(0), address(bias)),
        (gate.weight.data_ptr(), gate.weight.stride(0), address(gate_bias)) if gate else (0, 0, 0),
        gate is not None and gate.activation == "gelu_tanh", adds, output.data_ptr(),
        len(states if from_rows is None else from_rows), states.shape[1], weight.shape[0],
        address(from_rows), address(to_rows), address(scales), torch.get_num_threads(),
    )  # fmt: skip
    return output


@torch.no_grad()
def _with_library(
    backend: str, states: Tensor, weight: Tensor, bias: Tensor | None,
    gate: Gate | None, add_into: Tensor | None, wide: bool,
) -> Tensor:  # fmt: skip
    if backend == "torch" and add_into is not None and bias is None and gate is None:
        return torch.addmm(add_into, states, weight.T, out=add_into)

    def product(*operands: Any) -> Tensor:
        x, w, b = (x.float() if wide and x is not None else x for x in (states, *operands))
        return (F.linear if backend == "torch" else _with_onednn)(x, w, b)

    output = product(weight, bias)
    if gate:
        output = gated_activation_(product(gate.weight, gate.bias), output, gate.activation)
    return output if add_into is None else add_into.add_(output)


def _with_onednn(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It compiles and keeps code for each number of rows, and an expert's is new every time, so that is rounded up."""
    rows = len(states)
    padded = F.pad(states, (0, 0, 0, -rows % 32)) if rows > 32 and rows % 32 else states
    bias = bias if bias is None else bias.contiguous()  # it ignores a bias's stride
    return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[:rows]


def _examples(noise: Noise, wide: bool) -> Iterator[tuple[Any, ...]]:
    """Ragged in tokens, outputs and width, the first deep enough to go in two stretches."""
    for rows, outputs, width in ((147, 101, 2070), (37, 40, 33)):
        states, weight, gate = noise(rows, width), *(noise(outputs, width) / (2 * width**0.5) for _ in range(2))
        yield states, weight, None, None, None if wide else noise(rows, outputs), wide
        yield states, weight, noise(outputs) / 4, Gate(gate, noise(outputs) / 4, "silu"), None, wide


_KERNEL = Kernel("linear", _run, _examples, overwrites=4)
_OPERATOR = Operator("linear", _from_tensors, _fake)
