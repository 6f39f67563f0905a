"""A feed-forward part with a mixture of experts. Routing differs from model to model, so that stays the model's own."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.inner_kernels import InnerKernels
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor


class RoutedMlp(NamedTuple):
    module: Any
    kernels: InnerKernels  # for its routed and shared experts
    model: LanguageModel
    output: None = None

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        with fastest_matmuls(self.model), self.kernels.in_place():
            return first_tensor(self.module(normed[None])).reshape(normed.shape)

    def parts(self) -> list[Any]:
        return [self]
