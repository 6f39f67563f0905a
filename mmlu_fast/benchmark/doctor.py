"""Checking and timing every kernel on this machine, and finding its card's best tiles."""

import json
import os
import shutil
from dataclasses import dataclass
from typing import Any

import torch

from mmlu_fast.benchmark.kernel_cases import KernelCase, kernel_cases
from mmlu_fast.benchmark.limits import bandwidth_limit, is_toy, matmul_rates
from mmlu_fast.benchmark.measure import hardware, seconds_a_call
from mmlu_fast.benchmark.rates import keep_matmul_rate
from mmlu_fast.benchmark.shapes import Shape
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.sizes import format_size
from mmlu_fast.errors import UsageError, recorded_warnings
from mmlu_fast.kernels import dispatch, tuning
from mmlu_fast.kernels.tuning import Tile
from mmlu_fast.results.storage import write_atomically
from mmlu_fast.terminal import printable, table

_SECONDS = 0.1  # for each timing
_LEAST_GAIN = 1.02  # below this, a tile's lead may be noise
_ATTENTION = [Tile(128, 64, 8, 3), Tile(128, 64, 4, 3), Tile(128, 128, 8, 3), Tile(64, 64, 4, 3), Tile(128, 32, 8, 3)]
_CANDIDATES = {
    "attention, 64": _ATTENTION,
    "attention, 128": _ATTENTION,
    "attention, 256": [Tile(128, 32, 8, 3), Tile(64, 32, 8, 3), Tile(64, 32, 4, 2), Tile(64, 16, 4, 3)],
    "attention, 512": [Tile(128, 16, 8, 3, 256), Tile(64, 32, 4, 3, 256), Tile(64, 16, 4, 3, 128)],
    "experts": [Tile(128, 256, 8, 3, 64), Tile(128, 128, 8, 3, 64), Tile(128, 128, 4, 4, 32), Tile(64, 256, 4, 4, 64)],
    "delta rule": [Tile(64, 64, 4, 2), Tile(32, 64, 4, 2), Tile(32, 32, 4, 3), Tile(32, 128, 8, 3)],
    "vocabulary": [
        Tile(128, n, 8, stages, k) for n, stages, k in ((256, 3, 64), (256, 4, 32), (128, 4, 64), (128, 3, 32))
    ],
    "vocabulary, few rows": [Tile(64, 64, 4, 4, 64), Tile(64, 64, 4, 3, 128), Tile(64, 128, 8, 3, 64)],
    "vocabulary, two heads": [Tile(128, 128, 8, 3, 64), Tile(128, 64, 8, 4, 32), Tile(64, 128, 4, 3, 64)],
    "backward": [
        Tile(128, 256, 8, 4, 32),
        Tile(128, 128, 8, 3, 64),
        Tile(128, 128, 4, 3, 64),
        Tile(128, 128, 8, 4, 32),
    ],
    "backward, two heads": [Tile(128, 128, 8, 4, 32), Tile(128, 64, 8, 3, 64), Tile(64, 128, 4, 3, 64)],
    "choice_softmax": [Tile(block_k=128), Tile(block_k=512, stages=2)],
    "dequantise": [Tile(64, 64, 8), Tile(64, 128, 8), Tile(16, 256, 8), Tile(32, 128, 4)],
    "rms_norm": [Tile(columns=4096), Tile(columns=8192, warps=8)],
    "rotary": [Tile(columns=1024, warps=2), Tile(columns=4096, warps=8)],
    "gated_activation": [Tile(columns=1024), Tile(columns=4096, warps=8)],
}


@dataclass(frozen=True)
class KernelReport:
    name: str
    backend: str  # the one that runs
    faults: list[str]  # of those that were passed over
    seconds: float
    rate: float
    limit: float  # measured: large matmuls, or a plain pass over as many bytes
    unit: str


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, Any]
    kernels: list[KernelReport]

    @property
    def faults(self) -> list[str]:
        return [f"{kernel.name}: {fault}" for kernel in self.kernels for fault in kernel.faults]

    @property
    def verdict(self) -> str:
        """In one line, whether this machine is fit to run on."""
        count = len(self.kernels)
        if fell_back := [kernel.name for kernel in self.kernels if kernel.faults]:
            return (
                f"Verdict: {len(fell_back)} of {count} kernels fell back ({'; '.join(fell_back)}). "
                "Scores stay right, but runs may be slower. Please report this output."
            )
        if in_torch := sum(kernel.backend == "torch" for kernel in self.kernels):
            return f"Verdict: no faults, but {in_torch} of {count} kernels run in plain PyTorch here, which is slower."
        return f"Verdict: all {count} kernels work on this machine."

    def __str__(self) -> str:
        rows = [["Kernel", "Back end", "Check", "ms", "Rate", "Limit", "Share"]]
        for k in self.kernels:
            rates = [f"{rate / 1e9:,.1f} {k.unit}" for rate in (k.rate, k.limit)]
            check = "FELL BACK" if k.faults else "reference" if k.backend == "torch" else "passed"
            rows.append([k.name, k.backend, check, f"{k.seconds * 1e3:.3f}", *rates, f"{k.rate / k.limit:.0%}"])
        facts = "\n".join(printable(f"{name:<14}{value}") for name, value in self.machine.items())
        return "\n\n".join([facts, table(rows), *map(printable, self.faults), self.verdict])


def diagnose(shape: Shape, device: torch.device, dtype: torch.dtype) -> Diagnosis:
    rate_by_library = matmul_rates(shape.hidden_size, device, dtype, seconds=2)
    matmul_rate = max(rate_by_library.values())
    reports = []
    for case in kernel_cases(shape, device, dtype):
        backend, faults, seconds = _checked_and_timed(case, device)
        limit = matmul_rate if case.operations else bandwidth_limit(device, case.moved_bytes, _SECONDS)
        reports.append(
            KernelReport(
                name=case.name,
                backend=backend,
                faults=faults,
                seconds=seconds,
                rate=(case.operations or case.moved_bytes) / seconds,
                limit=limit,
                unit="GFLOP/s" if case.operations else "GB/s",
            )
        )
    machine = {"device": str(device), "dtype": dtype_name(dtype)} | hardware(device)
    if not is_toy(shape.hidden_size):  # whose matmuls are too small to show the rate
        keep_matmul_rate(device, dtype_name(dtype), matmul_rate)
    machine["matmuls"] = "; ".join(f"{library} {rate / 1e9:,.0f} GFLOP/s" for library, rate in rate_by_library.items())
    if device.type == "cuda":
        card, tuned = torch.cuda.get_device_properties(device), tuning.tuned_file(device)
        machine |= {
            "card": f"sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, {format_size(card.total_memory)}",
            "cuda": torch.version.cuda or torch.version.hip,
            "C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "none",
            "tiles": str(tuned) if tuned.exists() else f"the defaults for {tuning.generation(device)}",
        }
    return Diagnosis(machine, reports)


def tune(shape: Shape, device: torch.device, dtype: torch.dtype) -> dict[str, Tile]:
    """Time the candidate tiles. Save for this card, and return, those that pass their check and beat the default."""
    if device.type != "cuda" or dtype == torch.float32:
        raise UsageError("--tune is for the Triton kernels on a GPU, in float16 or bfloat16")
    tiles_in_use = tuning.tiles(device)
    defaults = tuning.DEFAULTS[tuning.generation(device)]
    better = {}
    try:
        for case in kernel_cases(shape, device, dtype):
            timed, default = {}, defaults[case.name]
            for tile in dict.fromkeys([default, *_CANDIDATES[case.name]]):
                tiles_in_use[case.name] = tile
                backend, _, seconds = _checked_and_timed(case, device)
                if backend == "triton":  # neither too large for the card nor wrong
                    timed[tile] = seconds / (_LEAST_GAIN if tile == default else 1)
            if timed and (best := min(timed, key=timed.__getitem__)) != default:
                better[case.name] = best
        write_atomically(tuning.tuned_file(device), json.dumps(better) + "\n")
    finally:
        tuning.tiles.cache_clear()
        dispatch.forget_checks()
    return better


def _checked_and_timed(case: KernelCase, device: torch.device) -> tuple[str, list[str], float]:
    dispatch.forget_checks()
    with recorded_warnings(silent=True):
        seconds = seconds_a_call(case.work, device, _SECONDS)
    checked = dispatch.checked_backends()
    backend = next((name for name, fault in checked.items() if fault is None), "torch")
    return backend, list(filter(None, checked.values())), seconds
