"""How a kernel's arguments are checked, and how they reach Triton and the native code."""

import importlib
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.errors import KernelError

try:
    import triton
    import triton.language as tl

    _import_failure = None
except Exception as error:  # absent (macOS, Windows) or broken: the kernels' files still import
    triton = tl = None
    _import_failure = error
TRITON_INSTALLED = getattr(_import_failure, "name", None) != "triton"

__all__ = ["native", "tl", "triton"]

native: Any = importlib.import_module("mmlu_fast._native")
Backend = Literal["auto", "triton", "native", "torch"]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of Dtype in csrc/cpu_ops.h
NATIVE_DTYPES = (torch.float32, torch.bfloat16)  # what the native loops take, apart from the choice head's
INTERPRETED = triton is not None and os.environ.get("TRITON_INTERPRET") == "1"


def jit(*lengths: str) -> Callable[[Any], Any]:
    """Make a Triton function that is not compiled anew for each value of the arguments named."""
    return triton.jit(do_not_specialize=lengths) if triton else lambda function: function


def check_tensor(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor | None = None) -> None:
    """`shape` names each free size, and may begin with "..." for one or more. `like` fixes dtype and device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if (sizes := tensor.shape) != shape:
        extra = len(sizes) - len(shape)
        fits = extra == 0 or (extra > 0 and shape[0] == "...")
        for wanted in shape:
            fits, extra = fits and (type(wanted) is str or wanted == sizes[extra]), extra + 1
        if not fits:
            raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(sizes)}")
    if (dtype := tensor.dtype) not in DTYPES:
        raise TypeError(f"{name} must have dtype float32, float16 or bfloat16, not {dtype}")
    if like is not None and dtype != like.dtype:
        raise TypeError(f"{name} has dtype {dtype}, but the input has {like.dtype}")
    if like is not None or tensor.is_meta:
        check_device(name, tensor, tensor if like is None else like)


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but the input is on {like.device}")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    constants.setdefault("enable_fp_fusion", True)  # Triton's default differs by version
    try:
        if _import_failure:
            raise _import_failure
        if args[0].is_cuda and args[0].device.index != torch.cuda.current_device():
            with torch.cuda.device(args[0].device):
                kernel[grid](*args, **constants)
        else:
            kernel[grid](*args, **constants)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # a compilation error quotes the source, and keeps its reason beneath
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[-400:]
        raise KernelError(
            f"Triton cannot run {kernel.__name__} on {args[0].device} ({type(cause).__name__}: {reason})"
        ) from error


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width]: a view if the strides allow."""
    return tensor if tensor.ndim == 2 else tensor.flatten(0, -2)


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on it is being recorded as a CUDA graph, and not done."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def native_dtype(tensor: Tensor) -> int:
    return DTYPES.index(tensor.dtype)


def native_heads(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.stride(0), tensor.stride(1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())
