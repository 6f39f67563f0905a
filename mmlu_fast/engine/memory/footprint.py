"""What a model takes, in bytes and in operations, from its structure alone. Sizes are upper estimates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.delta_net import MOST_FORKS, delta_modules, state_shape
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.kernels.gated_delta_rule import slots_for

TOKENS_A_FORK = 64  # a streamed batch has at most one row, each with its own recurrent state, for so many of its pack


@dataclass(frozen=True)
class StoredSize:
    """As the weights lie in their files."""

    whole: int  # of those that a run reads
    layer: int  # the largest, without the experts that pass through it
    experts: int  # of one layer
    all_experts: int
    largest: int  # of one packed weight or expert; 0 if none is packed

    @classmethod
    def of(cls, parts: StreamedParts, sizes: Mapping[str, float], packed: bool) -> Self:
        """`sizes` is by parameter, with 0 for the second of two that share their bytes."""

        def total(names: Iterable[str]) -> int:
            return math.ceil(sum(sizes[name] for name in names))

        experts = [total(name for names in layer.values() for name in names) for layer in parts.experts]
        pieces = [sizes[name] for layer in parts.layers for name in layer]
        pieces += [total(names) / module.num_experts for layer in parts.experts for module, names in layer.items()]
        layer, largest = max(map(total, parts.layers), default=0), math.ceil(max(pieces, default=0)) * packed
        return cls(total(parts.parameters), layer, max(experts, default=0), sum(experts), largest)


@dataclass(frozen=True)
class Footprint:
    weights: int
    stacking: int  # held beside them while one layer's experts are stacked
    layer_parameters: int  # in all layers together
    operations: int  # a token's, in all layers' products
    pair_operations: int  # attention's, for a pair of tokens
    depth: int
    # When it is streamed:
    layer: int  # the largest, without the experts that pass through it, and with what stacking any others takes
    small: int  # the weights that stay in place
    expert: int  # one of those that pass through
    experts: int  # how many, in a mixture
    # For a token:
    working: int  # of the pack being computed
    streamed_working: int
    chunked_rule: int  # the part of those that transformers' delta rule takes, and our kernel does not
    state: int
    carried: int  # between layers: its states, and what the layers are given beside them
    routed: int  # beyond that, while it waits within a layer for the experts
    keys: int  # its keys and values in one layer
    logits: int
    # For a pair of tokens:
    scores: int  # attention's, where they are all made at once
    mask: int  # what a batch carries between layers
    holds_scores: bool  # whether the model's own attention does make them all
    fork: int  # a recurrent block's state
    shares_keys: bool  # between layers

    @classmethod
    def of(cls, model: LanguageModel, parts: StreamedParts) -> Self:
        config, size, parameters = model.text_config, model.dtype.itemsize, parts.parameters
        layers = [list(layer.parameters()) for layer in model.blocks or [model.base]]
        width = model.embedding.weight.shape[-1]
        width = max(width, _largest(config, "hidden_size") or width)
        heads = _largest(config, "num_attention_heads") or 1
        head_size = _largest(config, "head_dim", "qk_head_dim", "global_head_dim", "d_kv") or width // heads
        value_size = _largest(config, "v_head_dim") or head_size
        keys = (_largest(config, "num_key_value_heads") or heads) * (head_size + value_size) * size
        matrices = [p for layer in layers for p in layer if p.ndim > 1] if model.blocks else []
        chosen = _largest(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1
        stacked = [p for p in matrices if p.ndim > 2 and p.shape[1] > 1]  # not a convolution's filters
        delta = list(delta_modules(model).values())
        chunked_rule = max((40 * m.num_v_heads * m.head_v_dim for m in delta), default=0)

        def total(names: Iterable[str]) -> int:
            return sum(p.numel() * p.element_size() for p in {parameters[name] for name in names})

        def working(experts_at_once: int) -> int:
            sides = (max(p.shape[-2:]) * (experts_at_once if p.ndim > 2 else 1) for p in matrices if p.shape[-1] > 1)
            return size * (4 * max(sides, default=4 * width) + 8 * width) + 12 * width + chunked_rule

        def stacking(candidates: Iterable[Any]) -> int:
            return 2 * max((p.numel() * size for p in candidates if p.ndim > 2), default=0)

        mixtures = [(module.num_experts, total(names)) for layer in parts.experts for module, names in layer.items()]
        experts, copies = max((count for count, _ in mixtures), default=0), _largest(config, "altup_num_inputs") or 1
        shares_keys = bool(_largest(config, "num_kv_shared_layers"))
        kinds = set(getattr(config, "layer_types", None) or [0]) - {"linear_attention"}
        tables = 8 * head_size * len(kinds)  # each kind of attention's cosines and sines, in float32 at most
        own_inputs = len(layers) * (_largest(config, "hidden_size_per_layer_input") or 0) * size
        biased = model.encoder_decoder or getattr(config, "alibi", False)
        linear = {id(p): p.numel() * chosen // len(p) for p in stacked}
        return cls(
            weights=sum(p.numel() * p.element_size() for p in model.base.parameters()),
            stacking=stacking(stacked),
            layer_parameters=sum(p.numel() for layer in layers for p in layer),
            operations=2 * sum(linear.get(id(p), p.numel()) for p in matrices),
            pair_operations=4 * heads * head_size * (len(layers) - len(delta)),
            depth=len(layers),
            layer=max((total(own) + stacking(parameters[name] for name in own) for own in parts.layers), default=0),
            small=total(parts.rest),
            expert=max((whole // count for count, whole in mixtures), default=0),
            experts=experts,
            working=working(chosen),
            streamed_working=working(1 if mixtures else chosen),
            chunked_rule=chunked_rule,
            state=width * size,
            carried=copies * width * size + tables + own_inputs + 2 * keys * ("num_kv_shared_layers" in vars(config)),
            routed=3 * width * size + 4 * width + 16 * experts + 48 * chosen,
            keys=keys,
            logits=len(model.embedding.weight) * (size + 4),
            scores=8 * heads,
            mask=size * (2 * heads if biased else 2),
            holds_scores=internals.attention_name(config) != "sdpa",
            fork=4 * max((math.prod(state_shape(module)) for module in delta), default=0),
            shares_keys=shares_keys,
        )

    @property
    def forks(self) -> int:
        """A delta-rule block's states at the forks of a path, on the tree."""
        return slots_for(MOST_FORKS) * self.fork

    def whole_prompt(self, length: int) -> int:
        """What a prompt needs where it cannot be cut into packs."""
        return length * (self.working + (self.scores if self.holds_scores else 2 * self.mask) * length)

    def longest_alone(self, room: int) -> int:
        """The longest prompt that the model's own `forward` takes in so much memory."""
        if not self.holds_scores:
            return room // self.working
        return int((math.sqrt(self.working**2 + 4 * self.scores * room) - self.working) / (2 * self.scores))


def _largest(config: object, *names: str) -> int | None:
    """The largest of these settings, which some models give layer by layer."""
    stated = [vars(config)[name] if name in vars(config) else getattr(config, name, None) for name in names]
    return max((value for value in tree_leaves(stated) if isinstance(value, int)), default=None)
