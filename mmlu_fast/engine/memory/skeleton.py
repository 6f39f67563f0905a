"""A model's structure with no weights, and putting weights into it by name."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmlu_fast.engine.memory.parts import needed_parameters
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.specs import WeightSpec
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import shares_kv
from mmlu_fast.errors import ModelError

Tensors = dict[str, Tensor]


class SkeletonLoader:
    """Gives a skeleton its buffers and blank parameters, and then makes and installs real ones as asked."""

    def __init__(self, model: LanguageModel, specs: Mapping[str, WeightSpec], reader: Reader) -> None:
        self._base, self.specs, self.reader = model.base, specs, reader
        self.needed = list(needed_parameters(model))
        require_specs(self.needed, specs)
        parameters = model.base.named_parameters(remove_duplicate=False)
        self.blanks = {
            name: blank(p.shape, specs[name].dtype if name in specs else p.dtype, model.device)
            for name, p in parameters
        }
        buffers = dict(model.base.named_buffers())
        self.install(self.blanks | {name: buffer.to(model.device) for name, buffer in buffers.items()})
        self.install(self.make([name for name in buffers if name in specs]))

    def make(
        self, names: Sequence[str], specs: Mapping[str, WeightSpec] | None = None, reader: Reader | None = None
    ) -> Tensors:
        specs, reader, made = specs or self.specs, reader or self.reader, Tensors()
        first_of: dict[int, str] = {}  # tied parameters have the same sources
        with reader.holding((source.weight for name in names for source in specs[name].sources), only_remote=True):
            for name in names:
                spec = specs[name]
                if (
                    name not in made
                    and not spec.converter
                    and (twin := first_of.setdefault(id(spec.sources), name)) != name
                ):
                    made[name] = made[twin]
                elif name not in made:
                    made = spec.make(self._base, reader.read) | made
        dense = {id(made[name]): made[name].contiguous() for name in names}
        return {name: dense[id(made[name])] for name in names}

    def install(self, tensors: Tensors) -> None:
        install(self._base, tensors)


def require_specs(names: Iterable[str], specs: Mapping[str, WeightSpec]) -> None:
    if missing := [name for name in names if name not in specs]:
        raise ModelError(f"the checkpoint has no tensor for {missing[0]} ({len(missing)} are missing in all)")


def stored_buffers(model: LanguageModel) -> list[str]:
    """The blocks' buffers that a checkpoint has to hold, such as a router's bias. Their defaults would go unnoticed."""
    in_blocks = {id(buffer) for block in model.blocks for buffer in block.buffers()}
    saved = model.base.state_dict(keep_vars=True)
    return [name for name, x in saved.items() if id(x) in in_blocks and not internals.may_be_missing(model.base, name)]


def keep_no_unread_kv(model: LanguageModel) -> None:
    """Gemma 4 hands on two blocks' keys and values even if no later block reads them. They would crowd a wave."""
    for module in () if shares_kv(model) else model.base.modules():
        if vars(module).get("store_full_length_kv"):
            vars(module)["store_full_length_kv"] = False


def install(model: nn.Module, tensors: Tensors) -> None:
    parameters: dict[int, nn.Parameter] = {}  # tied ones stay one
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf in module._parameters:
            module._parameters[leaf] = parameters.setdefault(id(tensor), nn.Parameter(tensor, requires_grad=False))
        else:
            module._buffers[leaf] = tensor


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It has the right shape and takes no memory, and any use of it gives NaN."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)
