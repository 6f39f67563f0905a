"""A mixture of experts within a fused layer. Routing differs from model to model, so that stays the model's own."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.layers.own_products import fastest_products
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor, replaced_forward
from mmlu_fast.kernels.gated_activation import Activation
from mmlu_fast.kernels.linear import Gate, linear


class FusedExperts(NamedTuple):
    """For a CPU, where reading the routing costs no wait. On a GPU transformers' grouped products run."""

    module: Any
    activation: Activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gates, ups = self.module.gate_up_proj.chunk(2, dim=1)
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(gates)).tolist()
        tokens, shares = (order // top_k_index.shape[1]).split(counts), top_k_weights.flatten()[order].split(counts)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for gate, up, down, rows, share in zip(gates, ups, self.module.down_proj, tokens, shares, strict=True):
            if len(rows):
                opened = linear(hidden_states.index_select(0, rows), up, gate=Gate(gate, None, self.activation))
                total.index_add_(0, rows, linear(opened, down).float().mul_(share[:, None]))
        return total.to(hidden_states.dtype)


class RoutedMlp(NamedTuple):
    module: Any
    experts: FusedExperts | None
    model: LanguageModel

    def __call__(self, states: Tensor) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(fastest_products(self.model))
            if self.experts and states.is_cpu:
                stack.enter_context(replaced_forward(self.experts.module, self.experts.forward))
            return first_tensor(self.module(states[None])).reshape(states.shape)

    def add_into(self, residual: Tensor, states: Tensor) -> Tensor:
        return residual.add_(self(states))
