"""Stored tensors to the device, through a small ring of pinned buffers."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.model.stored import Stored
from mmlu_fast.engine.runtime.transfers import mark

RING = 4


class Reader:
    """For one thread at a time. Copies are queued on that thread's current stream."""

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self.device, self._pinned = device, device.type == "cuda"
        self._chunk_bytes = max(chunk_bytes // 8 * 8, 8)
        self._ring: deque[tuple[Tensor, Any]] = deque(  # each buffer, and when its last copy is done
            (
                torch.empty(self._chunk_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned),
                mark(device),
            )
            for _ in range(RING if self._pinned else 1)
        )

    def read(self, stored: Stored, dtype: torch.dtype, rows: range | None = None) -> Tensor:
        shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])
        size = stored.dtype.itemsize
        start = 0 if rows is None else rows.start * math.prod(shape[1:]) * size
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.is_cpu and dtype == stored.dtype:
            stored.read_into([(start, tensor.view(-1).view(torch.uint8))])
            return tensor
        for part in tensor.view(-1).split(self._chunk_bytes // size):
            buffer, copied = self._ring.popleft()
            copied.synchronize()
            try:
                raw = buffer[: len(part) * size]
                stored.read_into([(start, raw)])
                piece = raw.view(stored.dtype)
                if dtype != stored.dtype:  # converted on the device
                    piece = piece.to(self.device, non_blocking=self._pinned)
                part.copy_(piece, non_blocking=self._pinned)
            finally:
                self._ring.append((buffer, mark(self.device)))
            start += len(raw)
        return tensor

    def gather(self, stored: Stored, dtype: torch.dtype, rows: np.ndarray) -> Tensor:
        """Scattered rows, ascending. It uses no shared buffer, so any thread may call it."""
        raw = torch.empty(
            (len(rows), stored.nbytes // stored.shape[0]),
            dtype=torch.uint8,
            device="cpu",
            pin_memory=self._pinned,
        )
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # neighbouring rows are read together
        runs = raw.view(-1).tensor_split((firsts[1:] * raw.shape[1]).tolist())
        stored.read_into(list(zip((rows[firsts] * raw.shape[1]).tolist(), runs, strict=True)))
        gathered = raw.view(stored.dtype).view(len(rows), *stored.shape[1:])
        return gathered.to(self.device, non_blocking=self._pinned).to(dtype)
