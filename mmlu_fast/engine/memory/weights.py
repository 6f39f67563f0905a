"""What the loop asks of a model's weights. This class is for resident ones, which are always in place."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import numpy as np
from torch import nn

from mmlu_fast.engine.layers.head import HeadWeights
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.model.language_model import LanguageModel


class HasTokens(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...


Embeds = TypeVar("Embeds", bound=HasTokens)


class Weights:
    streamed = False
    swapped_layers: Sequence[nn.Module] = ()  # those that can run only in their turn
    head: HeadWeights | None = None  # where the model's own module does not hold them

    def __init__(self, model: LanguageModel, plan: MemoryPlan) -> None:
        self.model, self.plan = model, plan

    def layers(self, first: int = 0, *, several_blocks: bool = False) -> Generator[int, None, None]:
        """Each layer's index, while its weights are in place. With `several_blocks`, experts are needed again."""
        yield from range(first, len(self.model.blocks))

    def has_experts(self, layer: int) -> bool:
        """Whether they pass through that layer, so that units must wait for them together."""
        return False

    def embedding_of(self, tokens: np.ndarray) -> AbstractContextManager[None]:
        """While this lasts, the model can embed these tokens."""
        return nullcontext()

    def embedded(self, units: Iterable[Embeds]) -> Generator[Embeds, None, None]:
        """Each unit, while the model can embed its tokens."""
        yield from units

    def activation_store(self) -> ActivationStore:
        return ActivationStore()
