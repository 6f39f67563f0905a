"""Where a model runs, and whether its weights are loaded whole or streamed."""

import gc
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from mmlu_fast.engine.memory.footprint import Footprint
from mmlu_fast.engine.memory.loading import load_whole
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import (
    TREE_PATHS,
    Budget,
    MemoryPlan,
    TooSmall,
    allowance,
    dequantise_bytes,
    plan_resident,
    plan_streamed,
)
from mmlu_fast.engine.memory.reader import Kept
from mmlu_fast.engine.memory.source import WeightSource
from mmlu_fast.engine.memory.streaming import StreamedWeights, refusal
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import batch_dependence, held_bytes, quantisation_name
from mmlu_fast.engine.model.user_hooks import UserHook, find_user_hooks
from mmlu_fast.engine.paths.findings import PassedChecks, checks_passed_by
from mmlu_fast.engine.paths.ladder import PATHS, Ladder
from mmlu_fast.engine.runtime.devices import best_device, is_absent_gpu, parse_device, parse_dtype, usual_dtype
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
    only_planned: bool = False  # then the device may be a GPU that is not there

    def for_reference(self, reference: ModelHandle) -> "EngineOptions":
        """A reference is never narrowed, and a loaded one runs as it is."""
        if reference.loaded:
            return replace(self, device="auto", dtype="auto")
        return self if parse_dtype(self.dtype) == torch.float32 else replace(self, dtype="auto")


class Placement:
    """Kept between runs, it loads a model given by name only once."""

    def __init__(self, handle: ModelHandle, options: EngineOptions, passed: PassedChecks | None) -> None:
        self.handle, self._resident, self._options = handle, handle.loaded, options
        self.passed_checks = passed or (checks_passed_by(handle.loaded) if handle.loaded else PassedChecks())
        if options.path not in ("auto", *PATHS):
            raise UsageError(f"path must be auto, {', '.join(PATHS)}, not {options.path!r}")
        check_count("pack_tokens", options.pack_tokens)
        max_memory = parse_size(options.max_memory, "max_memory")
        absent = options.only_planned and is_absent_gpu(options.device)
        if absent and max_memory is None:
            raise UsageError("there is no GPU here to ask for its memory; give the size of the card as --max-memory")
        device, dtype = torch.device("cuda") if absent else parse_device(options.device), parse_dtype(options.dtype)
        self._kept: Kept = {}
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

    def weight_bytes(self) -> int:
        """As they are stored, unless the run narrows them. A loaded model's, as they are held."""
        if not (checkpoint := self.handle.checkpoint):
            return held_bytes(self.structure.module)
        stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        stated = self.parameters() * (checkpoint.stated_dtype or self.dtype).itemsize
        return min(stored or stated, self.parameters() * self.dtype.itemsize)

    def weights_held(self) -> int:
        """The bytes of weights on the device so far."""
        held = self._resident.base.parameters() if self._resident else ()
        return sum(p.numel() * p.element_size() for p in held if p.device == self.device)

    @cached_property
    def structure(self) -> LanguageModel:
        """The model, or while it is not loaded its skeleton."""
        return self.handle.loaded or self._skeleton()

    @cached_property
    def user_hooks(self) -> list[UserHook]:
        return find_user_hooks(self.structure)

    @cached_property
    def source(self) -> WeightSource:
        return WeightSource(self.structure, self.handle.checkpoint, self.device)

    @property
    def quantisation(self) -> str | None:
        checkpoint = self.handle.checkpoint
        if checkpoint is None:
            return quantisation_name(self.structure)
        stored = checkpoint.found_format if checkpoint.is_at_hand else checkpoint.format
        return stored and stored.name

    def ladder(self) -> Ladder:
        fastest = PATHS[0] if self._options.path == "auto" else self._options.path
        return Ladder(self.structure, self.device, fastest, self.user_hooks, self._options.trust_hooks)

    def plan(self, longest: int, path: str, *, from_config: bool = False) -> MemoryPlan:
        """With `from_config`, no weight is fetched. What can be refused so is refused first."""
        self.handle.check_structure(self.structure, longest)
        checkpoint, source = self.handle.checkpoint, self.source
        if checkpoint and checkpoint.on_hub and not from_config and (not checkpoint.format or checkpoint.format.bits):
            self.plan(longest, path, from_config=True)
        size, loading = self._resident_size(from_config)
        held = size.weights if self.in_place else sum(tensor.nbytes for tensor in self._kept.values())
        allowed, least = allowance(self._budget, held), []
        if self.in_place or checkpoint:
            try:
                return plan_resident(size, self._budget, allowed, longest, path, loading)
            except TooSmall as resident:
                # Estimates are high, so with no promise to keep, a model that is or can be loaded is tried.
                if not self.capped and (
                    self.in_place
                    or (size.weights < allowed and (path not in TREE_PATHS or self._why_not_streamed(from_config)))
                ):
                    return plan_resident(size, self._budget, resident.least + 1024 * size.working, longest, path)
                least.append(resident.least)
        if reason := self._why_not_streamed(from_config):
            needs = f" It needs {format_size(least[0])} to be held whole" if least else ""
            raise BudgetError(f"{refusal(reason)}.{needs}")
        try:
            sizes, remote = (
                source.estimated_sizes if from_config else source.sizes,
                bool(checkpoint and checkpoint.by_ranges),
            )
            return plan_streamed(*sizes, self._budget, allowed, longest, path, remote=remote)
        except TooSmall as streamed:
            what = "max_memory" if self.capped else f"the free memory on {self.device}"
            raise BudgetError(
                f"{what} is too small for this model and a prompt of {longest} tokens; the least that works "
                f"is {format_size(min([*least, streamed.least]))}"
            ) from None

    def load(self, plan: MemoryPlan, longest: int, path: str, *, quiet: bool) -> Weights:
        checkpoint = self.handle.checkpoint
        if checkpoint and (stored := checkpoint.found_format) and stored.find and stored.quantises_activations:
            warn(
                f"these weights are {stored.name}, under which a server also quantises activations or its cache. "
                "Here they stay wide, so the scores show what the weights alone lose"
            )
        if not plan.keeps_weights:
            self._kept.clear()
        if plan.streamed:
            if checkpoint and self._resident:  # it was loaded for shorter prompts
                self._resident = None
                gc.collect()
            return StreamedWeights(*self.source.skeleton(), plan, self._kept if plan.keeps_weights else None)
        if self._resident is None and checkpoint:
            by_library, asked = self._loaded_by_its_library(checkpoint), self._options.dtype != "auto"
            how = {"asked": asked, "quiet": quiet, "by_library": by_library}
            model = load_whole(checkpoint, self.device, self.dtype, dequantise_bytes=plan.dequantise_bytes, **how)
            self._resident = LanguageModel(model)
            self.dtype = self._resident.dtype  # a quantiser's library may have chosen another
            if by_library and self.capped:  # only now is it known how much was widened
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
        converted = stored != self.dtype or size.stacking
        return size.weights * stored.itemsize // self.dtype.itemsize if converted else 0

    def _resident_size(self, from_config: bool) -> tuple[Footprint, int]:
        """With what loading holds beside the weights."""
        size, checkpoint = Footprint.of(self.structure, StreamedParts(self.structure)), self.handle.checkpoint
        if self.in_place or not checkpoint:  # under a device_map, only the share on this device
            return replace(size, weights=self.weights_held() if self.in_place else size.weights), 0
        if self._loaded_by_its_library(checkpoint):
            stored = self.source.estimated_sizes[1].whole
            stored = stored if from_config else sum(tensor.nbytes for tensor in checkpoint.tensors.values()) or stored
            return replace(
                size, weights=stored if self.device.type == "cuda" else size.weights + stored * self.capped
            ), 0
        if checkpoint.format or checkpoint.by_ranges:
            stored_layer = size.layer + size.expert * size.experts
            return size, size.stacking + dequantise_bytes(size, self._budget) + stored_layer // 2
        mapped = self._mapped_while_loading(size) if self.capped and self.device.type == "cpu" else 0
        return replace(size, weights=size.weights + mapped), 0

    def _loaded_by_its_library(self, checkpoint: Checkpoint) -> bool:
        """Whether its own library loads it. bitsandbytes' does an encoder-decoder, which may have to generate."""
        generates = (
            self.handle.encoder_decoder and self.device.type == "cuda" and not (self.capped or checkpoint.by_ranges)
        )
        return checkpoint.needs_its_library or (generates and str(self.quantisation).startswith("bitsandbytes"))

    def _skeleton(self) -> LanguageModel:
        checkpoint = self.handle.checkpoint
        assert checkpoint
        return LanguageModel(checkpoint.skeleton(self.dtype), self.device, checkpoint.adapter_config)

    def _why_not_streamed(self, from_config: bool) -> str | None:
        return self.source.why_not_streamed(self.user_hooks, from_config=from_config)
