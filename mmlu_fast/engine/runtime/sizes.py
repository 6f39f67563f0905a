"""Amounts of memory: reading them, writing them, and finding out how much is free."""

import ctypes
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from mmlu_fast.errors import BudgetError, UsageError

MIB = 2**20


class _CgroupFiles(NamedTuple):
    controller: str  # its name in /proc/self/cgroup, and its folder in /sys/fs/cgroup
    limit: str
    usage: str
    page_cache: str  # the lines of memory.stat that count as usage, but which the kernel frees on demand


_CGROUP_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file")
_CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", "(?:in)?active_file")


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
    free = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _free_in_cgroups() -> Iterator[int]:
    """What is left under the limit of this process's cgroup, and of each one above it. psutil sees none of them."""
    groups = re.findall(r"^\d+:([^:]*):/(.*)$", _read(Path("/proc/self/cgroup")), re.M)
    own_group = {name: Path(path) for controllers, path in groups for name in controllers.split(",")}
    for files in (_CGROUP_V2, _CGROUP_V1):
        group_path = own_group.get(files.controller, Path("."))
        for group in (group_path, *group_path.parents):  # a container may see only the last, which is then its own
            folder = Path("/sys/fs/cgroup", files.controller, group)
            if (limit := _read(folder / files.limit)).isdigit():
                page_cache = re.findall(rf"^{files.page_cache} (\d+)$", _read(folder / "memory.stat"), re.M)
                used = int(_read(folder / files.usage) or 0) - sum(map(int, page_cache))
                yield max(0, int(limit) - max(0, used))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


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


def reuse_freed_memory() -> None:
    """Spare each layer's new tensors their page faults, which take a fifth of a model's own `forward`.

    glibc keeps freed memory for reuse only up to twice the largest block, of under 32 MiB, that it has seen freed.
    """
    torch.empty(31 * MIB, dtype=torch.uint8, device="cpu")


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and they count towards the resident set."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
    except (AttributeError, OSError, TypeError):
        return
