"""A model on a device: what is known of it, and its weights once a run has loaded them."""

import gc
from functools import cached_property

import torch

from mmlu_fast.engine.memory.loading import load_whole
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.quantised_blocks import QuantisedBlocks, QuantisedWeights
from mmlu_fast.engine.memory.reader import Kept
from mmlu_fast.engine.memory.source import WeightSource
from mmlu_fast.engine.memory.streaming import StreamedWeights
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.checkpoint import explained
from mmlu_fast.engine.model.fingerprint import model_fingerprint
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import batch_dependence, held_bytes, quantisation_name
from mmlu_fast.engine.model.user_hooks import UserHook, find_user_hooks
from mmlu_fast.engine.options import EngineOptions
from mmlu_fast.engine.paths.fallback import FallbackOrder
from mmlu_fast.engine.paths.findings import PassedChecks, checks_passed_by
from mmlu_fast.engine.runtime.devices import dtype_name, stated_dtype
from mmlu_fast.errors import warn
from mmlu_fast.kernels.backends import native

_TOY_PARAMETERS = 5 * 10**7  # a smaller model is quick in any dtype


class Engine:
    """One engine serves any number of runs, and loads a model given by name only once."""

    def __init__(
        self, handle: ModelHandle, options: EngineOptions | None = None, passed: PassedChecks | None = None
    ) -> None:
        """Engines that share their `passed` checks make them once for each model structure."""
        self.handle = handle
        self._options = options or EngineOptions()
        self._fastest_path = self._options.fastest_path()
        self.budget = self._options.budget_for(handle)
        self.device = self.budget.device
        self.dtype = self._options.dtype_for(handle, self.device)
        self.passed_checks = passed or (checks_passed_by(handle.loaded) if handle.loaded else PassedChecks())
        self._resident = handle.loaded
        self._kept_quantised: Kept = {}  # weights that stay on the device as they are stored
        self._quantised_blocks: QuantisedBlocks | None = None  # the model, if it is resident in its stored size
        self._overflowed = False

    @cached_property
    def structure(self) -> LanguageModel:
        """The caller's model; for one given by name, its modules without their weights."""
        if self.handle.loaded:
            return self.handle.loaded
        checkpoint = self.handle.checkpoint
        assert checkpoint
        return LanguageModel(checkpoint.skeleton(self.dtype), self.device, checkpoint.adapter_config)

    @cached_property
    def user_hooks(self) -> list[UserHook]:
        return find_user_hooks(self.structure)

    @cached_property
    def source(self) -> WeightSource:
        return WeightSource(self.structure, self.handle.checkpoint, self.device)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    @property
    def dtype_name(self) -> str:
        return "float16 then float32" if self._overflowed else dtype_name(self.dtype)

    @property
    def parameters(self) -> int:
        """A skeleton misses a head that its config calls tied, and a quantised model's count misses its codes."""
        return max(model.base.num_parameters() for model in (self.structure, self._resident) if model)

    @property
    def weight_bytes(self) -> int:
        """As they are stored, unless the run downcasts them. A loaded model's, as they are held."""
        if not (checkpoint := self.handle.checkpoint):
            return held_bytes(self.structure.module)
        stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        stated = self.parameters * (checkpoint.stated_dtype or self.dtype).itemsize
        return min(stored or stated, self.parameters * self.dtype.itemsize)

    @property
    def quantisation(self) -> str | None:
        checkpoint = self.handle.checkpoint
        if checkpoint is None:
            return quantisation_name(self.structure)
        stored = checkpoint.found_format if checkpoint.is_at_hand else checkpoint.format
        return stored and stored.name

    @property
    def is_resident(self) -> bool:
        """Whether the whole model is already on the device that runs it."""
        return self._resident is not None and self._resident.device.type == self.device.type

    @property
    def resident_bytes(self) -> int:
        """Of the model's parameters that are on the device. Under a `device_map` that is only a share."""
        if self._quantised_blocks:
            return self._quantised_blocks.nbytes
        parameters = self._resident.base.parameters() if self._resident else ()
        return sum(p.numel() * p.element_size() for p in parameters if p.device == self.device)

    @property
    def kept_quantised_bytes(self) -> int:
        resident = self._quantised_blocks.nbytes if self._quantised_blocks else 0
        return resident + sum(tensor.nbytes for tensor in self._kept_quantised.values())

    @property
    def loads_through_its_library(self) -> bool:
        """Whether the quantiser's library loads it. bitsandbytes loads an encoder-decoder, which may generate."""
        if not (checkpoint := self.handle.checkpoint):
            return False
        unconstrained = self.budget.max_memory is None and not checkpoint.by_ranges
        may_generate = self.handle.encoder_decoder and self.device.type == "cuda" and unconstrained
        return checkpoint.needs_its_library or (may_generate and str(self.quantisation).startswith("bitsandbytes"))

    @cached_property
    def fingerprint(self) -> str:
        """Taken once, since it reads every weight."""
        return model_fingerprint(self.handle, self.user_hooks)

    def fallback_order(self) -> FallbackOrder:
        return FallbackOrder(
            self.structure,
            device=self.device,
            fastest=self._fastest_path,
            user_hooks=self.user_hooks,
            trust_hooks=self._options.trust_hooks,
        )

    def speed_hint(self) -> str | None:
        """How a run that was left in float32 could be much faster."""
        left_in_float32 = self._options.dtype == "auto" and self.dtype == torch.float32 and self.device.type == "cpu"
        if not left_in_float32 or native.instruction_set() != "avx512_bf16" or self.parameters < _TOY_PARAMETERS:
            return None
        how = "load the model in bfloat16" if self.handle.loaded else 'pass dtype="bfloat16" (--dtype bfloat16)'
        return f"This processor is about twice as fast in bfloat16, at lower precision: {how}"

    def load(self, plan: MemoryPlan, *, quiet: bool) -> Weights:
        """Put the weights where the plan says: all on the device, or ready to be streamed through it."""
        checkpoint = self.handle.checkpoint
        if checkpoint and (stored := checkpoint.found_format) and stored.find and stored.quantises_activations:
            warn(
                f"these weights are {stored.name}, under which a server also quantises activations or its cache. "
                "Here they are not quantised, so the scores show what the weights alone lose"
            )
        if not plan.keeps_weights:
            self._kept_quantised.clear()
        if not plan.stays_quantised:
            self._quantised_blocks = None
        if checkpoint and self._resident and (plan.streamed or plan.stays_quantised):  # loaded for shorter prompts
            self._resident = None
            gc.collect()
        if plan.stays_quantised:
            if checkpoint and self._quantised_blocks is None:
                with explained(f"load {checkpoint.name}"):
                    skeleton, specs = self.source.skeleton()
                    self._quantised_blocks = QuantisedBlocks(skeleton, specs, dequantise_bytes=plan.dequantise_bytes)
                checkpoint.require_unchanged()
            assert self._quantised_blocks
            return QuantisedWeights(self._quantised_blocks, plan)
        if plan.streamed:
            skeleton, specs = self.source.skeleton()
            return StreamedWeights(skeleton, specs, plan, kept=self._kept_quantised if plan.keeps_weights else None)
        if self._resident is None and checkpoint:
            model = load_whole(
                checkpoint,
                self.device,
                self.dtype,
                asked=self._options.dtype != "auto" or self._overflowed,
                quiet=quiet,
                by_library=self.loads_through_its_library,
                dequantise_bytes=plan.dequantise_bytes,
            )
            self._resident = LanguageModel(model)
            self.dtype = self._resident.dtype  # a quantiser's library may have chosen another
        assert self._resident
        if message := batch_dependence(self._resident.base):
            warn(message)
        return Weights(self._resident, plan)

    def require_same_weights(self) -> None:
        """On a CPU, transformers leaves weights that need no conversion mapped to their files, which may change."""
        checkpoint = self.handle.checkpoint
        if checkpoint and self._resident and self.device.type == "cpu" and self.dtype in checkpoint.dtypes:
            checkpoint.require_unchanged(may_be_replaced=True)

    @property
    def may_upcast(self) -> bool:
        """Whether float16 was our choice for a bfloat16 checkpoint, on a card that has no bfloat16."""
        chosen_by_us = self._options.dtype == "auto" and self.handle.checkpoint is not None
        return chosen_by_us and self.dtype == torch.float16 and stated_dtype(self.handle.config) == torch.bfloat16

    def upcast(self) -> None:
        """Drop the float16 weights, so that the next plan and load are in float32."""
        self.dtype, self._overflowed, self._resident = torch.float32, True, None
        self._quantised_blocks = None
        for cached in ("structure", "user_hooks", "source"):
            vars(self).pop(cached, None)
