"""Checking that a model reads its KV cache or recurrent state, and goes on from it as it would in a whole prompt."""

from contextlib import ExitStack
from itertools import pairwise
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

_MOST_KINDS = 8  # keys, values, convolution and recurrent states, and room for a model's own
_ENDING_TOKENS = 5


class _Poisoned(Endings):
    """A row for each kind of cached state, in which that kind is NaN. That shows in any dtype whether it is read."""

    def __init__(self, path: BatchPath, prefix: Prefix, tokens: np.ndarray, *, last: bool) -> None:
        super().__init__(path, prefix, [tokens] * _MOST_KINDS, last=last)
        self._kinds: list[str] = []  # by row

    def forked(self, cache: Any) -> Any:
        fork = super().forked(cache)
        states = _cached_states(fork)
        self._kinds += [kind for kind in states if kind not in self._kinds]
        if len(self._kinds) > _MOST_KINDS:
            raise Unsupported(f"its cache holds more than {_MOST_KINDS} kinds of state")
        for kind, tensors in states.items():
            for tensor in tensors:
                tensor[self._kinds.index(kind)] = torch.nan
        return fork

    def kinds_read(self, output: Tensor) -> set[str]:
        """From the [rows, ...] that it gave."""
        finite = output.isfinite().flatten(1).all(1).tolist()
        return {kind for row, kind in enumerate(self._kinds) if not finite[row]}


class CacheTrial(Trial):
    """Each layer, given the inputs of an uncached run, must give that run's outputs from its cache.

    It must also read, when it is given several tokens, every kind of state that it reads for one: some models take
    several tokens for the start of a prompt. A kind that never shows in the output, such as an indexer's keys, is fine.
    """

    what = "continuing from its cache"

    def __init__(self, path: BatchPath, tokens: np.ndarray) -> None:
        self._ending, half = min(_ENDING_TOKENS, len(tokens) // 2), len(tokens[:8]) // 2
        self._length, fork = len(tokens), len(tokens) - self._ending
        self._short = Prefix(path, [tokens[:half]])
        self._one_token = _Poisoned(path, self._short, tokens[half : half + 1], last=False)
        self._several_tokens = _Poisoned(path, self._short, tokens[half:8], last=True)
        # The layers of these batches are handed their rows of the whole prompt's hidden states.
        whole, fed = Endings(path, None, [tokens]), Prefix(path, [tokens[:fork]])
        self._rows = {whole: slice(None), fed: slice(fork), Endings(path, fed, [tokens[fork:]] * 2): slice(fork, None)}
        # So what comes before and between the layers is checked by these.
        free = Prefix(path, [tokens[:fork]])
        self._free = free, Endings(path, free, [tokens[fork:]])
        super().__init__(path, [*self._rows, *self._free, self._short, self._one_token, self._several_tokens])

        # Hidden states are held as [rows, tokens, ...]. Some models have several for a token, before or after those.
        self._batch_axis = 0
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
        uncached, of_prefix, continued = (self._outputs.pop((layer, batch))[-1].flatten(1) for batch in self._rows)
        if not uncached.isfinite().all():
            raise Overflow("it gives NaN or infinite values")
        if self.path.weights.streamed:
            self._require_states_read(*(self._outputs.pop((layer, b)) for b in (self._one_token, self._several_tokens)))
        given = self._inputs.pop(layer)[0, -2 * ending :].flatten(1)
        if not self._agrees(torch.cat([of_prefix[-ending:], continued]), uncached, given):
            raise Disagreement(f"layer {index} gives other values from its cache than for a whole prompt")

    def judge(self) -> None:
        streamed = self.path.weights.streamed
        if not streamed:
            self._short.finish()
            self._require_states_read(self._last_tokens(self._one_token), self._last_tokens(self._several_tokens))
        whole, *_, resumed = (self._last_tokens(batch) for batch in (*self._rows, *self._free))
        for index in range(0 if streamed else len(self.path.model.blocks)):
            self.judge_block(index)
        if not self._agrees(resumed[0], whole[0], 4 * whole[0]):
            raise Disagreement("it gives other values from its cache than for a whole prompt")

    def close(self) -> None:
        super().close()
        self._hooks.close()

    def _require_states_read(self, for_one_token: Tensor, for_several: Tensor) -> None:
        if ignored := self._one_token.kinds_read(for_one_token) - self._several_tokens.kinds_read(for_several):
            raise Unsupported(f"it ignores its cached {min(ignored)} when it is given several tokens")

    def _last_tokens(self, batch: Batch) -> Any:
        """[rows, tokens, size] of what the head is given. A prefix only fills its cache."""
        try:
            self.running = batch
            if isinstance(batch, Prefix):
                return batch.finish()
            taken = self.path.head.take(batch.run_to_the_end, lambda states: states[:, -self._ending :].flatten(0, 1))
            return taken.unflatten(0, (len(batch.rows), -1))
        finally:
            self.running = None

    def _agrees(self, found: Tensor, expected: Tensor, given: Tensor) -> bool:
        return agrees(found, expected, given=given, dtype=self.path.model.precision, routed=self.path.model.routed)

    def _rows_first(self, states: Tensor) -> Tensor:
        return states.movedim((self._batch_axis, self._batch_axis + 1), (0, 1))

    def _feed(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.running is None or self.running not in self._rows:
            return None
        states = (args[0] if args else kwargs["hidden_states"]).clone()
        if layer not in self._inputs:  # the whole prompt comes first
            self._batch_axis = list(pairwise(states.shape)).index((1, self._length))
            self._inputs[layer] = self._rows_first(states).clone()
        self._rows_first(states).copy_(self._inputs[layer][:, self._rows[self.running]])
        return ((states, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": states})

    def _note(self, layer: nn.Module, _: Any, output: Any) -> None:
        batch, states = self.running, first_tensor(output)
        if batch is not None and batch in self._rows:
            self._outputs[layer, batch] = self._rows_first(states)[-1:, -2 * self._ending :].clone()
        elif isinstance(batch, _Poisoned) and self.path.weights.streamed:  # each layer is judged by itself
            self._outputs[layer, batch] = self._rows_first(states).clone()
            states.nan_to_num_(0, 0, 0)


def _cached_states(cache: Any) -> dict[str, list[Tensor]]:
    """The [rows, ...] tensors by kind: keys, values, convolution states and so on."""
    kinds: dict[str, list[Tensor]] = {}
    for holder in (cache, *getattr(cache, "layers", ())):
        for kind, value in vars(holder).items():
            for leaf in tree_leaves(value):
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
                    kinds.setdefault(kind, []).append(leaf)
    return kinds
