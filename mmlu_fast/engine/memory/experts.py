"""Streaming a mixture's experts: they pass through the device a group at a time, over a chunk of tokens that stays."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.experts import fused_experts
from mmlu_fast.engine.layers.sublayer import MixerInputs, Sublayer
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.read_ahead import ReadAhead, read_into_host_memory
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader, Tensors
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.sizes import large_empty
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.kernels.backends import upload
from mmlu_fast.kernels.grouped_experts import Routes, add_experts_, sort_routes

_HOST_BATCHES = 16  # in which a block's experts come into host memory; each can be used as soon as it has come


class ExpertRequest(NamedTuple):
    """What a microbatch asks of a mixture: for each token, the weighted sum of its experts' outputs."""

    experts: "StreamedExperts"
    hidden_states: Tensor  # [tokens, hidden size]
    expert_ids: Tensor  # [tokens, experts for each]
    expert_weights: Tensor  # the same shape
    shared_output: Tensor | None = None  # the rest of the feed-forward part, from which the sum starts
    residual: Tensor | None = None  # if it joins the sum, which is then the sublayer's result

    def start_sums(self, sums: Tensor) -> Tensor:
        sums = sums.zero_() if self.shared_output is None else sums.copy_(self.shared_output)
        return sums if self.residual is None else sums.add_(self.residual)


class ExpertChunk:
    """Several microbatches' requests to one mixture, joined so that each expert is loaded once for them all.

    Once it has run it can be filled again, which overwrites the sums that it gave.
    """

    def __init__(self, *, tokens: int) -> None:
        self._capacity = tokens
        self._experts: StreamedExperts | None = None
        self._expert_ids: list[Tensor] = []
        self._expert_weights: list[Tensor] = []
        self._filled = 0

    def add(self, request: ExpertRequest) -> None:
        """Copy a request in, so that its own tensors can be freed."""
        given = request.hidden_states
        if self._experts is None:
            self._experts, shape = request.experts, (self._capacity, given.shape[1])
            self._hidden_states = large_empty(shape, given.dtype, given.device)
            self._sums = large_empty(shape, torch.float32, given.device)
        if request.experts is not self._experts:
            raise Unsupported("its batches do not reach its mixtures of experts in the same order")
        rows = slice(self._filled, self._filled + len(given))
        self._hidden_states[rows] = given
        request.start_sums(self._sums[rows])
        self._expert_ids.append(request.expert_ids)
        self._expert_weights.append(request.expert_weights)
        self._filled = rows.stop

    def run(self) -> Sequence[Tensor]:
        """Each request's float32 sums, in the order in which they were added."""
        assert self._experts
        sums = self._sums[: self._filled]
        self._experts.add_experts(
            sums,
            self._hidden_states[: self._filled],
            expert_ids=torch.cat(self._expert_ids),
            expert_weights=torch.cat(self._expert_weights),
        )
        sizes = [len(ids) for ids in self._expert_ids]
        self._expert_ids, self._expert_weights, self._filled = [], [], 0
        return sums.split(sizes)


class ExpertSupply(NamedTuple):
    """The next step is read ahead at the same time, so experts have a reader and a stream of their own."""

    model: LanguageModel
    loader: SkeletonLoader
    reader: Reader
    loads: ReadAhead
    plan: MemoryPlan


class StreamedExperts:
    """Takes over a module of stacked experts, whose parameters from then on have room for one expert."""

    def __init__(self, module: Any, names: list[str], supply: ExpertSupply) -> None:
        self._module, self._names, self._supply, self._count = module, names, supply, module.num_experts
        model, loader = supply.model, supply.loader
        self._blanks = {name: loader.blanks[name][:1] for name in names}
        loader.install(self._blanks)
        by_name = [loader.specs[name].by_expert(self._count) for name in names]
        self._specs = [dict(zip(names, specs, strict=True)) for specs in zip(*by_name, strict=True)]
        for name, spec in self._specs[0].items():
            spec.require_shape(model.base, self._blanks[name].shape)
        self._fused = fused_experts(module, model)
        parent = model.base.get_submodule(names[0].rsplit(".", 2)[0])
        self._weights_inputs = internals.is_llama4_mixture(parent)
        owner, forward = (parent, partial(self._llama4, parent)) if self._weights_inputs else (module, self._forward)
        vars(owner).update(forward=forward, mmlu_fast_streams=True)
        self._answer: Callable[[ExpertRequest], Tensor] = self.first_expert_for_all
        self._in_turn = False
        self._first_expert: Tensors = {}
        self._on_host: dict[int, Future[None]] = {}  # by expert, while they are kept there

    def read_ahead(self, block_turn: ExitStack, *, keep_on_host: bool) -> None:
        """Start to read the experts into the file cache, or else into host memory until `block_turn` ends."""
        if not keep_on_host:
            for part in (part for weight in self._stored(range(self._count)) for part in weight.parts):
                part.announce()
            return
        size = -(-self._count // _HOST_BATCHES)
        batches = [self._stored(range(self._count)[first : first + size]) for first in range(0, self._count, size)]
        arrivals = block_turn.enter_context(read_into_host_memory(self._supply.reader, batches))
        self._on_host = {expert: arrivals[expert // size] for expert in range(self._count)}
        block_turn.callback(self._on_host.clear)

    def begin_turn(self, turn: ExitStack) -> None:
        """Its step is in place for as long as `turn` lasts."""
        self._in_turn = True
        turn.callback(vars(self).update, _in_turn=False, _first_expert={})

    @contextmanager
    def answered_by(self, answer: Callable[[ExpertRequest], Tensor]) -> Iterator[None]:
        """While this lasts, the module returns what `answer` gives. At other times only checks call it."""
        before, self._answer = self._answer, answer
        try:
            yield
        finally:
            self._answer = before

    def route(self, sublayer: Sublayer, hidden_states: Tensor, inputs: MixerInputs) -> ExpertRequest:
        """Run the feed-forward part with zeros for its routed experts, and return what it asked of them."""
        requests = []

        def note(request: ExpertRequest) -> Tensor:
            requests.append(request)
            return torch.zeros_like(request.hidden_states)

        with self.answered_by(note):
            shared_output = sublayer.run_core(hidden_states, inputs)
        if [request.hidden_states.shape for request in requests] != [shared_output.shape]:
            raise Unsupported("its experts are not given each token's hidden state once")
        residual = hidden_states[0] if sublayer.residual_joins_sums else None
        return requests[0]._replace(shared_output=shared_output, residual=residual)

    def first_expert_for_all(self, request: ExpertRequest) -> Tensor:
        """The answer for a check. Checks ask how tokens meet, so one expert can stand in for all."""
        if self._in_turn and not self._first_expert:
            self._first_expert = self._load([0])[0]
        hidden_states = request.hidden_states
        sums = request.start_sums(torch.empty_like(hidden_states, dtype=torch.float32))
        if not self._in_turn:  # like all the blank weights around it
            return sums.fill_(torch.nan)
        rows = torch.arange(len(sums), device=sums.device)
        self._add_expert(sums, self._first_expert, hidden_states, rows, request.expert_weights.sum(1))
        return sums

    def add_experts(self, sums: Tensor, hidden_states: Tensor, *, expert_ids: Tensor, expert_weights: Tensor) -> None:
        """Load each expert that some token has chosen, and add its weighted outputs into the float32 `sums`."""
        self._first_expert = {}
        if self._fused and not hidden_states.is_cpu:
            self._add_groups(sums, hidden_states, sort_routes(expert_ids, expert_weights, self._count))
            return
        sorted_ids, order = expert_ids.flatten().sort(stable=True)
        counts = sorted_ids.bincount(minlength=self._count).tolist()
        rows_of = (order // expert_ids.shape[1]).split(counts)
        weights_of = expert_weights.flatten()[order].split(counts)
        used, size = [expert for expert in range(self._count) if counts[expert]], self._supply.plan.expert_group
        groups = [used[first : first + size] for first in range(0, len(used), size)]
        with closing(self._supply.loads.in_turn([partial(self._load, group) for group in groups])) as loaded:
            for group, tensors in zip(groups, loaded, strict=True):
                for at, expert in enumerate(group):
                    self._add_expert(sums, tensors[at], hidden_states, rows_of[expert], weights_of[expert])

    def _add_groups(self, sums: Tensor, hidden_states: Tensor, routes: Routes) -> None:
        """On a GPU: each group of experts in grouped matmuls."""
        assert self._fused
        starts = routes.starts.tolist()  # the one wait for a chunk: it says which experts to load
        used, size = [e for e in range(self._count) if starts[e] < starts[e + 1]], self._supply.plan.expert_group
        starts = [starts[expert] for expert in (*used, self._count)]
        routes = routes._replace(starts=upload(np.array(starts, np.int64), sums.device))
        # The pack's work space is idle now, and a route takes less than a quarter of a token's.
        most_rows = 4 * self._supply.plan.pack_tokens
        firsts = range(0, len(used), size)
        loads = [partial(self._load_stacked, used[first : first + size]) for first in firsts]
        with closing(self._supply.loads.in_turn(loads)) as loaded:
            for first, tensors in zip(firsts, loaded, strict=True):
                count = min(size, len(used) - first)
                rows = range(starts[first], starts[first + count])
                for at in range(0, len(rows), most_rows):
                    group_routes = routes.of_experts(first, count)
                    add_experts_(
                        sums, hidden_states, group_routes, self._fused.stacked(tensors), rows[at : at + most_rows]
                    )

    def _forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._answer(ExpertRequest(self, hidden_states, top_k_index, top_k_weights)).to(hidden_states.dtype)

    def _llama4(self, mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = mixture.router(rows)
        chosen = logits.topk(mixture.top_k).indices
        return self._forward(rows, chosen, scores.gather(1, chosen)).add_(mixture.shared_expert(rows)), logits

    def _add_expert(self, sums: Tensor, expert: Tensors, hidden_states: Tensor, rows: Tensor, weights: Tensor) -> None:
        # The pack's work space is idle now, and a row of a fused expert takes less than half of a token's.
        fused = self._fused if hidden_states.is_cpu else None
        most_rows = self._supply.plan.pack_tokens * (2 if fused else 1)
        parts = max(1, -(-len(rows) // most_rows))
        try:
            self._supply.loader.install(expert)
            for some_rows, their_weights in zip(rows.tensor_split(parts), weights.tensor_split(parts), strict=True):
                if fused:
                    fused.add(sums, 0, hidden_states, some_rows, their_weights)
                else:
                    output = self._by_its_module(hidden_states.index_select(0, some_rows), their_weights)
                    sums.index_add_(0, some_rows, output.float())
        finally:
            self._supply.loader.install(self._blanks)

    def _by_its_module(self, hidden_states: Tensor, weights: Tensor) -> Tensor:
        module = self._module
        try:
            module.num_experts = 1
            with fastest_matmuls(self._supply.model):
                if self._weights_inputs:
                    return type(module).forward(module, hidden_states * weights[:, None])
                chosen = torch.zeros_like(weights, dtype=torch.int64)
                return type(module).forward(module, hidden_states, chosen[:, None], weights[:, None])
        finally:
            module.num_experts = self._count

    def _load(self, experts: Sequence[int]) -> list[Tensors]:
        loader, reader = self._supply.loader, self._supply.reader
        with self._at_hand(experts):
            return [loader.make(self._names, self._specs[expert], reader) for expert in experts]

    def _load_stacked(self, experts: Sequence[int]) -> Tensors:
        """By the module's own names for its parameters. One expert's matrix at a time is held beside the stacks."""
        loader, reader, stacks = self._supply.loader, self._supply.reader, Tensors()
        with self._at_hand(experts):
            for name, blank in self._blanks.items():
                stacks[name.rpartition(".")[2]] = stack = blank.new_empty((len(experts), *blank.shape[1:]))
                for place, expert in zip(stack.split(1), experts, strict=True):
                    place.copy_(loader.make([name], self._specs[expert], reader)[name])
        return stacks

    def _at_hand(self, experts: Sequence[int]) -> AbstractContextManager[None]:
        """Wait for those that are on their way into host memory, or else fetch the remote ones together."""
        for expert in experts if self._on_host else ():
            self._on_host[expert].result()
        return self._supply.reader.holding(self._stored(experts), only_remote=True)

    def _stored(self, experts: Sequence[int]) -> list[Weight]:
        specs = (spec for expert in experts for spec in self._specs[expert].values())
        return [source.weight for spec in specs for source in spec.sources]
