"""Pinning a wave's host memory while its prompts are still being tokenised.

Pinning takes about half a second a GiB. torch keeps a pinned buffer that is freed, and hands it out for the next
request of about that size, so the buffers only have to be made once and dropped.
"""

import threading
from contextlib import suppress

import torch

from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.packing.stream import QueryStream

# At most, of a wave's host memory. A later prompt may be longer and change the pack's size, which wastes the buffers.
_SHARE_OF_A_WAVE = 1 / 4


def pin_while_tokenising(plan: MemoryPlan, queries: QueryStream) -> None:
    """Returns at once. The thread that it starts ends with the tokeniser's, so a run never waits for it."""
    if plan.parked_pack_bytes:
        threading.Thread(target=_pin, args=(plan, queries), name="mmlu_fast-pinner").start()


def _pin(plan: MemoryPlan, queries: QueryStream) -> None:
    buffers: list[torch.Tensor] = []
    tokens = 0  # that are sure to be in the tree: a shared beginning is not counted
    # The run itself meets the tokeniser's error, or a lack of memory, and reports it.
    with suppress(Exception), torch.cuda.device(plan.device):
        for group in queries:
            tokens += sum(len(query.ending) for query in group)
            packs = min(tokens, plan.wave_tokens * _SHARE_OF_A_WAVE) // plan.pack_tokens
            while len(buffers) < packs and not queries.ready:
                buffers.append(torch.empty(plan.parked_pack_bytes, dtype=torch.uint8, device="cpu", pin_memory=True))
