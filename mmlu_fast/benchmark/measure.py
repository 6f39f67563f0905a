"""Clocks, memory gauges, and the limit that a run is held against."""

import gc
import itertools
import platform
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import psutil
import torch

from mmlu_fast.engine.runtime.sizes import return_freed_memory
from mmlu_fast.evaluation.run import library_versions
from mmlu_fast.kernels.backends import native

T = TypeVar("T")


class Measured(NamedTuple, Generic[T]):
    value: T
    seconds: float
    memory: int  # the peak, above what was held before


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure(work: Callable[[], T], device: torch.device) -> Measured[T]:
    """Memory is what torch allocates on a GPU, and on a CPU the resident set, sampled every 10 ms."""
    gc.collect()
    return_freed_memory()
    finish(device)
    process, stop = psutil.Process(), threading.Event()
    samples = [torch.cuda.memory_allocated(device) if device.type == "cuda" else process.memory_info().rss]

    def watch() -> None:
        while device.type != "cuda" and not stop.wait(0.01):
            samples.append(process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        start = time.perf_counter()
        value = work()
        finish(device)
        seconds = time.perf_counter() - start
    finally:
        stop.set()
        watcher.join()
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else max(samples)
    return Measured(value, seconds, peak - samples[0])


def seconds_a_call(work: Callable[[], Any], device: torch.device, seconds: float) -> float:
    """The mean over a run of calls that lasts at least so long, after a first that may compile."""
    work()
    for count in (2**n for n in itertools.count()):
        finish(device)
        start = time.perf_counter()
        for _ in range(count):
            work()
        finish(device)
        if (taken := time.perf_counter() - start) >= seconds:
            break
    return taken / count


def copy_rate(device: torch.device, size: int, seconds: float) -> float:
    """Bytes a second, read and written, in a copy that touches `size` bytes and so meets the same caches."""
    source, target = (torch.ones(size // 8, dtype=torch.float32, device=device) for _ in range(2))
    return 2 * source.nbytes / seconds_a_call(lambda: target.copy_(source), device, seconds)


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 3.0, size: int | None = None) -> float:
    """Operations a second in large matrix products, sustained: a card is faster for its first moments."""
    size = size or (8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 512)
    a, b, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    return 2 * size**3 / seconds_a_call(lambda: torch.mm(a, b.T, out=out), device, seconds / 2)


def limit_for(width: int, device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> float:
    """`matmul_rate` for a model so wide. A toy's figures mean little, and are not worth seconds of large products."""
    return matmul_rate(device, dtype, seconds) if width >= 256 else matmul_rate(device, dtype, 0.02, 128)


def hardware(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    facts = {"cpu": named[1] if named else platform.processor(), "threads": torch.get_num_threads()}
    facts["vectors"] = native.instruction_set()
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts | library_versions()
