"""The `tree` and `fused` paths: packs of the token tree, through layers that the engine calls itself."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.attention import KVCache, PackAttention
from mmlu_fast.engine.layers.fused import FusedLayer
from mmlu_fast.engine.layers.head import HeadInput, OwnHead, find_head, maker_of
from mmlu_fast.engine.layers.llama_shape import LlamaShape, whole_modules
from mmlu_fast.engine.layers.paused_forward import leaves, tensors_among
from mmlu_fast.engine.layers.stack import LayerCall, LayerStack
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.packs import Pack, Tree
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.paths.self_check import TreeCheck
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.engine.waves import ExecutionPath, Job, Unit
from mmlu_fast.kernels.backends import upload


class TreePath(ExecutionPath):
    def __init__(
        self, weights: Weights, probe: np.ndarray, longest: int, known: Findings | None, *, fuse: bool
    ) -> None:
        super().__init__(weights)
        self.stack = stack = LayerStack(self.model, longest)
        self.fused: dict[int, FusedLayer] = {}  # by layer; the others run through their own modules
        self.why_unfused: dict[int, Unsupported] = {}
        self._shape = LlamaShape(self.model, stack.delta_nets) if fuse else None
        self._check: TreeCheck | None = None
        if known:
            self.head, stack.extra_outputs = known.head(self.model.base.get_output_embeddings()), known.extra_outputs
            self.fused = {i: self._shape.read(i).with_form(form) for i, form in known.fused.items() if self._shape}
            self.why_unfused = known.why_unfused
            return
        self._probe, tokens = probe, upload(probe[:3].astype(np.int64), self.model.device)[None]
        self._check = self._new_check()
        with weights.embedding_of(probe):
            states = stack.begin(tokens, None).states
        self.head = find_head(self.model, partial(stack.finish, tokens, None, states), weights.head)
        if isinstance(self.head, OwnHead) and (weights.head or self.head.module is None):
            raise Unsupported(self.head.reason)
        if not weights.streamed:  # streamed layers are checked during the first wave, which loads them anyway
            for _ in self.layers():
                pass

    def findings(self) -> Findings:
        forms = {index: layer.form for index, layer in self.fused.items()}
        return Findings(maker_of(self.head), self.stack.extra_outputs, forms, self.why_unfused)

    def units(self, job: Job, sequences: np.ndarray) -> list[Unit]:
        requests = job.requests
        tree = Tree(
            requests, requests.sorted_from(sequences, job.audited[0]) if job.audited else requests.sorted(sequences)[0]
        )
        # Where a prefix is carried from pack to pack, the audited sequence is cut in two, so that it sees that.
        carries = job.audited and len(tree) > job.pack_tokens
        first_tokens = int(requests.lengths[job.audited[0]]) // 2 if carries else None
        caches: list[KVCache] = [{} for _ in self.stack.layers]
        return [PackState(self, pack, caches, job.isolate) for pack in tree.packs(job.pack_tokens, first_tokens)]

    def layers(self, first: int = 0, several_blocks: bool = False) -> Generator[int, None, None]:
        """The first time round, each is checked, and fused if it can be."""
        check = self._check
        with closing(super().layers(first, several_blocks)) as indices:
            for index in indices:
                if check:
                    self._check_and_fuse(index, check)
                yield index
        if check:
            check.whole(resident=not self.weights.streamed)
            self._check = self._new_check() if first else None  # a wave that was taken up midway missed some layers

    def _new_check(self) -> TreeCheck:
        with self.weights.embedding_of(self._probe):
            return TreeCheck(self.stack, self._probe)

    def _check_and_fuse(self, index: int, check: TreeCheck) -> None:
        fused = None
        with self._unfused_on_failure(index):
            fused = self._shape and self._shape.read(index)
        check.layer(index, whole_modules(fused) if fused else ())
        if fused:
            with self._unfused_on_failure(index):
                self.fused[index] = check.fuse(fused)

    @contextmanager
    def _unfused_on_failure(self, index: int) -> Iterator[None]:
        try:
            with trial("reading a layer as Llama's"):
                yield
        except Unsupported as reason:
            if type(reason) not in map(type, self.why_unfused.values()):  # once, not for each layer
                reason.announce("the fused block")
            self.why_unfused[index] = type(reason)(str(reason))  # without its traceback, which holds tensors


@dataclass(eq=False)
class PackState:
    """A pack on its way through the layers."""

    path: TreePath
    pack: Pack
    caches: list[KVCache]  # by layer, shared with the packs before and after
    isolate: bool
    states: Tensor = field(init=False)
    calls: list[LayerCall] = field(init=False)

    @property
    def tokens(self) -> np.ndarray:
        return self.pack.tokens

    def begin(self, layers: int = 0, notes: Any = None) -> None:
        placed = self.pack.on(self.path.model.device)
        inputs = self.path.stack.begin(placed.tokens, placed.position_ids)
        self.states, self.calls = inputs.states, inputs.calls

    def run_layer(self, index: int) -> None:
        attention, call = PackAttention(self.pack, self.caches[index], self.isolate), self.calls[index]
        if fused := self.path.fused.get(index):
            scored_only = index == len(self.calls) - 1 and len(self.pack.scored) < len(self.tokens)
            self.states = fused(self.states, call, attention, scored_only=scored_only)
        else:
            self.states = self.path.stack.run(index, self.states, call, attention)

    def finish(self) -> Iterator[HeadInput]:
        placed, head = self.pack.on(self.path.model.device), self.path.head
        for start in range(0, len(placed.scored), head.most_positions):
            part = slice(start, start + head.most_positions)
            rows = placed.scored[part]
            if self.states.shape[-2] < len(self.tokens):  # the last layer has kept only the scored rows
                states = self.states[..., part, :]
            else:
                states = self.states.index_select(-2, rows.to(self.states.device))
            finish = partial(self.path.stack.finish, placed.tokens[:, rows], placed.position_ids[:, rows], states)
            yield HeadInput(self.pack.reads[part], head.take(finish, lambda last: last[0]))

    def tensors(self) -> dict[str, Tensor]:
        return tensors_among(leaves({"states": self.states, "calls": self.calls}, "pack"))

    def notes(self) -> None:
        return None

    def close(self) -> None:
        vars(self).update(states=None, calls=[])
