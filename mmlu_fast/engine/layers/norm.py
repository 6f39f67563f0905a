"""A sublayer's norm: an RMS norm on our kernel, or any other through the model's own module."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.kernels.rms_norm import rms_norm


class Norm(NamedTuple):
    module: Any
    eps: float
    offset: float  # added to the weight, as Gemma does

    def __call__(self, hidden_states: Tensor, **where: Any) -> Tensor:
        return rms_norm(hidden_states, self.module.weight, self.eps, offset=self.offset, **where)

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        """residual += self(hidden_states), in one pass."""
        return self(hidden_states, residual=residual, out=residual)

    def in_parts(self, hidden_states: Tensor) -> Tensor:
        """In place, over each head or over all of them, as wide as its weight is."""
        parts = hidden_states.view(-1, len(self.module.weight))
        self(parts, out=parts)
        return hidden_states


class ModelNorm(NamedTuple):
    module: Any

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.module(hidden_states[None])[0]

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        return residual.add_(self(hidden_states))


def epsilon_of(module: Any) -> float:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
