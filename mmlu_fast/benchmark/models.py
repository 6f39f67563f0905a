"""The model that a benchmark times. The peers need all of it on the device, so one that is too large is refused."""

from typing import Any

import torch

from mmlu_fast.benchmark.shapes import SHAPES, random_model
from mmlu_fast.engine.memory.loading import load_whole
from mmlu_fast.engine.memory.source import WeightSource
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import held_bytes
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.sizes import free_memory, require_free
from mmlu_fast.engine.storage.formats import method_of


def shaped_model(name: str, device: torch.device, dtype: torch.dtype, layers: int | None) -> Any:
    size = held_bytes(random_model(SHAPES[name], "meta", dtype, layers))
    what = f"the {name} shape with {layers or SHAPES[name].layers} layer(s) in {dtype_name(dtype)}"
    require_free(size, device, what, "Take fewer --layers or a smaller --shape")
    return random_model(SHAPES[name], device, dtype, layers)


def whole_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, asked: bool) -> Any:
    """Load a checkpoint onto the device. Its size is judged from its config, before any download.

    A bitsandbytes model that would not fit once dequantised stays quantised.
    """
    skeleton = LanguageModel(checkpoint.skeleton(dtype), device)
    size = held_bytes(skeleton.base)
    can_stay_quantised = method_of(checkpoint.quantisation) == "bitsandbytes"
    if by_library := checkpoint.needs_its_library or (can_stay_quantised and size > free_memory(device)):
        size = WeightSource(skeleton, checkpoint, device).estimated_sizes[1].whole
    remedy = "The peers need it whole; time a few --layers of a --shape, or score it with mmlu-fast run, which streams"
    require_free(size, device, f"{checkpoint.name} in {dtype_name(dtype)}", remedy)
    return load_whole(checkpoint, device, dtype, asked=asked, quiet=True, by_library=by_library)
