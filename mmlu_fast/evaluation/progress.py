"""Counting a run's tokens and memory, and showing how far it is."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil
import torch
from tqdm.auto import tqdm


class Progress:
    def __init__(self, device: torch.device, *, show: bool, on_step: Callable[[], None] = lambda: None) -> None:
        self._device, self._show, self._on_step = device, show, on_step
        self._tokens = 0.0
        self._bar: tqdm | None = None
        self._process = psutil.Process()
        self._first_rss = self._top_rss = self._process.memory_info().rss
        self._earlier_high_water = _high_water()
        if device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def expect(self, tokens: int) -> None:
        if self._bar is None:
            self._bar = tqdm(
                total=tokens,
                mininterval=0.2 if sys.stderr.isatty() else 5,
                unit=" tokens",
                unit_scale=True,
                smoothing=0.05,
                disable=not self._show,
            )
        self._bar.total = self.tokens + tokens

    def advance(self, tokens: float) -> None:
        self._tokens += tokens
        if self._bar is not None:
            self._bar.update(self.tokens - self._bar.n)
        if self._device.type != "cuda":
            self._top_rss = max(self._top_rss, self._process.memory_info().rss)
        self._on_step()

    @property
    def tokens(self) -> int:
        return round(self._tokens)

    def peak_memory(self, weights_held: int) -> int:
        """Allocated on a GPU. Elsewhere, the resident set's growth plus the weights that were already held."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        high_water = _high_water()
        top = max(self._top_rss, high_water if high_water > self._earlier_high_water else 0)
        return top - self._first_rss + weights_held


def _high_water() -> int:
    """The largest resident set so far, where the system records it."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0
