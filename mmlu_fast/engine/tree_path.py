"""The `tree` and `fused` paths: one loop over waves, layers and packs, for resident and streamed weights."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from mmlu_fast.engine.agreement import Unfit, trial
from mmlu_fast.engine.attention import PackAttention, PrefixCache
from mmlu_fast.engine.fused import FusedLayer
from mmlu_fast.engine.head import OwnHead, Taken, find_head, score_together
from mmlu_fast.engine.layers import LayerCall, LayerStack
from mmlu_fast.engine.llama_shape import LlamaShape
from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.packs import Pack, Tree, split_tree
from mmlu_fast.engine.paths import Job, StepDown
from mmlu_fast.engine.self_check import TreeCheck
from mmlu_fast.engine.tally import Scored
from mmlu_fast.engine.transfer import Shelf
from mmlu_fast.engine.weights.streaming import StreamedWeights
from mmlu_fast.kernels.backends import upload


@dataclass
class _Flight:
    """A pack on its way through the layers."""

    pack: Pack
    states: Tensor
    calls: list[LayerCall]
    scored_only: bool = False  # the states are those of the scored rows


class TreePath:
    def __init__(
        self,
        model: LanguageModel,
        streamed: StreamedWeights | None,
        probe: np.ndarray,
        longest: int,
        *,
        fuse: bool,
        step_down: StepDown,
    ) -> None:
        self.name = "fused" if fuse else "tree"
        self._device, self._streamed, self._step_down = model.device, streamed, step_down
        self._stack = stack = LayerStack(model, longest)
        self._shape = LlamaShape(model.device)
        self._fused: list[FusedLayer] = []
        tokens = upload(probe[:3].astype(np.int64), model.device)[None]
        with streamed.embedding_of(probe) if streamed else nullcontext():
            self._check: TreeCheck | None = TreeCheck(stack, probe)
            states = stack.begin(tokens, None).states
        self._head = find_head(model, partial(stack.finish, tokens, None, states), streamed)
        if isinstance(self._head, OwnHead) and (streamed or self._head.module is None):
            raise Unfit(self._head.reason)
        if streamed:
            streamed.require_light(self._check.inputs[1])
        else:  # streamed layers are checked during the first wave, which loads them anyway
            for _ in self._layers():
                pass

    def run(self, job: Job) -> Iterator[Scored]:
        requests, streamed = job.requests, self._streamed
        if streamed:
            orders = split_tree(requests, job.sequences, streamed.plan.wave_tokens)
        else:
            orders = [requests.sorted(job.sequences)[0]]
        trees = [Tree(requests, order) for order in orders]
        job.meter.expect(sum(map(len, trees)))
        for tree in trees:
            caches: list[PrefixCache] = [{} for _ in self._stack.layers]
            packs = tree.packs(job.pack_tokens)
            # Resident weights cost nothing to revisit, so there a wave is a single pack.
            for wave in [streamed.embedded(packs)] if streamed else ([pack] for pack in packs):
                yield from self._wave(wave, caches, job)

    def _wave(self, packs: Iterable[Pack], caches: list[PrefixCache], job: Job) -> Iterator[Scored]:
        shelf = self._streamed.shelf() if self._streamed else Shelf()
        flights = []
        for pack in packs:
            placed = pack.on(self._device)
            flights.append(_Flight(pack, **vars(self._stack.begin(placed.tokens, placed.position_ids))))
            shelf.put(flights[-1])
        depth = len(self._stack.layers)
        with closing(self._layers()) as layers:
            for index in layers:
                for flight in shelf.visit(flights):
                    attention, call = (
                        PackAttention(flight.pack, caches[index], job.isolate),
                        flight.calls[index],
                    )
                    if self.name == "fused":
                        flight.scored_only = index == depth - 1 and len(flight.pack.scored) < len(flight.pack.tokens)
                        flight.states = self._fused[index](
                            flight.states, call, attention, scored_only=flight.scored_only
                        )
                    else:
                        flight.states = self._stack.run(index, flight.states, call, attention)
                    job.meter.advance(len(flight.pack.tokens) / depth)
        yield from score_together(
            self._head, job.requests, self._take(shelf.visit(flights, last=True)), job.pack_tokens
        )

    def _layers(self) -> Generator[int, None, None]:
        """Each layer in turn, with its weights in place; the first time round, after its check."""
        check, depth = self._check, len(self._stack.layers)
        with closing(self._streamed.layers() if self._streamed else (i for i in range(depth))) as indices:
            for index in indices:
                if check:
                    check.layer(index)
                if check and self.name == "fused":
                    try:
                        with trial("reading its layers as Llama's"):
                            self._fused.append(check.fuse(self._shape.read(self._stack.layers[index])))
                    except Unfit as reason:
                        self.name = "tree"
                        self._step_down("fused", reason)
                yield index
        if check:
            check.whole(resident=self._streamed is None)
            self._check = None

    def _take(self, flights: Iterable[_Flight]) -> Iterator[Taken]:
        for flight in flights:
            placed = flight.pack.on(self._device)
            for start in range(0, len(placed.scored), self._head.most_reads):
                part = slice(start, start + self._head.most_reads)
                rows = placed.scored[part]
                if flight.scored_only:
                    states = flight.states[..., part, :]
                else:
                    states = flight.states.index_select(-2, rows.to(flight.states.device))
                finish = partial(self._stack.finish, placed.tokens[:, rows], placed.position_ids[:, rows], states)
                yield flight.pack.reads[part], self._head.take(finish, lambda last: last[0])
