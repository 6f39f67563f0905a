"""Clocks, memory gauges, and the limit that a run is held against."""

import gc
import platform
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import psutil
import torch

from mmlu_fast.engine.sizes import return_freed_memory
from mmlu_fast.evaluation.run import library_versions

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


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> float:
    """Operations a second in large matrix products, sustained: a card is faster for its first moments."""
    size = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 512
    a, b, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    torch.mm(a, b.T, out=out)
    finish(device)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for _ in range(16 if device.type == "cuda" else 1):
            torch.mm(a, b.T, out=out)
            count += 1
        finish(device)
    return 2 * size**3 * count / (time.perf_counter() - start)


def hardware(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    facts = {"cpu": named[1] if named else platform.processor(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts | library_versions()
