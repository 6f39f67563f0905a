"""A shared prefix, and the batches that go on from its cache.

With streamed weights they are in one wave, so each layer's cache is made, forked and dropped while that layer is in
place. Outside its turn a layer's cache is an outline, which knows only how many tokens it has seen.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from mmlu_fast.engine.layers.head import HeadInput
from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.paths.batches import Batch, BatchPath
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.tasks import while_running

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
    outlines: list[Any]

    def forward(self, tokens: Tensor) -> Any:
        return self.path.model.forward(input_ids=tokens, use_cache=True)

    def begin(self, layers: int = 0, notes: Any = None) -> None:
        super().begin(layers, notes)
        if self._call and self.path.weights.streamed:
            self.cache = next((value for _, value in self._call.values() if isinstance(value, Cache)), None)
            names = [name for name in _CACHE_NAMES if name in self.path.model.arguments]
            if not names or len(getattr(self.cache, "layers", ())) != len(self.path.weights.swapped_layers):
                raise Unsupported("its cache does not have a part for each layer")
            self.name, self.outlines = names[0], _outlines(self.cache.layers, self.tokens.size)
            self.cache.layers[:layers] = self.outlines[:layers]

    def drop(self, index: int) -> None:
        self.cache.layers[index] = self.outlines[index]

    def finish(self) -> Iterable[HeadInput]:
        if self.path.weights.streamed:
            return ()
        model = self.path.model
        head, vocabulary = model.base.get_output_embeddings(), model.text_config.vocab_size
        with replaced_forward(head, lambda x: x.new_zeros((1, 1, vocabulary))):
            output = self.resume()
        self.name, self.cache = named_cache(output)
        return ()


class Endings(Batch):
    def __init__(
        self, path: BatchPath, prefix: Prefix | None, endings: Sequence[np.ndarray], last: bool = True
    ) -> None:
        """`last` says that no later batch goes on from that prefix."""
        super().__init__(path, endings)
        self._prefix, self._last = prefix, last
        self._fork: Any = None

    def forward(self, tokens: Tensor) -> Any:
        prefix, inputs = self._prefix, {}
        if prefix and self.path.weights.streamed:
            self._fork = inputs[prefix.name] = copy.copy(prefix.cache)
            self._fork.layers = list(prefix.outlines)
        elif prefix:
            inputs[prefix.name] = self.forked(prefix.cache)
        if "position_ids" in self.path.model.arguments:
            positions = torch.arange(tokens.shape[1], device=tokens.device) + (prefix.tokens.size if prefix else 0)
            inputs["position_ids"] = positions.expand_as(tokens)
        return self.path.model.forward(input_ids=tokens, use_cache=prefix is not None, **inputs)

    def run_layer(self, index: int) -> None:
        if (prefix := self._prefix) is None:
            return super().run_layer(index)
        forks = [self.forked(prefix.cache.layers[index])]
        if self._last:
            prefix.drop(index)

        @contextmanager
        def own_cache() -> Iterator[None]:
            """It is done with by the time that the layer waits for its experts."""
            try:
                self._fork.layers[index] = forks.pop() if forks else None
                yield
            finally:
                self._fork.layers[index] = prefix.outlines[index]

        with while_running(own_cache):
            super().run_layer(index)

    def forked(self, cache: Any) -> Any:
        fork = copy.deepcopy(cache)
        # Unlike batch_repeat_interleave, every kind of cache has this.
        fork.reorder_cache(torch.zeros(len(self.rows), dtype=torch.int64, device=self.path.model.device))
        return fork


def _outlines(empty: Sequence[Any], length: int) -> list[Any]:
    made: dict[Any, Any] = {}
    kinds = [(type(layer), getattr(layer, "sliding_window", None)) for layer in empty]
    for kind, layer in zip(kinds, empty, strict=True):
        if kind not in made:
            made[kind] = outline = copy.deepcopy(layer)
            if hasattr(outline, "update"):
                outline.update(*torch.zeros((2, 1, 1, length, 1), device="cpu"))
            if hasattr(outline, "update_conv_state"):
                outline.update_conv_state(torch.zeros((1, 1, length), device="cpu"))
    return [made[kind] for kind in kinds]
