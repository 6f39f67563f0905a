"""The `fused` and `tree` paths: packs of the token tree, through blocks that the engine calls itself.

On `fused` each block is split into sublayers, and our kernels stand in for whichever modules they can. On `tree`, and
for a block that does not split, the model's own block runs whole, with the tree's attention inside it.
A run on `fused` that cannot fuse every block is reported as `tree`: see `FallbackOrder.name`.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from mmlu_fast.engine.layers.attention import KVCache
from mmlu_fast.engine.layers.delta_net import DeltaNet
from mmlu_fast.engine.layers.fused_attention import FusedAttention
from mmlu_fast.engine.layers.head import ModelHead, find_head
from mmlu_fast.engine.layers.linear import LoraLinear
from mmlu_fast.engine.layers.norm import ModelNorm, Norm
from mmlu_fast.engine.layers.recognise import Recogniser
from mmlu_fast.engine.layers.routed_mlp import RoutedMlp
from mmlu_fast.engine.layers.split import Step, why_user_code
from mmlu_fast.engine.layers.stack import BlockStack
from mmlu_fast.engine.layers.sublayer import Core, ModelFeedForward, ModelMixer, Sublayer
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.packs import Tree
from mmlu_fast.engine.paths.findings import Findings, StaleFindings
from mmlu_fast.engine.paths.pack_state import PackState
from mmlu_fast.engine.paths.self_check import TreeCheck
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.engine.waves import ExecutionPath, Job, Microbatch
from mmlu_fast.kernels.backends import upload


class TreePath(ExecutionPath):
    def __init__(self, weights: Weights, *, probe: np.ndarray, longest: int, findings: Findings | None = None) -> None:
        """A resident model is checked here. A streamed one is checked in its first wave, which loads it anyway."""
        super().__init__(weights)
        self._stack = BlockStack(self.model, weights.splits, longest=longest)
        self._recogniser = Recogniser(self.model, self._stack.delta_nets)
        self._sublayers: dict[Step, Sublayer] = {}
        self.why_unfused: dict[int, Unsupported] = dict(weights.splits.why_whole)  # by block
        self._announced: set[type] = set()
        self._probe = probe
        self._check: TreeCheck | None = self._new_check()

        tokens = upload(probe[:3].astype(np.int64), self.model.device)[None]
        with weights.embedding_of(probe):
            hidden_states = self._stack.begin(tokens, None).hidden_states
        self.head = find_head(self.model, partial(self._stack.finish, tokens, None, hidden_states), weights.head)
        if isinstance(self.head, ModelHead) and (weights.head or self.head.module is None):
            raise Unsupported(self.head.reason)

        if findings:
            self._confirm(findings)
        elif not weights.streamed:
            for _ in self.steps():
                pass

    def findings(self) -> Findings:
        forms = {
            step: sublayer.core.form if isinstance(sublayer.core, FusedAttention) else None
            for step, sublayer in self._sublayers.items()
            if not isinstance(sublayer.core, ModelMixer | ModelFeedForward)
        }
        forms |= dict.fromkeys(map(Step, self._stack.inner_kernels))
        return Findings(fused_cores=forms, why_unfused=self.why_unfused)

    def microbatches(self, job: Job, sequences: np.ndarray) -> list[Microbatch]:
        requests = job.requests
        order = requests.sorted_from(sequences, job.audited[0]) if job.audited else requests.sorted(sequences)[0]
        tree, first_tokens = Tree(requests, order), None
        if job.audited and len(tree) > job.pack_tokens:  # cut the audited prompt in two, so that it uses the KV cache
            first_tokens = int(requests.lengths[job.audited[0]]) // 2
        kv_caches: list[KVCache] = [{} for _ in self._stack.blocks]
        packs = list(tree.packs(job.pack_tokens, first_tokens))
        state_slots = max(pack.state_slots.needed for pack in packs) if self._stack.delta_nets else 0
        return [
            PackState(
                pack,
                stack=self._stack,
                sublayers=self._sublayers,
                weights=self.weights,
                head=self.head,
                kv_caches=kv_caches,
                isolate=job.isolate,
                state_slots=state_slots,
            )
            for pack in packs
        ]

    def rows_at(self, step: Step, microbatch: Microbatch) -> int:
        assert isinstance(microbatch, PackState)
        return microbatch.rows_at(step)

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        """The first time round, each step is checked and fused as soon as its weights are in place."""
        check = self._check
        with closing(super().steps(first, several_chunks=several_chunks)) as steps:
            for step in steps:
                if check:
                    self._check_and_fuse(step, check)
                yield step
        if check:
            check.check_ends(whole_forward=not self.weights.streamed)
            self._check = self._new_check() if first else None  # a wave that was resumed midway missed some steps

    def _new_check(self) -> TreeCheck:
        with self.weights.embedding_of(self._probe):
            return TreeCheck(self._stack, self._probe)

    def _check_and_fuse(self, step: Step, check: TreeCheck) -> None:
        """Take our core if it is recognised and right, and otherwise the model's own between the same norms."""
        if step.part is None:
            self._check_whole_block(step, check)
            return
        sublayer = self._around_the_models_core(step)
        module, our_core = self._core_module(step), None
        with self._unfused_on_failure(step):
            our_core = self._recogniser.core(step, module)
        check.check_step(step, core=module, called=_called_modules(sublayer, our_core or sublayer.core))

        fused = None
        if our_core:
            with self._unfused_on_failure(step):
                fused = check.learn(replace(sublayer, core=our_core))
        try:
            if fused is None:
                check.confirm(sublayer)
            for experts in self.weights.experts_of(step):
                check.confirm_experts_add(fused or sublayer, experts)
        except Unsupported as reason:
            reason.may_be_our_kernels = True  # the model's own modules have just passed over the tree
            raise
        self._sublayers[step] = fused or sublayer

    def _check_whole_block(self, step: Step, check: TreeCheck) -> None:
        """On `fused`, a block that does not split still takes our kernels for the modules within it."""
        self._stack.inner_kernels.pop(step.block, None)
        check.check_step(step)
        block = self._stack.blocks[step.block]
        if step.block not in self.weights.splits.why_whole or why_user_code(block):
            return
        if kernels := self._recogniser.inner_kernels(block):
            self._stack.inner_kernels[step.block] = kernels
            with self._unfused_on_failure(step):
                check.confirm_block()
                return
            del self._stack.inner_kernels[step.block]

    def _confirm(self, findings: Findings) -> None:
        """Build the sublayers as they were found, and check one step of each kind again: a patch shows in them all."""
        check, self._check, kinds = self._check, None, set()
        assert check
        self.why_unfused, self._announced = dict(findings.why_unfused), set()
        try:
            for step in self.weights.splits.steps:
                sublayer = self._as_found(step, findings) if step.part else None
                block = self._stack.blocks[step.block]
                if step.part is None and step in findings.fused_cores:
                    self._stack.inner_kernels[step.block] = self._recogniser.inner_kernels(block)
                kind = (step.part, findings.fused_cores.get(step, "unfused"), *map(type, block.modules()))
                if kind not in kinds and sublayer:
                    called = _called_modules(sublayer, sublayer.core)
                    with self.weights.in_place(step):
                        check.check_step(step, core=self._core_module(step), called=called)
                        check.confirm(sublayer)
                elif kind not in kinds:
                    check.check_step(step)
                kinds.add(kind)
                if sublayer:
                    self._sublayers[step] = sublayer
            check.check_ends(whole_forward=False)
        except Unsupported:
            raise StaleFindings from None

    def _as_found(self, step: Step, findings: Findings) -> Sublayer:
        sublayer = self._around_the_models_core(step)
        if step not in findings.fused_cores:
            return sublayer
        core, form = self._recogniser.core(step, self._core_module(step)), findings.fused_cores[step]
        return replace(sublayer, core=core._replace(form=form) if form and isinstance(core, FusedAttention) else core)

    def _core_module(self, step: Step) -> nn.Module:
        assert step.part
        split = self._stack.splits.blocks[step.block]
        return split.module(split.children[step.part].core)

    def _around_the_models_core(self, step: Step) -> Sublayer:
        assert step.part
        split, module = self._stack.splits.blocks[step.block], self._core_module(step)

        def norm(name: str | None) -> Norm | ModelNorm | None:
            if name is None:
                return None
            with self._unfused_on_failure(step):
                return self._recogniser.norm(split.module(name))
            return ModelNorm(split.module(name))

        core: Core
        if step.part == "mixer":
            core = ModelMixer(module, run=partial(self._stack.run_mixer, step.block))
        else:
            core = ModelFeedForward(module, model=self.model)
        children = split.children[step.part]
        pre_norm, post_norm = norm(children.pre_norm), norm(children.post_norm)
        return Sublayer(pre_norm=pre_norm, core=core, post_norm=post_norm, scale=split.scale(step.part))

    @contextmanager
    def _unfused_on_failure(self, step: Step) -> Iterator[None]:
        try:
            with trial("fusing a layer"):
                yield
        except Unsupported as reason:
            if type(reason) not in self._announced:  # once, not for each layer
                self._announced.add(type(reason))
                reason.announce("the fused block")
            self.why_unfused.setdefault(step.block, type(reason)(str(reason)))  # its traceback would hold tensors


def _called_modules(sublayer: Sublayer, core: Core) -> list[nn.Module]:
    """Those that run as they are, or that a kernel stands in for as a whole. What they do within is not traced."""
    whole = (ModelNorm, ModelMixer, ModelFeedForward, DeltaNet, RoutedMlp, LoraLinear)
    return [part.module for part in (sublayer.pre_norm, sublayer.post_norm, *core.parts()) if isinstance(part, whole)]
