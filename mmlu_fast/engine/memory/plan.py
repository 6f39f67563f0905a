"""Whether the weights stay on the device, and how many tokens fit beside them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from mmlu_fast.engine.memory.footprint import TOKENS_A_FORK, Footprint, StoredSize
from mmlu_fast.engine.runtime.sizes import MIB, format_size, free_memory
from mmlu_fast.errors import BudgetError

# Large enough that the matrix products run at their full rate. On a CPU, larger packs only cost memory.
_PACK_TOKENS = {"cuda": 16384, "cpu": 2048}
_LEAST_PACK = 64
_MOST_BLOCK = 2**17  # tokens that wait for the experts together
_MOST_WAVE = 2**24  # the host's own arrays take some 50 bytes for each token
_WHOLE_TEST = 1_800_000  # tokens of its tree, with padding
_INDEX_BYTES = 64  # a token's ids and positions, which stay on the device
_MINUTE = {"cuda": 2e15, "cpu": 1e13}  # operations, on modest hardware
_GROUP_BYTES = {"cuda": 96 * MIB, "cpu": 8 * MIB}  # of experts that are loaded together
TREE_PATHS = ("fused", "tree")
UNBATCHED = "unbatched"  # the last resort: `plain`, one prompt at a time, as the caller's own code would run the model


@dataclass(frozen=True)
class Budget:
    device: torch.device
    max_memory: int | None = None
    max_host_memory: int | None = None
    pack_tokens: int | None = None

    @property
    def kind(self) -> str:
        return "cuda" if self.device.type == "cuda" else "cpu"


@dataclass(frozen=True)
class MemoryPlan:
    device: torch.device
    pack_tokens: int
    peak: int  # estimated, on the device, weights included
    layer_parameters: int
    headroom: int | None = None  # what the run may allocate, where there is a promise to keep
    audit_length: int = 0  # of the longest prompt that fits whole beside a run
    dequantise_bytes: int = 0
    # For streaming:
    wave_tokens: int = 0
    strand_tokens: int = 0  # a minute's work in one layer
    brief_wave_tokens: int = 0  # where a wave cannot be saved before its end
    block_tokens: int = 0
    expert_group: int = 0
    reads_ahead: bool = False
    experts_ahead: bool = False
    keeps_weights: bool = False  # on the device, as they are stored
    keeps_experts: bool = False  # a layer's, in host memory
    layer_bytes: int = 0
    chunk_bytes: int = 0
    host_expert_bytes: int = 0
    host_token_bytes: int = 0

    @property
    def streamed(self) -> bool:
        return self.wave_tokens > 0

    def needs(self, tokens: int) -> tuple[int, int]:
        """The peak on the device and in host memory, if the largest wave has only so many tokens."""
        spare = self.wave_tokens - min(tokens, self.wave_tokens)
        if self.device.type == "cpu":
            peak = self.peak - spare * (_INDEX_BYTES + self.host_token_bytes)
            return peak, peak
        states = (self.wave_tokens - spare) * self.host_token_bytes
        return self.peak - spare * _INDEX_BYTES, self.host_expert_bytes + states


class TooSmall(Exception):
    def __init__(self, least: int) -> None:
        self.least = least


def allowance(budget: Budget, held: int = 0) -> int:
    """All that may be on the device, given that `held` bytes of the weights already are."""
    return budget.max_memory or int(0.9 * free_memory(budget.device)) + held


def plan_resident(
    size: Footprint, budget: Budget, allowed: int, longest: int, path: str, loading: int = 0
) -> MemoryPlan:
    """`loading` is held beside the weights while they are loaded, when nothing else is."""
    fixed = size.weights + _overhead(size, budget) + (size.depth + 3) * size.keys * longest
    fixed += (size.depth + 2) * size.forks if path in TREE_PATHS else 0
    per_token, room = size.working, allowed - fixed
    if path not in TREE_PATHS:
        fixed += size.whole_prompt(longest) + (longest * size.logits if path == UNBATCHED else 0)
        per_token += 5 * size.depth * size.keys if path == "cached" else 0  # it forks its cache
    if allowed < (least := max(fixed + _LEAST_PACK * per_token, size.weights + loading)):
        raise TooSmall(least)
    pack = _pack_tokens(budget, (allowed - fixed) // per_token)
    headroom = budget.max_memory and budget.max_memory - size.weights
    peak = max(fixed + pack * per_token, least)
    return MemoryPlan(
        budget.device,
        pack,
        peak,
        size.layer_parameters,
        headroom,
        size.longest_alone(room),
        dequantise_bytes(size, budget),
    )


def plan_streamed(
    size: Footprint, stored: StoredSize, budget: Budget, allowed: int, longest: int, path: str, *, remote: bool
) -> MemoryPlan:
    """Quantised weights stay on the device if they leave room for packs of a useful size."""
    if stored.largest:
        with suppress(TooSmall):
            kept = _streamed(size, stored, budget, allowed, longest, path, remote, stored.whole)
            if kept.pack_tokens >= _pack_tokens(budget, 1024) and kept.wave_tokens >= 8 * longest:
                return kept
    return _streamed(size, stored, budget, allowed, longest, path, remote, 0)


def _streamed(
    size: Footprint, stored: StoredSize, budget: Budget, allowed: int, longest: int, path: str, remote: bool, kept: int
) -> MemoryPlan:
    on_host, on_tree = budget.kind == "cpu", path in TREE_PATHS
    size = replace(size, working=size.streamed_working - size.chunked_rule * (on_host and on_tree))
    chunk = min(size.layer // 4, (4 if on_host else 32) * MIB)
    widening = dequantise_bytes(size, budget) * bool(stored.largest)
    fetched = remote and on_host  # what comes from the hub waits whole in host memory
    fixed = kept + size.small + size.layer + 3 * chunk + stored.largest + widening + stored.layer * fetched
    fixed += _overhead(size, budget) + 3 * size.keys * longest  # a prefix, with the pack's keys, and the next prefix
    group = max(1, min(size.experts, min(_GROUP_BYTES[budget.kind], size.layer) // max(size.expert, 1)))
    fixed += ((1 + fetched) * group + 2) * size.expert  # stacking an expert makes two copies

    # For a token: while it is computed, while it waits for its block's experts, and while it waits in the wave.
    carried = size.carried + (0 if on_tree else 2 * size.state + size.mask * longest)
    working = size.working + (0 if on_host else 4 * carried)  # others are arriving and leaving
    routed = (size.routed + (0 if on_host else carried)) * bool(size.expert)
    waiting, pinned = _INDEX_BYTES + carried * on_host, carried * (1 if on_host else 2)  # pinned in powers of two
    working += (10 * size.keys + 3 * size.fork // TOKENS_A_FORK) * (path == "cached")
    least_work = _LEAST_PACK * (working + routed)
    if not on_tree:
        least_work = max(least_work, size.whole_prompt(longest) + longest * (routed + (0 if on_host else 2 * carried)))
    fixed += 3 * (size.forks if on_tree else size.fork)
    if allowed < (least := fixed + least_work + longest * waiting):
        raise TooSmall(least)

    # What is left goes first to a wave that holds the whole test, if that is cheap, and then to reading ahead.
    left = allowed - least
    for_wave = 0 if on_host else min(_WHOLE_TEST * waiting, left * 2 // 3)
    left -= for_wave
    next_group = group * size.expert + widening
    experts_ahead = bool(size.expert) and (remote or not on_host) and left > 2 * next_group
    left -= next_group * experts_ahead
    # On a CPU the system's file cache reads local files ahead. A thread of ours would start a second OpenMP team, and
    # with more threads than cores both teams sleep at every barrier.
    ahead = left >= (3 * size.layer if on_host else size.layer + max(0, 1024 * working + 8192 * routed - least_work))
    ahead &= remote or not on_host
    left -= size.layer * ahead
    host = budget.max_host_memory or (allowed if on_host else free_memory(torch.device("cpu")) // 2)
    held = stored.experts * (1 if on_host else 2)
    # On a CPU that room would come out of the blocks, and the file cache keeps local experts anyway.
    spare = min(host, left if remote else left // 2) if on_host else host
    keeps_experts = not kept and 0 < 2 * held <= spare
    host, left = host - held * keeps_experts, left - held * keeps_experts * on_host

    room = left + least_work
    share = (0.2 if on_host else 0.35) if routed else 0.4 if on_host else 0.9
    pack = _pack_tokens(budget, max(_LEAST_PACK, max(int(room * share), least_work) // (working + routed)))
    work = max(pack * (working + routed), least_work)
    more_tokens = int((room - work) * (0.5 if on_host else 0.95)) // routed if routed else 0
    block = min(pack + more_tokens, max(pack, _MOST_BLOCK))
    left = room - work - (block - pack) * routed + for_wave

    if budget.max_host_memory and host < longest * pinned:
        needed = format_size(longest * pinned)
        raise BudgetError(f"max_host_memory is too small for the longest prompt; the least that works is {needed}")
    wave = max(longest, min(longest + left // waiting, host // pinned, _MOST_WAVE))
    minute = _MINUTE[budget.kind] / max(size.operations, 1)
    return MemoryPlan(
        budget.device, pack, allowed - left + (wave - longest) * waiting, size.layer_parameters,
        budget.max_memory and budget.max_memory - size.small, dequantise_bytes=widening,
        wave_tokens=wave, strand_tokens=int(minute * size.depth), block_tokens=block, expert_group=group,
        brief_wave_tokens=max(int(8 * minute), 4 * longest) if size.shares_keys else 0,
        reads_ahead=ahead, experts_ahead=experts_ahead, keeps_weights=bool(kept), keeps_experts=keeps_experts,
        layer_bytes=size.layer, chunk_bytes=chunk, host_expert_bytes=held * keeps_experts, host_token_bytes=pinned,
    )  # fmt: skip


def dequantise_bytes(size: Footprint, budget: Budget) -> int:
    return min(size.layer, (16 if budget.kind == "cpu" else 96) * MIB)


def _pack_tokens(budget: Budget, fitting: int) -> int:
    wanted = budget.pack_tokens or _PACK_TOKENS[budget.kind]
    return wanted if wanted <= fitting else fitting // _LEAST_PACK * _LEAST_PACK


def _overhead(size: Footprint, budget: Budget) -> int:
    """The matrix library's work space, the head's tiles and the allocator's slack."""
    return 160 * MIB if budget.kind == "cuda" else min(32 * MIB, size.layer)
