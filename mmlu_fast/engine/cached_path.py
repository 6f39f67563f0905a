"""The `cached` path: each shared prefix once, then its cache forked for batches of what follows it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.agreement import Disagreement, Unfit, agrees, trial
from mmlu_fast.engine.batches import by_length, most_rows, padded, take_batch
from mmlu_fast.engine.head import Taken, find_head, score_together
from mmlu_fast.engine.model import LanguageModel, first_tensor, replaced_forward
from mmlu_fast.engine.paths import Job
from mmlu_fast.engine.tally import Scored

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_LEAST_SAVING = 64  # tokens: below this, a call for the prefix costs more than it saves


class _Prefix(NamedTuple):
    length: int
    cache: dict[str, Any]  # by the name that the model's forward gives it


class CachedPath:
    name = "cached"

    def __init__(self, model: LanguageModel, probe: np.ndarray) -> None:
        self._model = model
        if model.layers is None:
            raise Unfit("it has no single list of layers to check its cache against")
        with trial("continuing from its cache"):
            self._head = find_head(model, partial(self._continue, _Prefix(0, {}), [probe[:3]]))
            self._check_states_are_read(probe[:8])
            self._check_layers(model.layers, probe)

    def run(self, job: Job) -> Iterator[Scored]:
        return score_together(self._head, job.requests, self._take(job), 256)

    def _take(self, job: Job) -> Iterator[Taken]:
        requests = job.requests
        order, shared = requests.sorted(job.sequences)
        lengths = requests.lengths[order]
        unread = lengths - requests.read_counts[order]  # a prefix must end before any read
        shared[1:] = np.minimum.reduce([shared[1:], unread[1:], unread[:-1]])
        most = most_rows(self._head, requests)
        plan = []
        for length, members in prefix_groups(shared):
            rows = min(most, max(1, 4 * job.pack_tokens // max(length, 1)))  # each holds a copy of the prefix
            batches = by_length(lengths[members] - length, job.pack_tokens, most_rows=rows)
            sizes = [(order[members[b]], len(b) * int(lengths[members[b[-1]]] - length)) for b in batches]
            plan.append((requests.sequence(order[members[0]])[:length], sizes))
        job.meter.expect(sum(len(tokens) + sum(size for _, size in sizes) for tokens, sizes in plan))

        for tokens, sizes in plan:
            prefix = self._prefix(tokens)
            job.meter.advance(len(tokens))
            for chosen, size in sizes:
                forward = partial(self._continue, prefix, [requests.sequence(s)[len(tokens) :] for s in chosen])
                taken = take_batch(self._head, forward, requests, chosen)
                job.meter.advance(size)
                yield taken

    def _prefix(self, tokens: np.ndarray) -> _Prefix:
        if len(tokens) == 0:
            return _Prefix(0, {})
        head = self._model.base.get_output_embeddings()
        blank = (1, 1, self._model.text_config.vocab_size)
        with replaced_forward(head, lambda states: states.new_zeros(blank)):
            output = self._model.forward(input_ids=padded([tokens], self._model.device)[0], use_cache=True)
        for name in _CACHE_NAMES:
            if name in output and output[name] is not None:
                return _Prefix(len(tokens), {name: output[name]})
        raise Unfit("it returns no cache")

    def _continue(self, prefix: _Prefix, endings: Sequence[np.ndarray]) -> Any:
        tokens, _ = padded(endings, self._model.device)
        inputs = copy.deepcopy(prefix.cache)
        for cache in inputs.values():  # unlike batch_repeat_interleave, every kind of cache has this
            cache.reorder_cache(tokens.new_zeros(len(tokens)))
        if "position_ids" in self._model.arguments:
            inputs["position_ids"] = (torch.arange(tokens.shape[1], device=tokens.device) + prefix.length).expand_as(
                tokens
            )
        return self._model.forward(input_ids=tokens, use_cache=bool(prefix.length), **inputs)

    def _check_states_are_read(self, tokens: np.ndarray) -> None:
        """Some models read their cached state only when given one token. NaN in it shows that in any dtype."""
        half = len(tokens) // 2
        prefix = self._prefix(tokens[:half])
        for kind in _cached_tensors(prefix):
            spoilt = copy.deepcopy(prefix)
            for tensor in _cached_tensors(spoilt)[kind]:
                tensor.fill_(torch.nan)
            if self._head.take(partial(self._continue, spoilt, [tokens[half:]]), lambda x: x[0]).isfinite().all():
                raise Unfit(f"it ignores its cached {kind} when it is given several tokens")

    def _check_layers(self, layers: nn.ModuleList, tokens: np.ndarray) -> None:
        """Each layer, given the inputs of an uncached run, must give that run's outputs from its cache."""
        fork = len(tokens) - min(5, len(tokens) // 2)
        inputs: dict[nn.Module, Tensor] = {}
        outputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}
        part = slice(None)

        def feed(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            states = args[0] if args else kwargs["hidden_states"]
            same = inputs.setdefault(layer, states.clone())[..., part, :].expand_as(states).clone()
            return ((same, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": same})

        def note(layer: nn.Module, _: Any, output: Any) -> None:
            outputs[layer].append(first_tensor(output)[..., -1:, fork - len(tokens) :, :].clone())

        def run(prefix: _Prefix, endings: list[np.ndarray]) -> Tensor:
            return self._head.take(
                partial(self._continue, prefix, endings), lambda states: states[-1, fork - len(tokens) :]
            )

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(feed, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(note))
            whole = run(_Prefix(0, {}), [tokens])
            part = slice(fork)
            prefix = self._prefix(tokens[:fork])
            part = slice(fork, None)
            run(prefix, [tokens[fork:]] * 2)
        if not whole.isfinite().all():
            raise Unfit("it gives NaN or infinite values")
        for index, layer in enumerate(layers):
            if not agrees(
                outputs[layer][-1],
                outputs[layer][0],
                inputs[layer][..., fork:, :],
                self._model.dtype,
                routed=self._model.routed,
            ):
                raise Disagreement(f"layer {index} gives other values from its cache than for a whole prompt")
        # The layers were handed their inputs above, so what comes before and between them is checked here.
        resumed = run(self._prefix(tokens[:fork]), [tokens[fork:]])
        if not agrees(resumed, whole, 4 * whole, self._model.dtype, routed=self._model.routed):
            raise Disagreement("it gives other values from its cache than for a whole prompt")


def _cached_tensors(prefix: _Prefix) -> dict[str, list[Tensor]]:
    """By kind: keys, values, convolution states and so on."""
    (cache,) = prefix.cache.values()
    kinds: dict[str, list[Tensor]] = {}
    for holder in (cache, *getattr(cache, "layers", ())):
        for kind, value in vars(holder).items():
            for leaf in tree_leaves(value):
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
                    kinds.setdefault(kind, []).append(leaf)
    return kinds


def prefix_groups(shared: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Divide sorted sequences into runs with one prefix each, so as to save the most tokens.

    shared[i] is what sequence i has in common with the one before. Returns (prefix length, members);
    sequences with no prefix worth caching form one group of length 0.
    """
    # Neighbouring runs are joined from the longest common beginning down. Each run keeps its best division.
    runs = {i: (i + 1, 0, [(0, i, i + 1)]) for i in range(len(shared))}  # first: end, saving, groups
    first_of = {i + 1: i for i in range(len(shared))}
    for joint in (np.argsort(-shared[1:], kind="stable") + 1).tolist():
        first, (end, saving, groups) = first_of.pop(joint), runs.pop(joint)
        _, left_saving, left_groups = runs[first]
        joined = (end - first - 1) * int(shared[joint]) - _LEAST_SAVING
        if joined > left_saving + saving:
            runs[first] = end, joined, [(int(shared[joint]), first, end)]
        else:
            left_groups += groups
            runs[first] = end, left_saving + saving, left_groups
        first_of[end] = first
    groups = runs[0][2]
    loners = np.array([first for length, first, _ in groups if length == 0], np.int64)
    cached = [(length, np.arange(first, end)) for length, first, end in groups if length]
    return [*cached, (0, loners)] if len(loners) else cached
