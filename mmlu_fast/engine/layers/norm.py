"""A norm as the engine runs it: an RMS norm on our kernel, or any other through the model's own module."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import HeadNorm


class Norm(NamedTuple):
    module: Any
    eps: float
    offset: float = 0.0  # added to the weight, as Gemma 3 does
    round_once: bool = False  # the weight is applied in float32, as OLMo 2 does

    @property
    def weight(self) -> Tensor | None:
        """Looked up at each call, since streaming swaps it. Gemma 4's norm of the values has none."""
        return getattr(self.module, "weight", None)

    def __call__(self, hidden_states: Tensor, **where: Any) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, offset=self.offset, round_once=self.round_once, **where)

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        """residual += self(hidden_states), in one pass."""
        return self(hidden_states, residual=residual, out=residual)

    def of_heads(self, heads: Tensor) -> Tensor:
        """[tokens, heads, head size], in place if it is contiguous. The weight is for one head or for all of them."""
        heads = heads.contiguous()
        rows = heads.view(-1, heads.shape[-1] if self.weight is None else len(self.weight))
        self(rows, out=rows)
        return heads

    def within_rotary(self, head_size: int) -> HeadNorm | None:
        """As the rotary kernel takes it, if it has a weight for one head."""
        if self.weight is None or len(self.weight) != head_size:
            return None
        return HeadNorm(self.weight, eps=self.eps, offset=self.offset, round_once=self.round_once)


class ModelNorm(NamedTuple):
    module: Any

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.module(hidden_states[None])[0]

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        return residual.add_(self(hidden_states))


def epsilon_of(module: Any) -> float:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
