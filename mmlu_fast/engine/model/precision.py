"""The precision in which a model really computes. A quantised layer may round a float32 input to 16 bits."""

from typing import Any

import torch
from torch import nn


def real_precision(model: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The coarsest of `dtype` and the dtypes that the model's quantised linear layers are seen to compute in."""
    one_of_each_kind = {
        (type(m), type(m._parameters.get("weight")), vars(m).get("compute_dtype")): m
        for m in model.modules()
        if isinstance(vars(m).get("in_features"), int)
        and next(m.children(), None) is None
        and not (type(m) is nn.Linear and type(m._parameters.get("weight")) is nn.Parameter)
    }
    found = [_input_precision(module, dtype) for module in one_of_each_kind.values()]
    return max([dtype, *found], key=lambda kind: torch.finfo(kind).eps)


def _input_precision(module: Any, dtype: torch.dtype) -> torch.dtype:
    """Inputs of 1 and -1 are moved by a quarter of an ulp. A layer that downcasts them gives the same bits."""
    held = next(iter([*module.parameters(), *module.buffers()]), None)
    if held is None or held.is_meta:
        return dtype
    signs = torch.randn((1, 4, module.in_features), generator=torch.Generator().manual_seed(0), device="cpu").sign()
    inputs = signs.to(held.device, dtype)
    output = module(inputs)
    for coarser in (torch.bfloat16, torch.float16):
        if torch.finfo(coarser).eps > torch.finfo(dtype).eps:
            unmoved = torch.equal(module(inputs * (1 + torch.finfo(coarser).eps / 4)), output)
            if unmoved and not torch.equal(module(2 * inputs), output):
                return coarser
    return dtype
