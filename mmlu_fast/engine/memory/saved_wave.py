"""A wave's hidden states on disk, so that a kill costs minutes although the wave takes hours."""

import os
import pickle
import time
import zipfile
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from mmlu_fast import __version__
from mmlu_fast.errors import warn

SECONDS_BETWEEN = 300
MEMORY_SLACK = 1.25  # free memory differs a little from one attempt to the next


class SavedWave(NamedTuple):
    run: str  # the model, its dtype and this release
    queries: list[int]  # by number
    pack_tokens: int
    tokens: int
    layout: str  # a digest of its path, dtype, steps and microbatches
    step: int  # the number of the one that is under way
    segments: int  # that have passed that step
    microbatches: list[dict[str, Any]]  # each one's tensors and notes


class WaveFile:
    """Only a shortcut: one that is damaged or does not fit this run is passed over, and its work is done again."""

    def __init__(self, path: Path, run: str) -> None:
        self._path, self.run, self._last = path, run, time.monotonic()

    @classmethod
    def of_rank(cls, rank: int, *, folder: Path, fingerprint: str, dtype: torch.dtype) -> Self:
        return cls(folder / f"wave-{rank}.pt", run=f"{fingerprint} {dtype} {__version__}")

    def resumable(self, *, done: Container[int], pack_tokens: int, wave_tokens: int, has_cap: bool) -> SavedWave | None:
        """The saved wave, if it has queries that are not `done` and fits this attempt's pack and wave sizes."""
        saved = self.read()
        if saved is None or all(number in done for number in saved.queries):
            return None
        slack = 1 if has_cap else MEMORY_SLACK
        if saved.pack_tokens > slack * pack_tokens or saved.tokens > slack * wave_tokens:
            warn("the wave that was saved needs more memory than this attempt has, so its work is done again")
            return None
        return saved

    def read(self) -> SavedWave | None:
        if not self._path.exists():
            return None
        try:
            with zipfile.ZipFile(self._path) as archive:  # torch does not look at the checksums that it writes
                if name := archive.testzip():
                    raise ValueError(name)
            fields = torch.load(self._path, mmap=True, weights_only=True)
            return SavedWave(**fields) if fields["run"] == self.run else None
        except (OSError, RuntimeError, TypeError, KeyError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
            warn(f"{self._path} is damaged, so its work is done again")
            return None

    def write_if_due(self, wave: Callable[[], SavedWave]) -> None:
        if time.monotonic() - self._last < SECONDS_BETWEEN:
            return
        partial = self._path.with_suffix(".tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                torch.save(wave()._asdict(), file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self._path)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ or error
            warn(f"cannot save the wave's states as {self._path} ({cause}), so a kill may lose more than minutes")
        finally:
            with suppress(OSError):
                partial.unlink()
            self._last = time.monotonic()

    def remove(self) -> None:
        for path in (self._path, self._path.with_suffix(".tmp")):
            with suppress(OSError):
                path.unlink()
