"""Stored weights to the device, through a small ring of pinned buffers. Quantised ones are dequantised there."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.runtime.sizes import large_empty
from mmlu_fast.engine.runtime.transfers import mark
from mmlu_fast.engine.storage.hub import HubFile
from mmlu_fast.engine.storage.quantised import DEQUANTISE_BYTES, Quantised, Weight
from mmlu_fast.engine.storage.stored import FileTensor, Stored, read_whole

RING = 4
Kept = dict[FileTensor, Tensor]  # as they are stored


class Reader:
    """For one thread at a time. Copies are queued on that thread's current stream."""

    def __init__(self, device: torch.device, chunk_bytes: int, dequantise_bytes: int, kept: Kept | None = None) -> None:
        """With `kept`, whatever is read stays on the device there, and is not read again."""
        self.device, self._pinned, self._kept = device, device.type == "cuda", kept
        self._chunk_bytes, self._values_at_once = max(chunk_bytes // 8 * 8, 8), dequantise_bytes // DEQUANTISE_BYTES
        self._on_host: Kept = {}
        self._ring: deque[tuple[Tensor, Any]] = deque(  # each buffer, and when its last copy is done
            (torch.empty(self._chunk_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned), mark(device))
            for _ in range(RING if self._pinned else 1)
        )

    def read(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        if not isinstance(weight, Quantised):
            return self._plain(weight, dtype)
        parts = [self._plain(part, part.dtype) for part in weight.parts]
        return weight.dequantised(parts, weight.shape[0], dtype, self._values_at_once)

    def gather(self, weight: Weight, dtype: torch.dtype, rows: np.ndarray) -> Tensor:
        """Scattered rows, ascending. It uses no shared buffer, so any thread may call it."""
        if not isinstance(weight, Quantised):
            return self._gathered(weight, rows, len(rows), weight.shape[0]).to(dtype)
        parts = [
            self._gathered(part, rows, len(rows) * int(cut.per_row), weight.shape[0])
            if cut
            else self._gathered(part, rows[:1] * 0, part.shape[0] if part.shape else 1, 1)
            for part, cut in zip(weight.parts, weight.cuts, strict=True)
        ]
        return weight.dequantised(parts, len(rows), dtype, self._values_at_once)

    @contextmanager
    def holding(self, weights: Iterable[Weight], *, only_remote: bool = False) -> Iterator[None]:
        """While this lasts they are read from host memory, to which they all come at once."""
        parts = (part for weight in weights for part in weight.parts if isinstance(part, FileTensor))
        absent = [part for part in parts if part not in self._on_host and part not in (self._kept or ())]
        held = read_whole((p for p in absent if isinstance(p.file, HubFile) or not only_remote), pinned=self._pinned)
        self._on_host |= held
        try:
            yield
        finally:
            for part in held:
                del self._on_host[part]

    def _plain(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        if self._kept is None or not isinstance(stored, FileTensor):
            return self._copied(stored, dtype)
        if stored not in self._kept:
            self._kept[stored] = self._copied(stored, stored.dtype)
        return self._kept[stored].to(dtype)

    def _copied(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        held = self._on_host.get(stored) if isinstance(stored, FileTensor) else None
        if held is not None and not self._pinned:
            return held.to(self.device, dtype)
        tensor, start, size = large_empty(stored.shape, dtype, self.device), 0, stored.dtype.itemsize
        if tensor.is_cpu and dtype == stored.dtype:
            stored.read_into([(0, tensor.view(-1).view(torch.uint8))])
            return tensor
        for part in tensor.view(-1).split(self._chunk_bytes // size):
            if held is None:
                self._through_ring(stored, start * size, part)
            else:
                self._send(held.view(-1)[start : start + len(part)], part)
            start += len(part)
        return tensor

    def _through_ring(self, stored: Stored, start: int, part: Tensor) -> None:
        buffer, copied = self._ring.popleft()
        copied.synchronize()
        try:
            raw = buffer[: len(part) * stored.dtype.itemsize]
            stored.read_into([(start, raw)])
            self._send(raw.view(stored.dtype), part)
        finally:
            self._ring.append((buffer, mark(self.device)))

    def _send(self, piece: Tensor, part: Tensor) -> None:
        if piece.dtype != part.dtype:  # converted on the device
            piece = piece.to(self.device, non_blocking=self._pinned)
        part.copy_(piece, non_blocking=self._pinned)

    def _gathered(self, stored: Stored, rows: np.ndarray, length: int, of_rows: int) -> Tensor:
        """Taking the tensor as `of_rows` equal stretches, of which `rows` make up `length` of its own rows."""
        size = stored.nbytes // of_rows
        raw = torch.empty(len(rows) * size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # neighbouring rows are read together
        runs = raw.tensor_split((firsts[1:] * size).tolist())
        stored.read_into(list(zip((rows[firsts] * size).tolist(), runs, strict=True)))
        return raw.view(stored.dtype).view(length, *stored.shape[1:]).to(self.device, non_blocking=self._pinned)
