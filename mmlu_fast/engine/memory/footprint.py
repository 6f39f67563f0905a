"""What a model takes, in bytes and in FLOP, from its structure alone. Sizes are upper estimates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from torch import Tensor
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.delta_net import MOST_FORKS, delta_modules, state_shape
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import shares_kv
from mmlu_fast.kernels.gated_delta_rule import slots_for

TOKENS_A_ROW = 64  # of its pack, at least, for each row of a streamed batch: each row has a recurrent state of its own


def stays_as_stored(parameter: Tensor, stored_bytes: float) -> bool:
    """Whether a block's parameter does, in a model that is resident in its stored size."""
    return parameter.ndim > 1 and stored_bytes < parameter.nbytes


@dataclass(frozen=True)
class StoredSize:
    """As the weights lie in their files."""

    whole: int  # of those that a run reads
    embedding: int  # of which only the rows in use are read
    head: int  # which may be the embedding's bytes again
    dense: int  # the rest, without the experts
    layer: int  # the largest, without the experts that pass through it
    experts: int  # of one layer
    all_experts: int
    last_experts: int  # of the last layer
    largest: int  # of one quantised weight or expert; 0 if none is quantised
    resident: int  # with only the blocks' matrices as they are stored
    dequantised_block: int  # those matrices, of the largest block

    @classmethod
    def of(cls, parts: StreamedParts, sizes: Mapping[str, float], quantised: bool) -> Self:
        """`sizes` is by parameter, with 0 for the second of two that share their bytes."""

        def total(names: Iterable[str]) -> int:
            return math.ceil(sum(sizes[name] for name in names))

        experts = [total(name for names in layer.values() for name in names) for layer in parts.experts]
        pieces = [sizes[name] for layer in parts.layers for name in layer]
        pieces += [total(names) / module.num_experts for layer in parts.experts for module, names in layer.items()]
        by_block = [
            {name: p for name in parts.all_names_of(block) if stays_as_stored(p := parts.parameters[name], sizes[name])}
            for block in range(len(parts.layers))
        ]
        dequantised = [sum(p.nbytes for p in block.values()) for block in by_block]
        all_dequantised = sum(p.nbytes for p in set(parts.parameters.values()))
        return cls(
            resident=all_dequantised - sum(dequantised) + sum(map(total, by_block)),
            dequantised_block=max(dequantised, default=0),
            whole=total(parts.parameters),
            embedding=total(parts.tables),
            head=(total([parts.head]) or total(list(parts.tables)[:1])) if parts.head else 0,
            dense=total(parts.rest) + sum(map(total, parts.layers)),
            layer=max(map(total, parts.layers), default=0),
            experts=max(experts, default=0),
            all_experts=sum(experts),
            last_experts=sum(experts[-1:]),
            largest=math.ceil(max(pieces, default=0)) if quantised else 0,
        )


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """In bytes, unless a name says otherwise."""

    itemsize: int  # of the model's dtype
    depth: int
    vocabulary: int
    weights: int
    stacking: int  # held beside them while one block's experts are stacked
    layer_parameters: int  # in all the blocks together
    flop_a_token: int  # in all the blocks' matmuls
    flop_a_pair: int  # attention's, for a query and a key

    # When it is streamed. A step's size leaves out the experts that pass through it.
    unstreamed: int  # the weights that stay in place
    largest_block: int
    largest_sublayer: int  # or block that does not split
    largest_expert_sublayer: int
    largest_after_experts: int  # the step that follows such a sublayer
    sublayer_visits: int  # how often a token is fetched: once a step, and again where a norm follows its experts
    last_block_splits: bool
    experts_are_sublayers: bool  # whether every block with streamed experts splits
    expert: int
    experts: int  # how many a mixture has
    experts_a_token: int

    # For a token.
    work: int  # the work space while its pack is computed
    streamed_work: int  # the same, where experts run one at a time
    expert_sublayer_work: int
    chunked_delta_rule: int  # the part of the work space that transformers' delta rule takes, and our kernel does not
    hidden_state: int
    between_blocks: int  # its hidden state, and what the blocks are given beside that
    fetched: int  # the same, as it crosses the bus: not an upper estimate
    in_expert_chunk: int  # its input to the experts, their float32 sum, and its routing
    paused_at_experts: int  # the same, with what a whole block that is paused there holds
    kv: int  # its keys and values in one block
    logits: int

    # For a pair of tokens.
    scores: int  # attention's, where they are all made at once
    mask: int  # what a batch holds between blocks

    holds_scores: bool  # whether the model's own attention makes the whole score matrix
    recurrent_state: int  # one block's, for one sequence
    shares_kv: bool  # whether later blocks use an earlier block's keys and values

    @classmethod
    def of(cls, model: LanguageModel, parts: StreamedParts) -> Self:
        config, itemsize, parameters = model.text_config, model.dtype.itemsize, parts.parameters
        hidden_size = max(model.embedding.weight.shape[-1], _largest(config, "hidden_size") or 0)
        heads = _largest(config, "num_attention_heads") or 1
        head_size = _largest(config, "head_dim", "qk_head_dim", "global_head_dim", "d_kv") or hidden_size // heads
        value_size = _largest(config, "v_head_dim") or head_size
        kv = (_largest(config, "num_key_value_heads") or heads) * (head_size + value_size) * itemsize
        top_k = _largest(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1

        blocks = [list(block.parameters()) for block in model.blocks or [model.base]]
        matrices = [p for block in blocks for p in block if p.ndim > 1] if model.blocks else []
        stacked = [p for p in matrices if p.ndim > 2 and p.shape[1] > 1]  # experts, and not a convolution's filters
        used_of_stacked = {id(p): p.numel() * top_k // len(p) for p in stacked}
        delta_rules = list(delta_modules(model).values())
        chunked_delta_rule = max((40 * m.num_v_heads * m.head_v_dim for m in delta_rules), default=0)

        def total(names: Iterable[str]) -> int:
            return sum(p.numel() * p.element_size() for p in {parameters[name] for name in names})

        def stacking(candidates: Iterable[Tensor]) -> int:
            return 2 * max((p.numel() * itemsize for p in candidates if p.ndim > 2), default=0)

        def largest(steps: Iterable[Step]) -> int:
            sizes = (
                total(names) + stacking(parameters[name] for name in names) for names in map(parts.names_of, steps)
            )
            return max(sizes, default=0)

        def work_space(weights: Iterable[Tensor], *, experts_at_once: int) -> int:
            """Four tensors as wide as the widest matmul, eight hidden states, and three more in float32."""
            sides = (max(p.shape[-2:]) * (experts_at_once if p.ndim > 2 else 1) for p in weights if p.shape[-1] > 1)
            return itemsize * (4 * max(sides, default=4 * hidden_size) + 8 * hidden_size) + 12 * hidden_size

        mixtures = [(module.num_experts, total(names)) for block in parts.experts for module, names in block.items()]
        experts = max((count for count, _ in mixtures), default=0)
        steps, split = parts.splits.steps, parts.splits.blocks
        expert_steps = [step for step in steps if parts.experts_of(step)]
        norms_after_experts = [split[step.block].children[step.part].post_norm for step in expert_steps if step.part]
        expert_step_names = [name for step in expert_steps for name in parts.names_of(step)]
        expert_step_names += [name for block in parts.experts for names in block.values() for name in names]
        in_expert_chunk = hidden_size * (itemsize + 4) + 48 * top_k

        attention_kinds = set(getattr(config, "layer_types", None) or [0]) - {"linear_attention"}
        rotary_tables = 8 * head_size * len(attention_kinds)  # cosines and sines, in float32 at most
        hidden_copies = _largest(config, "altup_num_inputs") or 1
        per_block_inputs = len(blocks) * (_largest(config, "hidden_size_per_layer_input") or 0) * itemsize
        shared_kv = 2 * kv if shares_kv(model) else 0
        carried = hidden_copies * hidden_size * itemsize + per_block_inputs + shared_kv
        buffers = model.base.named_buffers()
        rotary_pairs = sum(b.numel() for name, b in buffers if name.endswith("inv_freq") and "original" not in name)
        mask_has_heads = model.encoder_decoder or getattr(config, "alibi", False)
        return cls(
            itemsize=itemsize,
            depth=len(blocks),
            vocabulary=len(model.embedding.weight),
            weights=sum(p.numel() * p.element_size() for p in model.base.parameters()),
            stacking=stacking(stacked),
            layer_parameters=sum(p.numel() for block in blocks for p in block),
            flop_a_token=2 * sum(used_of_stacked.get(id(p), p.numel()) for p in matrices),
            flop_a_pair=4 * heads * head_size * (len(blocks) - len(delta_rules)),
            unstreamed=total(parts.rest),
            largest_block=largest(Step(index) for index in range(len(model.blocks))),
            largest_sublayer=largest(steps),
            largest_expert_sublayer=largest(expert_steps),
            largest_after_experts=largest(after for step, after in pairwise(steps) if parts.experts_of(step)),
            sublayer_visits=len(steps) + sum(map(bool, norms_after_experts)),
            last_block_splits=any(step.part for step in steps[-1:]),
            experts_are_sublayers=all(step.part for step in expert_steps),
            expert=max((whole // count for count, whole in mixtures), default=0),
            experts=experts,
            experts_a_token=top_k,
            work=work_space(matrices, experts_at_once=top_k) + chunked_delta_rule,
            streamed_work=work_space(matrices, experts_at_once=1 if mixtures else top_k) + chunked_delta_rule,
            expert_sublayer_work=16 * experts
            + work_space((p for name in expert_step_names if (p := parameters[name]).ndim > 1), experts_at_once=1),
            chunked_delta_rule=chunked_delta_rule,
            hidden_state=hidden_size * itemsize,
            between_blocks=carried + rotary_tables,
            fetched=carried + 4 * itemsize * rotary_pairs,
            in_expert_chunk=in_expert_chunk,
            paused_at_experts=in_expert_chunk + 2 * hidden_size * itemsize + 16 * experts,
            kv=kv,
            logits=len(model.embedding.weight) * (itemsize + 4),
            scores=8 * heads,
            mask=itemsize * (2 * heads if mask_has_heads else 2),
            holds_scores=internals.attention_name(config) != "sdpa",
            recurrent_state=4 * max((math.prod(state_shape(module)) for module in delta_rules), default=0),
            shares_kv=shares_kv(model),
        )

    @property
    def recurrent_states_on_a_path(self) -> int:
        """On the tree, a delta-rule block keeps a state at each fork between the root and the current token."""
        return slots_for(MOST_FORKS) * self.recurrent_state

    def whole_prompt(self, length: int, *, work: int) -> int:
        """What a prompt needs where it cannot be cut into packs, given a token's work space."""
        return length * (work + (self.scores if self.holds_scores else 2 * self.mask) * length)

    def longest_alone(self, room: int) -> int:
        """The longest prompt that the model's own `forward` takes in so much memory."""
        if not self.holds_scores:
            return room // self.work
        return int((math.sqrt(self.work**2 + 4 * self.scores * room) - self.work) / (2 * self.scores))


def _largest(config: object, *names: str) -> int | None:
    """The largest of these settings, which some models give layer by layer."""
    stated = [vars(config)[name] if name in vars(config) else getattr(config, name, None) for name in names]
    return max((value for value in tree_leaves(stated) if isinstance(value, int)), default=None)
