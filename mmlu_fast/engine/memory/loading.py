"""Putting a checkpoint's weights into a model: all at once through transformers, or by name into a skeleton."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.memory.specs import FP8, WeightSpec, checkpoint_specs, require_none_matters, scale_of
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.checkpoint import BUILDING, Checkpoint, explained
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.stored import read_header
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.runtime.sizes import MIB
from mmlu_fast.errors import ModelError, import_extra
from mmlu_fast.kernels.backends import DTYPES

Tensors = dict[str, Tensor]


class SkeletonLoader:
    """Gives a skeleton its buffers and blank parameters, and then makes and installs real ones as asked."""

    def __init__(self, model: LanguageModel, specs: Mapping[str, WeightSpec], chunk_bytes: int) -> None:
        self._base, self._specs, self.reader = model.base, specs, Reader(model.device, chunk_bytes)
        unused = tuple(  # other parts, such as a vision tower, are never run
            f"{name}."
            for name, part in model.base.named_modules()
            if name and isinstance(part, PreTrainedModel) and all(m is not model.layers for m in part.modules())
        )
        parameters = dict(model.base.named_parameters(remove_duplicate=False))
        self.needed = [name for name in parameters if model.encoder_decoder or not name.startswith(unused)]
        if missing := [name for name in self.needed if name not in specs]:
            raise ModelError(f"the checkpoint has no tensor for {missing[0]} ({len(missing)} are missing in all)")
        self.blanks = {name: _blank(parameter, specs.get(name), model.device) for name, parameter in parameters.items()}
        buffers = dict(model.base.named_buffers())
        self.install(self.blanks | {name: buffer.to(model.device) for name, buffer in buffers.items()})
        self.install(self.make([name for name in buffers if name in specs]))

    def make(self, names: Sequence[str]) -> Tensors:
        made: Tensors = {}
        first_of: dict[int, str] = {}  # tied parameters have the same sources
        for name in names:
            spec = self._specs[name]
            if name not in made and (twin := first_of.setdefault(id(spec.sources), name)) != name:
                made[name] = made[twin]
            elif name not in made:
                made |= spec.make(self._base, partial(lambda dtype, part: part.load(self.reader, dtype), spec.dtype))
        return {name: made[name].contiguous() for name in names}

    def install(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = self._base.get_submodule(path)
            if leaf in module._parameters:
                module._parameters[leaf] = nn.Parameter(tensor, requires_grad=False)
            else:
                module._buffers[leaf] = tensor


def _blank(parameter: Tensor, spec: WeightSpec | None, device: torch.device) -> Tensor:
    """It has the right shape and takes no memory, and any use of it gives NaN."""
    dtype = spec.dtype if spec else parameter.dtype
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(parameter.shape)


def widens_fp8(checkpoint: Checkpoint, device: torch.device) -> bool:
    """Whether we widen its FP8 weights ourselves. transformers keeps them only on recent cards, in one layout."""
    tensors, method = checkpoint.tensors, checkpoint.quantisation.get("quant_method")
    scales = [scale_of(tensors, key) for key, tensor in tensors.items() if tensor.dtype in FP8]
    if not scales or method not in (None, "fp8"):
        return False
    usual = all(scale and scale.name.endswith("_scale_inv") and scale.dtype in DTYPES for scale in scales)
    return not (method and usual and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9))


def load_whole(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, asked: bool, quiet: bool) -> Any:
    """The model, with its adapter if it has one. `asked` says that the caller named the dtype."""
    skeleton = LanguageModel(checkpoint.skeleton(dtype), device)
    if widens_fp8(checkpoint, device):
        with explained(f"load {checkpoint.name}"):
            specs = checkpoint_specs(skeleton, checkpoint.tensors, checkpoint.quantisation)
            loader, model = SkeletonLoader(skeleton, specs, 32 * MIB), skeleton.base
            loader.install(loader.make(loader.needed))
    else:
        if checkpoint.tensors and not checkpoint.quantisation:
            with suppress(Failure):  # transformers' own report says much the same, but only once it has read them all
                checkpoint_specs(skeleton, checkpoint.tensors, {})
        model = _with_transformers(checkpoint, skeleton, quiet)
        if checkpoint.quantisation:
            _convert_what_is_not_quantised(model, skeleton, asked)
    model = _with_adapter(model, checkpoint) if checkpoint.adapter else model
    checkpoint.require_unchanged()
    return model


def _with_transformers(checkpoint: Checkpoint, skeleton: LanguageModel, quiet: bool) -> Any:
    name = checkpoint.name
    with BUILDING, explained(f"load {name}"), ExitStack() as stack:
        if quiet and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        model, report = checkpoint.auto_class().from_pretrained(
            name,
            dtype=skeleton.dtype,
            device_map={"": skeleton.device},
            use_kernels=False,  # no code is fetched from the hub unasked
            ignore_mismatched_sizes=True,  # they are reported below, by name
            output_loading_info=True,
            **checkpoint.options,
        )
    # transformers fills in such tensors with random values, and goes on.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} has no tensor for {missing[0]} ({len(missing)} are missing in all)")
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ModelError(f"{key} in {name} has shape {list(found)}, but the config calls for {list(wanted)}")
    require_none_matters(skeleton, {key: checkpoint.tensors.get(key) for key in report["unexpected_keys"]})
    return model


def _convert_what_is_not_quantised(model: Any, skeleton: LanguageModel, asked: bool) -> None:
    """transformers leaves the rest of a quantised checkpoint in the dtype that it was saved in."""
    dtype, is_wide = skeleton.dtype, internals.kept_in_float32(skeleton.base)
    if model.config.dtype in (dtype, None):  # otherwise its library has chosen another
        shapes = {name: parameter.shape for name, parameter in skeleton.base.named_parameters()}
        for name, p in model.named_parameters():
            if type(p) is nn.Parameter and p.dtype in DTYPES and shapes.get(name) == p.shape and not is_wide(name):
                p.data = p.data.to(dtype)
        for module in model.modules():
            if asked and isinstance(vars(module).get("compute_dtype"), torch.dtype):  # bitsandbytes
                module.compute_dtype = dtype
    if asked and (found := LanguageModel(model).dtype) != dtype:
        raise ModelError(f"this quantised checkpoint loads only in {found}, not in {dtype}; leave dtype out")


def _with_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    assert checkpoint.adapter
    peft, (name, revision), weights = import_extra("peft", "peft"), checkpoint.adapter, checkpoint.adapter_files[1]
    with BUILDING, explained(f"load the adapter {name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(model, name, revision=revision)
        # By their sizes, since peft renames and joins tensors as it loads them.
        if weights and weights.suffix == ".safetensors":
            state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            taken = {key: tensor for key, tensor in state.items() if "lora_" in key}
            stored = {key: tensor for key, tensor in read_header(weights).items() if "lora_" in key}
            if sum(math.prod(t.shape) for t in stored.values()) > sum(t.numel() for t in taken.values()):
                raise ModelError(
                    f"the adapter {name} has {min(stored.keys() - taken.keys())}, which its config would not use"
                )
    return adapted
