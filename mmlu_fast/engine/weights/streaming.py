"""A model's structure with no weights, into which one layer at a time is loaded."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from mmlu_fast.engine.attention import MaskRule
from mmlu_fast.engine.layers import Inputs
from mmlu_fast.engine.memory import MemoryPlan
from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.packs import Pack
from mmlu_fast.engine.sizes import return_freed_memory
from mmlu_fast.engine.transfer import HostShelf, Shelf, mark, new_stream, streams_of
from mmlu_fast.engine.weights.reader import Reader
from mmlu_fast.engine.weights.recipes import Recipe
from mmlu_fast.engine.weights.stored import Stored
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload

Tensors = dict[str, Tensor]


def refusal(reason: str) -> ModelError:
    return ModelError(
        f"this model does not fit in the memory allowed and cannot be streamed: {reason}. Allow more with "
        "max_memory, or load it yourself with a device_map and pass the loaded model"
    )


class StreamedWeights:
    """Takes over `model`, a skeleton of our own whose parameters are on the meta device."""

    def __init__(self, model: LanguageModel, recipes: Mapping[str, Recipe], plan: MemoryPlan) -> None:
        assert model.layers is not None
        self.plan, self._base, self._device, self._recipes = plan, model.base, model.device, recipes
        self._reader, self._stream = Reader(model.device, plan.chunk_bytes), new_stream(model.device)
        names = {module: name for name, module in model.base.named_modules()}
        self._head = f"{names[model.base.get_output_embeddings()]}."
        embedding = f"{names[model.embedding]}.weight"

        stack = f"{names[model.layers]}."
        # Other parts, such as a vision tower, are never run.
        unused = tuple(
            f"{n}." for m, n in names.items() if isinstance(m, PreTrainedModel) and n and not stack.startswith(f"{n}.")
        )
        parameters = dict(model.base.named_parameters(remove_duplicate=False))
        needed = [name for name in parameters if not name.startswith(unused)]
        if missing := [name for name in needed if name not in recipes]:
            raise ModelError(f"the checkpoint has no tensor for {missing[0]} ({len(missing)} are missing in all)")
        self._blanks = {
            name: _blank(parameter, recipes.get(name), self._device) for name, parameter in parameters.items()
        }
        self._install(self._blanks)
        self._by_layer = [[n for n in needed if n.startswith(f"{stack}{i}.")] for i in range(len(model.layers))]
        small = [name for name in needed if not name.startswith((stack, self._head)) and name != embedding]
        buffers = dict(model.base.named_buffers())
        self._install({name: buffer.to(self._device) for name, buffer in buffers.items()})
        self._install(self._make([*small, *(name for name in buffers if name in recipes)]))

        self._head_weight, self._head_bias = self._plain(f"{self._head}weight"), None
        if f"{self._head}bias" in parameters:
            self._head_bias = self._make([f"{self._head}bias"])[f"{self._head}bias"]
        self._embedding, self._embedding_weight = embedding, self._plain(embedding)
        self._embedded: tuple[Tensor, Tensor] | None = None  # some token ids, ascending, and their rows
        model.embedding.padding_idx = None
        model.embedding.forward = partial(self._embed, model.embedding.forward)

    @contextmanager
    def embedding_of(self, tokens: np.ndarray) -> Iterator[None]:
        """While this lasts, the model can embed these tokens."""
        rows = np.unique(tokens).astype(np.int64)
        weight = self._reader.gather(self._embedding_weight, self._dtype_of(self._embedding), rows)
        self._embedded = upload(rows, self._device), weight
        try:
            yield
        finally:
            self._embedded = None

    def embedded(self, packs: Iterable[Pack]) -> Generator[Pack, None, None]:
        """Each pack while it can be embedded. Rows are read for as many packs at once as fit in a layer's place."""
        stored = self._embedding_weight
        most = self.plan.layer_bytes // (
            stored.shape[1] * (stored.dtype.itemsize + self._dtype_of(self._embedding).itemsize)
        )
        groups: list[list[Pack]] = []
        seen = np.zeros(stored.shape[0], bool)
        for pack in packs:
            seen[pack.tokens] = True
            if not groups or np.count_nonzero(seen) > most:
                groups.append([])
                seen[:] = False
                seen[pack.tokens] = True
            groups[-1].append(pack)
        for group in groups:
            with self.embedding_of(np.concatenate([pack.tokens for pack in group])):
                yield from group

    def shelf(self) -> Shelf:
        return Shelf() if self._device.type == "cpu" else HostShelf(self._device)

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
        """Each layer's index, while its weights are in place."""
        loads = [partial(self._load_layer, index) for index in range(len(self._by_layer))]
        with closing(self._in_turn(loads)) as loaded:
            for index, tensors in enumerate(loaded):
                try:
                    self._install(tensors)
                    yield index
                finally:
                    self._install({name: self._blanks[name] for name in self._by_layer[index]})

    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        rows, renumbered = np.unique(ids.clip(min=0), return_inverse=True)
        weight = self._reader.gather(self._head_weight, self._dtype_of(f"{self._head}weight"), rows)
        bias = None if self._head_bias is None else self._head_bias[upload(rows, self._device)]
        return weight, bias, np.where(ids < 0, -1, renumbered.reshape(ids.shape))

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        stored, dtype = self._head_weight, self._dtype_of(f"{self._head}weight")
        step = max(1, self.plan.layer_bytes // (stored.shape[1] * dtype.itemsize))
        ranges = [range(first, min(first + step, stored.shape[0])) for first in range(0, stored.shape[0], step)]
        loads = [partial(lambda rows: {"": self._reader.read(stored, dtype, rows)}, rows) for rows in ranges]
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
        tensors = self._make(self._by_layer[index])
        for name in self._by_layer[(index + 1) % len(self._by_layer)]:
            for source in self._recipes[name].sources:
                source.tensor.announce()
        return tensors

    def _make(self, names: Sequence[str]) -> Tensors:
        made: Tensors = {}
        for name in names:
            if name not in made:
                recipe = self._recipes[name]
                made |= recipe.make(
                    self._base, partial(lambda dtype, source: source.load(self._reader, dtype), recipe.dtype)
                )
        return {name: made[name].contiguous() for name in names}

    def _install(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = self._base.get_submodule(path)
            if leaf in module._parameters:
                module._parameters[leaf] = nn.Parameter(tensor, requires_grad=False)
            else:
                module._buffers[leaf] = tensor

    def _dtype_of(self, name: str) -> torch.dtype:
        return self._recipes[name].dtype

    def _plain(self, name: str) -> Stored:
        recipe = self._recipes.get(name)
        if recipe is None or recipe.converter is not None or recipe.sources[0].scale is not None:
            raise refusal(f"{name} is not stored as plain rows")
        return recipe.sources[0].tensor

    def _embed(self, own_forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """Outside `embedding_of` there is one row of NaN: what follows the layers has no use for embeddings."""
        rows, weight = self._embedded or (tokens.new_zeros(1), self._blanks[self._embedding][:1].contiguous())
        try:
            self._install({self._embedding: weight})
            return own_forward(torch.searchsorted(rows, tokens.contiguous()).clamp_(max=len(rows) - 1))
        finally:
            self._install({self._embedding: self._blanks[self._embedding]})


def _blank(parameter: Tensor, recipe: Recipe | None, device: torch.device) -> Tensor:
    """It has the right shape and takes no memory, and any use of it gives NaN."""
    dtype = recipe.dtype if recipe else parameter.dtype
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(
        parameter.shape
    )
