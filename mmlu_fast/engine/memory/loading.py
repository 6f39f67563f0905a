"""Putting a checkpoint's weights into a model: all at once through transformers, or by name into a skeleton."""

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from mmlu_fast.engine.memory.adapters import with_adapter
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.skeleton import SkeletonLoader
from mmlu_fast.engine.memory.specs import WeightSpec, checkpoint_specs, require_none_matters
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.checkpoint import BUILDING, Checkpoint, explained, without_wrappers
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.runtime.sizes import MIB
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import DTYPES


def is_ours_to_load(checkpoint: Checkpoint) -> bool:
    """Whether we read its weights ourselves even when they fit in memory, and not transformers."""
    if checkpoint.needs_its_library or not checkpoint.tensors:
        return False
    is_quantised = any(isinstance(weight, Quantised) for weight in checkpoint.weights.values())
    has_wrapper_names = any(without_wrappers(name) != name for name in checkpoint.tensors)
    return is_quantised or has_wrapper_names or checkpoint.by_ranges or checkpoint.format is not None


def load_whole(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    *,
    asked: bool,
    quiet: bool,
    by_library: bool = False,
    dequantise_bytes: int = 64 * MIB,
) -> Any:
    """The model with all its weights on the device, and with its adapter if it has one.

    Args:
        asked: the user named the dtype, so a quantiser's library may not choose another.
        quiet: show no progress bar.
        by_library: leave a format that we could dequantise to transformers and its quantiser.
        dequantise_bytes: the work space for dequantising.
    """
    skeleton = LanguageModel(checkpoint.skeleton(dtype), device)
    if not by_library and is_ours_to_load(checkpoint):
        with explained(f"load {checkpoint.name}"):
            specs = checkpoint_specs(skeleton, checkpoint.weights)
            model = _with_specs(skeleton, specs, Reader(device, chunk_bytes=4 * MIB, dequantise_bytes=dequantise_bytes))
    elif checkpoint.by_ranges:
        raise ModelError(f"{checkpoint.name} can be loaded only by transformers, which needs its files; allow download")
    else:
        if checkpoint.tensors and not checkpoint.quantisation:
            with suppress(Failure):  # transformers reports much the same, but only after reading every weight
                checkpoint_specs(skeleton, checkpoint.weights)
        model = _with_transformers(checkpoint, skeleton, quiet=quiet)
        if checkpoint.quantisation:
            _convert_what_is_not_quantised(model, skeleton, asked=asked)
    if checkpoint.adapter_vocabulary:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            model.resize_token_embeddings(checkpoint.adapter_vocabulary)
    model = with_adapter(model, checkpoint.adapter) if checkpoint.adapter else model
    checkpoint.require_unchanged()
    return model


def _with_specs(skeleton: LanguageModel, specs: Mapping[str, WeightSpec], reader: Reader) -> Any:
    """Load a layer at a time, since what is fetched from the hub is held until its parameters are made."""
    loader = SkeletonLoader(skeleton, specs, reader)
    by_layer: dict[str, list[str]] = {}
    for name in loader.needed:
        layer = next((part for part in name.split(".") if part.isdigit()), "")
        by_layer.setdefault(layer, []).append(name)
    for names in by_layer.values():
        loader.install(loader.make(names))
    return skeleton.base


def _with_transformers(checkpoint: Checkpoint, skeleton: LanguageModel, *, quiet: bool) -> Any:
    name = checkpoint.name

    def load(**options: Any) -> tuple[Any, dict[str, Any]]:
        return checkpoint.auto_class().from_pretrained(
            name,
            config=copy.deepcopy(checkpoint.config),
            dtype=skeleton.dtype,
            device_map={"": skeleton.device},
            use_kernels=False,  # no code is fetched from the hub unasked
            ignore_mismatched_sizes=True,  # they are reported below, by name
            output_loading_info=True,
            **checkpoint.options,
            **checkpoint.attention_options,
            **options,
        )

    with BUILDING, explained(f"load {name}"), ExitStack() as stack:
        if quiet and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        model, report = load()
        # Only now are the names in a pickle known.
        if wrapped := [key for key in report["unexpected_keys"] if without_wrappers(key) != key]:
            del model
            model, report = load(key_mapping={f"^{re.escape(key)}$": without_wrappers(key) for key in wrapped})
    model.generation_config = copy.deepcopy(checkpoint.generation_config)
    # transformers fills in such tensors with random values, and goes on.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} has no tensor for {missing[0]} ({len(missing)} are missing in all)")
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ModelError(f"{key} in {name} has shape {list(found)}, but the config calls for {list(wanted)}")
    require_none_matters(skeleton, {key: checkpoint.tensors.get(key) for key in report["unexpected_keys"]})
    return model


def _convert_what_is_not_quantised(model: Any, skeleton: LanguageModel, *, asked: bool) -> None:
    """transformers leaves the rest of a quantised checkpoint in the dtype that it was saved in."""
    dtype, stays_float32 = skeleton.dtype, internals.kept_in_float32(skeleton.base)
    if model.config.dtype in (dtype, None):  # otherwise its library has chosen another
        shapes = {name: parameter.shape for name, parameter in skeleton.base.named_parameters()}
        for name, parameter in model.named_parameters():
            is_plain = type(parameter) is nn.Parameter and parameter.dtype in DTYPES
            if is_plain and shapes.get(name) == parameter.shape and not stays_float32(name):
                parameter.data = parameter.data.to(dtype)
        for module in model.modules():
            if asked and isinstance(vars(module).get("compute_dtype"), torch.dtype):  # bitsandbytes
                module.compute_dtype = dtype
    if asked and (found := LanguageModel(model).dtype) != dtype:
        raise ModelError(f"this quantised checkpoint loads only in {found}, not in {dtype}; leave dtype out")
