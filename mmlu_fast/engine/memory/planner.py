"""What the CPU's and the GPU's planners have in common: what a run needs at the least.

How the rest of the memory is shared out is each one's own, in plan_cpu.py and plan_gpu.py. Sizes are in bytes.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from mmlu_fast.engine.memory.footprint import TOKENS_A_ROW, Footprint, StoredSize
from mmlu_fast.engine.memory.plan import TREE_PATHS, UNBATCHED, Budget, MemoryPlan
from mmlu_fast.engine.runtime.sizes import format_size, free_memory
from mmlu_fast.errors import BudgetError

LEAST_PACK = 64
USEFUL_PACK = 1024  # with fewer tokens, matmuls run well below their full rate
LARGEST_CHUNK = 2**17
LARGEST_WAVE = 2**24  # the host's arrays take some 50 bytes for each token
_SHARE_OF_FREE_MEMORY = 0.9  # the rest is for other programs, and for what the estimates miss
_BRIEF_WAVE_MINUTES = 8
_MOST_PACKS_A_WAVE = 16  # in a resident wave: dequantising is then a small part even of a mixture's work
_RESIDENT_WAVE_SHARE = 0.25  # at most, of what is spare; the pack gets the rest


class TooSmall(Exception):
    def __init__(self, least: int) -> None:
        self.least = least


class OverBudget(BudgetError):
    """No plan fits. Its message names the `least` bytes that would do, on the device or else `on_host`."""

    def __init__(self, message: str, least: int = 0, *, on_host: bool = False) -> None:
        super().__init__(message)
        self.least, self.on_host = least, on_host

    @property
    def shortfall(self) -> tuple[bool, int]:
        """Orders a run's refusals: the device's come first, and then the one that needs the most."""
        return not self.on_host, self.least


@dataclass(frozen=True, kw_only=True)
class Phase:
    """What a streamed run holds during one kind of step. Phases take turns, so the largest sets the peak."""

    fixed: int  # weights, buffers and the KV cache
    next_weights: int  # more, if the next step is read ahead
    pack_token: int  # for each token being computed
    chunk_token: int = 0  # for each token that waits for the experts
    whole_prompt: int = 0  # where a prompt cannot be cut into packs, the least that the tokens take

    @property
    def least(self) -> int:
        return self.bytes_for(pack=LEAST_PACK, chunk=LEAST_PACK)

    def bytes_for(self, *, pack: int, chunk: int) -> int:
        at_work = max(pack * (self.pack_token + self.chunk_token), self.whole_prompt)
        return self.fixed + at_work + max(chunk - pack, 0) * self.chunk_token

    def pack_in(self, room: int, *, share: float) -> int:
        """The tokens that fit in a share of what the fixed part leaves of `room`."""
        for_tokens = max(int((room - self.fixed) * share), self.whole_prompt)
        return max(LEAST_PACK, for_tokens // (self.pack_token + self.chunk_token))

    def chunk_in(self, room: int, *, pack: int, share: float) -> int:
        """The pack, and the tokens that fit in a share of what it leaves."""
        more = int((room - self.bytes_for(pack=pack, chunk=pack)) * share) // self.chunk_token
        return min(pack + max(more, 0), max(pack, LARGEST_CHUNK))

    def plus(self, size: int) -> "Phase":
        return replace(self, fixed=self.fixed + size)


def allowance(budget: Budget, *, held: int = 0) -> int:
    """All that may be on the device, given that `held` bytes of the weights already are."""
    return budget.max_memory or int(_SHARE_OF_FREE_MEMORY * free_memory(budget.device)) + held


class Planner:
    """Plans for prompts of up to `longest` tokens on a path. Each method raises TooSmall if nothing fits."""

    BEST_PACK: int  # the tokens with which matmuls reach their full rate
    DEQUANTISE_BYTES: int
    COPY_BYTES: int
    EXPERT_GROUP_BYTES: int
    FLOP_A_MINUTE: float  # on modest hardware

    def __init__(self, size: Footprint, budget: Budget, *, longest: int, path: str) -> None:
        self.size, self.budget, self.longest, self.path = size, budget, longest, path
        self.on_tree = path in TREE_PATHS
        self.splits_blocks = path == "fused"
        self.step_bytes = size.largest_sublayer if self.splits_blocks else size.largest_block
        self.dequantise_bytes = min(size.largest_block, self.DEQUANTISE_BYTES)
        self.copy_bytes = min(self.step_bytes // 4, self.COPY_BYTES)
        group_bytes = min(self.EXPERT_GROUP_BYTES, size.largest_block)
        self.expert_group = max(1, min(size.experts, group_bytes // max(size.expert, 1)))

    def resident(self, allowed: int, *, loading: int = 0) -> MemoryPlan:
        """`loading` is held beside the weights while they are loaded, when nothing else is."""
        size, longest = self.size, self.longest
        kv_cache = (size.depth + 3) * size.kv * longest  # each block's, and the copies that one block makes of its own
        fixed = size.weights + self.overhead() + kv_cache
        room_for_audit, token = allowed - fixed, size.work
        if self.on_tree:
            recurrent_states = (size.depth + 2) * size.recurrent_states_on_a_path
            fixed += recurrent_states + self.attention_scores()
            room_for_audit -= recurrent_states
        else:
            fixed += size.whole_prompt(longest, work=size.work)
        if self.path == UNBATCHED:
            fixed += longest * size.logits
        if self.path == "cached":  # each row of a batch has a copy of its prefix's KV cache, of up to four packs in all
            token += 5 * size.depth * size.kv

        least = max(fixed + LEAST_PACK * token, size.weights + loading)
        if allowed < least:
            raise TooSmall(least)
        pack = self.pack_tokens(fitting=(allowed - fixed) // token)
        return MemoryPlan(
            device=self.budget.device,
            pack_tokens=pack,
            peak=max(fixed + pack * token, least),
            layer_parameters=size.layer_parameters,
            splits_blocks=self.splits_blocks,
            headroom=self.budget.max_memory and self.budget.max_memory - size.weights,
            audit_length=size.longest_alone(room_for_audit),
            dequantise_bytes=self.dequantise_bytes,
        )

    def resident_quantised(self, allowed: int, stored: StoredSize, *, loading: int = 0) -> MemoryPlan:
        """The blocks stay as they are stored, with room to dequantise one of them."""
        size = self.size
        weights = stored.resident + stored.dequantised_block + stored.largest + self.dequantise_bytes
        planner = type(self)(replace(size, weights=weights), self.budget, longest=self.longest, path=self.path)
        plan = planner.resident(allowed, loading=loading)
        if self.on_tree:  # a batch goes through the model's forward, which dequantises for that batch alone
            spare = allowed - plan.peak + (plan.pack_tokens - LEAST_PACK) * size.work
            brief_wave = int(_BRIEF_WAVE_MINUTES * self.FLOP_A_MINUTE / max(size.flop_a_token, 1))
            fitting = int(spare * _RESIDENT_WAVE_SHARE) // size.between_blocks
            wave = min(fitting, brief_wave, _MOST_PACKS_A_WAVE * self.BEST_PACK)
            for_wave = wave * size.between_blocks
            plan = planner.resident(allowed - for_wave)
            plan = replace(
                plan, peak=max(plan.peak + for_wave, weights + loading), packs_a_wave=1 + wave // plan.pack_tokens
            )
        headroom = self.budget.max_memory and self.budget.max_memory - stored.resident
        return replace(plan, stays_quantised=True, headroom=headroom)

    def streamed(self, allowed: int, stored: StoredSize, *, remote: bool) -> MemoryPlan:
        """Quantised weights stay on the device as they are stored, if they leave room for packs of a useful size.

        `remote` weights come from the hub as they are needed.
        """
        if stored.largest:
            with suppress(TooSmall):
                plan = self.share_out(allowed, stored, remote=remote, keeps_weights=True)
                if plan.pack_tokens >= self.pack_tokens(fitting=USEFUL_PACK) and plan.wave_tokens >= 8 * self.longest:
                    return plan
        return self.share_out(allowed, stored, remote=remote, keeps_weights=False)

    def share_out(self, allowed: int, stored: StoredSize, *, remote: bool, keeps_weights: bool) -> MemoryPlan:
        raise NotImplementedError

    def overhead(self) -> int:
        """The matmul library's work space, the head's tiles and the allocator's slack."""
        raise NotImplementedError

    def attention_scores(self) -> int:
        """What tree attention holds of its score matrix."""
        return 0

    def pack_tokens(self, *, fitting: int) -> int:
        wanted = self.budget.pack_tokens or self.BEST_PACK
        return wanted if wanted <= fitting else fitting // LEAST_PACK * LEAST_PACK

    @property
    def waiting_token(self) -> int:
        """What a token holds between steps. A batch's paused forward also holds its embeddings and its mask."""
        size = self.size
        return size.between_blocks + (0 if self.on_tree else 2 * size.hidden_state + size.mask * self.longest)

    def dequantise_space(self, stored: StoredSize) -> int:
        return self.dequantise_bytes if stored.largest else 0

    def phases(
        self, stored: StoredSize, *, keeps_weights: bool, work: int, in_transit: int = 0, parked: int = 0
    ) -> tuple[Phase, Phase | None]:
        """The phase of dense steps, and that of steps with experts if there are any.

        `work` is a token's work space. `in_transit` is how many packs' hidden states are arriving or leaving meanwhile,
        and `parked` how many copies of a token's stay on the device while its block is paused at the experts.
        """
        size, waiting = self.size, self.waiting_token
        always = size.unstreamed + self.overhead() + 3 * self.copy_bytes
        always += stored.whole if keeps_weights else 0
        dequantising = stored.largest + self.dequantise_space(stored)
        # A prefix, the same with the pack's keys after it, and the next prefix.
        kv_cache = 3 * size.kv * self.longest
        kv_cache += 3 * (size.recurrent_states_on_a_path if self.on_tree else size.recurrent_state)
        pack_token = work + in_transit * waiting
        if self.path == "cached":  # its rows' copies of the prefix's cache
            pack_token += 10 * size.kv + 3 * size.recurrent_state // TOKENS_A_ROW
        whole_prompt = size.whole_prompt(self.longest, work=work) + self.longest * (in_transit // 2) * waiting
        dense = Phase(
            fixed=always + dequantising + self.step_bytes + kv_cache + (self.attention_scores() if self.on_tree else 0),
            next_weights=self.step_bytes,
            pack_token=pack_token,
            whole_prompt=0 if self.on_tree else whole_prompt,
        )
        if not size.experts:
            return dense, None

        group = self.expert_group * size.expert
        stacking = size.stacking // size.experts  # of one expert's matrices, which follows their dequantising
        if self.splits_blocks and size.experts_are_sublayers:  # attention's weights and KV cache are gone by then
            return dense, Phase(
                fixed=always + size.largest_expert_sublayer + group + max(dequantising, stacking),
                next_weights=size.largest_after_experts + dequantising,
                pack_token=size.expert_sublayer_work + in_transit * waiting,
                chunk_token=size.in_expert_chunk,
            )
        chunk_token = size.paused_at_experts + parked * waiting
        return dense, replace(
            dense.plus(group + stacking),
            next_weights=self.step_bytes + dequantising,
            chunk_token=chunk_token,
            whole_prompt=0 if self.on_tree else whole_prompt + self.longest * chunk_token,
        )

    def wave_tokens(self, *, fitting: int, host_bytes: int, host_token_bytes: int) -> int:
        """`fitting` is how many the device has room for."""
        if self.budget.max_host_memory and host_bytes < (least := self.longest * host_token_bytes):
            message = (
                f"max_host_memory is too small for the longest prompt; the least that works is {format_size(least)}"
            )
            raise OverBudget(message, least, on_host=True)
        return max(self.longest, min(fitting, host_bytes // host_token_bytes, LARGEST_WAVE))

    def streaming_plan(self, stored: StoredSize, *, pack_tokens: int, keeps_weights: bool) -> MemoryPlan:
        """The part of a streaming plan that does not depend on how the memory is shared out."""
        size = self.size
        tokens_a_minute = self.FLOP_A_MINUTE / max(size.flop_a_token, 1)
        brief_wave = max(int(_BRIEF_WAVE_MINUTES * tokens_a_minute), 4 * self.longest)
        return MemoryPlan(
            device=self.budget.device,
            pack_tokens=pack_tokens,
            layer_parameters=size.layer_parameters,
            splits_blocks=self.splits_blocks,
            headroom=self.budget.max_memory and self.budget.max_memory - size.unstreamed,
            dequantise_bytes=self.dequantise_space(stored),
            segment_tokens=int(tokens_a_minute * size.depth),
            brief_wave_tokens=brief_wave if size.shares_kv else 0,
            expert_group=self.expert_group,
            keeps_weights=keeps_weights,
            step_bytes=self.step_bytes,
            copy_bytes=self.copy_bytes,
        )
