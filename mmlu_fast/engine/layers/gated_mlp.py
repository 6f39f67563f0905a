"""A dense feed-forward part, down(activation(gate(x)) * up(x)), as matmuls on the model's weights."""

from typing import Any, NamedTuple

from torch import Tensor

from mmlu_fast.engine.layers.linear import Linear, gated_matmul
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.kernels.gated_activation import Activation


class GatedMlp(NamedTuple):
    gate: Linear
    up: Linear
    activation: Activation
    output: Linear

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        return gated_matmul(self.gate, self.up, normed, self.activation)

    def whole(self, hidden_states: Tensor) -> Tensor:
        """With its down projection, for an MLP that has no residual to add into."""
        return self.output(gated_matmul(self.gate, self.up, hidden_states, self.activation))

    def parts(self) -> list[Any]:
        return [self.gate, self.up, self.output]
