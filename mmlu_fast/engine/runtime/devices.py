"""The device and dtype that a caller named, or the usual ones, and the settings that a device runs under."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from mmlu_fast.errors import UsageError
from mmlu_fast.kernels.backends import DTYPES
from mmlu_fast.process_settings import process_wide

_DTYPE_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
}


def parse_device(device: str | int | torch.device) -> torch.device | None:
    if device == "auto":
        return None
    try:
        parsed = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    return best_device() if device == "cuda" else parsed


def is_absent_gpu(device: str | int | torch.device) -> bool:
    return str(device).partition(":")[0] == "cuda" and not torch.cuda.is_available()


def best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank = os.environ.get("LOCAL_RANK")
    return torch.device("cuda", torch.cuda.current_device() if rank is None else int(rank) % torch.cuda.device_count())


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    if dtype == "auto":
        return None
    parsed = getattr(torch, _DTYPE_NAMES.get(dtype, dtype), None) if isinstance(dtype, str) else dtype
    if parsed not in DTYPES:
        raise UsageError(f"dtype must be auto, float32, float16 or bfloat16, not {dtype!r}")
    return parsed


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@process_wide
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans anew for each shape, and nearly every batch of prompts has its own."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def stated_dtype(config: Any) -> torch.dtype | None:
    return getattr(config, "dtype", None) or getattr(config.get_text_config(decoder=True), "dtype", None)


def usual_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The checkpoint's own on a GPU. Most CPUs are many times slower in anything but float32."""
    stated = stated_dtype(config)
    if device.type == "cpu" or stated is None or stated not in DTYPES:
        return torch.float32
    emulated = device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if stated == torch.bfloat16 and emulated else stated
