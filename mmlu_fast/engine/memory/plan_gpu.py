"""The planner for a GPU.

Waiting tokens are in host memory, so the device's goes to the pack, the expert chunk and reading ahead. The bus is what
is scarce: each chunk sends every expert of its block again.
"""

from dataclasses import replace

import torch

from mmlu_fast.engine.memory.footprint import Footprint, StoredSize
from mmlu_fast.engine.memory.plan import INDEX_BYTES, Budget, MemoryPlan
from mmlu_fast.engine.memory.planner import LARGEST_CHUNK, USEFUL_PACK, Planner, TooSmall
from mmlu_fast.engine.runtime.sizes import MIB, free_memory
from mmlu_fast.kernels import backends, tuning

_WHOLE_TEST_TOKENS = 1_800_000  # MMLU's token tree, with padding
_WAVE_SHARE = 2 / 3  # at most, of what is spare, for the ids of a wave that holds them all: one read of each weight
_PACK_SHARE = 0.9  # of a dense phase; the rest absorbs fragmentation
# Beside experts the chunk gets the most, since its size sets the traffic on the bus. The pack gets the smaller share,
# or as much of the larger as makes it a useful size.
_PACK_SHARE_BESIDE_EXPERTS, _MOST_PACK_SHARE_BESIDE_EXPERTS = 0.1, 0.25
_HOST_SHARE = 0.5  # of the free RAM, by default: pinned memory cannot be swapped out

_PACKS_IN_TRANSIT = 4  # two packs' hidden states arrive and two leave while one is computed
_PINNED_ROUNDING = 2  # torch rounds pinned allocations up to a power of two
_SDPA_QUERIES = 512  # that tree attention's fallback takes at a time


class GpuPlanner(Planner):
    BEST_PACK = 16384
    DEQUANTISE_BYTES = 96 * MIB
    COPY_BYTES = 32 * MIB
    EXPERT_GROUP_BYTES = 96 * MIB
    FLOP_A_MINUTE = 2e15

    def __init__(self, size: Footprint, budget: Budget, *, longest: int, path: str) -> None:
        before_ampere = torch.cuda.is_available() and tuning.before_ampere(budget.device)
        self._attends_by_sdpa = before_ampere or not backends.TRITON_INSTALLED
        # Flash attention needs Ampere and 16 bits. Without it SDPA may make the whole score matrix.
        if before_ampere or size.itemsize > 2:
            size = replace(size, holds_scores=True)
        super().__init__(size, budget, longest=longest, path=path)

    def overhead(self) -> int:
        return 160 * MIB

    def attention_scores(self) -> int:
        if not self._attends_by_sdpa:
            return 0
        return _SDPA_QUERIES * (self.longest + _SDPA_QUERIES) * self.size.scores

    def share_out(self, allowed: int, stored: StoredSize, *, remote: bool, keeps_weights: bool) -> MemoryPlan:
        dense, experts = self.phases(
            stored, keeps_weights=keeps_weights, work=self.size.streamed_work, in_transit=_PACKS_IN_TRANSIT, parked=1
        )
        least = max(dense.least, experts.least if experts else 0) + self.longest * INDEX_BYTES
        if allowed < least:
            raise TooSmall(least)

        # First a wave that holds the whole test, which costs the device little.
        for_wave = min(_WHOLE_TEST_TOKENS * INDEX_BYTES, int((allowed - least) * _WAVE_SHARE))
        room = allowed - self.longest * INDEX_BYTES - for_wave

        # Then reading ahead, which hides the copies behind the matmuls. The next step is copied once a wave and the
        # experts once a chunk, so that step is never given room that the chunk could use.
        next_group = self.expert_group * self.size.expert
        experts_ahead = experts is not None and room - experts.least > 2 * next_group
        if experts and experts_ahead:
            experts = experts.plus(next_group)
        reads_ahead = all(
            phase.bytes_for(pack=USEFUL_PACK, chunk=LARGEST_CHUNK) + phase.next_weights <= room
            for phase in (dense, experts)
            if phase
        )
        if reads_ahead:
            dense, experts = dense.plus(dense.next_weights), experts and experts.plus(experts.next_weights)

        # Then the pack and the chunk.
        fitting = dense.pack_in(room, share=_PACK_SHARE)
        if experts:
            useful = min(USEFUL_PACK, experts.pack_in(room, share=_MOST_PACK_SHARE_BESIDE_EXPERTS))
            beside_full_chunk = (room - experts.fixed - LARGEST_CHUNK * experts.chunk_token) // experts.pack_token
            share = experts.pack_in(room, share=_PACK_SHARE_BESIDE_EXPERTS)
            fitting = min(fitting, max(useful, share, beside_full_chunk))
        pack = self.pack_tokens(fitting=fitting)
        chunk = experts.chunk_in(room, pack=pack, share=1) if experts else pack
        at_work = max(phase.bytes_for(pack=pack, chunk=chunk) for phase in (dense, experts) if phase)

        # Host memory holds one block's experts, if they take at most half of it, and the waiting tokens.
        host_bytes = self.budget.max_host_memory or int(free_memory(torch.device("cpu")) * _HOST_SHARE)
        pinned_experts, host_token_bytes = stored.experts * _PINNED_ROUNDING, self.waiting_token * _PINNED_ROUNDING
        for_experts = min(host_bytes // 2, host_bytes - self.longest * host_token_bytes)
        keeps_experts = not keeps_weights and 0 < pinned_experts <= for_experts
        host_expert_bytes = pinned_experts if keeps_experts else 0
        wave = self.wave_tokens(
            fitting=(allowed - at_work) // INDEX_BYTES,
            host_bytes=host_bytes - host_expert_bytes,
            host_token_bytes=host_token_bytes,
        )
        return replace(
            self.streaming_plan(stored, pack_tokens=pack, keeps_weights=keeps_weights),
            peak=at_work + wave * INDEX_BYTES,
            wave_tokens=wave,
            chunk_tokens=chunk,
            reads_ahead=reads_ahead,
            experts_ahead=experts_ahead,
            keeps_experts=keeps_experts,
            host_expert_bytes=host_expert_bytes,
            host_token_bytes=host_token_bytes,
            parked_pack_bytes=pack * self.size.hidden_state if self.on_tree else 0,
        )
