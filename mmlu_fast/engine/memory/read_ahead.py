"""Loads made in turn on a side stream, each while the one before is in use."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from mmlu_fast.engine.runtime.transfers import mark, new_stream, streams_of

Loaded = TypeVar("Loaded", dict[Any, Any], list[Any])


class ReadAhead:
    def __init__(self, device: torch.device, ahead: bool) -> None:
        """Without room to read `ahead`, each load waits for its turn."""
        self._device, self._ahead, self._stream = device, ahead, new_stream(device)

    def in_turn(self, loads: Sequence[Callable[[], Loaded]]) -> Generator[Loaded, None, None]:
        """Each load's tensors, which are dropped when the next are asked for."""
        with ThreadPoolExecutor(1, "mmlu_fast-reader") as reader:
            coming = None
            for i, load in enumerate(loads):
                tensors = coming.result() if coming else self._aside(load)
                coming = reader.submit(self._aside, loads[i + 1]) if self._ahead and i + 1 < len(loads) else None
                try:
                    yield tensors
                finally:
                    # Their memory returns to the side stream, which must not overwrite it while it is in use.
                    mark(self._device).synchronize()
                    tensors.clear()

    def _aside(self, load: Callable[[], Loaded]) -> Loaded:
        with streams_of(self._device).stream(self._stream), torch.no_grad():
            tensors = load()
            mark(self._device).synchronize()
        return tensors
