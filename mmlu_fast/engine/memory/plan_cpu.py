"""The planner for a CPU.

Weights, work space and waiting tokens all share one memory. The wave gets a large part of it, since each wave reads
every weight again. Local files are not read ahead here: the system's file cache does that. A thread of ours would start
a second OpenMP team, and with more threads than cores both teams sleep at every barrier.
"""

from dataclasses import replace

from mmlu_fast.engine.memory.footprint import StoredSize
from mmlu_fast.engine.memory.plan import INDEX_BYTES, MemoryPlan
from mmlu_fast.engine.memory.planner import Planner, TooSmall
from mmlu_fast.engine.runtime.sizes import MIB

_PACK_SHARE = 0.4  # of a dense phase; the wave gets the rest
_PACK_SHARE_BESIDE_EXPERTS = 0.2  # an expert's matmul gets its rows from the chunk, so the pack's size matters less
_CHUNK_SHARE = 0.5  # of what the pack leaves; the wave gets the other half
_READ_AHEAD_SHARE = 1 / 3  # at most, of what is spare, for the next step's weights from the hub
_KEPT_EXPERTS_SHARE = 1 / 4  # at most, of what is spare; the file cache keeps local experts anyway
_KEPT_REMOTE_EXPERTS_SHARE = 1 / 2  # these would be downloaded again for each chunk


class CpuPlanner(Planner):
    BEST_PACK = 2048  # larger packs only cost memory
    DEQUANTISE_BYTES = 16 * MIB
    COPY_BYTES = 4 * MIB
    EXPERT_GROUP_BYTES = 8 * MIB
    FLOP_A_MINUTE = 1e13

    def overhead(self) -> int:
        return min(32 * MIB, self.size.largest_block)

    def share_out(self, allowed: int, stored: StoredSize, *, remote: bool, keeps_weights: bool) -> MemoryPlan:
        size = self.size
        work = size.streamed_work - size.chunked_delta_rule if self.on_tree else size.streamed_work
        dense, experts = self.phases(stored, keeps_weights=keeps_weights, work=work)
        expert_group_bytes = self.expert_group * size.expert
        if remote:  # what comes from the hub is held whole, as it is stored, until it has been converted
            dense, experts = dense.plus(stored.layer), experts and experts.plus(stored.layer + expert_group_bytes)
        waiting_token = self.waiting_token + INDEX_BYTES
        least = max(dense.least, experts.least if experts else 0) + self.longest * waiting_token
        if allowed < least:
            raise TooSmall(least)
        room, spare = allowed - self.longest * waiting_token, allowed - least

        # First, reading ahead from the hub.
        experts_ahead = remote and experts is not None and spare > 2 * expert_group_bytes
        if experts and experts_ahead:
            experts, spare = experts.plus(expert_group_bytes), spare - expert_group_bytes
        next_weights = max(phase.next_weights for phase in (dense, experts) if phase)
        reads_ahead = remote and next_weights <= spare * _READ_AHEAD_SHARE
        if reads_ahead:
            dense, experts = dense.plus(dense.next_weights), experts and experts.plus(experts.next_weights)
            spare -= next_weights

        # Then one block's experts, kept for its later chunks.
        host_bytes = self.budget.max_host_memory or allowed
        share = _KEPT_REMOTE_EXPERTS_SHARE if remote else _KEPT_EXPERTS_SHARE
        for_experts = min(host_bytes // 2, host_bytes - self.longest * self.waiting_token, spare * share)
        keeps_experts = not keeps_weights and 0 < stored.experts <= for_experts
        host_expert_bytes = stored.experts if keeps_experts else 0
        dense, experts = dense.plus(host_expert_bytes), experts and experts.plus(host_expert_bytes)

        # Then the pack and the chunk. The wave gets all that is left.
        fitting = dense.pack_in(room, share=_PACK_SHARE)
        if experts:
            fitting = min(fitting, experts.pack_in(room, share=_PACK_SHARE_BESIDE_EXPERTS))
        pack = self.pack_tokens(fitting=fitting)
        chunk = experts.chunk_in(room, pack=pack, share=_CHUNK_SHARE) if experts else pack
        at_work = max(phase.bytes_for(pack=pack, chunk=chunk) for phase in (dense, experts) if phase)
        wave = self.wave_tokens(
            fitting=(allowed - at_work) // waiting_token,
            host_bytes=host_bytes - host_expert_bytes,
            host_token_bytes=self.waiting_token,
        )
        return replace(
            self.streaming_plan(stored, pack_tokens=pack, keeps_weights=keeps_weights),
            peak=at_work + wave * waiting_token,
            wave_tokens=wave,
            chunk_tokens=chunk,
            reads_ahead=reads_ahead,
            experts_ahead=experts_ahead,
            keeps_experts=keeps_experts,
            host_expert_bytes=host_expert_bytes,
            host_token_bytes=self.waiting_token,
        )
