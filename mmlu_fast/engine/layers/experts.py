"""A feed-forward part with a mixture of experts. Routing differs from model to model, so that stays the model's own."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor, replaced_forward
from mmlu_fast.kernels.add_expert import add_expert_
from mmlu_fast.kernels.gated_activation import Activation


class FusedExperts(NamedTuple):
    """For a CPU, where reading the routing costs no wait. On a GPU transformers' grouped matmuls run."""

    module: Any
    activation: Activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(self.module.down_proj)).tolist()
        tokens, shares = (order // top_k_index.shape[1]).split(counts), top_k_weights.flatten()[order].split(counts)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, (rows, share) in enumerate(zip(tokens, shares, strict=True)):
            self.add(total, expert, hidden_states, rows, share)
        return total.to(hidden_states.dtype)

    def add(self, total: Tensor, expert: int, states: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        """One expert's part of the float32 sum, for those rows of the states."""
        gate, up = self.module.gate_up_proj[expert].chunk(2)
        return add_expert_(total, states, rows, shares, gate, up, self.module.down_proj[expert], self.activation)


class RoutedMlp(NamedTuple):
    module: Any
    experts: FusedExperts | None
    model: LanguageModel
    output: None = None

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        with fastest_matmuls(self.model), ExitStack() as stack:
            if self.experts and normed.is_cpu:
                stack.enter_context(replaced_forward(self.experts.module, self.experts.forward))
            return first_tensor(self.module(normed[None])).reshape(normed.shape)

    def parts(self) -> list[Any]:
        return [self]
