"""torch's caching allocator in outline, so that a cap meets the same rounding and fragmentation as on a card."""

import threading
from dataclasses import dataclass

import torch

MIB = 2**20


@dataclass(eq=False)
class Block:
    segment: list  # the blocks of one request to the driver, in the order of their addresses
    size: int
    free: bool = True


class Allocator:
    def __init__(self, total):
        self.total, self.fraction = total, 1.0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self._pools = {}  # by stream, and whether for small sizes: segments
        self._freed, self._lock = [], threading.RLock()

    def allocate(self, size, stream):
        size = -(-max(size, 1) // 512) * 512
        with self._lock:
            self._join_freed()
            pool = self._pools.setdefault((stream, size <= MIB), [])
            fitting = (block for segment in pool for block in segment if block.free and block.size >= size)
            block = min(fitting, key=lambda block: block.size, default=None) or self._grow(pool, size)
            if block.size - size > (0 if size <= MIB else MIB):
                block.segment.insert(block.segment.index(block) + 1, Block(block.segment, block.size - size))
                block.size = size
            block.free = False
            self.allocated += block.size
            self.peak_allocated = max(self.peak_allocated, self.allocated)
            return block

    def free(self, block):
        """It may be called by the garbage collector in the middle of `allocate`, so it only leaves a note."""
        self.allocated -= block.size
        self._freed.append(block)

    def release(self):
        with self._lock:
            self._join_freed()
            for pool in self._pools.values():
                self.reserved -= sum(segment[0].size for segment in pool if len(segment) == 1 and segment[0].free)
                pool[:] = [segment for segment in pool if len(segment) > 1 or not segment[0].free]

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _grow(self, pool, size):
        wanted = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
        if self.reserved + wanted > self.fraction * self.total:
            self.release()
        if self.reserved + wanted > self.fraction * self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory (simulated): {size:,} bytes, {self.reserved:,} reserved")
        pool.append(segment := [])
        segment.append(Block(segment, wanted))
        self.reserved += wanted
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return segment[0]

    def _join_freed(self):
        while self._freed:
            block = self._freed.pop()
            block.free, segment, at = True, block.segment, block.segment.index(block)
            for left in (at, at - 1):
                if 0 <= left < len(segment) - 1 and segment[left].free and segment[left + 1].free:
                    segment[left].size += segment.pop(left + 1).size
