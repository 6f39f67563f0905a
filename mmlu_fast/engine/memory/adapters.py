"""A PEFT adapter given by folder, on a loaded model or on a skeleton that will be streamed."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mmlu_fast.engine.memory.skeleton import blank, install
from mmlu_fast.engine.memory.specs import WeightSpec, direct_specs
from mmlu_fast.engine.model.adapter_files import Adapter
from mmlu_fast.engine.model.checkpoint import BUILDING, explained
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.storage.stored import HostTensor
from mmlu_fast.errors import ModelError, import_extra


def with_adapter(model: Any, adapter: Adapter, **options: Any) -> Any:
    """The model inside a `PeftModel`. `options` are for its `from_pretrained`."""
    peft = import_extra("peft", "peft")
    with BUILDING, explained(f"load the adapter {adapter.name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision, **options)
        # peft renames and joins tensors as it loads them, so only their sizes show that one was passed over.
        state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        loaded = {key: tensor.numel() for key, tensor in state.items() if "lora_" in key}
        stored = {key: math.prod(shape) for key, shape in adapter.shapes.items() if "lora_" in key}
        if sum(stored.values()) > sum(loaded.values()):
            unused = min(stored.keys() - loaded.keys())
            raise ModelError(f"the adapter {adapter.name} has {unused}, which its config would not use")
    return adapted


def adapted_skeleton(
    skeleton: LanguageModel, specs: Mapping[str, WeightSpec], adapter: Adapter
) -> tuple[LanguageModel, dict[str, WeightSpec]]:
    """The skeleton with the adapter, and the specs of all its parameters. The adapter's weights wait in host memory.

    peft wraps the base's modules, which renames their parameters. Their blanks are recognised by address.
    """
    base, host = skeleton.base, torch.device("cpu")
    install(base, {name: blank(p.shape, p.dtype, host) for name, p in base.named_parameters(remove_duplicate=False)})
    base_names = {parameter.data_ptr(): name for name, parameter in base.named_parameters()}
    model = LanguageModel(with_adapter(base, adapter, low_cpu_mem_usage=True, torch_device="cpu"), skeleton.device)
    all_specs = dict(specs)
    for name, parameter in model.base.named_parameters(remove_duplicate=False):
        base_name = base_names.get(parameter.data_ptr())
        if base_name is None:
            all_specs |= direct_specs({name: HostTensor(name, parameter)})
        elif base_name != name and base_name in specs:
            all_specs[name] = replace(specs[base_name], renamed=specs[base_name].renamed | {base_name: name})
    return model, all_specs
