"""A Llama-shaped layer as matrix products with our kernels between them, on the model's own weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.attention import AttentionOptions, PackAttention
from mmlu_fast.engine.layers.delta_net import DeltaNet
from mmlu_fast.engine.layers.experts import RoutedMlp
from mmlu_fast.engine.layers.linear import Linear, gated_matmul
from mmlu_fast.engine.layers.norm import Norm
from mmlu_fast.engine.layers.stack import LayerCall
from mmlu_fast.kernels.gated_activation import Activation
from mmlu_fast.kernels.rotary import rotary_

Keep = Callable[[Tensor], Tensor]  # the rows that go on


class AttentionForm(NamedTuple):
    """Learnt from what the layer's own modules hand to attention."""

    rotates: bool = True
    options: AttentionOptions = AttentionOptions(None, None, None, None)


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

    def __call__(self, normed: Tensor, call: LayerCall, attention: PackAttention, keep: Keep | None) -> Tensor:
        """What goes into the output projection. Rows that are not kept give only their keys and values."""

        def heads(flat: Tensor, norm: Norm | None, rows: Keep | None) -> Tensor:
            split = (norm.in_parts(flat) if norm else flat).unflatten(1, (-1, self.head_size))
            if self.form.rotates:
                tables = (table[0] for table in call.kwargs["position_embeddings"])
                rotary_(split, *(map(rows, tables) if rows else tables))
            return split

        query, gate = self.query(keep(normed) if keep else normed), None
        if self.gated:
            query, gate = (x.flatten(1).contiguous() for x in query.unflatten(1, (-1, 2, self.head_size)).unbind(2))
        mixed = attention.attend(
            heads(query, self.query_norm, keep),
            heads(self.key(normed), self.key_norm, None),
            self.value(normed).unflatten(1, (-1, self.head_size)),
            self.form.options,
            scored_only=keep is not None,
        ).flatten(1)
        return mixed if gate is None else mixed.mul_(gate.sigmoid_())


class GatedMlp(NamedTuple):
    gate: Linear
    up: Linear
    activation: Activation
    down: Linear


@dataclass(frozen=True)
class FusedLayer:
    mixer_norm: Norm
    mixer: FusedAttention | DeltaNet  # where tokens meet
    mixer_output_norm: Norm | None
    mlp_norm: Norm
    mlp: GatedMlp | RoutedMlp
    mlp_output_norm: Norm | None

    @property
    def form(self) -> AttentionForm | None:
        return self.mixer.form if isinstance(self.mixer, FusedAttention) else None

    def with_form(self, form: AttentionForm | None) -> "FusedLayer":
        attention = self.mixer
        return (
            replace(self, mixer=attention._replace(form=form))
            if form and isinstance(attention, FusedAttention)
            else self
        )

    def __call__(
        self, states: Tensor, call: LayerCall, attention: PackAttention, *, scored_only: bool = False
    ) -> Tensor:
        """[1, tokens, width], overwritten. With `scored_only`, only the scored rows come out."""
        rows = attention.pack.on(states.device).scored if scored_only else None
        keep: Keep | None = None if rows is None else (lambda x: x.index_select(0, rows))
        residual = states[0].contiguous()
        if isinstance(self.mixer, DeltaNet):
            mixed = self.mixer(self.mixer_norm(residual), attention)
            mixed = keep(mixed) if keep else mixed
        else:
            mixed = self.mixer(self.mixer_norm(residual), call, attention, keep)
        residual = _add(keep(residual) if keep else residual, mixed, self.mixer.output, self.mixer_output_norm)
        del mixed
        normed = self.mlp_norm(residual)
        if isinstance(self.mlp, RoutedMlp):
            return _add(residual, normed, self.mlp, self.mlp_output_norm)[None]
        opened = gated_matmul(self.mlp.gate, self.mlp.up, normed, self.mlp.activation)
        return _add(residual, opened, self.mlp.down, self.mlp_output_norm)[None]


def _add(residual: Tensor, states: Tensor, projection: Linear, norm: Norm | None) -> Tensor:
    if not len(states):
        return residual
    if norm is not None:
        return norm(projection(states), residual=residual, out=residual)
    return projection.add_into(residual, states)
