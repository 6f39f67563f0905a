"""Whether the weights stay on the device, and how many tokens fit beside them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.delta_net import MOST_FORKS, delta_modules, state_shape
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.sizes import MIB, format_size, free_memory
from mmlu_fast.errors import BudgetError
from mmlu_fast.kernels.gated_delta_rule import slots_for

# Large enough that the matrix products run at their full rate. On a CPU, larger packs only cost memory.
_PACK_TOKENS = {"cuda": 16384, "cpu": 2048}
# Large enough to hide reading the weights from a disk, and no larger: work is saved after each wave.
_WAVE_TOKENS = {"cuda": 393216, "cpu": 32768}
_LEAST_PACK = 64
TREE_PATHS = ("fused", "tree")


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
class Footprint:
    """Upper estimates in bytes, from a model's structure alone."""

    weights: int
    layer: int  # the largest
    layer_parameters: int  # in all layers together
    conversion: int  # held beside a layer while its experts are stacked
    small: int  # the weights that are not in a layer, the embedding or the head
    working: int  # a token of the pack being computed
    state: int  # a token between layers
    arguments: int  # a token's rotary tables and indices
    keys: int  # a token's keys and values in one layer
    recurrent: int  # a delta-rule block's states at the forks of a path, on the tree
    depth: int
    scores: int  # attention's, for a pair of tokens, where they are all made at once
    holds_scores: bool  # whether the model's own attention does make them all
    logits: int  # a token's

    @classmethod
    def of(cls, model: LanguageModel) -> Self:
        config, size = model.text_config, model.dtype.itemsize
        layers = [list(layer.parameters()) for layer in model.layers or [model.base]]
        width = model.embedding.weight.shape[-1]
        width = max(width, _largest(config, "hidden_size") or width)
        heads = _largest(config, "num_attention_heads") or 1
        head_size = _largest(config, "head_dim", "qk_head_dim", "global_head_dim") or width // heads
        matrices = [p for layer in layers for p in layer if p.ndim > 1] if model.layers else []
        experts = _largest(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1
        inner = max(
            (max(p.shape[-2:]) * (experts if p.ndim > 2 else 1) for p in matrices if p.shape[-1] > 1),
            default=4 * width,
        )
        working = size * (4 * inner + 8 * width) + 12 * width  # the last for a norm's float32 copies

        weights = sum(p.numel() * p.element_size() for p in model.base.parameters())
        by_layer = [sum(p.numel() * p.element_size() for p in layer) for layer in layers]
        text_model = model.base.get_decoder() if model.layers else model.base
        in_text_model = sum(p.numel() * p.element_size() for p in text_model.parameters())
        state = max((math.prod(state_shape(module)) for module in delta_modules(model).values()), default=0)
        vocabulary = model.embedding.weight.numel() * size
        return cls(
            weights=weights,
            layer=max(by_layer),
            layer_parameters=sum(p.numel() for layer in layers for p in layer),
            conversion=2 * max((p.numel() * size for p in matrices if p.ndim > 2), default=0),
            small=max(0, in_text_model - sum(by_layer) - vocabulary),
            working=working,
            state=width * size,
            arguments=64 + 2 * head_size * size * len(set(getattr(config, "layer_types", None) or [0])) * 2,
            keys=2 * (_largest(config, "num_key_value_heads") or heads) * head_size * size,
            recurrent=4 * slots_for(MOST_FORKS) * state,
            depth=len(layers),
            scores=8 * heads,
            holds_scores=internals.attention_name(config) != "sdpa",
            logits=len(model.embedding.weight) * (size + 4),
        )

    def whole_prompt(self, length: int) -> int:
        """What a prompt needs where it cannot be cut into packs."""
        return length * (self.working + self.scores * length)

    def longest_alone(self, room: int) -> int:
        """The longest prompt that the model's own `forward` takes in so much memory."""
        if not self.holds_scores:
            return room // self.working
        return int((math.sqrt(self.working**2 + 4 * self.scores * room) - self.working) / (2 * self.scores))


@dataclass(frozen=True)
class MemoryPlan:
    device: torch.device
    pack_tokens: int
    peak: int  # estimated, on the device, weights included
    layer_parameters: int
    headroom: int | None = None  # what the run may allocate, where there is a promise to keep
    audit_length: int = 0  # of the longest prompt that fits whole beside a run
    # For streaming:
    wave_tokens: int = 0
    reads_ahead: bool = False
    layer_bytes: int = 0
    chunk_bytes: int = 0
    argument_bytes: int = 0
    host_bytes: int = 0

    @property
    def streamed(self) -> bool:
        return self.wave_tokens > 0


class TooSmall(Exception):
    def __init__(self, least: int) -> None:
        self.least = least


def allowance(budget: Budget, held: int = 0) -> int:
    """All that may be on the device, given that `held` bytes of the weights already are."""
    return budget.max_memory or int(0.9 * free_memory(budget.device)) + held


def plan_resident(size: Footprint, budget: Budget, allowed: int, longest: int, path: str) -> MemoryPlan:
    fixed = size.weights + _overhead(size, budget) + (size.depth + 3) * size.keys * longest
    fixed += (size.depth + 2) * size.recurrent if path in TREE_PATHS else 0
    per_token, room = size.working, allowed - fixed
    if path not in TREE_PATHS:
        fixed += size.whole_prompt(longest) + (longest * size.logits if path == "own" else 0)
        per_token += 5 * size.depth * size.keys if path == "cached" else 0  # it forks its cache
    if allowed < (least := fixed + _LEAST_PACK * per_token):
        raise TooSmall(least)
    pack = _pack_tokens(budget, (allowed - fixed) // per_token)
    headroom = budget.max_memory and budget.max_memory - size.weights
    peak = fixed + pack * per_token
    audit_length = size.longest_alone(room)
    return MemoryPlan(budget.device, pack, peak, size.layer_parameters, headroom, audit_length)


def plan_streamed(size: Footprint, budget: Budget, allowed: int, longest: int, path: str) -> MemoryPlan:
    on_host = budget.kind == "cpu"
    chunk = min(size.layer // 4, (4 if on_host else 32) * MIB)
    fixed = size.small + size.layer + size.conversion + 3 * chunk + _overhead(size, budget) + 4 * size.keys * longest
    if path in TREE_PATHS:
        fixed += 3 * size.recurrent
        per_token = size.working + (0 if on_host else 4 * size.state)  # states arriving and leaving
        waiting = size.arguments + (size.state if on_host else 0)
        pinned = size.state * (1 if on_host else 2)  # torch rounds pinned blocks up to a power of two
    else:  # a paused forward keeps its states, embeddings and mask on the device; `cached`, two prefixes' caches
        fixed += size.whole_prompt(longest) + (2 * size.depth * size.keys * longest if path == "cached" else 0)
        per_token = size.working + (10 * size.keys if path == "cached" else 0)
        waiting, pinned = size.arguments + 3 * size.state + 4 * longest, size.state if on_host else 0
    if allowed < (least := fixed + _LEAST_PACK * per_token + longest * waiting):
        raise TooSmall(least)
    # On a CPU the system's file cache does the reading ahead, unless there is plenty of room.
    ahead = allowed - least >= (3 * size.layer if on_host else size.layer + 1024 * per_token)
    spare = allowed - fixed - ahead * size.layer - longest * waiting
    pack = _pack_tokens(budget, max(_LEAST_PACK, int(spare * (0.4 if on_host else 0.7)) // per_token))

    host = budget.max_host_memory or (allowed if on_host else free_memory(torch.device("cpu")) // 2)
    if host < longest * pinned:
        needed = format_size(longest * pinned)
        raise BudgetError(f"max_host_memory is too small for the longest prompt; the least that works is {needed}")
    wave = min(longest + (spare - pack * per_token) // waiting, max(_WAVE_TOKENS[budget.kind], 4 * longest))
    wave = min(wave, host // pinned) if pinned else wave
    peak = fixed + ahead * size.layer + pack * per_token + wave * waiting
    return MemoryPlan(
        budget.device, pack, peak, size.layer_parameters, budget.max_memory and budget.max_memory - size.small,
        wave_tokens=wave, reads_ahead=ahead, layer_bytes=size.layer, chunk_bytes=chunk,
        argument_bytes=size.arguments, host_bytes=wave * pinned,
    )  # fmt: skip


@contextmanager
def capped(plan: MemoryPlan) -> Iterator[None]:
    """On a GPU the allocator enforces the promise: a wrong estimate costs a halved pack, not a higher peak."""
    if plan.device.type != "cuda" or plan.headroom is None:
        yield
        return
    torch.cuda.empty_cache()
    before, total = (
        torch.cuda.get_per_process_memory_fraction(plan.device),
        torch.cuda.mem_get_info(plan.device)[1],
    )
    try:
        fraction = (torch.cuda.memory_reserved(plan.device) + plan.headroom) / total
        torch.cuda.set_per_process_memory_fraction(min(before, fraction), plan.device)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, plan.device)


def _pack_tokens(budget: Budget, fitting: int) -> int:
    wanted = budget.pack_tokens or _PACK_TOKENS[budget.kind]
    return wanted if wanted <= fitting else fitting // _LEAST_PACK * _LEAST_PACK


def _overhead(size: Footprint, budget: Budget) -> int:
    """The matrix library's work space, the head's tiles and the allocator's slack."""
    return 160 * MIB if budget.kind == "cuda" else min(32 * MIB, size.layer)


def _largest(config: object, *names: str) -> int | None:
    """The largest of these settings, which some models give layer by layer."""
    stated = [vars(config)[name] if name in vars(config) else getattr(config, name, None) for name in names]
    return max((value for value in tree_leaves(stated) if isinstance(value, int)), default=None)
