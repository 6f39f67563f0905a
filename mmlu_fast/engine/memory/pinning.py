"""Pinning a wave's host memory while its prompts are still being tokenised.

Pinning is slow. torch keeps a pinned buffer that is freed, and hands it out for the next request of about that size,
so the buffers only have to be made once and dropped.
"""

import threading
from contextlib import suppress

import torch

from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.packing.stream import QueryStream

# At most, of a wave's host memory. A later prompt may be longer and change the pack's size, which wastes the buffers.
_SHARE_OF_A_WAVE = 1 / 4


class Pinner:
    """Its thread ends with the tokeniser's, so a run never waits for it."""

    def __init__(self, plan: MemoryPlan, queries: QueryStream) -> None:
        self._buffers: list[torch.Tensor] = []
        self._handed_over = False
        if plan.parked_pack_bytes:
            threading.Thread(target=self._pin, args=(plan, queries), name="mmlu_fast-pinner").start()

    def hand_over(self) -> None:
        """Stop, and give the buffers to torch's cache. The first wave is about to ask for them."""
        self._handed_over = True
        self._buffers.clear()

    def _pin(self, plan: MemoryPlan, queries: QueryStream) -> None:
        tokens = 0  # that are sure to be in the tree: a shared beginning is not counted
        # The run itself meets the tokeniser's error, or a lack of memory, and reports it.
        with suppress(Exception), torch.cuda.device(plan.device):
            for group in queries:
                tokens += sum(len(query.ending) for query in group)
                packs = min(tokens, plan.wave_tokens * _SHARE_OF_A_WAVE) // plan.pack_tokens
                while len(self._buffers) < packs and not (queries.ready or self._handed_over):
                    buffer = torch.empty(plan.parked_pack_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                    self._buffers.append(buffer)
        self.hand_over()
