"""Where streamed weights would come from, and how large they are there."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.memory.adapters import adapted_skeleton
from mmlu_fast.engine.memory.footprint import Footprint, StoredSize
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.quantised_blocks import conversion_bytes
from mmlu_fast.engine.memory.skeleton import require_specs, stored_buffers
from mmlu_fast.engine.memory.specs import WeightSpec, checkpoint_specs, direct_specs
from mmlu_fast.engine.memory.streaming import refusal, streamed_parts
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.user_hooks import UserHook
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.storage.quantised import DEQUANTISE_BYTES, Quantised
from mmlu_fast.engine.storage.stored import HostTensor

_MOST_ROWS_TOGETHER = 128  # in the published formats: FP8's blocks


class WeightSource:
    """A checkpoint, or with none, the caller's model in host memory. `structure` is that model or a skeleton."""

    def __init__(self, structure: LanguageModel, checkpoint: Checkpoint | None, device: torch.device) -> None:
        self._structure, self._checkpoint, self._device = structure, checkpoint, device

    def skeleton(self) -> tuple[LanguageModel, Mapping[str, WeightSpec]]:
        """A new skeleton to stream into, and how each of its parameters is made."""
        if checkpoint := self._checkpoint:
            model = LanguageModel(checkpoint.skeleton(self._structure.dtype), self._device)
            if checkpoint.adapter:
                return adapted_skeleton(model, self._specs, checkpoint.adapter)
            return model, self._specs
        # A copy of the structure is streamed into, so that the caller's model is never touched.
        base = self._structure.base
        blanks = {id(p): nn.Parameter(p.detach().to("meta"), requires_grad=False) for p in base.parameters()}
        return LanguageModel(copy.deepcopy(base, blanks), self._device), self._specs

    @cached_property
    def sizes(self) -> tuple[Footprint, StoredSize]:
        """The model's size in memory and in its files, from the shards' headers."""
        adapter = self._checkpoint.adapter if self._checkpoint else None
        model, specs = self.skeleton() if adapter else (self._structure, self._specs)
        parts = streamed_parts(model, specs)
        require_specs(parts.parameters, specs)
        if self._checkpoint and not self._checkpoint.may_omit_buffers:
            require_specs(stored_buffers(model), specs)
        stored_bytes, counted = {}, set()
        for name in parts.parameters:
            sources = specs[name].sources
            is_tied = id(sources) in counted
            stored_bytes[name] = 0 if is_tied else sum(source.weight.nbytes for source in sources)
            counted.add(id(sources))

        weights = (source.weight for spec in specs.values() for source in spec.sources)
        quantised = [weight for weight in weights if isinstance(weight, Quantised)]
        stored = StoredSize.of(parts, stored_bytes, bool(quantised))
        values_at_once = max((weight.step * math.prod(weight.shape[1:]) for weight in quantised), default=0)
        stored = _with_room_for(stored, values_at_once=values_at_once)
        if quantised:
            stored = replace(stored, dequantised_block=stored.dequantised_block + conversion_bytes(model, specs))

        footprint = Footprint.of(model, parts)
        # A matrix that is stored in another order is made beside its source and one copy on the way.
        rearranged = (p for name, p in parts.parameters.items() if name in specs and specs[name].arrange)
        rearranging = 2 * max((p.nbytes for p in rearranged if p.ndim == 2), default=0)
        footprint = replace(footprint, unstreamed=footprint.unstreamed + rearranging)
        if adapter and self._device.type == "cpu":  # it waits in host memory, which is then the device's
            footprint = replace(footprint, unstreamed=footprint.unstreamed + adapter.nbytes(model.dtype))
        return footprint, stored

    @cached_property
    def estimated_sizes(self) -> tuple[Footprint, StoredSize]:
        """`sizes` with no download. Every matrix of a layer counts as quantised; in MXFP4, only its experts."""
        model, checkpoint = self._structure, self._checkpoint
        if not checkpoint or (checkpoint.is_at_hand and not checkpoint.needs_its_library):
            return self.sizes
        parts, stated = StreamedParts(model), checkpoint.format
        quantised = {name for layer in parts.experts for names in layer.values() for name in names}
        experts = set(quantised)
        if not (stated and stated.name == "mxfp4"):
            quantised |= {name for layer in parts.layers for name in layer}
        plain_bits = 8 * (checkpoint.stated_dtype or model.dtype).itemsize
        quantised_bits = stated.bits if stated and stated.bits else plain_bits
        expert_bits = stated.expert_bits if stated and stated.expert_bits else quantised_bits

        stored_bytes, counted = {}, set()
        for name, parameter in parts.parameters.items():
            is_quantised = name in quantised and parameter.ndim > 1 and not name.endswith("bias")
            bits = (expert_bits if name in experts else quantised_bits) if is_quantised else plain_bits
            stored_bytes[name] = 0 if id(parameter) in counted else parameter.numel() * bits / 8
            counted.add(id(parameter))
        columns = max((parts.parameters[name].shape[-1] for name in quantised if stated), default=0)
        stored = StoredSize.of(parts, stored_bytes, bool(stated))
        return Footprint.of(model, parts), _with_room_for(stored, values_at_once=_MOST_ROWS_TOGETHER * columns)

    def require_experts_apart(self) -> None:
        """Raise if the weight files are at hand, and do not let one expert be read alone."""
        if self._checkpoint and self._checkpoint.is_at_hand and not self._checkpoint.adapter:
            for mixtures in streamed_parts(self._structure, self._specs).experts:
                for module, names in mixtures.items():
                    for name in names:
                        self._specs[name].by_expert(module.num_experts)

    def why_not_streamed(self, user_hooks: Sequence[UserHook], *, from_config: bool) -> str | None:
        """The reason that this model cannot be streamed, if any. With `from_config`, no weight file is fetched."""
        model, checkpoint = self._structure, self._checkpoint
        if not model.blocks:
            return "it has no single list of layers"
        inner = {None, *model.base.modules()} - {model.base, model.base.get_output_embeddings()}
        if outer := [hook for hook in user_hooks if hook.module not in inner]:
            return f"it has {outer[0].description}, and a streamed head has no logits to give that"
        if checkpoint is None:
            if model.adapter_reads_prompt:
                return "its adapter works on the whole prompt, and such a one streams only when given by folder"
            if not all(p.is_cpu and is_plain(p) for p in model.base.parameters()):
                return "a loaded model streams only from plain float weights on the CPU"
        elif checkpoint.format and checkpoint.needs_its_library:
            return f"its format, {checkpoint.format.name}, is one that only its own library reads"
        elif checkpoint.adapter_vocabulary:
            return "its adapter has resized the embeddings; merge it and save the model"
        elif checkpoint.has_only_pickles or (not from_config and not checkpoint.tensors):
            return "its weights are not in safetensors files"
        return None

    @cached_property
    def _specs(self) -> Mapping[str, WeightSpec]:
        if self._checkpoint is None:
            named = self._structure.base.named_parameters(remove_duplicate=False)
            return direct_specs({name: HostTensor(name, p) for name, p in named})
        try:
            return checkpoint_specs(self._structure, self._checkpoint.weights)
        except Failure as failure:
            raise refusal(str(failure)) from failure


def _with_room_for(stored: StoredSize, *, values_at_once: int) -> StoredSize:
    """Rows that cannot be dequantised apart may need more than the plan's work space."""
    return replace(stored, largest=stored.largest + values_at_once * DEQUANTISE_BYTES * 2 // 3)
