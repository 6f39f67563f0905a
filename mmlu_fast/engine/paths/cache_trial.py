"""Checking that a model reads its KV cache or recurrent state, and goes on from it as it would in a whole prompt."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.model.language_model import first_tensor
from mmlu_fast.engine.paths.batches import Batch, BatchPath, Trial
from mmlu_fast.engine.paths.forks import Endings, Prefix
from mmlu_fast.engine.runtime.failures import Disagreement, Overflow, Unsupported
from mmlu_fast.tolerances import agrees

_MOST_KINDS = 6  # keys, values, convolution and recurrent states, and room for a model's own


class _Poisoned(Endings):
    """Some models read their cached state only when given one token. NaN in one kind of it shows that in any dtype."""

    number: int
    kind: str | None = None  # that was last filled

    def forked(self, cache: Any) -> Any:
        fork = super().forked(cache)
        self.kind, tensors = [*_cached_tensors(fork).items(), *[(None, [])] * _MOST_KINDS][self.number]
        for tensor in tensors:
            tensor.fill_(torch.nan)
        return fork

    def require_nan(self, output: Tensor) -> None:
        if self.kind and output.isfinite().all():
            raise Unsupported(f"it ignores its cached {self.kind} when it is given several tokens")


class CacheTrial(Trial):
    """Each layer, given the inputs of an uncached run, must give that run's outputs from its cache."""

    what = "continuing from its cache"

    def __init__(self, path: BatchPath, tokens: np.ndarray) -> None:
        self._ending, half = min(5, len(tokens) // 2), len(tokens[:8]) // 2
        fork = len(tokens) - self._ending
        self._short = Prefix(path, [tokens[:half]])
        self._poisoned = [
            _Poisoned(path, self._short, [tokens[half:8]], last=i + 1 == _MOST_KINDS) for i in range(_MOST_KINDS)
        ]
        for number, batch in enumerate(self._poisoned):
            batch.number = number
        whole, fed, free = Endings(path, None, [tokens]), Prefix(path, [tokens[:fork]]), Prefix(path, [tokens[:fork]])
        self._rows = {whole: slice(None), fed: slice(fork), Endings(path, fed, [tokens[fork:]] * 2): slice(fork, None)}
        # Those layers are handed their inputs, so what comes before and between them is checked by these.
        self._free = free, Endings(path, free, [tokens[fork:]])
        super().__init__(path, [self._short, *self._poisoned, *self._rows, *self._free])
        self._inputs: dict[nn.Module, Tensor] = {}
        self._outputs: dict[tuple[nn.Module, Batch], Tensor] = {}
        self._hooks = ExitStack()

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        for layer in self.path.model.blocks:
            self._hooks.enter_context(layer.register_forward_pre_hook(self._feed, with_kwargs=True))
            self._hooks.enter_context(layer.register_forward_hook(self._note, prepend=True))
        super().begin(skipped_steps, notes)

    def judge_block(self, index: int) -> None:
        layer, ending = self.path.model.blocks[index], self._ending
        uncached, of_prefix, continued = (self._outputs.pop((layer, batch)) for batch in self._rows)
        if not uncached.isfinite().all():
            raise Overflow("it gives NaN or infinite values")
        found = torch.cat([of_prefix[..., -ending:, :], continued], dim=-2)
        if not self._agrees(found, uncached, self._inputs.pop(layer)[..., -2 * ending :, :]):
            raise Disagreement(f"layer {index} gives other values from its cache than for a whole prompt")

    def judge(self) -> None:
        streamed = self.path.weights.streamed
        if not streamed:
            self._short.finish()
            for batch in self._poisoned[: len(_cached_tensors(self._short.cache))]:
                batch.require_nan(self._last_rows(batch))
        whole, *_, resumed = (self._last_rows(batch) for batch in (*self._rows, *self._free))
        for index in range(0 if streamed else len(self.path.model.blocks)):
            self.judge_block(index)
        if not self._agrees(resumed, whole, 4 * whole):
            raise Disagreement("it gives other values from its cache than for a whole prompt")

    def close(self) -> None:
        super().close()
        self._hooks.close()

    def _last_rows(self, batch: Batch) -> Any:
        try:
            self.running = batch
            if isinstance(batch, Prefix):
                return batch.finish()
            return self.path.head.take(batch.run_to_the_end, lambda x: x[-1, -self._ending :])
        finally:
            self.running = None

    def _agrees(self, found: Tensor, expected: Tensor, given: Tensor) -> bool:
        return agrees(found, expected, given=given, dtype=self.path.model.precision, routed=self.path.model.routed)

    def _feed(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.running not in self._rows:
            return None
        states = args[0] if args else kwargs["hidden_states"]
        same = (
            self._inputs.setdefault(layer, states.clone())[..., self._rows[self.running], :].expand_as(states).clone()
        )  # type: ignore[index]
        return ((same, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": same})

    def _note(self, layer: nn.Module, _: Any, output: Any) -> None:
        if self.running and self.running in self._rows:
            self._outputs[layer, self.running] = first_tensor(output)[..., -1:, -2 * self._ending :, :].clone()
        elif isinstance(self.running, _Poisoned) and self.path.weights.streamed:  # each layer is judged by itself
            self.running.require_nan(first_tensor(output))
            first_tensor(output).nan_to_num_(0, 0, 0)


def _cached_tensors(cache: Any) -> dict[str, list[Tensor]]:
    """By kind: keys, values, convolution states and so on."""
    kinds: dict[str, list[Tensor]] = {}
    for holder in (cache, *getattr(cache, "layers", ())):
        for kind, value in vars(holder).items():
            for leaf in tree_leaves(value):
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
                    kinds.setdefault(kind, []).append(leaf)
    return kinds
