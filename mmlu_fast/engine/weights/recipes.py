"""How each of a model's parameters is made from a checkpoint's tensors.

transformers renames keys and stacks experts as it loads, so its own conversions are applied here.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from mmlu_fast.engine.weights.reader import Reader
from mmlu_fast.engine.weights.stored import Stored
from mmlu_fast.errors import ModelError

_SCALE = "_scale_inv"  # beside an FP8 weight: what each of its blocks is multiplied by


@dataclass(frozen=True)
class Source:
    tensor: Stored
    pattern: str | None = None  # its role in a conversion
    scale: Stored | None = None
    block: tuple[int, int] = (1, 1)

    def load(self, reader: Reader, dtype: torch.dtype) -> Tensor:
        weight = reader.read(self.tensor, dtype)  # every FP8 value is exact in a wider float
        if self.scale is None:
            return weight
        scale = reader.read(self.scale, torch.float32)
        if scale.numel() == 1:
            return weight.mul_(scale.view(()))
        rows, columns = self.block
        step = max(1, 2**20 // (rows * weight.shape[-1]))  # blocks of rows, widened to float32 together
        for part, scales in zip(weight.split(rows * step, -2), scale.split(step, -2), strict=True):
            spread = scales.repeat_interleave(columns, -1)[..., : part.shape[-1]].repeat_interleave(rows, -2)
            part.mul_(spread[..., : part.shape[-2], :])
        return weight


@dataclass
class Recipe:
    name: str  # the first parameter that it makes
    dtype: torch.dtype
    converter: Any = None
    sources: list[Source] = field(default_factory=list)

    def make(self, model: Any, load: Callable[[Source], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: load(self.sources[0])}
        converter = copy.deepcopy(self.converter)
        for source in self.sources:
            converter.add_tensor(self.name, source.tensor.name, source.pattern, lambda source=source: load(source))
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def direct_recipes(tensors: Mapping[str, Stored]) -> dict[str, Recipe]:
    return {name: Recipe(name, tensor.dtype, sources=[Source(tensor)]) for name, tensor in tensors.items()}


def checkpoint_recipes(model: Any, tensors: Mapping[str, Stored], block: tuple[int, int] | None) -> dict[str, Recipe]:
    """By parameter name. Every shape is checked against the model's, from the headers alone."""
    expected = model.state_dict()
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    kept_wide = model._get_dtype_plan(model.dtype)

    found: dict[str, Recipe] = {}
    for key in sorted(tensors, key=dot_natural_key):
        if key.endswith(_SCALE):
            continue
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, expected)
        if name in expected:
            wide = any(re.search(glob.replace("*", ".*"), name) for glob in kept_wide)
            recipe = Recipe(name, torch.float32 if wide else expected[name].dtype, by_pattern.get(pattern))
            found.setdefault(name, recipe).sources.append(_source(tensors, key, pattern, block))

    recipes = {}
    for recipe in found.values():
        for name, shape in _shapes(model, recipe).items():
            if name in expected and shape != expected[name].shape:
                raise ModelError(
                    f"{_described(recipe)} has shape {list(shape)}, but the config calls for "
                    f"{list(expected[name].shape)}"
                )
            recipes[name] = recipe
    # A checkpoint's own head wins over a config that says that it is tied.
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        for name, twin in (pair, pair[::-1]):
            if name not in recipes and twin in recipes:
                recipes[name] = Recipe(name, recipes[twin].dtype, recipes[twin].converter, recipes[twin].sources)
    return recipes


def _source(tensors: Mapping[str, Stored], key: str, pattern: str | None, block: tuple[int, int] | None) -> Source:
    tensor, scale = tensors[key], tensors.get(key + _SCALE)
    if not (tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1):
        return Source(tensor, pattern)
    if scale is None:
        raise ModelError(f"{key} is in FP8, but the checkpoint has no {key + _SCALE}")
    if scale.nbytes == scale.dtype.itemsize:
        return Source(tensor, pattern, scale)
    rows, columns = block or (128, 128)
    blocks = (*tensor.shape[:-2], -(-tensor.shape[-2] // rows), -(-tensor.shape[-1] // columns))
    if scale.shape != blocks:
        raise ModelError(f"{scale.name} has shape {list(scale.shape)}, but {rows}×{columns} blocks need {list(blocks)}")
    return Source(tensor, pattern, scale, (rows, columns))


def _shapes(model: Any, recipe: Recipe) -> dict[str, torch.Size]:
    try:
        made = recipe.make(model, lambda source: torch.empty(source.tensor.shape, device="meta"))
    except (RuntimeError, ValueError) as error:
        shapes = [source.tensor.shape for source in recipe.sources]
        odd = min(recipe.sources, key=lambda source: shapes.count(source.tensor.shape)).tensor
        raise ModelError(
            f"the tensors for {recipe.name} do not fit together; {odd.name} has shape {list(odd.shape)} ({error})"
        ) from None
    return {name: tensor.shape for name, tensor in made.items()}


def _described(recipe: Recipe) -> str:
    first = recipe.sources[0].tensor
    where = f" in {first.path.name}" if hasattr(first, "path") else ""
    return (
        first.name + where
        if recipe.converter is None
        else f"{recipe.name}, made from {first.name} and its like{where},"
    )
