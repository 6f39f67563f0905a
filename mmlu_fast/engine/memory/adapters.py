"""A PEFT adapter given by folder, on a loaded model or on a skeleton that will be streamed."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mmlu_fast.engine.memory.skeleton import blank, install
from mmlu_fast.engine.memory.specs import WeightSpec, direct_specs
from mmlu_fast.engine.model.checkpoint import BUILDING, Checkpoint, explained
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.storage.stored import HostTensor, read_header
from mmlu_fast.errors import ModelError, import_extra


def with_adapter(model: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    assert checkpoint.adapter
    peft, (name, revision), weights = import_extra("peft", "peft"), checkpoint.adapter, checkpoint.adapter_files[1]
    with BUILDING, explained(f"load the adapter {name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(model, name, revision=revision, **options)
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


def adapted_skeleton(
    skeleton: LanguageModel, specs: Mapping[str, WeightSpec], checkpoint: Checkpoint
) -> tuple[LanguageModel, dict[str, WeightSpec]]:
    """The adapter's own weights wait in host memory. peft wraps the base's modules, which renames their parameters."""
    base, host = skeleton.base, torch.device("cpu")
    install(base, {name: blank(p.shape, p.dtype, host) for name, p in base.named_parameters(remove_duplicate=False)})
    names = {p.data_ptr(): name for name, p in base.named_parameters()}
    model = LanguageModel(with_adapter(base, checkpoint, low_cpu_mem_usage=True, torch_device="cpu"), skeleton.device)
    found = dict(specs)
    for name, p in model.base.named_parameters(remove_duplicate=False):
        if p.data_ptr() not in names:
            found |= direct_specs({name: HostTensor(name, p)})
        elif (own := names[p.data_ptr()]) != name and own in specs:
            found[name] = replace(specs[own], renamed=specs[own].renamed | {own: name})
    return model, found
