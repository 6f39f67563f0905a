"""Attention as matmuls on the model's weights, with our norm, rotary and attention kernels between them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.layers.attention import AttentionOptions
from mmlu_fast.engine.layers.linear import Linear
from mmlu_fast.engine.layers.norm import Norm
from mmlu_fast.engine.layers.rope import Rope, RotaryTables, rotary_tables
from mmlu_fast.engine.layers.sublayer import MixerInputs


class AttentionForm(NamedTuple):
    """What the self-check learns from the arguments that the model's own module hands to attention."""

    rope: Rope | None = Rope("halves", half_tables=False)
    options: AttentionOptions = AttentionOptions(scale=None, window=None, softcap=None, sinks=None)


class QueryKeyValue(NamedTuple):
    """Each is [tokens, heads, size]. Only the rows that go on have queries."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None  # like the queries; its sigmoid multiplies attention's output


class PlainHeads(NamedTuple):
    """A projection each for the queries, keys and values, as in Llama."""

    query: Linear
    key: Linear
    value: Linear | None  # without one, the values are the keys before their norm, as in Gemma 4
    query_norm: Norm | None
    key_norm: Norm | None
    value_norm: Norm | None
    head_size: int
    gated: bool  # each head of the query's projection is followed by its gate, as in Qwen3.5

    @property
    def rotated_at_most(self) -> int:
        return self.head_size

    def __call__(self, normed: Tensor, inputs: MixerInputs, rope: Rope | None) -> QueryKeyValue:
        query, gate = self.query(inputs.kept(normed)).unflatten(1, (-1, self.head_size)), None
        if self.gated:
            query, gate = query[:, 0::2], query[:, 1::2]
        key = self.key(normed).unflatten(1, (-1, self.head_size))
        if self.value:
            value = self.value(normed).unflatten(1, (-1, self.head_size))
            value = self.value_norm.of_heads(value) if self.value_norm else value
        else:
            value = self.value_norm(key) if self.value_norm else key.clone()
        query_tables, key_tables = _tables(inputs) if rope else (None, None)
        query = _norm_and_rotate(query, self.query_norm, rope, query_tables)
        key = _norm_and_rotate(key, self.key_norm, rope, key_tables)
        return QueryKeyValue(query, key, value, gate)

    def parts(self) -> list[Any]:
        parts = self.query, self.key, self.value, self.query_norm, self.key_norm, self.value_norm
        return [part for part in parts if part]


class LatentHeads(NamedTuple):
    """DeepSeek's: keys and values come from a small latent, and all heads share the rotated end of the key."""

    query_down: Linear | None  # with `query_norm`, where the queries have a latent too
    query_norm: Norm | None
    query: Linear
    key_value_down: Linear  # to the latent, followed by the key's rotated end
    key_value_norm: Norm
    key_value: Linear  # to each head's key without that end, followed by its value
    unrotated_size: int
    rotated_size: int
    value_size: int

    @property
    def rotated_at_most(self) -> int:
        return self.rotated_size

    def __call__(self, normed: Tensor, inputs: MixerInputs, rope: Rope | None) -> QueryKeyValue:
        source = inputs.kept(normed)
        if self.query_down and self.query_norm:
            source = self.query_norm(self.query_down(source))
        query = self.query(source).unflatten(1, (-1, self.unrotated_size + self.rotated_size))
        latent, key_end = self.key_value_down(normed).tensor_split([self.key_value.module.in_features], dim=1)
        key_end = key_end[:, None]
        if rope:
            query_tables, key_tables = _tables(inputs)
            rope.rotate_(query[:, :, self.unrotated_size :], query_tables)
            rope.rotate_(key_end, key_tables)
        expanded = self.key_value(self.key_value_norm(latent)).unflatten(1, (query.shape[1], -1))
        key_start, value = expanded.split([self.unrotated_size, self.value_size], dim=2)
        key = torch.cat([key_start, key_end.expand(-1, query.shape[1], -1)], dim=2)
        return QueryKeyValue(query, key, value)

    def parts(self) -> list[Any]:
        parts = self.query_down, self.query_norm, self.query, self.key_value_down, self.key_value_norm, self.key_value
        return [part for part in parts if part]


class FusedAttention(NamedTuple):
    module: Any
    heads: PlainHeads | LatentHeads
    output: Linear
    form: AttentionForm = AttentionForm()

    @property
    def sinks(self) -> Tensor | None:
        """gpt-oss's. They are looked up at each call, since streaming swaps them."""
        return getattr(self.module, "sinks", None)

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        """Rows that `inputs` does not keep give only their keys and values."""
        query, key, value, gate = self.heads(normed, inputs, self.form.rope)
        options = self.form.options._replace(sinks=self.sinks)
        mixed = inputs.attention.attend(query, key, value, options, scored_only=inputs.only_rows is not None)
        return (mixed if gate is None else mixed.mul_(gate.sigmoid())).flatten(1)

    def parts(self) -> list[Any]:
        return [*self.heads.parts(), self.output]


def _tables(inputs: MixerInputs) -> tuple[RotaryTables, RotaryTables]:
    """For the queries, and for the keys."""
    tables = rotary_tables(inputs.call)
    assert tables
    return RotaryTables(*map(inputs.kept, tables)), tables


def _norm_and_rotate(heads: Tensor, norm: Norm | None, rope: Rope | None, tables: RotaryTables | None) -> Tensor:
    """On a GPU in one pass, if the norm is of each head."""
    in_one_pass = norm.within_rotary(heads.shape[2]) if norm and rope and not heads.is_cpu else None
    if norm and not in_one_pass:
        heads = norm.of_heads(heads)
    return rope.rotate_(heads, tables, norm=in_one_pass) if rope and tables else heads
