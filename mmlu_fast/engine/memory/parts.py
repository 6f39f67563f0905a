"""Which of a model's parameters are streamed, and in what pieces."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mmlu_fast.engine.layers.split import Step, split_blocks, whole_blocks
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel

_TOKEN_TABLES = ("embed_tokens", "embed_tokens_per_layer")


def needed_parameters(model: LanguageModel) -> dict[str, nn.Parameter]:
    """Other parts, such as a vision tower, are never run."""
    unused = tuple(
        f"{name}."
        for name, part in model.base.named_modules()
        if name and isinstance(part, PreTrainedModel) and all(m is not model.layers for m in part.modules())
    )
    named = model.base.named_parameters(remove_duplicate=False)
    return {name: p for name, p in named if model.encoder_decoder or not name.startswith(unused)}


class StreamedParts:
    """Parameters by name. `by_rows` says whether one's rows can be read singly; `split`, whether to split blocks."""

    def __init__(
        self, model: LanguageModel, by_rows: Callable[[str], bool] = lambda _: True, *, split: bool = True
    ) -> None:
        self.splits = split_blocks(model) if split else whole_blocks(model)
        self.parameters = parameters = needed_parameters(model)
        names = {module: name for name, module in model.base.named_modules()}
        head = model.base.get_output_embeddings()

        def rows_of(module: nn.Module) -> bool:
            return f"{names[module]}.weight" in parameters and by_rows(f"{names[module]}.weight")

        self.tables = {  # of which only the rows in use are read
            f"{name}.weight": module
            for module, name in names.items()
            if isinstance(module, nn.Embedding) and (module is model.embedding or name.endswith(_TOKEN_TABLES))
            if rows_of(module)
        }
        self.head = f"{names[head]}.weight" if type(head) is nn.Linear and rows_of(head) else None  # read in slices
        # By layer: each mixture's stacked parameters, which pass through a few experts at a time, and all the others.
        self.experts = [
            {module: [f"{names[module]}.{leaf}" for leaf in module._parameters] for module in _mixtures(block)}
            for block in model.blocks
        ]
        stacked = {name for layer in self.experts for own in layer.values() for name in own}
        self.layers = [
            [name for name in parameters if name.startswith(f"{names[block]}.") and name not in stacked]
            for block in model.blocks
        ]
        streamed = {self.head, *self.tables, *stacked, *(name for layer in self.layers for name in layer)}
        self.rest = [name for name in parameters if name not in streamed]
        self._block_names = [names[block] for block in model.blocks]

    def names_of(self, step: Step) -> list[str]:
        """Those that are loaded for a step, without the experts that pass through it."""
        if step.part is None:
            return self.layers[step.block]
        children = self.splits.blocks[step.block].children[step.part].names
        prefixes = tuple(f"{self._block_names[step.block]}.{child}." for child in children)
        return [name for name in self.layers[step.block] if name.startswith(prefixes)]

    def all_names_of(self, block: int) -> list[str]:
        return [*self.layers[block], *(name for names in self.experts[block].values() for name in names)]

    def experts_of(self, step: Step) -> dict[Any, list[str]]:
        return {} if step.part == "mixer" else self.experts[step.block]


def _mixtures(block: nn.Module) -> list[Any]:
    """An adapter on the experts needs them all in place, and so does a hook."""
    found = []
    for parent in block.modules():
        for module in parent.children():
            llama4 = internals.is_llama4_mixture(parent) and module is parent.experts
            if (llama4 or internals.sums_its_experts(module)) and not hasattr(parent, "base_layer"):
                own, count = list(module._parameters.values()), module.num_experts
                stacked = len(own) == len(list(module.parameters())) and all(p.shape[:1] == (count,) for p in own)  # type: ignore[union-attr]
                touched = [parent, module] if llama4 else [module]
                hooks = [hook for m in touched for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
                if (
                    stacked
                    and all(map(internals.only_records_outputs, hooks))
                    and not any("forward" in vars(m) for m in touched)
                ):
                    found.append(module)
    return found
