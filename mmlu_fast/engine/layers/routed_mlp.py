"""A feed-forward part with a mixture of experts. Routing differs from model to model, so that stays the model's own."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.experts import FusedExperts
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor, replaced_forward


class RoutedMlp(NamedTuple):
    module: Any
    experts: FusedExperts | None
    model: LanguageModel
    output: None = None

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        with fastest_matmuls(self.model), ExitStack() as stack:
            if self.experts:
                stack.enter_context(replaced_forward(self.experts.module, self.experts.forward))
            return first_tensor(self.module(normed[None])).reshape(normed.shape)

    def parts(self) -> list[Any]:
        return [self]
