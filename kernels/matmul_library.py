"""Which library runs a matmul on this CPU. None is fastest everywhere, so each kind of matmul is timed once.

Libraries differ in their last bits. The choice is therefore kept on disk, and a later run gives the same scores.
"""

import hashlib
import math
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mmlu_fast.errors import UsageError
from mmlu_fast.kernels.backends import native
from mmlu_fast.kernels.tuning import cache_folder

LIBRARIES = ("native", "onednn", "torch")
LEAST_WEIGHTS = 2**16  # a smaller matmul is over before the choice could matter
_LEAST_TIMED_ROWS = 128  # with fewer, a timing says little
_ROUNDS = 5
_WARM_UP_ROUNDS = 2  # after these, a library that takes twice the best time is dropped
_LEAST_GAIN = 1.15  # over the preferred library; below this, a lead may be noise

Sample = Callable[[str], Callable[[], Any]]  # takes a library's name, and gives the call to time

_chosen: dict[Hashable, str] = {}
_choosing = threading.Lock()


def fastest(libraries: Sequence[str], *, rows: int, weights: int, kind: Hashable, sample: Sample) -> str:
    """Choose a library for a matmul.

    Args:
        libraries: Those that can run it, the preferred one first.
        rows: The input's number of rows.
        weights: The weight's number of elements.
        kind: All else that its speed depends on. One choice is made for each kind and number of threads.
        sample: Makes the calls to time, if no choice has been saved.
    """
    if asked := pinned():
        return asked if asked in libraries else "torch"
    if len(libraries) == 1 or weights < LEAST_WEIGHTS:
        return "torch"
    if rows < _LEAST_TIMED_ROWS:
        return libraries[0]
    key = (*libraries, torch.get_num_threads(), kind)
    if key not in _chosen:
        with _choosing:
            _chosen[key] = _saved_or_timed(repr(key), libraries, sample)
    return _chosen[key]


def pinned() -> str | None:
    """The library that the user has asked for, if any."""
    asked = os.environ.get("MMLU_FAST_CPU_PRODUCTS") or None
    if asked not in (None, *LIBRARIES):
        raise UsageError(f"MMLU_FAST_CPU_PRODUCTS must be {', '.join(LIBRARIES)} or empty, not {asked!r}")
    return asked


def has_onednn(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.enabled) and _onednn_takes(dtype)


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    is_built = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_built and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def processor() -> str:
    """The processor's name, with its family and model, since a virtual machine's name says little."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    facts = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", text))
    if len(facts) < 3:
        return platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def choices_folder() -> Path:
    """Where the choices are saved for this processor, these instruction sets and this version of torch."""
    instruction_limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")]
    machine = (processor(), native.instruction_set(), torch.__version__, instruction_limits)
    return cache_folder() / f"matmuls-{_digest(repr(machine))}"


def _saved_or_timed(key: str, libraries: Sequence[str], sample: Sample) -> str:
    """Each choice has a file, which only its first writer makes. So processes that start together agree."""
    path = choices_folder() / _digest(key)
    saved = _read_choice(path)
    if saved in libraries:
        return saved
    winner = _race({library: sample(library) for library in libraries})
    is_damaged = bool(saved)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if is_damaged else "x") as file:
            file.write(f"{winner} {key}\n")
    saved = _read_choice(path)
    return saved if saved in libraries else winner


def _race(calls: dict[str, Callable[[], Any]]) -> str:
    """Time the libraries in turns, and return the one with the best time. The first has a head start."""
    preferred = next(iter(calls))
    best_seconds = dict.fromkeys(calls, math.inf)
    for round_number in range(_ROUNDS):
        for library, call in calls.items():
            is_far_behind = best_seconds[library] >= 2 * min(best_seconds.values())
            if round_number >= _WARM_UP_ROUNDS and is_far_behind and library != preferred:
                continue
            start = time.perf_counter()
            call()
            best_seconds[library] = min(best_seconds[library], time.perf_counter() - start)
    best_seconds[preferred] /= _LEAST_GAIN
    return min(best_seconds, key=best_seconds.__getitem__)


def _read_choice(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").partition(" ")[0]
    return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
