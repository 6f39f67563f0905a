"""A model's structure with no weights, into which one sublayer at a time is loaded."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.activations import ActivationStore, HostOffload
from mmlu_fast.engine.memory.experts import ExpertSupply, StreamedExperts
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.read_ahead import ReadAhead
from mmlu_fast.engine.memory.reader import Kept, Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader, Tensors, keep_no_unread_kv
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


def streamed_parts(model: LanguageModel, specs: Mapping[str, WeightSpec], *, split: bool = True) -> StreamedParts:
    return StreamedParts(model, lambda name: name in specs and specs[name].by_rows, split=split)


class StreamedWeights(Weights):
    """Takes over `model`, a skeleton that we built. If the plan keeps the quantised weights, they are in `kept`."""

    streamed = True

    def __init__(
        self, model: LanguageModel, specs: Mapping[str, WeightSpec], plan: MemoryPlan, *, kept: Kept | None = None
    ) -> None:
        super().__init__(model, plan)
        self._device = model.device
        keep_no_unread_kv(model)
        self._parts = parts = streamed_parts(model, specs, split=plan.splits_blocks)
        self.splits = parts.splits
        new_reader = partial(Reader, model.device, plan.copy_bytes, plan.dequantise_bytes)
        self._loader = loader = SkeletonLoader(model, specs, new_reader(kept))
        self._loads = ReadAhead(model.device, plan.reads_ahead)
        loader.install(loader.make(parts.rest, reader=new_reader()))
        model.place_prompt_encoder()

        self._tables = [
            StreamedTable(module, name, loader, on_demand=module in self._decoder_modules())
            for name, module in parts.tables.items()
        ]
        if parts.head:
            self.head, self._head = self, specs[parts.head]
            self._head_bias = model.base.get_output_embeddings().bias
        self._experts_by_block: list[list[StreamedExperts]] = [[] for _ in parts.experts]
        if any(parts.experts):
            loads = ReadAhead(model.device, plan.experts_ahead)
            supply = ExpertSupply(model=model, loader=loader, reader=new_reader(kept), loads=loads, plan=plan)
            self._experts_by_block = [
                [StreamedExperts(module, names, supply) for module, names in block.items()] for block in parts.experts
            ]

    def experts_of(self, step: Step) -> Sequence[StreamedExperts]:
        return self._experts_by_block[step.block] if self._parts.experts_of(step) else ()

    @contextmanager
    def embedding_of(self, tokens: np.ndarray) -> Iterator[None]:
        with ExitStack() as stack:
            for table in self._tables:
                stack.enter_context(table.rows_of(tokens))
            yield

    def embedded(self, microbatches: Iterable[Embeds]) -> Generator[Embeds, None, None]:
        """Rows are read for as many microbatches at once as fit in a step's place."""
        most = self.plan.step_bytes // max(1, sum(table.row_bytes for table in self._tables))
        groups: list[list[Embeds]] = []
        seen = np.zeros(len(self.model.embedding.weight), bool)
        for microbatch in microbatches:
            seen[microbatch.tokens] = True
            if not groups or np.count_nonzero(seen) > most:
                groups.append([])
                seen[:] = False
                seen[microbatch.tokens] = True
            groups[-1].append(microbatch)
        for group in groups:
            with self.embedding_of(np.concatenate([microbatch.tokens for microbatch in group])):
                yield from group

    def activation_store(self) -> ActivationStore:
        return ActivationStore() if self._device.type == "cpu" else HostOffload(self._device, self.model.base)

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        steps = self.splits.steps
        with_next = list(zip(steps, [*steps[1:], steps[0]], strict=True))[first:]
        loads = [partial(self._load_step, step, next_step=next_step) for step, next_step in with_next]
        keep_on_host, block = several_chunks and self.plan.keeps_experts, None
        with closing(self._loads.in_turn(loads)) as loaded, ExitStack() as block_turn:
            for step, tensors in zip(steps[first:], loaded, strict=True):
                if step.block != block:  # its experts are read while its token mixer runs
                    block = step.block
                    block_turn.close()
                    for experts in self._experts_by_block[block]:
                        experts.read_ahead(block_turn, keep_on_host=keep_on_host)
                with ExitStack() as turn:
                    turn.callback(self._loader.install, {name: self._loader.blanks[name] for name in tensors})
                    self._loader.install(tensors)
                    for experts in self.experts_of(step):
                        experts.begin_turn(turn)
                    yield step

    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        rows, renumbered = np.unique(ids.clip(min=0), return_inverse=True)
        weight = self._loader.reader.gather(self._head.sources[0].weight, self._head.dtype, rows)
        bias = None if self._head_bias is None else self._head_bias[upload(rows, self._device)]
        return weight, bias, np.where(ids < 0, -1, renumbered.reshape(ids.shape))

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        vocabulary, hidden_size = self._head.sources[0].weight.shape
        step = max(1, self.plan.step_bytes // (hidden_size * self._head.dtype.itemsize))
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

    def _load_step(self, step: Step, *, next_step: Step) -> Tensors:
        return_freed_memory()
        if self.experts_of(step) and not self.plan.reads_ahead:
            # Weights that took part of a large cached block would keep the rest of it from the expert chunk.
            torch.cuda.empty_cache()
        tensors = self._loader.make(self._parts.names_of(step))
        for name in self._parts.names_of(next_step):  # the file cache can read these meanwhile
            for part in (part for source in self._loader.specs[name].sources for part in source.weight.parts):
                part.announce()
        return tensors

    def _decoder_modules(self) -> set[torch.nn.Module]:
        return set(self.model.base.get_decoder().modules()) if self.model.encoder_decoder else set()
