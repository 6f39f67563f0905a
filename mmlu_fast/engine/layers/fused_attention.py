"""Llama-style attention as matmuls on the model's weights, with our norm, rotary and attention kernels between them."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.attention import AttentionOptions
from mmlu_fast.engine.layers.linear import Linear
from mmlu_fast.engine.layers.norm import Norm
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.kernels.rotary import rotary_


class AttentionForm(NamedTuple):
    """What the self-check learns from the arguments that the model's own module hands to attention."""

    rotates: bool = True
    options: AttentionOptions = AttentionOptions(scale=None, window=None, softcap=None, sinks=None)


class FusedAttention(NamedTuple):
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    head_size: int
    gated: bool  # each head of the query's projection is followed by a gate for that head's output
    form: AttentionForm = AttentionForm()

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        """Rows that `inputs` does not keep give only their keys and values."""
        query, gate = self.query(inputs.kept(normed)), None
        if self.gated:
            query, gate = (x.flatten(1).contiguous() for x in query.unflatten(1, (-1, 2, self.head_size)).unbind(2))
        query = self._heads(query, self.query_norm)
        key = self._heads(self.key(normed), self.key_norm)
        value = self._heads(self.value(normed), None)
        if self.form.rotates:
            cos, sin = (table[0] for table in inputs.call.kwargs["position_embeddings"])
            rotary_(query, inputs.kept(cos), inputs.kept(sin))
            rotary_(key, cos, sin)
        scored_only = inputs.only_rows is not None
        mixed = inputs.attention.attend(query, key, value, self.form.options, scored_only=scored_only).flatten(1)
        return mixed if gate is None else mixed.mul_(gate.sigmoid_())

    def parts(self) -> list[Any]:
        norms = [norm for norm in (self.query_norm, self.key_norm) if norm]
        return [self.query, self.key, self.value, self.output, *norms]

    def _heads(self, projected: Tensor, norm: Norm | None) -> Tensor:
        return (norm.in_parts(projected) if norm else projected).unflatten(1, (-1, self.head_size))
