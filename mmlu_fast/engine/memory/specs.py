"""How each of a model's parameters is made from a checkpoint's tensors.

transformers renames keys and stacks experts as it loads, so the same conversions are applied here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.storage.quantised import Weight, stored_by_rows
from mmlu_fast.engine.storage.rearranged import Rearranged
from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError

# Tables that older checkpoints stored and models now compute, and the scales that a server quantises activations by.
_NO_WEIGHT = re.compile(
    r"(inv_freq|position_ids|(cos|sin)_cached|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state"
    r"|(\.|_proj_)(input|output|activation|kv|k|v|q|prob)_(scale|global_scale|scale_ub|zero_point)|\.[kv]_proj\.[kv]_bias)$"
)


class Source(NamedTuple):
    weight: Weight
    pattern: str | None = None  # its role in a conversion


@dataclass
class WeightSpec:
    """The stored weights that make one parameter, or several through one of transformers' converters."""

    name: str  # the first parameter that it makes
    dtype: torch.dtype
    converter: Any = None
    arrange: Callable[..., Tensor] | None = None  # makes it from its sources, if it is stored `Rearranged`
    sources: list[Source] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # what an adapter has made of its parameters' names

    @property
    def by_rows(self) -> bool:
        """Whether any one row of the parameter can be read by itself."""
        return self.converter is None and self.arrange is None and stored_by_rows(self.sources[0].weight)

    @property
    def nbytes(self) -> int:
        """As they are stored."""
        return sum(source.weight.nbytes for source in self.sources)

    def make(self, model: Any, read: Callable[[Weight, torch.dtype], Tensor]) -> dict[str, Tensor]:
        """The parameters by name. `read` gives a stored weight in a dtype."""
        if self.converter is None:
            values = [read(source.weight, self.dtype) for source in self.sources]
            return {self.renamed.get(self.name, self.name): self.arrange(*values) if self.arrange else values[0]}
        parts: Any = [(s.weight.name, s.pattern, partial(read, s.weight, self.dtype)) for s in self.sources]
        made = internals.convert(self.converter, self.name, model, parts)
        return {self.renamed.get(name, name): tensor for name, tensor in made.items()}

    def by_expert(self, count: int) -> list["WeightSpec"]:
        """A spec for each of `count` experts, as a stack of one. They are stored one by one, or already stacked."""
        roles: dict[str | None, list[Source]] = {}
        for source in self.sources:
            roles.setdefault(source.pattern, []).append(source)
        for pattern, sources in roles.items():
            if len(sources) != count:
                if len(sources) > 1 or sources[0].weight.shape[0] != count or not stored_by_rows(sources[0].weight):
                    raise ModelError(f"{_described(self)} is not stored in a way that lets one expert be read alone")
                roles[pattern] = [Source(sources[0].weight.rows(e, e + 1), pattern) for e in range(count)]
        return [replace(self, sources=list(sources)) for sources in zip(*roles.values(), strict=True)]

    def require_shape(self, model: Any, shape: torch.Size) -> None:
        if (made := _shapes(model, self)[self.name]) != shape:
            raise ModelError(f"{_described(self)} has shape {list(made)}, but the config calls for {list(shape)}")


def direct_specs(tensors: Mapping[str, Any]) -> dict[str, WeightSpec]:
    """Specs for tensors that already have their parameters' names and shapes."""
    return {
        name: WeightSpec(name=name, dtype=tensor.dtype, sources=[Source(tensor)]) for name, tensor in tensors.items()
    }


def checkpoint_specs(
    language_model: LanguageModel, weights: Mapping[str, Weight | Rearranged]
) -> dict[str, WeightSpec]:
    """The specs by parameter name. Every shape is checked from the headers, and that no tensor is left over."""
    model = language_model.base
    expected, stays_float32 = model.state_dict(), internals.kept_in_float32(model)
    found: dict[str, WeightSpec] = {}
    unused = {}
    for key, (name, converter, pattern) in internals.conversions(model, list(weights)).items():
        stored = weights[key]
        if name not in expected:
            if not internals.known_to_be_spare(model, key):
                unused[name] = None if isinstance(stored, Rearranged) else stored
            continue
        dtype = torch.float32 if stays_float32(name) else expected[name].dtype
        if isinstance(stored, Rearranged):
            sources = [Source(weight=weight, pattern=str(at)) for at, weight in enumerate(stored.weights)]
            found[name] = WeightSpec(name=name, dtype=dtype, arrange=stored.arrange, sources=sources)
            continue
        if isinstance(stored, FileTensor) and dtype.is_floating_point and not stored.dtype.is_floating_point:
            raise ModelError(f"{key} holds integers, and the config does not say how they were quantised")
        spec = found.setdefault(name, WeightSpec(name=name, dtype=dtype, converter=converter))
        if spec.sources and converter is None:
            raise ModelError(f"the checkpoint has both {spec.sources[0].weight.name} and {key} for {name}")
        spec.sources.append(Source(weight=stored, pattern=pattern))
    require_none_matters(language_model, unused)

    specs = {}
    made_alike: dict[Any, torch.Size] = {}  # a large mixture stacks the same shapes in every layer
    for spec in found.values():
        recipe = (id(spec.converter), *((source.pattern, source.weight.shape) for source in spec.sources))
        shapes = {spec.name: made_alike[recipe]} if recipe in made_alike else _shapes(model, spec)
        if list(shapes) == [spec.name]:
            made_alike[recipe] = shapes[spec.name]
        for name, shape in shapes.items():
            if name in expected and shape != expected[name].shape:
                raise ModelError(
                    f"{_described(spec)} has shape {list(shape)}, but the config calls for {list(expected[name].shape)}"
                )
            specs[name] = spec
    # A head in the checkpoint wins over a config that says that it is tied.
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        for name, twin in (pair, pair[::-1]):
            if name not in specs and twin in specs:
                specs[name] = replace(specs[twin], name=name)
    return specs


def require_none_matters(model: LanguageModel, unused: Mapping[str, Weight | None]) -> None:
    """Raise if a tensor that the model does not use is in a layer, or beside the weights of a module that runs.

    A branch that the model lacks altogether is harmless: a vision tower, a value head, multi-token prediction layers.
    """
    modules = dict(model.base.named_modules(remove_duplicate=False))
    stack = next((f"{name}." for name, module in modules.items() if module is model.layers), None)
    prediction_layers = getattr(model.text_config, "num_nextn_predict_layers", None)

    def matters(name: str) -> bool:
        if name.endswith(".bias") and (stored := unused[name]) and _is_zero(stored):
            return False  # GPTQ's tools store such a bias for a layer that has none
        if stack and (layer := re.match(rf"{re.escape(stack)}(\d+)\.", name)):
            return not prediction_layers or int(layer[1]) < len(model.layers or ())
        owner = modules.get(name.rpartition(".")[0])
        return owner is not None and next(owner.parameters(recurse=False), None) is not None

    if left := sorted(name for name in unused if not _NO_WEIGHT.search(name) and matters(name)):
        raise ModelError(
            f"the checkpoint has {left[0]}, which the model of its config would not use ({len(left)} such tensors in "
            "all), so the scores would be another model's. The config may not be the checkpoint's own, or may lack "
            "its quantization_config"
        )


def _is_zero(stored: Weight) -> bool:
    reader = Reader(torch.device("cpu"), chunk_bytes=2**16, dequantise_bytes=2**20)
    return not reader.read(stored, torch.float32).any()


def _shapes(model: Any, spec: WeightSpec) -> dict[str, torch.Size]:
    try:
        made = spec.make(model, lambda weight, _: torch.empty(weight.shape, device="meta"))
    except (RuntimeError, ValueError, IndexError) as error:
        shapes = [source.weight.shape for source in spec.sources]
        odd = min(spec.sources, key=lambda source: shapes.count(source.weight.shape)).weight
        raise ModelError(
            f"the tensors for {spec.name} do not fit together; {odd.name} has shape {list(odd.shape)} ({error})"
        ) from None
    return {name: tensor.shape for name, tensor in made.items()}


def _described(spec: WeightSpec) -> str:
    first = spec.sources[0].weight
    where = f" in {part.file.name}" if isinstance(part := first.parts[0], FileTensor) else ""
    is_alone = spec.converter is None and len(spec.sources) == 1
    return first.name + where if is_alone else f"{spec.name}, made from {first.name} and its like{where},"
