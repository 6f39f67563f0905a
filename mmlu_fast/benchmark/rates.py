"""The rates that turn a plan's work into a time: the caller's, or the matmul rate that `doctor` measured."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from mmlu_fast.engine.runtime.devices import is_absent_gpu
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import UsageError
from mmlu_fast.kernels.matmul_library import processor
from mmlu_fast.kernels.tuning import cache_folder
from mmlu_fast.results.storage import write_atomically


class Rates(NamedTuple):
    operations: float | None  # of matmuls, a second
    read: int | None  # bytes a second, from the disk or the hub
    bus: int | None  # bytes a second, from the host to the device

    @classmethod
    def of(cls, tflops: float | None, read_rate: str | None, bus_rate: str | None) -> Self:
        if tflops is not None and not 0 < tflops < math.inf:
            raise UsageError(f"--tflops must be a positive number, not {tflops}")
        return cls(
            operations=tflops and tflops * 1e12,
            read=parse_size(read_rate, "--read-rate"),
            bus=parse_size(bus_rate, "--bus-rate"),
        )

    def least_time(self, plan: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """Computing, reading and copying overlap, so the slowest of the three bounds the run."""
        if not (operations := self.operations or _measured(device, plan["dtype"])):
            return {}
        seconds = {"matmuls": plan["flop"] / operations}
        for bound, work, rate in (("reading", "read_bytes", self.read), ("the bus", "sent_to_device_bytes", self.bus)):
            seconds[bound] = plan.get(work, 0) / (rate or math.inf)
        return {"least_seconds": max(seconds.values()), "bound_by": max(seconds, key=seconds.__getitem__)}


def keep_matmul_rate(device: torch.device, dtype: str, rate: float) -> None:
    with suppress(OSError):
        write_atomically(_file(device, dtype), f"{rate:.4g}\n")


def _measured(device: torch.device, dtype: str) -> float | None:
    with suppress(OSError, ValueError):
        return None if is_absent_gpu(device) else float(_file(device, dtype).read_text())
    return None


def _file(device: torch.device, dtype: str) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{processor()} {torch.get_num_threads()}"
    return cache_folder() / re.sub(r"\W+", "-", f"rate {name} {dtype}")
