"""The matmuls that turn a tile of logit gradients into the gradients of `hidden` and `weight`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import native, native_dtype
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.linear import fastest_library, native_matmul


def gradient_library(hidden: Tensor, weight: Tensor) -> str:
    """Which library makes a tile's gradients: ours where it is the fastest for the tile's logits, and otherwise torch.

    The gradients' matmuls are not timed themselves, since their shapes change with the number of rows.
    """
    if hidden.dtype != weight.dtype:
        return "torch"
    for_logits = fastest_library(hidden, weight, gate=None, float32_output=hidden.dtype != torch.float32)
    return "native" if for_logits == "native" else "torch"


def add_matmul(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool = False, library: str = "torch") -> None:
    """total += left @ right, summed in float32.

    Args:
        total: Contiguous [rows, columns], in float32 or in `left`'s dtype.
        left: [rows, depth]. For the native library it is float32, like `total`.
        right: [depth, columns]. It is upcast if `left` is float32.
        overwrite: Ignore what `total` holds.
        library: "native" or "torch".
    """
    if library == "native" and right.stride(1) == 1:
        _KERNEL(["native", "torch"], (right.dtype,), total, left, right, overwrite)
    else:
        _run("torch", total, left, right, overwrite)


def _run(backend: str, total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> Tensor:
    if backend == "native":
        return native_matmul(left, _transposed_in_float32(right), total, adds=not overwrite)
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        return total.addmm_(left, right.to(left.dtype), beta=beta)
    return torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)


def _transposed_in_float32(matrix: Tensor) -> Tensor:
    """torch's own copy runs on one thread, and would add a tenth to the matmul."""
    rows, columns = matrix.shape
    transposed = matrix.new_empty((columns, rows), dtype=torch.float32)
    native.transpose(
        dtype=native_dtype(matrix),
        input=matrix.data_ptr(),
        input_stride=matrix.stride(0),
        rows=rows,
        columns=columns,
        output=transposed.data_ptr(),
        threads=torch.get_num_threads(),
    )
    return transposed


def _examples(noise: Noise, right_dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """Ragged in every size, with `left` by rows and then by columns."""
    rows, depth, columns = 147, 83, 101
    right = (noise(depth, columns) / depth**0.5).to(right_dtype)
    yield noise(rows, columns), noise(rows, depth), right, False
    yield noise(rows, columns), noise(depth, rows).T, right, True


_KERNEL = Kernel("gradient_matmul", _run, _examples, overwrites=0)
