"""A shared prefix, and the batches that go on from copies of its KV cache.

With streamed weights they are in one wave, so each block's cache is made, copied and dropped while that block is in
place. Outside its turn a block's cache is a placeholder, which knows only how many tokens it has seen.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Cache, CacheLayerMixin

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


def fork_cache(cache: Any, *, rows: int, device: torch.device) -> Any:
    """A copy of one sequence's cache, or of one block's part of it, for a batch of so many rows."""
    fork = copy.deepcopy(cache)
    # Unlike batch_repeat_interleave, every kind of cache has this.
    fork.reorder_cache(torch.zeros(rows, dtype=torch.int64, device=device))
    for layer in getattr(fork, "layers", [fork]) if rows > 1 else ():  # a model's own class may leave some states out
        _map_states(layer, lambda state: state.repeat_interleave(rows, 0) if len(state) == 1 else state)
    return fork


class Prefix(Batch):
    """It holds its cache, by the name that the model's forward gives it."""

    name: str
    cache: Any
    placeholders: list[Any]  # by block; the last blocks have none if they use earlier blocks' keys and values

    def forward(self, tokens: Tensor) -> Any:
        return self.path.model.forward(input_ids=tokens, use_cache=True)

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        super().begin(skipped_steps, notes)
        if self._paused is not None:
            self.cache = next((value for _, value in self._paused.variables() if isinstance(value, Cache)), None)
            names = [name for name in _CACHE_NAMES if name in self.path.model.arguments]
            if not names or not 0 < len(getattr(self.cache, "layers", ())) <= len(self.path.model.blocks):
                raise Unsupported("its cache does not have a part for each layer")
            self.name, self.placeholders = names[0], _placeholders(self.cache.layers, length=self.tokens.size)
            self.cache.layers[:skipped_steps] = self.placeholders[:skipped_steps]

    def run(self, step: Step) -> ExpertRequest | None:
        request = super().run(step)
        self._detach_cache(step.block)
        return request

    def resume(self, step: Step, expert_sums: Tensor) -> ExpertRequest | None:
        request = super().resume(step, expert_sums)
        self._detach_cache(step.block)
        return request

    def _detach_cache(self, block: int) -> None:
        """The paused `forward` may hold the cache's very tensors, and its tensors are emptied when they leave a GPU."""
        if block < len(self.placeholders):
            held = vars(self.cache.layers[block])
            held.update(tree_map_only(Tensor, Tensor.detach, held))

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
    """What follows a prefix in some sequences; with no prefix, the whole sequences."""

    def __init__(
        self, path: BatchPath, prefix: Prefix | None, endings: Sequence[np.ndarray], *, last: bool = True
    ) -> None:
        """`last` says that no later batch goes on from that prefix."""
        super().__init__(path, endings)
        self._prefix, self._last = prefix, last
        self._fork: Any = None

    @property
    def copied_tokens(self) -> int:
        """Those of the prefix, in all the rows' copies of its cache."""
        return len(self.rows) * self._prefix.tokens.size if self._prefix else 0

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
        with self._cache_in_place(step.block, after_experts=False):
            request = super().run(step)
        self._release_prefix(step.block, waits_for_experts=request is not None)
        return request

    def resume(self, step: Step, expert_sums: Tensor) -> ExpertRequest | None:
        """The prefix has waited for the experts too, so only now has it cached what the block does after them."""
        with self._cache_in_place(step.block, after_experts=True):
            request = super().resume(step, expert_sums)
        self._release_prefix(step.block, waits_for_experts=request is not None)
        return request

    def forked(self, cache: Any) -> Any:
        return fork_cache(cache, rows=len(self.rows), device=self.path.model.device)

    @contextmanager
    def _cache_in_place(self, block: int, *, after_experts: bool) -> Iterator[None]:
        if (prefix := self._prefix) is None or block >= len(prefix.placeholders):
            yield
            return
        layer = prefix.cache.layers[block]
        try:
            self._fork.layers[block] = self.forked(_convolution_states_only(layer) if after_experts else layer)
            yield
        finally:
            self._fork.layers[block] = prefix.placeholders[block]

    def _release_prefix(self, block: int, *, waits_for_experts: bool) -> None:
        if (prefix := self._prefix) is None or block >= len(prefix.placeholders) or not self._last:
            return
        layers = prefix.cache.layers
        layers[block] = _convolution_states_only(layers[block]) if waits_for_experts else prefix.placeholders[block]


def _convolution_states_only(layer: Any) -> Any:
    """What is kept of a block's cache while many batches wait for its experts. The rest is too large, and is NaN."""
    kept = copy.copy(layer)
    _map_states(kept, lambda state: state.new_full([1] * state.ndim, torch.nan), apart_from="conv_states")
    return kept


def _map_states(layer: Any, change: Callable[[Tensor], Tensor], *, apart_from: str | None = None) -> None:
    """Replace each [batch, ..., size] tensor of floats that a cache's layer holds."""

    def change_if_state(tensor: Tensor) -> Tensor:
        return change(tensor) if tensor.ndim > 2 and tensor.is_floating_point() else tensor

    held = {name: value for name, value in vars(layer).items() if name != apart_from}
    vars(layer).update(tree_map_only(Tensor, change_if_state, held))


def _placeholders(empty_layers: Sequence[Any], *, length: int) -> list[Any]:
    """For each of a new cache's layers, one that has seen so many tokens. Layers of a kind share theirs."""
    made: dict[Any, Any] = {}
    kinds = [(type(layer), getattr(layer, "sliding_window", None)) for layer in empty_layers]
    for kind, layer in zip(kinds, empty_layers, strict=True):
        if kind in made:
            continue
        made[kind] = placeholder = copy.deepcopy(layer)
        if isinstance(placeholder, CacheLayerMixin):
            placeholder.update(*torch.zeros((2, 1, 1, length, 1), device="cpu"))
        if hasattr(placeholder, "update_conv_state"):
            placeholder.update_conv_state(torch.zeros((1, 1, length), device="cpu"))
        vars(placeholder).update({name: _refuse for name in dir(placeholder) if name.startswith("update")})
    return [made[kind] for kind in kinds]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("one of its layers writes to another layer's cache")
