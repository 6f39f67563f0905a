"""Which library makes a product on this CPU. None is fastest everywhere, so each kind of product is timed once.

Libraries differ in their last bits. The choice is therefore kept on disk, and a later run gives the same scores.
"""

import hashlib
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
LEAST_WEIGHTS = 2**16  # a smaller product is over before the choice could matter
_TIMED_ROWS = 128  # with fewer, a timing says little
_ROUNDS = 5
_LEAST_GAIN = 1.15  # over the preferred library; below this, a lead may be noise

_chosen: dict[Hashable, str] = {}
_choosing = threading.Lock()


def fastest(
    libraries: Sequence[str], rows: int, weights: int, work: Hashable, sample: Callable[[str], Callable[[], Any]]
) -> str:
    """`work` is whatever else the product's speed depends on, and `sample` makes a library's timed call."""
    if asked := pinned():
        return asked if asked in libraries else "torch"
    if len(libraries) == 1 or weights < LEAST_WEIGHTS:
        return "torch"
    if rows < _TIMED_ROWS:
        return libraries[0]
    key = (*libraries, torch.get_num_threads(), work)
    if key not in _chosen:
        with _choosing:
            _chosen[key] = _saved_or_timed(repr(key), libraries, sample)
    return _chosen[key]


def pinned() -> str | None:
    asked = os.environ.get("MMLU_FAST_CPU_PRODUCTS") or None
    if asked not in (None, *LIBRARIES):
        raise UsageError(f"MMLU_FAST_CPU_PRODUCTS must be {', '.join(LIBRARIES)} or empty, not {asked!r}")
    return asked


def has_onednn(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.enabled) and _onednn_takes(dtype)


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    built = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return built and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def processor() -> str:
    """Its name, and since a virtual machine's says little, its family and model."""
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", info.read_text())) if info.exists() else {}
    return (
        "{model name} (family {cpu family}, model {model})".format_map(facts) if len(facts) == 3 else platform.machine()
    )


def choices_folder() -> Path:
    limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")]
    return (
        cache_folder() / f"products-{_name(repr((processor(), native.instruction_set(), torch.__version__, limits)))}"
    )


def _saved_or_timed(key: str, libraries: Sequence[str], sample: Callable[[str], Callable[[], Any]]) -> str:
    """A file for each choice, which only its first writer makes: processes that start together agree."""
    path = choices_folder() / _name(key)
    if (saved := _read(path)) in libraries:
        return saved
    timed = _timed({library: sample(library) for library in libraries})
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if saved else "x") as file:
            file.write(f"{timed} {key}\n")
    return saved if (saved := _read(path)) in libraries else timed


def _timed(calls: dict[str, Callable[[], Any]]) -> str:
    """In turns, each at its best. One that is far behind after two rounds is dropped."""
    best, preferred = dict.fromkeys(calls, float("inf")), next(iter(calls))
    for round_ in range(_ROUNDS):
        for library, call in calls.items():
            if round_ < 2 or library == preferred or best[library] < 2 * min(best.values()):
                start = time.perf_counter()
                call()
                best[library] = min(best[library], time.perf_counter() - start)
    best[preferred] /= _LEAST_GAIN
    return min(best, key=best.__getitem__)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").partition(" ")[0]
    return ""


def _name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
