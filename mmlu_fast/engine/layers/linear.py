"""A projection as a matmul on the model's weights. Our sublayers know no more of a projection than this."""

import sys
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.backends import DTYPES
from mmlu_fast.kernels.gated_activation import Activation, gated_activation_
from mmlu_fast.kernels.linear import Gate, linear


class Linear(Protocol):
    @property
    def module(self) -> Any:
        """The one that it stands for."""

    def __call__(self, hidden_states: Tensor) -> Tensor: ...

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        """residual += self(hidden_states)"""


class DenseLinear(NamedTuple):
    module: nn.Linear
    rows: slice | None  # where it stands for only some of the outputs

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """Looked up at each call, since streaming swaps them."""
        weight, bias = self.module.weight, self.module.bias
        if self.rows is None:
            return weight, bias
        return weight[self.rows], None if bias is None else bias[self.rows]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, *self.operands())

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, *self.operands(), add_into=residual)


class LoraLinear(NamedTuple):
    """A base weight with peft's adapters beside it, which are computed in the base's dtype."""

    module: Any
    base: DenseLinear
    adapters: list[str]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self._add_adapters(self.base(hidden_states), hidden_states)

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        return self._add_adapters(self.base.add_into(residual, hidden_states), hidden_states)

    def _add_adapters(self, output: Tensor, hidden_states: Tensor) -> Tensor:
        for name in self.adapters:
            down, up = self.module.lora_A[name].weight, self.module.lora_B[name].weight[self.base.rows or slice(None)]
            scaled = (up * self.module.scaling[name]).to(hidden_states.dtype)
            linear(linear(hidden_states, down.to(hidden_states.dtype)), scaled, add_into=output)
        return output


class ModelLinear(NamedTuple):
    """Any other projection, through its own `forward`."""

    module: nn.Module

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.module(hidden_states[None])[0]

    def add_into(self, residual: Tensor, hidden_states: Tensor) -> Tensor:
        return residual.add_(self(hidden_states))


def linear_of(module: Any, *, start: int | None = None, stop: int | None = None) -> Linear:
    """For a module's outputs from `start` to `stop`."""
    rows = None if start is stop is None else slice(start, stop)
    if _is_dense(module):
        return DenseLinear(module, rows)
    if type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None) and _is_plain_lora(module):
        active = [] if module.disable_adapters or module.merged else module.active_adapters
        base = DenseLinear(module.base_layer, rows)
        return LoraLinear(module, base, [name for name in active if name in module.lora_A])
    raise Unsupported(f"its projections are quantised or adapted ({type(module).__name__})")


def gated_matmul(gate: Linear, up: Linear, hidden_states: Tensor, activation: Activation) -> Tensor:
    """activation(gate(hidden_states)) * up(hidden_states)"""
    if isinstance(gate, DenseLinear) and isinstance(up, DenseLinear):
        return linear(hidden_states, *up.operands(), gate=Gate(*gate.operands(), activation))
    return gated_activation_(gate(hidden_states), up(hidden_states), activation)


def is_plain(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, torch.Tensor) and weight.dtype in DTYPES and not weight.is_meta


def _is_dense(module: Any) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.weight.dtype in DTYPES


def _is_plain_lora(module: Any) -> bool:
    """Not DoRA or another variant, nor merged but switched off, which its own forward would unmerge."""
    factors = [*module.lora_A.values(), *module.lora_B.values()]
    if module.lora_variant or (module.merged and module.disable_adapters):
        return False
    return _is_dense(module.base_layer) and all(_is_dense(factor) and factor.bias is None for factor in factors)
