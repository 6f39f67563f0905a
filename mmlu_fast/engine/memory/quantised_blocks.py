"""A model that is resident in its stored size. A block's matrices are dequantised for its turn, and dropped after it.

That happens in the engine's loop and in the model's `forward` alike, so the audit and generation work as they do for
any resident model. The embedding and the head are dequantised once, as they are loaded.
"""

import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.footprint import stays_as_stored
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader, Tensors, install
from mmlu_fast.engine.memory.specs import Source, WeightSpec
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.sizes import MIB, large_empty, return_freed_memory
from mmlu_fast.engine.storage.quantised import DEQUANTISE_BYTES, Quantised, Weight
from mmlu_fast.kernels.dequantise.layout import Layout


class _Held(NamedTuple):
    """A weight's stored tensors on the device. For a stack of experts, each tensor is the stack of theirs."""

    weight: Weight  # of such a stack, the first
    parts: list[Tensor]

    def write_into(self, out: Tensor, most_values: int) -> Tensor:
        if isinstance(self.weight, Quantised):
            return self.weight.dequantise_into(out, self.parts, most_values)
        return out.copy_(self.parts[0])


class Stacking(NamedTuple):
    """How experts that are stored one by one make their parameter: each role's matrices fill some of its rows."""

    roles: list[list[Weight]]  # such as every gate projection, and then every up projection
    transposed: bool

    @classmethod
    def of(cls, spec: WeightSpec, model: Any) -> "Stacking | None":
        """None if the spec's converter does anything else, which two small experts show."""
        by_pattern: dict[str | None, list[Source]] = {}
        for source in spec.sources:
            by_pattern.setdefault(source.pattern, []).append(source)
        roles = [[source.weight for source in sources] for sources in by_pattern.values()]
        if not all(len(role) > 1 and len(set(map(_form_of, role))) == 1 and _form_of(role[0]) for role in roles):
            return None
        probe = torch.arange(len(roles) * 48.0, device="cpu").view(len(roles), 2, 4, 6)
        small = {role[expert].name: probe[at, expert] for at, role in enumerate(roles) for expert in (0, 1)}
        of_two = replace(spec, sources=[source for source in spec.sources if source.weight.name in small])
        try:
            (made,) = of_two.make(model, lambda weight, _: small[weight.name]).values()
        except (RuntimeError, ValueError):  # it needs the real sizes, or makes several parameters
            return None
        for order in (1, -1):
            joined = torch.cat(list(probe)[::order], dim=1)
            for transposed in (False, True):
                if torch.equal(made, joined.mT if transposed else joined):
                    return cls(roles=roles[::order], transposed=transposed)
        return None


def _form_of(weight: Weight) -> Any:
    """Matrices of one form can be dequantised in one launch. None for a weight that cannot be part of such a launch."""
    layout = weight.dequantise if isinstance(weight, Quantised) else "plain"
    if len(weight.shape) != 2 or not isinstance(layout, Layout | str):
        return None
    return layout, weight.shape, tuple((part.shape, part.dtype) for part in weight.parts)


def conversion_bytes(model: LanguageModel, specs: Mapping[str, WeightSpec]) -> int:
    """The most that a converter or a rearrangement holds beside its result: its inputs, and one copy on the way."""
    converted = (
        spec for spec in specs.values() if spec.arrange or (spec.converter and not Stacking.of(spec, model.base))
    )
    values = (sum(torch.Size(source.weight.shape).numel() for source in spec.sources) for spec in converted)
    return 2 * max(values, default=0) * model.dtype.itemsize


class QuantisedBlocks:
    """Takes over `model`, a skeleton that we built, and loads all its weights."""

    def __init__(self, model: LanguageModel, specs: Mapping[str, WeightSpec], *, dequantise_bytes: int) -> None:
        self.model, self._most_values = model, dequantise_bytes // DEQUANTISE_BYTES
        self._specs: dict[str, WeightSpec] = {}  # of the parameters that stay as they are stored
        self._stackings: dict[str, Stacking] = {}
        self._held: dict[str, _Held] = {}  # by the stored weight's name
        self._in_place: set[str] = set()

        parts = StreamedParts(model, split=False)
        reader = Reader(model.device, chunk_bytes=4 * MIB, dequantise_bytes=dequantise_bytes)
        loader = SkeletonLoader(model, specs, reader)
        self._blanks, self._names_by_block = loader.blanks, []
        by_block = [parts.all_names_of(index) for index in range(len(model.blocks))]
        in_blocks = {name for names in by_block for name in names}
        loader.install(loader.make([name for name in parts.parameters if name not in in_blocks]))
        for index, names in enumerate(by_block):
            kept = [name for name in names if stays_as_stored(self._blanks[name], specs[name].nbytes)]
            loader.install(loader.make([name for name in names if name not in kept]))
            with reader.holding((source.weight for name in kept for source in specs[name].sources), only_remote=True):
                for name in kept:
                    self._hold(name, specs[name], reader)
            self._names_by_block.append(kept)
            # The reference is weak, so that the weights are freed as soon as the engine lets go of them.
            forward = partial(QuantisedBlocks._run_block, weakref.proxy(self), index)
            vars(model.blocks[index]).update(forward=forward, mmlu_fast_streams=True)
        model.place_prompt_encoder()
        loaded = {model.base.get_parameter(name) for name in parts.parameters if name not in self._specs}
        self.nbytes = sum(
            tensor.nbytes for tensor in (*loaded, *(x for each in self._held.values() for x in each.parts))
        )

    @contextmanager
    def dequantised(self, names: Iterable[str]) -> Iterator[None]:
        """While this lasts these parameters have their values. At other times they are NaN, and take no memory."""
        absent = [name for name in names if name in self._specs and name not in self._in_place]
        try:
            self._in_place.update(absent)
            install(self.model.base, self._make(absent))
            yield
        finally:
            install(self.model.base, {name: self._blanks[name] for name in absent})
            self._in_place.difference_update(absent)
            if absent and self.model.device.type == "cpu":
                return_freed_memory()

    def _run_block(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        block = self.model.blocks[index]
        with self.dequantised(self._names_by_block[index]):
            return type(block).forward(block, *args, **kwargs)

    def _hold(self, name: str, spec: WeightSpec, reader: Reader) -> None:
        self._specs[name] = spec
        if stacking := Stacking.of(spec, self.model.base):
            self._stackings[name] = stacking
            self._held |= {role[0].name: _Held(role[0], _stacked_parts(role, reader)) for role in stacking.roles}
            return
        for weight in (source.weight for source in spec.sources if source.weight.name not in self._held):
            self._held[weight.name] = _Held(weight, [reader.read(part, part.dtype) for part in weight.parts])

    def _make(self, names: Sequence[str]) -> Tensors:
        made = Tensors()
        for name in names:
            if name in self._stackings:
                made[name] = self._stack_of(name)
            elif name not in made:
                made |= {key: x.contiguous() for key, x in self._specs[name].make(self.model.base, self._read).items()}
        return {name: made[name] for name in names}

    def _read(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        out = large_empty(weight.shape, dtype, self.model.device)
        return self._held[weight.name].write_into(out, self._most_values)

    def _stack_of(self, name: str) -> Tensor:
        """One launch for each role, straight into its rows."""
        (roles, transposed), blank = self._stackings[name], self._blanks[name]
        stack = large_empty(blank.shape, blank.dtype, self.model.device)
        places = (stack.mT if transposed else stack).split([role[0].shape[0] for role in roles], dim=1)
        for role, place in zip(roles, places, strict=True):
            self._held[role[0].name].write_into(place, self._most_values)
        return stack


def _stacked_parts(weights: Sequence[Weight], reader: Reader) -> list[Tensor]:
    stacks = [large_empty((len(weights), *part.shape), part.dtype, reader.device) for part in weights[0].parts]
    for expert, weight in enumerate(weights):
        for stack, part in zip(stacks, weight.parts, strict=True):
            stack[expert].copy_(reader.read(part, part.dtype))
    return stacks


class QuantisedWeights(Weights):
    """For the loop, which runs a sublayer's modules itself and so never calls the block."""

    def __init__(self, blocks: QuantisedBlocks, plan: MemoryPlan) -> None:
        super().__init__(blocks.model, plan)
        self._blocks, self._parts = blocks, StreamedParts(blocks.model, split=plan.splits_blocks)
        self.splits = self._parts.splits

    def in_place(self, step: Step) -> AbstractContextManager[None]:
        experts = (name for names in self._parts.experts_of(step).values() for name in names)
        return self._blocks.dequantised([*self._parts.names_of(step), *experts])

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        for step in self.splits.steps[first:]:
            with self.in_place(step):
                yield step
