"""Clocks and memory gauges."""

import gc
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import psutil
import torch

from mmlu_fast.engine.runtime.sizes import return_freed_memory
from mmlu_fast.evaluation.run import library_versions
from mmlu_fast.kernels.backends import native
from mmlu_fast.kernels.matmul_library import processor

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


def hardware(device: torch.device) -> dict[str, Any]:
    facts = {"cpu": processor(), "threads": torch.get_num_threads(), "vectors": native.instruction_set()}
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts | library_versions()
