"""How a kernel's arguments are checked, and how they reach Triton and the native code."""

import importlib
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mmlu_fast.errors import KernelError
from mmlu_fast.kernels.storage_checks import check_storage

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


def is_traced(tensor: Any) -> bool:
    """Whether operations on it are being recorded as a program, by torch.compile, torch.export or make_fx."""
    if torch.compiler.is_compiling():
        return True
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return isinstance(tensor, Tensor)  # such as a fake one, which has no address
    return bool(torch._C._len_torch_dispatch_stack() and get_proxy_mode()) or torch._C._is_tracing()


def check_tensor(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor | None = None) -> None:
    """Raise unless `tensor` is a floating-point tensor of this shape, whose memory can be read.

    Args:
        name: What an error calls it.
        shape: A number for each fixed size and a name for each free one. It may begin with "...", for one or more.
        like: A tensor whose dtype and device it must have.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    check_storage(name, tensor)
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
    if like is not None:
        check_device(name, tensor, like)


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but the input is on {like.device}")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run a Triton kernel on the device of its first tensor, which need not be the current device."""
    kwargs.setdefault("enable_fp_fusion", True)  # Triton's default differs by version
    device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    try:
        if _import_failure:
            raise _import_failure
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                kernel[grid](*args, **kwargs)
        else:
            kernel[grid](*args, **kwargs)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # a compilation error quotes the source, and keeps its reason beneath
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[-400:]
        raise KernelError(
            f"Triton cannot run {kernel.__name__} on {device} ({type(cause).__name__}: {reason})"
        ) from error


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def as_rows(tensor: Tensor) -> Tensor:
    """[..., size] as [rows, size]: a view if the strides allow."""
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
