"""Counting a run's tokens and memory."""

import re
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from mmlu_fast.queries import ProgressSink


class Usage:
    def __init__(self, device: torch.device, *, weights_held: int, progress: ProgressSink | None) -> None:
        self._device, self._weights_held, self._progress = device, weights_held, progress
        self._tokens, self._expected = 0.0, 0.0
        self.later_tokens: Callable[[], int] = lambda: 0  # beyond those expected, as far as they are known
        self._process = psutil.Process()
        self._first_rss = self._top_rss = self._process.memory_info().rss
        self._earlier_high_water = _high_water()
        if device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(device)

    @property
    def tokens(self) -> int:
        return round(self._tokens)

    def expect(self, tokens: int) -> None:
        """So many tokens are about to go through the model."""
        self._expected = self.tokens + tokens
        self.advance(0)

    def advance(self, tokens: float, *, restored: bool = False) -> None:
        """What is `restored` was computed by an earlier attempt."""
        self._tokens += 0 if restored else tokens
        self._expected -= tokens if restored else 0
        if self._progress:
            self._progress.show(self.tokens, round(self._expected) + self.later_tokens())
        if self._device.type != "cuda":
            self._top_rss = max(self._top_rss, self._process.memory_info().rss)

    def peak_memory(self, *, streamed: bool) -> int:
        """Allocated on a GPU. Elsewhere, the resident set's growth plus the weights that were already held."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        high_water = _high_water()
        top = max(self._top_rss, high_water if high_water > self._earlier_high_water else 0)
        return top - self._first_rss + (0 if streamed else self._weights_held)


def _high_water() -> int:
    """The largest resident set so far, where the system records it."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0
