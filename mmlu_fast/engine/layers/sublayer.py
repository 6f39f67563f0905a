"""A sublayer as the engine runs it: a core between its norms, added to the residual in place.

The core and each norm are either our kernels on the model's weights, or the model's own module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from mmlu_fast.engine.layers.attention import PackAttention
from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.linear import Linear
from mmlu_fast.engine.layers.norm import ModelNorm, Norm
from mmlu_fast.engine.layers.split import BlockCall
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor


class MixerInputs(NamedTuple):
    """What a token mixer needs of a pack beside its hidden states. A feed-forward part needs none of it."""

    call: BlockCall  # the rotary tables are in here
    attention: PackAttention
    only_rows: Tensor | None = None  # in the last block, only the scored rows go on

    def kept(self, rows: Tensor) -> Tensor:
        return rows if self.only_rows is None else rows.index_select(0, self.only_rows)


class Core(Protocol):
    @property
    def output(self) -> Linear | None:
        """Its last projection, which the sublayer applies so that the matmul can add into the residual."""

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        """From [tokens, hidden size] to the input of `output`. A mixer returns only the rows that `inputs` keeps."""

    def parts(self) -> list[Any]:
        """The projections, norms and whole modules that it stands for, each with a `.module`."""


class ModelMixer(NamedTuple):
    """The model's own attention module, with the tree's attention function inside it."""

    module: Any
    run: Callable[[Tensor, BlockCall, PackAttention], Tensor]
    output: None = None

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        return inputs.kept(self.run(normed[None], inputs.call, inputs.attention)[0])

    def parts(self) -> list[Any]:
        return [self]


class ModelFeedForward(NamedTuple):
    module: Any
    model: LanguageModel
    output: None = None

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        with fastest_matmuls(self.model):
            return first_tensor(self.module(normed[None])).reshape(normed.shape)

    def parts(self) -> list[Any]:
        return [self]


@dataclass(frozen=True)
class Sublayer:
    pre_norm: Norm | ModelNorm | None
    core: Core
    post_norm: Norm | ModelNorm | None
    scale: Tensor | None = None  # one number, which multiplies the result

    def __call__(self, hidden_states: Tensor, inputs: MixerInputs) -> Tensor:
        """Takes and returns [1, tokens, hidden size]. The input may be overwritten."""
        if not hidden_states.shape[1]:  # the last block has kept none of this pack's rows
            return hidden_states
        core_output = self.run_core(hidden_states, inputs)
        return self.add(inputs.kept(hidden_states[0])[None], core_output)

    def run_core(self, hidden_states: Tensor, inputs: MixerInputs) -> Tensor:
        rows = hidden_states[0].contiguous()
        return self.core(self.pre_norm(rows) if self.pre_norm else rows, inputs)

    def add(self, hidden_states: Tensor, core_output: Tensor) -> Tensor:
        """The rest of the sublayer: the output projection, the norm after it, the residual add and the scale."""
        residual, projection = hidden_states[0].contiguous(), self.core.output
        if not len(residual):
            return hidden_states
        if self.post_norm:
            residual = self.post_norm.add_into(residual, projection(core_output) if projection else core_output)
        elif projection:
            residual = projection.add_into(residual, core_output)
        else:
            residual = residual.add_(core_output)
        return (residual if self.scale is None else residual.mul_(self.scale))[None]

    @property
    def residual_joins_sums(self) -> bool:
        """Whether streamed experts can add straight into the residual, which then need not be fetched again."""
        return not self.post_norm and not self.core.output

    def after_experts(self, hidden_states: Tensor, sums: Tensor) -> Tensor:
        """The sublayer's result, from streamed experts' float32 sums [tokens, hidden size]."""
        if self.residual_joins_sums:
            residual = sums.to(hidden_states.dtype, copy=True)
            return (residual if self.scale is None else residual.mul_(self.scale))[None]
        return self.add(hidden_states, sums.to(hidden_states.dtype))
