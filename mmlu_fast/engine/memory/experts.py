"""A mixture whose experts pass through the device a few at a time, over a block of tokens that stays there.

Sending tokens to the experts would cost far more of the bus than sending each packed expert to the tokens.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.experts import FusedExperts
from mmlu_fast.engine.layers.llama_shape import LlamaShape
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.read_ahead import ReadAhead
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader, Tensors
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.sizes import large_empty
from mmlu_fast.engine.runtime.tasks import current_task


class Routed(NamedTuple):
    """What a unit asks of a mixture."""

    experts: "StreamedExperts"
    states: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, experts for each]
    shares: Tensor


class ExpertSupply(NamedTuple):
    """Layers are read ahead at the same time, so experts have a reader and a stream of their own."""

    model: LanguageModel
    loader: SkeletonLoader
    reader: Reader
    loads: ReadAhead
    plan: MemoryPlan


class StreamedExperts:
    """Takes over the module, whose parameters from then on have room for one expert."""

    def __init__(self, module: Any, names: list[str], supply: ExpertSupply) -> None:
        self._module, self._names, self._supply, self._count = module, names, supply, module.num_experts
        model, loader = supply.model, supply.loader
        self._blanks = {name: loader.blanks[name][:1] for name in names}
        loader.install(self._blanks)
        by_name = [loader.specs[name].by_expert(self._count) for name in names]
        self._specs = [dict(zip(names, own, strict=True)) for own in zip(*by_name, strict=True)]
        for name, spec in self._specs[0].items():
            spec.require_shape(model.base, self._blanks[name].shape)
        self._fused = None
        if internals.are_gated_experts(module) and module.down_proj.dtype == model.dtype:
            with suppress(Unsupported):
                self._fused = FusedExperts(module, LlamaShape(model, {}).activation(module.act_fn))
        parent = model.base.get_submodule(names[0].rsplit(".", 2)[0])
        self._weights_inputs = internals.is_llama4_mixture(parent)
        owner, forward = (parent, partial(self._llama4, parent)) if self._weights_inputs else (module, self._forward)
        vars(owner).update(forward=forward, mmlu_fast_streams=True)
        self._turn: ExitStack | None = None
        self._first: Tensors = {}

    def begin_turn(self, turn: ExitStack, keep: bool) -> None:
        """Its layer is in place for as long as `turn` lasts. With `keep`, its experts wait in host memory."""
        self._turn = turn
        turn.callback(vars(self).update, _turn=None, _first={})
        if keep:
            turn.enter_context(self._supply.reader.holding(self._stored(range(self._count))))
        else:
            for part in (part for weight in self._stored(range(self._count)) for part in weight.parts):
                part.announce()

    def answer(self, requests: Sequence[Routed]) -> Sequence[Tensor]:
        """Each request's float32 sum over its experts."""
        chosen, shares = map(torch.cat, zip(*(request[2:] for request in requests), strict=True))
        first, plan = requests[0].states, self._supply.plan
        room = partial(large_empty, (len(chosen), first.shape[1]), device=first.device)
        states = torch.cat([request.states for request in requests], out=room(first.dtype))
        experts, order = chosen.flatten().sort(stable=True)
        counts = experts.bincount(minlength=self._count).tolist()
        tokens, weights = (order // chosen.shape[1]).split(counts), shares.flatten()[order].split(counts)
        total = room(torch.float32).zero_()
        used, self._first = [e for e in range(self._count) if counts[e]], {}
        groups = [used[i : i + plan.expert_group] for i in range(0, len(used), plan.expert_group)]
        with closing(self._supply.loads.in_turn([partial(self._load, group) for group in groups])) as loaded:
            for group, own in zip(groups, loaded, strict=True):
                for at, e in enumerate(group):
                    self._add(total, own[at], states, tokens[e], weights[e])
        return total.split([len(request.states) for request in requests])

    def _forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if task := current_task():
            return task.ask(Routed(self, hidden_states, top_k_index, top_k_weights)).to(hidden_states.dtype)
        # Only checks run outside a task. They ask how tokens meet, so one expert can stand for all.
        if self._turn and not self._first:
            self._first = self._load([0])[0]
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        rows = torch.arange(len(total), device=total.device)
        self._add(total, self._first or self._blanks, hidden_states, rows, top_k_weights.sum(1))
        return total.to(hidden_states.dtype)

    def _llama4(self, mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        states = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = mixture.router(states)
        chosen = logits.topk(mixture.top_k).indices
        return self._forward(states, chosen, scores.gather(1, chosen)).add_(mixture.shared_expert(states)), logits

    def _add(self, total: Tensor, expert: Tensors, states: Tensor, rows: Tensor, shares: Tensor) -> None:
        # The pack's work space is idle now, and a row of a fused expert takes less than half of a token's.
        most = self._supply.plan.pack_tokens * (2 if self._fused and states.is_cpu else 1)
        parts = max(1, -(-len(rows) // most))
        try:
            self._supply.loader.install(expert)
            for own, share in zip(rows.tensor_split(parts), shares.tensor_split(parts), strict=True):
                if self._fused:
                    self._fused.add(total, 0, states, own, share)
                else:
                    total.index_add_(0, own, self._by_its_module(states.index_select(0, own), share).float())
        finally:
            self._supply.loader.install(self._blanks)

    def _by_its_module(self, states: Tensor, shares: Tensor) -> Tensor:
        module = self._module
        try:
            module.num_experts = 1
            with fastest_matmuls(self._supply.model):
                if self._weights_inputs:
                    return type(module).forward(module, states * shares[:, None])
                chosen = torch.zeros_like(shares, dtype=torch.int64)
                return type(module).forward(module, states, chosen[:, None], shares[:, None])
        finally:
            module.num_experts = self._count

    def _load(self, experts: Sequence[int]) -> list[Tensors]:
        loader, reader = self._supply.loader, self._supply.reader
        with reader.holding(self._stored(experts), only_remote=True):
            return [loader.make(self._names, self._specs[e], reader) for e in experts]

    def _stored(self, experts: Sequence[int]) -> list[Any]:
        return [source.weight for e in experts for spec in self._specs[e].values() for source in spec.sources]
