"""Where a model runs, and whether its weights are loaded whole or streamed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from mmlu_fast.engine.devices import best_device, parse_device, parse_dtype, usual_dtype
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.head import is_plain
from mmlu_fast.engine.memory import (
    Budget,
    Footprint,
    MemoryPlan,
    TooSmall,
    allowance,
    plan_resident,
    plan_streamed,
)
from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.paths import PATHS, why_no_tree, why_unshared
from mmlu_fast.engine.quantisation import batch_dependence
from mmlu_fast.engine.sizes import format_size, parse_size
from mmlu_fast.engine.weights.recipes import checkpoint_recipes, direct_recipes
from mmlu_fast.engine.weights.stored import HostTensor
from mmlu_fast.engine.weights.streaming import StreamedWeights, refusal
from mmlu_fast.errors import BudgetError, UsageError, check_count


@dataclass(frozen=True)
class EngineOptions:
    device: str | int | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    max_memory: int | str | None = None
    max_host_memory: int | str | None = None
    path: str = "auto"
    pack_tokens: int | None = None


class Placement:
    """Kept between runs, it loads a model given by name only once."""

    def __init__(self, handle: ModelHandle, options: EngineOptions) -> None:
        self.handle, self._resident = handle, handle.loaded
        if options.path not in ("auto", *PATHS):
            raise UsageError(f"path must be auto, {', '.join(PATHS)}, not {options.path!r}")
        self.fastest = PATHS[0] if options.path == "auto" else options.path
        check_count("pack_tokens", options.pack_tokens)
        max_memory = parse_size(options.max_memory, "max_memory")
        device, dtype = parse_device(options.device), parse_dtype(options.dtype)
        if loaded := handle.loaded:
            if dtype not in (None, loaded.dtype):
                raise UsageError(
                    f"a loaded model runs as it is, in {loaded.dtype}; convert it yourself, or leave dtype out"
                )
            if loaded.device.type == "cpu" and max_memory and torch.cuda.is_available():
                device = device or best_device()
            device, dtype = device or loaded.device, loaded.dtype
            if loaded.device.type != "cpu" and device.type != loaded.device.type:
                raise UsageError(
                    f"a loaded model runs where it is, on {loaded.device}; move it yourself, or leave device out"
                )
            device = device if loaded.device.type == "cpu" else loaded.device
        self.device = device or best_device()
        self.dtype = dtype or usual_dtype(handle.config, self.device)
        self._budget = Budget(
            self.device,
            max_memory,
            parse_size(options.max_host_memory, "max_host_memory"),
            options.pack_tokens,
        )

    @property
    def in_place(self) -> bool:
        """Whether the weights are already where they will be used."""
        return self._resident is not None and self._resident.device.type == self.device.type

    @property
    def capped(self) -> bool:
        return self._budget.max_memory is not None

    def parameters(self) -> int:
        """A skeleton misses a head that its config calls tied; a quantised model's count misses packed weights."""
        return max(model.base.num_parameters() for model in (self.structure, self._resident) if model)

    def weights_held(self) -> int:
        """The bytes of weights on the device so far."""
        held = self._resident.base.parameters() if self._resident else ()
        return sum(p.numel() * p.element_size() for p in held if p.device == self.device)

    @cached_property
    def structure(self) -> LanguageModel:
        """The model, or while it is not loaded its skeleton."""
        return self.handle.loaded or self._skeleton()

    def plan(self, longest: int, *, from_config: bool = False) -> MemoryPlan:
        """With `from_config`, no weight file is looked at."""
        self.handle.check_structure(self.structure, longest)
        size, checkpoint = Footprint.of(self.structure, longest), self.handle.checkpoint
        if checkpoint and not from_config and self._stays_quantised(checkpoint.quantisation):
            size = replace(size, weights=sum(tensor.nbytes for tensor in checkpoint.tensors.values()) or size.weights)
        if checkpoint and self.capped and self.device.type == "cpu":
            size = replace(size, weights=size.weights + self._mapped_while_loading(size))
        if self.in_place:  # under a device_map, only the share on this device
            size = replace(size, weights=self.weights_held())
        allowed, least = allowance(self._budget, size.weights if self.in_place else 0), []
        if self.in_place or checkpoint:
            try:
                return plan_resident(size, self._budget, allowed, longest)
            except TooSmall as resident:
                # Estimates are high, so with no promise to keep, a model that is or can be loaded is tried.
                if self._budget.max_memory is None and (
                    self.in_place or (size.weights < allowed and self._why_not_streamed(longest, from_config))
                ):
                    return plan_resident(size, self._budget, resident.least + 1024 * size.working, longest)
                least.append(resident.least)
        if reason := self._why_not_streamed(longest, from_config):
            needs = f" It needs {format_size(least[0])} to be held whole" if least else ""
            raise BudgetError(f"{refusal(reason)}.{needs}")
        try:
            return plan_streamed(size, self._budget, allowed, longest)
        except TooSmall as streamed:
            what = "max_memory" if self._budget.max_memory else f"the free memory on {self.device}"
            raise BudgetError(
                f"{what} is too small for this model and a prompt of {longest} tokens; the least that works "
                f"is {format_size(min([*least, streamed.least]))}"
            ) from None

    def start(self, longest: int, caution: Callable[[str], None], *, quiet: bool) -> Engine:
        plan, checkpoint = self.plan(longest), self.handle.checkpoint
        if plan.streamed:
            model, recipes = self._for_streaming()
            return Engine(model, plan, caution, StreamedWeights(model, recipes, plan), self.fastest)
        if self._resident is None and checkpoint:
            if checkpoint.tensors and not checkpoint.quantisation:
                checkpoint_recipes(self.structure.base, checkpoint.tensors, None)  # checks every shape
            self._resident = LanguageModel(checkpoint.load(self.device, self.dtype, quiet=quiet))
            if checkpoint.quantisation and self.capped:  # only now is it known how much was widened
                return self.start(longest, caution, quiet=quiet)
        assert self._resident
        if message := batch_dependence(self._resident.base):
            caution(message)
        return Engine(self._resident, plan, caution, fastest=self.fastest)

    def _mapped_while_loading(self, size: Footprint) -> int:
        """transformers maps the files, and their pages stay in RAM beside whatever it converts from them."""
        stored = getattr(self.handle.config, "dtype", None) or self.dtype
        converted = stored != self.dtype or size.conversion
        return size.weights * stored.itemsize // self.dtype.itemsize if converted else 0

    def _stays_quantised(self, quantisation: dict[str, Any]) -> bool:
        """Whether loading keeps the files' size. Where that is unsure, a promise goes by the widened size."""
        if not quantisation or self.device.type != "cuda":
            return False
        if (method := quantisation.get("quant_method")) == "fp8":
            return torch.cuda.get_device_capability(self.device) >= (8, 9)
        return not (self.capped and method in ("mxfp4", "compressed-tensors"))

    def _skeleton(self) -> LanguageModel:
        assert self.handle.checkpoint
        return LanguageModel(self.handle.checkpoint.skeleton(self.dtype), self.device)

    def _for_streaming(self) -> tuple[LanguageModel, Any]:
        if checkpoint := self.handle.checkpoint:
            model = self._skeleton()
            return model, checkpoint_recipes(
                model.base, checkpoint.tensors, checkpoint.quantisation.get("weight_block_size")
            )
        # A copy of the structure is streamed into, so that the caller's model is never touched.
        base = self.structure.base
        blanks = {id(p): nn.Parameter(p.detach().to("meta"), requires_grad=False) for p in base.parameters()}
        tensors = {name: HostTensor(name, p) for name, p in base.named_parameters(remove_duplicate=False)}
        return LanguageModel(copy.deepcopy(base, blanks), self.device), direct_recipes(tensors)

    def _why_not_streamed(self, longest: int, from_config: bool) -> str | None:
        model, checkpoint = self.structure, self.handle.checkpoint
        if self.fastest not in ("fused", "tree"):
            return f"only the fused and tree paths stream, and path is {self.fastest!r}"
        if checkpoint is None:
            if not all(p.is_cpu and is_plain(p) for p in model.base.parameters()):
                return "a loaded model streams only from plain float weights on the CPU"
        elif checkpoint.adapter:
            return "it is an adapter (load it on the CPU and pass the loaded model, or merge it)"
        elif (
            method := checkpoint.quantisation.get("quant_method", "bitsandbytes")
        ) != "fp8" and checkpoint.quantisation:
            return f"it is quantised with {getattr(method, 'value', method)}, and only block-scaled FP8 is widened here"
        elif not from_config and not checkpoint.tensors:
            return "its weights are not in safetensors files"
        return why_unshared(model, longest) or why_no_tree(model)
