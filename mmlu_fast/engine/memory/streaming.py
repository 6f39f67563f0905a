"""A model's structure with no weights, into which one layer at a time is loaded."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.attention import MaskRule
from mmlu_fast.engine.layers.stack import Inputs
from mmlu_fast.engine.memory.activations import ActivationStore, HostOffload
from mmlu_fast.engine.memory.loading import SkeletonLoader, Tensors
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.specs import WeightSpec
from mmlu_fast.engine.memory.weights import Embeds, Weights
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.stored import Stored
from mmlu_fast.engine.runtime.sizes import return_freed_memory
from mmlu_fast.engine.runtime.transfers import mark, new_stream, streams_of
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload


def refusal(reason: str) -> ModelError:
    return ModelError(
        f"this model does not fit in the memory allowed and cannot be streamed: {reason}. Allow more with "
        "max_memory, or load it yourself with a device_map and pass the loaded model"
    )


class StreamedWeights(Weights):
    """Takes over `model`, a skeleton of our own whose parameters are on the meta device."""

    streamed = True

    def __init__(self, model: LanguageModel, specs: Mapping[str, WeightSpec], plan: MemoryPlan) -> None:
        assert model.layers is not None
        self.model, self.plan, self._device, self._specs = model, plan, model.device, specs
        self.swapped_layers, self.head = list(model.layers), self
        self._loader = loader = SkeletonLoader(model, specs, plan.chunk_bytes)
        self._stream = new_stream(model.device)
        names = {module: name for name, module in model.base.named_modules()}
        self._head = f"{names[model.base.get_output_embeddings()]}."
        embedding, stack = f"{names[model.embedding]}.weight", f"{names[model.layers]}."
        self._by_layer = [[n for n in loader.needed if n.startswith(f"{stack}{i}.")] for i in range(len(model.layers))]
        loader.install(
            loader.make([n for n in loader.needed if not n.startswith((stack, self._head)) and n != embedding])
        )

        self._head_weight, self._head_bias = self._plain(f"{self._head}weight"), None
        if f"{self._head}bias" in loader.needed:
            self._head_bias = self._loader.make([f"{self._head}bias"])[f"{self._head}bias"]
        self._embedding, self._embedding_weight = embedding, self._plain(embedding)
        self._embedded: tuple[Tensor, Tensor] | None = None  # some token ids, ascending, and their rows
        model.embedding.padding_idx = None
        model.embedding.forward = partial(self._embed, model.embedding.forward)

    @contextmanager
    def embedding_of(self, tokens: np.ndarray) -> Iterator[None]:
        rows = np.unique(tokens).astype(np.int64)
        weight = self._loader.reader.gather(self._embedding_weight, self._dtype_of(self._embedding), rows)
        self._embedded = upload(rows, self._device), weight
        try:
            yield
        finally:
            self._embedded = None

    def embedded(self, units: Iterable[Embeds]) -> Generator[Embeds, None, None]:
        """Rows are read for as many units at once as fit in a layer's place."""
        stored = self._embedding_weight
        most = self.plan.layer_bytes // (
            stored.shape[1] * (stored.dtype.itemsize + self._dtype_of(self._embedding).itemsize)
        )
        groups: list[list[Embeds]] = []
        seen = np.zeros(stored.shape[0], bool)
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
        return ActivationStore() if self._device.type == "cpu" else HostOffload(self._device)

    def require_light(self, inputs: Inputs) -> None:
        """What layers are given stays on the device for a whole wave, so it has to be small."""
        leaves = tree_leaves([tuple(call) for call in inputs.calls])
        shared = any(
            value == {} for call in inputs.calls for value in call.kwargs.values() if isinstance(value, Mapping)
        )
        if shared or not all(
            leaf is None or isinstance(leaf, Tensor | MaskRule | int | float | str) for leaf in leaves
        ):
            raise refusal("its layers hand keys and values to one another")
        storages = {leaf.data_ptr(): leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)}
        if sum(storages.values()) > self.plan.argument_bytes * inputs.states.shape[-2]:
            raise refusal("each of its layers has embeddings of its own")

    def layers(self) -> Generator[int, None, None]:
        loads = [partial(self._load_layer, index) for index in range(len(self._by_layer))]
        with closing(self._in_turn(loads)) as loaded:
            for index, tensors in enumerate(loaded):
                try:
                    self._loader.install(tensors)
                    yield index
                finally:
                    self._loader.install({name: self._loader.blanks[name] for name in self._by_layer[index]})

    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        rows, renumbered = np.unique(ids.clip(min=0), return_inverse=True)
        weight = self._loader.reader.gather(self._head_weight, self._dtype_of(f"{self._head}weight"), rows)
        bias = None if self._head_bias is None else self._head_bias[upload(rows, self._device)]
        return weight, bias, np.where(ids < 0, -1, renumbered.reshape(ids.shape))

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        stored, dtype = self._head_weight, self._dtype_of(f"{self._head}weight")
        step = max(1, self.plan.layer_bytes // (stored.shape[1] * dtype.itemsize))
        ranges = [range(first, min(first + step, stored.shape[0])) for first in range(0, stored.shape[0], step)]
        loads = [partial(lambda rows: {"": self._loader.reader.read(stored, dtype, rows)}, rows) for rows in ranges]
        with closing(self._in_turn(loads)) as loaded:
            for tensors, rows in zip(loaded, ranges, strict=True):
                yield (
                    rows.start,
                    tensors[""],
                    None if self._head_bias is None else self._head_bias[rows.start : rows.stop],
                )

    def _in_turn(self, loads: Sequence[Callable[[], Tensors]]) -> Generator[Tensors, None, None]:
        """Each load's tensors, which are dropped when the next are asked for. Loads run one ahead if they fit."""
        streams = streams_of(self._device)

        def aside(load: Callable[[], Tensors]) -> Tensors:
            with streams.stream(self._stream):
                tensors = load()
                mark(self._device).synchronize()
            return tensors

        with ThreadPoolExecutor(1, "mmlu_fast-reader") as reader:
            coming = None
            for i, load in enumerate(loads):
                tensors = coming.result() if coming else aside(load)
                coming = reader.submit(aside, loads[i + 1]) if self.plan.reads_ahead and i + 1 < len(loads) else None
                try:
                    yield tensors
                finally:
                    # Their memory returns to the side stream, which must not overwrite it while it is in use.
                    mark(self._device).synchronize()
                    tensors.clear()
                    return_freed_memory()

    def _load_layer(self, index: int) -> Tensors:
        tensors = self._loader.make(self._by_layer[index])
        for name in self._by_layer[(index + 1) % len(self._by_layer)]:
            for source in self._specs[name].sources:
                source.tensor.announce()
        return tensors

    def _dtype_of(self, name: str) -> torch.dtype:
        return self._specs[name].dtype

    def _plain(self, name: str) -> Stored:
        spec = self._specs.get(name)
        if spec is None or spec.converter is not None or spec.sources[0].scale is not None:
            raise refusal(f"{name} is not stored as plain rows")
        return spec.sources[0].tensor

    def _embed(self, own_forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """Outside `embedding_of` there is one row of NaN: what follows the layers has no use for embeddings."""
        rows, weight = self._embedded or (tokens.new_zeros(1), self._loader.blanks[self._embedding][:1].contiguous())
        try:
            self._loader.install({self._embedding: weight})
            return own_forward(torch.searchsorted(rows, tokens.contiguous()).clamp_(max=len(rows) - 1))
        finally:
            self._loader.install({self._embedding: self._loader.blanks[self._embedding]})
