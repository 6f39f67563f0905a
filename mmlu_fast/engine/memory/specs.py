"""How each of a model's parameters is made from a checkpoint's tensors.

transformers renames keys and stacks experts as it loads, so its own conversions are applied here.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.stored import FileTensor, Stored
from mmlu_fast.errors import ModelError

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Tables that older checkpoints stored and models now compute, and the scales that a server narrows activations by.
_NO_WEIGHT = re.compile(
    r"(inv_freq|position_ids|(cos|sin)_cached|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state"
    r"|\.(input|output|activation|kv|k|v|q|prob)_scale)$"
)


@dataclass(frozen=True)
class WeightPart:
    tensor: Stored
    pattern: str | None = None  # its role in a conversion
    scale: Stored | None = None  # what an FP8 weight is multiplied by
    block: tuple[int, int] | None = None

    def load(self, reader: Reader, dtype: torch.dtype) -> Tensor:
        weight = reader.read(self.tensor, dtype)  # every FP8 value is exact in a wider float
        if self.scale is None:
            return weight
        scale = reader.read(self.scale, torch.float32)
        if self.block is None:  # one for the tensor, or for each row
            return weight.mul_(scale.view(-1, 1))
        rows, columns = self.block
        step = max(1, 2**20 // (rows * weight.shape[-1]))  # blocks of rows, widened to float32 together
        for part, scales in zip(weight.split(rows * step, -2), scale.split(step, -2), strict=True):
            spread = scales.repeat_interleave(columns, -1)[..., : part.shape[-1]].repeat_interleave(rows, -2)
            part.mul_(spread[..., : part.shape[-2], :])
        return weight


@dataclass
class WeightSpec:
    name: str  # the first parameter that it makes
    dtype: torch.dtype
    converter: Any = None
    sources: list[WeightPart] = field(default_factory=list)

    def make(self, model: Any, load: Callable[[WeightPart], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: load(self.sources[0])}
        parts: Any = [(source.tensor.name, source.pattern, partial(load, source)) for source in self.sources]
        return internals.convert(self.converter, self.name, model, parts)


def direct_specs(tensors: Mapping[str, Stored]) -> dict[str, WeightSpec]:
    return {name: WeightSpec(name, tensor.dtype, sources=[WeightPart(tensor)]) for name, tensor in tensors.items()}


def checkpoint_specs(
    language_model: LanguageModel, tensors: Mapping[str, FileTensor], quantisation: Mapping[str, Any]
) -> dict[str, WeightSpec]:
    """By parameter name. From the headers alone, every shape is checked, and that no tensor is left over."""
    model = language_model.base
    expected, is_wide = model.state_dict(), internals.kept_in_float32(model)
    scales = {key: scale_of(tensors, key) for key, tensor in tensors.items() if tensor.dtype in FP8}
    weights = tensors.keys() - {scale.name for scale in scales.values() if scale}
    found: dict[str, WeightSpec] = {}
    unused = {}
    for key, (name, converter, pattern) in internals.conversions(model, list(weights)).items():
        if name in expected:
            spec = WeightSpec(name, torch.float32 if is_wide(name) else expected[name].dtype, converter)
            part = _scaled(tensors[key], scales[key], quantisation) if key in scales else WeightPart(tensors[key])
            found.setdefault(name, spec).sources.append(replace(part, pattern=pattern))
        elif not internals.known_to_be_spare(model, key):
            unused[name] = tensors[key]
    require_none_matters(language_model, unused)

    specs = {}
    for spec in found.values():
        for name, shape in _shapes(model, spec).items():
            if name in expected and shape != expected[name].shape:
                raise ModelError(
                    f"{_described(spec)} has shape {list(shape)}, but the config calls for {list(expected[name].shape)}"
                )
            specs[name] = spec
    # A checkpoint's own head wins over a config that says that it is tied.
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        for name, twin in (pair, pair[::-1]):
            if name not in specs and twin in specs:
                specs[name] = WeightSpec(name, specs[twin].dtype, specs[twin].converter, specs[twin].sources)
    return specs


def scale_of(tensors: Mapping[str, FileTensor], key: str) -> FileTensor | None:
    names = (f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale")
    return next((tensors[name] for name in names if name in tensors), None)


def require_none_matters(model: LanguageModel, unused: Mapping[str, FileTensor | None]) -> None:
    """A tensor that nothing takes matters if it is in a layer, or beside the weights of a module that runs.

    A branch that the model lacks altogether does not: a vision tower, a value head, layers that predict further ahead.
    """
    modules = dict(model.base.named_modules(remove_duplicate=False))
    stack = next((f"{name}." for name, module in modules.items() if module is model.layers), None)
    ahead = getattr(model.text_config, "num_nextn_predict_layers", None)

    def matters(name: str) -> bool:
        if name.endswith(".bias") and (stored := unused[name]) and _is_zero(stored):
            return False  # GPTQ's tools store such a bias for a layer that has none
        if stack and (layer := re.match(rf"{re.escape(stack)}(\d+)\.", name)):
            return not ahead or int(layer[1]) < len(model.layers or ())
        owner = modules.get(name.rpartition(".")[0])
        return owner is not None and next(owner.parameters(recurse=False), None) is not None

    if left := sorted(name for name in unused if not _NO_WEIGHT.search(name) and matters(name)):
        raise ModelError(
            f"the checkpoint has {left[0]}, which the model of its config would not use ({len(left)} such tensors in "
            "all), so the scores would be another model's. The config may not be the checkpoint's own, or may lack "
            "its quantization_config"
        )


def _is_zero(stored: FileTensor) -> bool:
    return not Reader(torch.device("cpu"), 8).read(stored, stored.dtype).any()


def _scaled(tensor: FileTensor, scale: FileTensor | None, quantisation: Mapping[str, Any]) -> WeightPart:
    if scale is None:
        raise ModelError(f"{tensor.name} is in FP8, but the checkpoint has no {tensor.name}_scale_inv or _scale")
    if not scale.dtype.is_floating_point:
        if scale.dtype != torch.uint8 or quantisation.get("scale_fmt") != "ue8m0":
            raise ModelError(f'{scale.name} holds integers, and the config does not call them exponents ("ue8m0")')
        scale = replace(scale, dtype=torch.float8_e8m0fnu)
    rows, columns = quantisation.get("weight_block_size") or (128, 128)
    blocks = (*tensor.shape[:-2], -(-tensor.shape[-2] // rows), -(-tensor.shape[-1] // columns))
    if math.prod(scale.shape) == 1 or (
        len(tensor.shape) == 2 and scale.shape in (tensor.shape[:1], (tensor.shape[0], 1))
    ):
        return WeightPart(tensor, scale=scale)
    if scale.shape != blocks:
        raise ModelError(f"{scale.name} has shape {list(scale.shape)}, but {rows}×{columns} blocks need {list(blocks)}")
    return WeightPart(tensor, scale=scale, block=(rows, columns))


def _shapes(model: Any, spec: WeightSpec) -> dict[str, torch.Size]:
    try:
        made = spec.make(model, lambda source: torch.empty(source.tensor.shape, device="meta"))
    except (RuntimeError, ValueError) as error:
        shapes = [source.tensor.shape for source in spec.sources]
        odd = min(spec.sources, key=lambda source: shapes.count(source.tensor.shape)).tensor
        raise ModelError(
            f"the tensors for {spec.name} do not fit together; {odd.name} has shape {list(odd.shape)} ({error})"
        ) from None
    return {name: tensor.shape for name, tensor in made.items()}


def _described(spec: WeightSpec) -> str:
    first = spec.sources[0].tensor
    where = f" in {first.path.name}" if hasattr(first, "path") else ""
    return first.name + where if spec.converter is None else f"{spec.name}, made from {first.name} and its like{where},"
