"""The `cached` path: each shared prefix once, then its cache forked for batches of what follows it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.head import HeadInput, OwnHead, find_head
from mmlu_fast.engine.loop import Job
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.language_model import first_tensor, replaced_forward
from mmlu_fast.engine.paths.batches import Batch, BatchPath, by_length, unaudited
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.runtime.failures import Disagreement, Unsupported, trial
from mmlu_fast.engine.runtime.tolerances import agrees

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_LEAST_SAVING = 64  # tokens: below this, a call for the prefix costs more than it saves


class _Prefix(Batch):
    """Once it has run, it holds its cache, by the name that the model's forward gives it."""

    ends_wave = True
    name: str
    cache: Any

    def forward(self, tokens: Tensor) -> Any:
        return self.path.model.forward(input_ids=tokens, use_cache=True)

    def resume(self) -> "_Prefix":
        model = self.path.model
        with replaced_forward(
            model.base.get_output_embeddings(), lambda x: x.new_zeros((1, 1, model.text_config.vocab_size))
        ):
            output = super().resume()
        for name in _CACHE_NAMES:
            if name in output and output[name] is not None:
                self.name, self.cache = name, output[name]
                return self
        raise Unsupported("it returns no cache")

    def finish(self) -> Iterable[HeadInput]:
        self.resume()
        return ()


class _Endings(Batch):
    """What follows a prefix. With streamed weights it waits among many, so it forks the cache a layer at a time."""

    def __init__(self, path: BatchPath, prefix: _Prefix | None, endings: Sequence[np.ndarray]) -> None:
        super().__init__(path, endings)
        self._prefix = prefix
        self._fork: Any = None

    def forward(self, tokens: Tensor) -> Any:
        prefix, inputs = self._prefix, {}
        if prefix and self.path.weights.streamed:
            if len(getattr(prefix.cache, "layers", ())) != len(self.path.weights.swapped_layers):
                raise Unsupported("its cache does not have a part for each layer")
            self._fork = inputs[prefix.name] = copy.copy(prefix.cache)
            self._fork.layers = list(prefix.cache.layers)
        elif prefix:
            inputs[prefix.name] = self._forked(prefix.cache)
        if "position_ids" in self.path.model.arguments:
            positions = torch.arange(tokens.shape[1], device=tokens.device) + (prefix.tokens.size if prefix else 0)
            inputs["position_ids"] = positions.expand_as(tokens)
        return self.path.model.forward(input_ids=tokens, use_cache=prefix is not None, **inputs)

    def run_layer(self, index: int) -> None:
        if self._fork is None:
            return super().run_layer(index)
        shared = self._fork.layers[index]
        self._fork.layers[index] = self._forked(shared)
        super().run_layer(index)
        self._fork.layers[index] = shared

    def _forked(self, cache: Any) -> Any:
        fork = copy.deepcopy(cache)
        # Unlike batch_repeat_interleave, every kind of cache has this.
        fork.reorder_cache(torch.zeros(len(self.rows), dtype=torch.int64, device=self.path.model.device))
        return fork


class CachedPath(BatchPath):
    def __init__(self, weights: Weights, probe: np.ndarray, known: Findings | None) -> None:
        super().__init__(weights)
        if known:
            self.head = known.head(self.model.base.get_output_embeddings())
            return
        if self.model.layers is None:
            raise Unsupported("it has no single list of layers to check its cache against")
        with trial("continuing from its cache"):
            self.head = find_head(self.model, _Endings(self, None, [probe[:3]]).output, weights.head)
            if weights.streamed and isinstance(self.head, OwnHead):
                raise Unsupported(self.head.reason)
            self._check_states_are_read(probe[:8])
            self._check_layers(self.model.layers, probe)

    def batches(self, job: Job) -> Iterator[Batch]:
        requests = job.requests
        order, shared = requests.sorted(job.sequences)
        lengths = requests.lengths[order]
        unread = lengths - requests.read_counts[order]  # a prefix must end before any read
        shared[1:] = np.minimum.reduce([shared[1:], unread[1:], unread[:-1]])
        plan = []
        for length, members in sorted(prefix_groups(shared), key=lambda group: unaudited(job, order[group[1]])):
            rows = min(self.most_rows(requests), max(1, 4 * job.pack_tokens // max(length, 1)))  # each has the prefix
            groups = [order[members[b]] for b in by_length(lengths[members] - length, job.pack_tokens, most_rows=rows)]
            plan.append((length, sorted(groups, key=lambda group: unaudited(job, group))))
        job.usage.expect(sum(n + sum(len(g) * int(requests.lengths[g[-1]] - n) for g in own) for n, own in plan))

        for length, groups in plan:
            prefix = _Prefix(self, [requests.sequence(groups[0][0])[:length]]) if length else None
            if prefix:
                yield prefix
            for chosen in groups:
                yield _Endings(self, prefix, [requests.sequence(s)[length:] for s in chosen]).reading(requests, chosen)

    def _check_states_are_read(self, tokens: np.ndarray) -> None:
        """Some models read their cached state only when given one token. NaN in it shows that in any dtype."""
        half = len(tokens) // 2
        prefix = _Prefix(self, [tokens[:half]]).output()
        sound = prefix.cache
        for kind in _cached_tensors(sound):
            prefix.cache = copy.deepcopy(sound)
            for tensor in _cached_tensors(prefix.cache)[kind]:
                tensor.fill_(torch.nan)
            if self.head.take(_Endings(self, prefix, [tokens[half:]]).output, lambda x: x[0]).isfinite().all():
                raise Unsupported(f"it ignores its cached {kind} when it is given several tokens")

    def _check_layers(self, layers: nn.ModuleList, tokens: np.ndarray) -> None:
        """Each layer, given the inputs of an uncached run, must give that run's outputs from its cache."""
        ending = min(5, len(tokens) // 2)
        fork = len(tokens) - ending
        inputs: dict[nn.Module, Tensor] = {}
        outputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}
        part = slice(None)

        def feed(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            states = args[0] if args else kwargs["hidden_states"]
            same = inputs.setdefault(layer, states.clone())[..., part, :].expand_as(states).clone()
            return ((same, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": same})

        def note(layer: nn.Module, _: Any, output: Any) -> None:
            outputs[layer].append(first_tensor(output)[..., -1:, -2 * ending :, :].clone())

        def run(prefix: _Prefix | None, endings: list[np.ndarray]) -> Tensor:
            return self.head.take(_Endings(self, prefix, endings).output, lambda x: x[-1, -ending:])

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(feed, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(note))
            whole = run(None, [tokens])
            part = slice(fork)
            prefix = _Prefix(self, [tokens[:fork]]).output()
            part = slice(fork, None)
            run(prefix, [tokens[fork:]] * 2)
        if not whole.isfinite().all():
            raise Unsupported("it gives NaN or infinite values")
        for index, layer in enumerate(layers):
            uncached, of_prefix, continued = outputs[layer]
            found = torch.cat([of_prefix[..., -ending:, :], continued], dim=-2)
            given = inputs[layer][..., -2 * ending :, :]
            if not agrees(found, uncached, given, self.model.precision, routed=self.model.routed):
                raise Disagreement(f"layer {index} gives other values from its cache than for a whole prompt")
        # The layers were handed their inputs above, so what comes before and between them is checked here.
        resumed = run(_Prefix(self, [tokens[:fork]]).output(), [tokens[fork:]])
        if not agrees(resumed, whole, 4 * whole, self.model.precision, routed=self.model.routed):
            raise Disagreement("it gives other values from its cache than for a whole prompt")


def _cached_tensors(cache: Any) -> dict[str, list[Tensor]]:
    """By kind: keys, values, convolution states and so on."""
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
