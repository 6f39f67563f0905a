"""A shared prefix, and the batches that go on from copies of its KV cache.

With streamed weights they are in one wave, so each block's cache is made, copied and dropped while that block is in
place. Outside its turn a block's cache is a placeholder, which knows only how many tokens it has seen.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from mmlu_fast.engine.layers.head import HeadInput
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.experts import ExpertRequest
from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.paths.batches import Batch, BatchPath
from mmlu_fast.engine.runtime.failures import Unsupported

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def named_cache(output: Any) -> tuple[str, Any]:
    """The cache in a model's output, and the name by which it is given back. That differs by model and release."""
    for name in _CACHE_NAMES:
        if name in output and output[name] is not None:
            return name, output[name]
    raise Unsupported("it returns no cache")


class Prefix(Batch):
    """It holds its cache, by the name that the model's forward gives it."""

    name: str
    cache: Any
    placeholders: list[Any]

    def forward(self, tokens: Tensor) -> Any:
        return self.path.model.forward(input_ids=tokens, use_cache=True)

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        super().begin(skipped_steps, notes)
        if self._paused is not None:
            self.cache = next((value for _, value in self._paused.variables() if isinstance(value, Cache)), None)
            names = [name for name in _CACHE_NAMES if name in self.path.model.arguments]
            if not names or len(getattr(self.cache, "layers", ())) != len(self.path.model.blocks):
                raise Unsupported("its cache does not have a part for each layer")
            self.name, self.placeholders = names[0], _placeholders(self.cache.layers, self.tokens.size)
            self.cache.layers[:skipped_steps] = self.placeholders[:skipped_steps]

    def drop(self, index: int) -> None:
        self.cache.layers[index] = self.placeholders[index]

    def finish(self) -> Iterable[HeadInput]:
        if self.path.weights.streamed:
            return ()
        model = self.path.model
        head, vocabulary = model.base.get_output_embeddings(), model.text_config.vocab_size
        with replaced_forward(head, lambda x: x.new_zeros((1, 1, vocabulary))):
            output = self.run_to_the_end()
        self.name, self.cache = named_cache(output)
        return ()


class Endings(Batch):
    def __init__(
        self, path: BatchPath, prefix: Prefix | None, endings: Sequence[np.ndarray], *, last: bool = True
    ) -> None:
        """`last` says that no later batch goes on from that prefix."""
        super().__init__(path, endings)
        self._prefix, self._last = prefix, last
        self._fork: Any = None

    def forward(self, tokens: Tensor) -> Any:
        prefix, inputs = self._prefix, {}
        if prefix and self.path.weights.streamed:
            self._fork = inputs[prefix.name] = copy.copy(prefix.cache)
            self._fork.layers = list(prefix.placeholders)
        elif prefix:
            inputs[prefix.name] = self.forked(prefix.cache)
        if "position_ids" in self.path.model.arguments:
            positions = torch.arange(tokens.shape[1], device=tokens.device) + (prefix.tokens.size if prefix else 0)
            inputs["position_ids"] = positions.expand_as(tokens)
        return self.path.model.forward(input_ids=tokens, use_cache=prefix is not None, **inputs)

    def run(self, step: Step) -> ExpertRequest | None:
        if (prefix := self._prefix) is None:
            return super().run(step)
        self._fork.layers[step.block] = self.forked(prefix.cache.layers[step.block])
        if self._last:
            prefix.drop(step.block)
        try:
            return super().run(step)
        finally:  # the block is done with its cache by the time that it waits for its experts
            self._fork.layers[step.block] = prefix.placeholders[step.block]

    def forked(self, cache: Any) -> Any:
        fork = copy.deepcopy(cache)
        # Unlike batch_repeat_interleave, every kind of cache has this.
        fork.reorder_cache(torch.zeros(len(self.rows), dtype=torch.int64, device=self.path.model.device))
        return fork


def _placeholders(empty: Sequence[Any], length: int) -> list[Any]:
    made: dict[Any, Any] = {}
    kinds = [(type(layer), getattr(layer, "sliding_window", None)) for layer in empty]
    for kind, layer in zip(kinds, empty, strict=True):
        if kind not in made:
            made[kind] = placeholder = copy.deepcopy(layer)
            if hasattr(placeholder, "update"):
                placeholder.update(*torch.zeros((2, 1, 1, length, 1), device="cpu"))
            if hasattr(placeholder, "update_conv_state"):
                placeholder.update_conv_state(torch.zeros((1, 1, length), device="cpu"))
    return [made[kind] for kind in kinds]
