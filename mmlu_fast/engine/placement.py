"""Where a model runs, and whether its weights are loaded whole or streamed."""

import copy
import gc
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.memory.loading import load_whole, widens_fp8
from mmlu_fast.engine.memory.plan import (
    TREE_PATHS,
    Budget,
    Footprint,
    MemoryPlan,
    TooSmall,
    allowance,
    plan_resident,
    plan_streamed,
)
from mmlu_fast.engine.memory.specs import WeightSpec, checkpoint_specs, direct_specs
from mmlu_fast.engine.memory.streaming import StreamedWeights, refusal
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.foreign_code import ForeignCode, foreign_code
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.stored import HostTensor
from mmlu_fast.engine.model.traits import batch_dependence
from mmlu_fast.engine.paths.findings import PassedChecks, checks_passed_by
from mmlu_fast.engine.paths.ladder import PATHS, Ladder
from mmlu_fast.engine.runtime.devices import best_device, parse_device, parse_dtype, usual_dtype
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.runtime.sizes import format_size, parse_size
from mmlu_fast.errors import BudgetError, UsageError, check_count, warn
from mmlu_fast.kernels.backends import native


@dataclass(frozen=True)
class EngineOptions:
    device: str | int | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    max_memory: int | str | None = None
    max_host_memory: int | str | None = None
    path: str = "auto"
    pack_tokens: int | None = None
    trust_hooks: bool = False


class Placement:
    """Kept between runs, it loads a model given by name only once."""

    def __init__(self, handle: ModelHandle, options: EngineOptions, passed: PassedChecks | None) -> None:
        self.handle, self._resident, self._options = handle, handle.loaded, options
        self.passed_checks = passed or (checks_passed_by(handle.loaded) if handle.loaded else PassedChecks())
        if options.path not in ("auto", *PATHS):
            raise UsageError(f"path must be auto, {', '.join(PATHS)}, not {options.path!r}")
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

    def hint(self) -> str | None:
        """How a run that was left in float32 could be much faster. A toy is quick in any dtype."""
        unasked = self._options.dtype == "auto" and self.dtype == torch.float32 and self.device.type == "cpu"
        if not (unasked and native.instruction_set() == "avx512_bf16" and self.parameters() >= 5 * 10**7):
            return None
        how = "load the model in bfloat16" if self.handle.loaded else 'pass dtype="bfloat16" (--dtype bfloat16)'
        return f"This processor is about twice as fast in bfloat16, at lower precision: {how}"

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

    @cached_property
    def foreign_code(self) -> list[ForeignCode]:
        return foreign_code(self.structure)

    def ladder(self) -> Ladder:
        fastest = PATHS[0] if self._options.path == "auto" else self._options.path
        return Ladder(self.structure, self.device, fastest, self.foreign_code, self._options.trust_hooks)

    def plan(self, longest: int, path: str, *, from_config: bool = False) -> MemoryPlan:
        """With `from_config`, no weight file is looked at."""
        self.handle.check_structure(self.structure, longest)
        size, checkpoint = Footprint.of(self.structure), self.handle.checkpoint
        if checkpoint and not from_config and self._stays_quantised(checkpoint):
            size = replace(size, weights=sum(tensor.nbytes for tensor in checkpoint.tensors.values()) or size.weights)
        if checkpoint and self.capped and self.device.type == "cpu":
            size = replace(size, weights=size.weights + self._mapped_while_loading(size))
        if self.in_place:  # under a device_map, only the share on this device
            size = replace(size, weights=self.weights_held())
        allowed, least = allowance(self._budget, size.weights if self.in_place else 0), []
        if self.in_place or checkpoint:
            try:
                return plan_resident(size, self._budget, allowed, longest, path)
            except TooSmall as resident:
                # Estimates are high, so with no promise to keep, a model that is or can be loaded is tried.
                if self._budget.max_memory is None and (
                    self.in_place
                    or (size.weights < allowed and (path not in TREE_PATHS or self._why_not_streamed(from_config)))
                ):
                    return plan_resident(size, self._budget, resident.least + 1024 * size.working, longest, path)
                least.append(resident.least)
        if reason := self._why_not_streamed(from_config):
            needs = f" It needs {format_size(least[0])} to be held whole" if least else ""
            raise BudgetError(f"{refusal(reason)}.{needs}")
        try:
            return plan_streamed(size, self._budget, allowed, longest, path)
        except TooSmall as streamed:
            what = "max_memory" if self._budget.max_memory else f"the free memory on {self.device}"
            raise BudgetError(
                f"{what} is too small for this model and a prompt of {longest} tokens; the least that works "
                f"is {format_size(min([*least, streamed.least]))}"
            ) from None

    def load(self, plan: MemoryPlan, longest: int, path: str, *, quiet: bool) -> Weights:
        checkpoint = self.handle.checkpoint
        if plan.streamed:
            if checkpoint and self._resident:  # it was loaded for shorter prompts
                self._resident = None
                gc.collect()
            return StreamedWeights(*self._for_streaming(), plan)
        if self._resident is None and checkpoint:
            model = load_whole(checkpoint, self.device, self.dtype, asked=self._options.dtype != "auto", quiet=quiet)
            self._resident = LanguageModel(model)
            self.dtype = self._resident.dtype  # a quantiser's library may have chosen another
            if checkpoint.quantisation and self.capped:  # only now is it known how much was widened
                return self.load(self.plan(longest, path), longest, path, quiet=quiet)
        assert self._resident
        if message := batch_dependence(self._resident.base):
            warn(message)
        return Weights(self._resident, plan)

    def require_same_weights(self) -> None:
        """On a CPU, transformers leaves weights that need no conversion mapped to their files."""
        checkpoint = self.handle.checkpoint
        if checkpoint and self._resident and self.device.type == "cpu" and self.dtype in checkpoint.dtypes:
            checkpoint.require_unchanged(may_be_replaced=True)

    def _mapped_while_loading(self, size: Footprint) -> int:
        """transformers maps the files, and their pages stay in RAM beside whatever it converts from them."""
        stored = getattr(self.handle.config, "dtype", None) or self.dtype
        converted = stored != self.dtype or size.conversion
        return size.weights * stored.itemsize // self.dtype.itemsize if converted else 0

    def _stays_quantised(self, checkpoint: Checkpoint) -> bool:
        """Whether loading keeps the files' size. Where that is unsure, a promise goes by the widened size."""
        if not checkpoint.quantisation or self.device.type != "cuda" or widens_fp8(checkpoint, self.device):
            return False
        return not (self.capped and checkpoint.quantisation.get("quant_method") in ("mxfp4", "compressed-tensors"))

    def _skeleton(self) -> LanguageModel:
        assert self.handle.checkpoint
        return LanguageModel(
            self.handle.checkpoint.skeleton(self.dtype), self.device, self.handle.checkpoint.adapter_config
        )

    def _for_streaming(self) -> tuple[LanguageModel, dict[str, WeightSpec]]:
        if checkpoint := self.handle.checkpoint:
            model = self._skeleton()
            try:
                return model, checkpoint_specs(model, checkpoint.tensors, checkpoint.quantisation)
            except Failure as failure:
                raise refusal(str(failure)) from failure
        # A copy of the structure is streamed into, so that the caller's model is never touched.
        base = self.structure.base
        blanks = {id(p): nn.Parameter(p.detach().to("meta"), requires_grad=False) for p in base.parameters()}
        tensors = {name: HostTensor(name, p) for name, p in base.named_parameters(remove_duplicate=False)}
        return LanguageModel(copy.deepcopy(base, blanks), self.device), direct_specs(tensors)

    def _why_not_streamed(self, from_config: bool) -> str | None:
        model, checkpoint = self.structure, self.handle.checkpoint
        if model.encoder_decoder:
            return "it is an encoder-decoder"
        if model.layers is None:
            return "it has no single list of layers"
        if model.adapter_reads_prompt:
            return "its adapter works on the whole prompt"
        inner = {None, *model.base.modules()} - {model.base, model.base.get_output_embeddings()}
        if outer := [code for code in self.foreign_code if code.module not in inner]:
            return f"it has {outer[0].description}, and a streamed head has no logits to give that"
        if checkpoint is None:
            if not all(p.is_cpu and is_plain(p) for p in model.base.parameters()):
                return "a loaded model streams only from plain float weights on the CPU"
        elif checkpoint.adapter:
            return "it is an adapter (load it on the CPU and pass the loaded model, or merge it)"
        elif (
            method := checkpoint.quantisation.get("quant_method", "bitsandbytes")
        ) != "fp8" and checkpoint.quantisation:
            return f"it is quantised with {getattr(method, 'value', method)}, and only FP8 is widened here"
        elif not from_config and not checkpoint.tensors:
            return "its weights are not in safetensors files"
        return None
