"""Amounts of memory: reading them, writing them, and finding out how much is free."""

import ctypes
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import torch

from mmlu_fast.errors import BudgetError, UsageError

MIB = 2**20


def parse_size(size: int | float | str | None, name: str) -> int | None:
    """Bytes, or text such as "8GiB" (binary) or "500 MB" (decimal)."""
    if size is None:
        return None
    number: float = math.nan
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", size.strip().lower()):
            number = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    elif isinstance(size, int | float) and not isinstance(size, bool):
        number = size
    if not 1 <= number < math.inf:
        raise UsageError(f'{name} must be a positive number of bytes or a size such as "8GiB", not {size!r}')
    return int(number)


def format_size(size: float) -> str:
    """Rounded up, so that a budget that is named does work."""
    if size < MIB:
        return f"{math.ceil(size / 1024)}KiB"
    return f"{math.ceil(size / MIB)}MiB" if size < 2**32 else f"{math.ceil(size / 2**30 * 10) / 10:g}GiB"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for name in (
        "memory.max",
        "memory/memory.limit_in_bytes",
    ):  # a container's limit, which psutil does not see
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def require_free(size: int, device: torch.device, what: str, remedy: str) -> None:
    """Linux grants more than it has, and then kills the process with no message."""
    if size > (free := free_memory(device)):
        raise BudgetError(
            f"{what} needs at least {format_size(size)}, and {device} has {format_size(free)} free. {remedy}"
        )


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For a tensor made anew at each layer. NumPy asks for huge pages, which spares most of the page faults."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 4 * MIB:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64  # as torch aligns: a library's last bits may depend on it
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(tuple(shape))


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and they count towards the resident set."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
    except (AttributeError, OSError, TypeError):
        return
