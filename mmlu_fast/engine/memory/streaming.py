"""A model's structure with no weights, into which one layer at a time is loaded."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.memory.activations import ActivationStore, HostOffload
from mmlu_fast.engine.memory.experts import ExpertSupply, StreamedExperts
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.read_ahead import ReadAhead
from mmlu_fast.engine.memory.reader import Kept, Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader, Tensors
from mmlu_fast.engine.memory.specs import WeightSpec
from mmlu_fast.engine.memory.tables import StreamedTable
from mmlu_fast.engine.memory.weights import Embeds, Weights
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.sizes import return_freed_memory
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload


def refusal(reason: str) -> ModelError:
    return ModelError(
        f"this model does not fit in the memory allowed and cannot be streamed: {reason}. Allow more with "
        "max_memory, or load it yourself with a device_map and pass the loaded model"
    )


def streamed_parts(model: LanguageModel, specs: Mapping[str, WeightSpec]) -> StreamedParts:
    return StreamedParts(model, lambda name: name in specs and specs[name].by_rows)


class StreamedWeights(Weights):
    """Takes over `model`, a skeleton of our own. If the plan keeps the stored weights, they are in `kept`."""

    streamed = True

    def __init__(
        self, model: LanguageModel, specs: Mapping[str, WeightSpec], plan: MemoryPlan, kept: Kept | None = None
    ) -> None:
        self.model, self.plan, self._device, self.swapped_layers = model, plan, model.device, model.blocks
        parts, reader = (
            streamed_parts(model, specs),
            partial(Reader, model.device, plan.chunk_bytes, plan.dequantise_bytes),
        )
        self._loader = loader = SkeletonLoader(model, specs, reader(kept))
        self._layers, self._loads = parts.layers, ReadAhead(model.device, plan.reads_ahead)
        loader.install(loader.make(parts.rest, reader=reader()))
        for name, module in model.module.named_children() if model.module is not model.base else ():
            if name == "prompt_encoder":  # an adapter's own tokens
                module.to(model.device)

        self._tables = [
            StreamedTable(module, name, loader, on_demand=module in self._decoder_modules())
            for name, module in parts.tables.items()
        ]
        if parts.head:
            self.head, self._head = self, specs[parts.head]
            self._head_bias = model.base.get_output_embeddings().bias
        self._experts: list[list[StreamedExperts]] = [[] for _ in parts.experts]
        if any(parts.experts):
            supply = ExpertSupply(model, loader, reader(kept), ReadAhead(model.device, plan.experts_ahead), plan)
            self._experts = [[StreamedExperts(*mixture, supply) for mixture in own.items()] for own in parts.experts]

    def has_experts(self, layer: int) -> bool:
        return bool(self._experts[layer])

    @contextmanager
    def embedding_of(self, tokens: np.ndarray) -> Iterator[None]:
        with ExitStack() as stack:
            for table in self._tables:
                stack.enter_context(table.rows_of(tokens))
            yield

    def embedded(self, units: Iterable[Embeds]) -> Generator[Embeds, None, None]:
        """Rows are read for as many units at once as fit in a layer's place."""
        most = self.plan.layer_bytes // max(1, sum(table.row_bytes for table in self._tables))
        groups: list[list[Embeds]] = []
        seen = np.zeros(len(self.model.embedding.weight), bool)
        for unit in units:
            seen[unit.tokens] = True
            if not groups or np.count_nonzero(seen) > most:
                groups.append([])
                seen[:] = False
                seen[unit.tokens] = True
            groups[-1].append(unit)
        for group in groups:
            with self.embedding_of(np.concatenate([unit.tokens for unit in group])):
                yield from group

    def activation_store(self) -> ActivationStore:
        return ActivationStore() if self._device.type == "cpu" else HostOffload(self._device, self.model.base)

    def layers(self, first: int = 0, *, several_blocks: bool = False) -> Generator[int, None, None]:
        indices, keep = range(first, len(self._layers)), several_blocks and self.plan.keeps_experts
        with closing(self._loads.in_turn([partial(self._load_layer, index) for index in indices])) as loaded:
            for index, tensors in zip(indices, loaded, strict=True):
                with ExitStack() as turn:
                    turn.callback(self._loader.install, {name: self._loader.blanks[name] for name in tensors})
                    self._loader.install(tensors)
                    for experts in self._experts[index]:
                        experts.begin_turn(turn, keep)
                    yield index

    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        rows, renumbered = np.unique(ids.clip(min=0), return_inverse=True)
        weight = self._loader.reader.gather(self._head.sources[0].weight, self._head.dtype, rows)
        bias = None if self._head_bias is None else self._head_bias[upload(rows, self._device)]
        return weight, bias, np.where(ids < 0, -1, renumbered.reshape(ids.shape))

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        vocabulary, width = self._head.sources[0].weight.shape
        step = max(1, self.plan.layer_bytes // (width * self._head.dtype.itemsize))
        firsts = range(0, vocabulary, step)
        loads = [partial(self._load_head, first, first + step) for first in firsts]
        with closing(self._loads.in_turn(loads)) as loaded:
            for first, tensors in zip(firsts, loaded, strict=True):
                yield first, tensors[""], None if self._head_bias is None else self._head_bias[first : first + step]

    def whole_head(self) -> tuple[Weight, Tensor | None]:
        return self._head.sources[0].weight, self._head_bias

    def _load_head(self, start: int, stop: int) -> Tensors:
        rows, reader = self._head.sources[0].weight.rows(start, stop), self._loader.reader
        return_freed_memory()
        with reader.holding([rows], only_remote=True):
            return {"": reader.read(rows, self._head.dtype)}

    def _load_layer(self, index: int) -> Tensors:
        return_freed_memory()
        tensors = self._loader.make(self._layers[index])
        for name in self._layers[(index + 1) % len(self._layers)]:
            for part in (part for source in self._loader.specs[name].sources for part in source.weight.parts):
                part.announce()
        return tensors

    def _decoder_modules(self) -> set[torch.nn.Module]:
        return set(self.model.base.get_decoder().modules()) if self.model.encoder_decoder else set()
