"""A Llama-shaped layer as matrix products with our kernels between them, on the model's own weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.attention import AttentionOptions, PackAttention
from mmlu_fast.engine.layers.linear import Linear
from mmlu_fast.engine.layers.stack import LayerCall
from mmlu_fast.kernels.gated_activation import Activation, gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_


class Norm(NamedTuple):
    module: Any
    eps: float
    offset: float

    def __call__(self, states: Tensor, **where: Any) -> Tensor:
        return rms_norm(states, self.module.weight, self.eps, offset=self.offset, **where)


@dataclass(frozen=True)
class FusedLayer:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    attention_output: Linear
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate: Linear
    up: Linear
    activation: Activation
    down: Linear
    mlp_output_norm: Norm | None
    head_size: int
    # Learnt from what the layer's own modules hand to attention:
    rotates: bool = True
    options: AttentionOptions = AttentionOptions(None, None, None, None)  # noqa: RUF009

    def __call__(
        self, states: Tensor, call: LayerCall, attention: PackAttention, *, scored_only: bool = False
    ) -> Tensor:
        """[1, tokens, width], overwritten. With `scored_only`, other rows give only their keys and values."""
        rows = attention.pack.on(states.device).scored if scored_only else None
        keep: Callable[[Tensor], Tensor] = (lambda x: x) if rows is None else (lambda x: x.index_select(0, rows))
        residual = states[0].contiguous()
        heads = self._heads(residual, call, keep)
        mixed = attention.attend(*heads, self.options, scored_only=scored_only).flatten(1)
        del heads
        residual = _add(keep(residual), mixed, self.attention_output, self.attention_output_norm)
        del mixed
        normed = self.mlp_norm(residual)
        opened = gated_activation_(self.gate(normed), self.up(normed), self.activation)
        return _add(residual, opened, self.down, self.mlp_output_norm)[None]

    def _heads(
        self, states: Tensor, call: LayerCall, keep: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries for the kept rows of [tokens, width], and keys and values for all."""

        def project(projection: Linear, norm: Norm | None, rows: Callable[[Tensor], Tensor]) -> Tensor:
            flat = projection(rows(normed))
            if norm is not None:  # over each head, or over all of them, as wide as its weight is
                parts = flat.view(-1, len(norm.module.weight))
                norm(parts, out=parts)
            split = flat.unflatten(1, (-1, self.head_size))
            if self.rotates:
                rotary_(split, *(rows(table[0]) for table in call.kwargs["position_embeddings"]))
            return split

        normed = self.attention_norm(states)
        value = self.value(normed).unflatten(1, (-1, self.head_size))
        return (
            project(self.query, self.query_norm, keep),
            project(self.key, self.key_norm, lambda x: x),
            value,
        )


def _add(residual: Tensor, states: Tensor, projection: Linear, norm: Norm | None) -> Tensor:
    if norm is not None:
        return norm(projection(states), residual=residual, out=residual)
    return projection.add_into(residual, states)
