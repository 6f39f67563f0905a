"""A digest of everything about a model in this process but the values of its weights."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.fingerprint import config_text
from mmlu_fast.engine.model.language_model import LanguageModel

_BOOKKEEPING = {*vars(nn.Module()), "name_or_path"} - {
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
}


def structure_digest(model: LanguageModel) -> bytes:
    libraries: Any = torch.backends.cuda, torch.backends.mkldnn
    parts = [library.matmul.fp32_precision for library in libraries]
    configs: dict[int, Any] = {}
    for name, module in model.outermost.named_modules():
        attributes = [
            (key, _described(value, configs)) for key, value in vars(module).items() if key not in _BOOKKEEPING
        ]
        parts.append((name, id(type(module)), id(type(module).forward), sorted(attributes, key=lambda item: item[0])))
    return hashlib.sha256(repr(parts).encode()).digest()


def _described(value: Any, configs: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return value
    if isinstance(value, Tensor):
        return type(value).__name__, value.shape, value.dtype, value.device
    if isinstance(value, Mapping):  # hooks are held under numbers that only count up
        return [(isinstance(key, str) and key, _described(inner, configs)) for key, inner in value.items()]
    if isinstance(value, list | tuple | set):
        return [_described(inner, configs) for inner in (sorted(value, key=str) if isinstance(value, set) else value)]
    if isinstance(value, PreTrainedConfig):
        if id(value) not in configs:
            text = config_text(value) + str(internals.implementations(value))
            configs[id(value)] = hashlib.sha256(text.encode()).hexdigest()
        return configs[id(value)]
    code = value.func if isinstance(value, partial) else value
    return id(getattr(code, "__code__", type(code)))
