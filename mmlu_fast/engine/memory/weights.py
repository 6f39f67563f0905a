"""What the loop asks of a model's weights. This class is for resident ones; streaming.py has the other kind."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np

from mmlu_fast.engine.layers.head import HeadWeights
from mmlu_fast.engine.layers.split import Splits, Step, split_blocks, whole_blocks
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.experts import StreamedExperts
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.model.language_model import LanguageModel


class HasTokens(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...


Embeds = TypeVar("Embeds", bound=HasTokens)


class Weights:
    streamed = False
    head: HeadWeights | None = None  # where the model's own module does not hold the head's weights

    def __init__(self, model: LanguageModel, plan: MemoryPlan) -> None:
        self.model, self.plan = model, plan

    @cached_property
    def splits(self) -> Splits:
        return split_blocks(self.model) if self.plan.splits_blocks else whole_blocks(self.model)

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        """Each step, while its weights are in place. With `several_chunks`, its experts will be needed repeatedly."""
        yield from self.splits.steps[first:]

    def in_place(self, step: Step) -> AbstractContextManager[None]:
        """While this lasts, a resident model can run the step out of its turn."""
        return nullcontext()

    def experts_of(self, step: Step) -> Sequence[StreamedExperts]:
        """The step's mixtures whose experts are streamed, so that microbatches have to wait for them together."""
        return ()

    def embedding_of(self, tokens: np.ndarray) -> AbstractContextManager[None]:
        """While this lasts, the model can embed these tokens."""
        return nullcontext()

    def embedded(self, microbatches: Iterable[Embeds]) -> Generator[Embeds, None, None]:
        """Each microbatch, while the model can embed its tokens."""
        yield from microbatches

    def activation_store(self) -> ActivationStore:
        return ActivationStore()
