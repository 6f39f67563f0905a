"""A linear layer's matmul, by the fastest library for this processor, with a gate or a residual in the same pass."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import matmul_library
from mmlu_fast.kernels.backends import NATIVE_DTYPES, address, check_tensor, is_traced, native, native_dtype
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_
from mmlu_fast.kernels.operators import Operator

# The libraries are timed on a part of a matmul: so many rows, and outputs enough for so many operations a thread.
_SAMPLE_ROWS = 512
_SAMPLE_OPERATIONS = 5e8
_SAMPLE_OUTPUT_STEP = 192  # whole tiles for every library

# oneDNN compiles and keeps code for each number of rows, and an expert's is new every time. So that is rounded up.
_ONEDNN_ROW_STEP = 32


class Gate(NamedTuple):
    """The gate projection of a gated MLP."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation


def linear(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Gate | None = None,
    add_into: Tensor | None = None,
    float32_output: bool = False,
    backend: Literal["auto", "native", "onednn", "torch"] = "auto",
) -> Tensor:
    """Compute `hidden_states @ weight.T + bias`.

    Args:
        hidden_states: [rows, inputs].
        weight: [outputs, inputs], in the same dtype, as is every other tensor.
        bias: [outputs].
        gate: A second projection of the same shape. Its activation multiplies the result.
        add_into: A contiguous [rows, outputs] residual. The result is added to it in place, and it is returned.
        float32_output: Return the float32 sums, not rounded to the inputs' dtype.
        backend: The library. "auto" takes the fastest one on a CPU, and torch elsewhere.

    Returns:
        [rows, outputs].
    """
    if not is_traced(hidden_states):
        return _linear(
            hidden_states, weight, bias, gate=gate, add_into=add_into, float32_output=float32_output, backend=backend
        )
    output = _OPERATOR(
        hidden_states,
        weight=weight,
        bias=bias,
        gate_weight=gate.weight if gate else None,
        gate_bias=gate.bias if gate else None,
        activation=gate.activation if gate else "silu",
        float32_output=float32_output,
        backend=backend,
    )
    return output if add_into is None else add_into.add_(output)


def _from_tensors(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_weight: Tensor | None,
    gate_bias: Tensor | None,
    activation: str,
    float32_output: bool,
    backend: str,
) -> Tensor:
    """The registered operator, whose arguments cannot include a `Gate`."""
    gate = None if gate_weight is None else Gate(gate_weight, gate_bias, cast(Activation, activation))
    return _linear(
        hidden_states, weight, bias, gate=gate, add_into=None, float32_output=float32_output, backend=backend
    )


def _fake(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_weight: Tensor | None,
    gate_bias: Tensor | None,
    activation: str,
    float32_output: bool,
    backend: str,
) -> Tensor:
    return _empty_output(hidden_states, weight, float32_output=float32_output)


def _empty_output(hidden_states: Tensor, weight: Tensor, *, float32_output: bool) -> Tensor:
    dtype = torch.float32 if float32_output else hidden_states.dtype
    return hidden_states.new_empty((hidden_states.shape[0], weight.shape[0]), dtype=dtype)


def _linear(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    gate: Gate | None,
    add_into: Tensor | None,
    float32_output: bool,
    backend: str,
) -> Tensor:
    check_tensor("hidden_states", hidden_states, ("rows", "inputs"))
    rows, inputs = hidden_states.shape
    check_tensor("weight", weight, ("outputs", inputs), like=hidden_states)
    outputs = weight.shape[0]
    if bias is not None:
        check_tensor("bias", bias, (outputs,), like=hidden_states)
    if gate:
        check_tensor("the gate's weight", gate.weight, (outputs, inputs), like=hidden_states)
        if gate.bias is not None:
            check_tensor("the gate's bias", gate.bias, (outputs,), like=hidden_states)
        if gate.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, not {gate.activation!r}")
    float32_output = float32_output and hidden_states.dtype != torch.float32
    if add_into is not None:
        check_tensor("add_into", add_into, (rows, outputs), like=hidden_states)
        if not add_into.is_contiguous():
            raise ValueError("add_into must be contiguous")
        if float32_output:
            raise ValueError(f"add_into has dtype {add_into.dtype}, so it cannot take a float32_output")

    # A mode that reroutes or traces a model's matmuls has no business with these, nor with their check.
    with torch._C.DisableTorchFunction() if hidden_states.is_cpu else nullcontext():
        order = _backend_order(backend, hidden_states, weight, gate, float32_output=float32_output)
        return _KERNEL(order, (float32_output,), hidden_states, weight, bias, gate, add_into, float32_output)


def _backend_order(
    backend: str, hidden_states: Tensor, weight: Tensor, gate: Gate | None, *, float32_output: bool
) -> list[str]:
    if backend == "auto":
        fastest = fastest_library(hidden_states, weight, gate, float32_output=float32_output)
        return ["torch"] if fastest == "torch" else [fastest, "torch"]
    usable = usable_libraries(hidden_states, weight, gate, float32_output=float32_output)
    if backend not in usable:
        raise ValueError(f"backend {backend!r} does not take these tensors; {' and '.join(usable)} would")
    return [backend]


def fastest_library(
    hidden_states: Tensor, weight: Tensor, gate: Gate | None, *, float32_output: bool = False, with_native: bool = True
) -> str:
    """The library that `linear` takes for these operands: "native", "onednn" or "torch".

    Without `with_native`, the faster of the other two.
    """
    has_contiguous_rows = weight.stride(1) == 1
    usable = usable_libraries(hidden_states, weight, gate, float32_output=float32_output)
    return matmul_library.fastest(
        [library for library in usable if with_native or library != "native"],
        rows=hidden_states.shape[0],
        weights=weight.numel(),
        kind=(hidden_states.dtype, *weight.shape, has_contiguous_rows, gate is not None, float32_output),
        sample=partial(_sample, hidden_states, weight, gate, float32_output),
    )


def usable_libraries(
    hidden_states: Tensor, weight: Tensor, gate: Gate | None, *, float32_output: bool = False
) -> list[str]:
    """The libraries that take the operands without a copy of the weights, in order of preference."""
    is_empty = hidden_states.numel() == 0 or weight.numel() == 0
    if is_empty or not hidden_states.is_cpu or hidden_states.dtype not in NATIVE_DTYPES:
        return ["torch"]
    weights = [weight, gate.weight] if gate else [weight]
    libraries = ["native", "torch"] if all(w.stride(1) == 1 for w in weights) else ["torch"]
    # On a view with gaps, oneDNN is a thousand times slower.
    has_no_gaps = all(w.is_contiguous() or w.T.is_contiguous() for w in weights)
    if has_no_gaps and matmul_library.has_onednn(torch.float32 if float32_output else hidden_states.dtype):
        libraries.append("onednn")
    return libraries


def _sample(
    hidden_states: Tensor, weight: Tensor, gate: Gate | None, float32_output: bool, library: str
) -> Callable[[], Tensor]:
    """A call that does enough of the matmul to time the library."""
    hidden_states = hidden_states[:_SAMPLE_ROWS].contiguous()
    affordable = int(_SAMPLE_OPERATIONS * torch.get_num_threads() / (2 * hidden_states.numel()))
    outputs = max(1, affordable // _SAMPLE_OUTPUT_STEP) * _SAMPLE_OUTPUT_STEP

    def first_outputs(whole: Tensor) -> Tensor:
        """A slice of a column-major weight has gaps, and its copy has none."""
        return whole[:outputs] if whole.stride(1) == 1 else whole[:outputs].clone()

    return partial(
        _run,
        library,
        hidden_states,
        first_outputs(weight),
        bias=None,
        gate=gate and Gate(first_outputs(gate.weight), bias=None, activation=gate.activation),
        add_into=None,
        float32_output=float32_output,
    )


def _run(
    backend: str,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Gate | None,
    add_into: Tensor | None,
    float32_output: bool,
) -> Tensor:
    if backend == "native":
        output = _empty_output(hidden_states, weight, float32_output=float32_output) if add_into is None else add_into
        return native_matmul(hidden_states, weight, output, bias=bias, gate=gate, adds=add_into is not None)

    def matmul(weight: Tensor, bias: Tensor | None) -> Tensor:
        with_library = F.linear if backend == "torch" else _onednn_matmul
        if float32_output:
            return with_library(hidden_states.float(), weight.float(), None if bias is None else bias.float())
        return with_library(hidden_states, weight, bias)

    with torch.no_grad():
        if backend == "torch" and add_into is not None and bias is None and gate is None:
            return torch.addmm(add_into, hidden_states, weight.T, out=add_into)
        output = matmul(weight, bias)
        if gate:
            output = gated_activation_(matmul(gate.weight, gate.bias), output, gate.activation)
        return output if add_into is None else add_into.add_(output)


def native_matmul(
    hidden_states: Tensor,
    weight: Tensor,
    output: Tensor,
    *,
    bias: Tensor | None = None,
    gate: Gate | None = None,
    adds: bool = False,
    from_rows: Tensor | None = None,
    to_rows: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """Run `Matmul` of csrc/cpu_ops.h into `output`, and return that. The caller has checked every operand.

    Args:
        adds: Add to `output`, where otherwise it is overwritten.
        from_rows: int64 [tokens], each token's row of `hidden_states`. By default every row is taken in order.
        to_rows: int64 [tokens], each token's row of `output`. No two may be alike.
        scales: float32 [tokens], a factor for each token's result.
    """
    is_column_major = hidden_states.stride(0) == 1 and hidden_states.dtype == torch.float32 and from_rows is None
    if hidden_states.stride(1) != 1 and not is_column_major:
        hidden_states = hidden_states.contiguous()
    # These may be copies, so they keep a name until the call has returned.
    bias = None if bias is None else bias.contiguous()
    gate_bias = None if gate is None or gate.bias is None else gate.bias.contiguous()
    native.linear(
        dtype=native_dtype(hidden_states),
        output_dtype=native_dtype(output),
        input=hidden_states.data_ptr(),
        input_stride=hidden_states.stride(0),
        input_step=hidden_states.stride(1) if is_column_major else 1,
        projection=(weight.data_ptr(), weight.stride(0), address(bias)),
        gate=(gate.weight.data_ptr(), gate.weight.stride(0), address(gate_bias)) if gate else (0, 0, 0),
        gelu=gate is not None and gate.activation == "gelu_tanh",
        accumulate=adds,
        output=output.data_ptr(),
        tokens=hidden_states.shape[0] if from_rows is None else from_rows.shape[0],
        inputs=hidden_states.shape[1],
        outputs=weight.shape[0],
        from_rows=address(from_rows),
        to_rows=address(to_rows),
        scales=address(scales),
        threads=torch.get_num_threads(),
    )
    return output


def _onednn_matmul(hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = len(hidden_states)
    if rows > _ONEDNN_ROW_STEP and rows % _ONEDNN_ROW_STEP:
        hidden_states = F.pad(hidden_states, (0, 0, 0, -rows % _ONEDNN_ROW_STEP))
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores a bias's stride
    return torch.ops.mkldnn._linear_pointwise(hidden_states, weight, bias, "none", [], "")[:rows]


def _examples(noise: Noise, float32_output: bool) -> Iterator[tuple[Any, ...]]:
    """Ragged in every size. The first has a whole block of tokens, and is deep enough to be summed in slices."""
    for rows, outputs, inputs in ((147, 101, 2070), (37, 40, 33)):
        hidden_states = noise(rows, inputs)
        weight = noise(outputs, inputs) / (2 * inputs**0.5)
        gate_weight = noise(outputs, inputs) / (2 * inputs**0.5)
        residual = None if float32_output else noise(rows, outputs)
        yield hidden_states, weight, None, None, residual, float32_output
        bias = noise(outputs) / 4
        gate = Gate(gate_weight, bias=noise(outputs) / 4, activation="silu")
        yield hidden_states, weight, bias, gate, None, float32_output


_KERNEL = Kernel("linear", _run, _examples, overwrites=4)
_OPERATOR = Operator("linear", _from_tensors, _fake)
