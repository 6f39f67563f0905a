"""A model's RMS norm, on our kernel."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.kernels.rms_norm import rms_norm


class Norm(NamedTuple):
    module: Any
    eps: float
    offset: float

    def __call__(self, states: Tensor, **where: Any) -> Tensor:
        return rms_norm(states, self.module.weight, self.eps, offset=self.offset, **where)

    def in_parts(self, states: Tensor) -> Tensor:
        """In place, over each head or over all of them, as wide as its weight is."""
        parts = states.view(-1, len(self.module.weight))
        self(parts, out=parts)
        return states


def epsilon_of(module: Any) -> float:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
