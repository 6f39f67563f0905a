"""Weights of one byte each beside their scales: every variant of FP8, and compressed-tensors' int8."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.quantised import ROWS, Cut, Quantised, spread
from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def fp8_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    weights = []
    for key, tensor in tensors.items():
        if tensor.dtype in FP8 and not key.endswith("scale"):
            names = (f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale")
            if (scale := next((tensors[name] for name in names if name in tensors), None)) is None:
                raise ModelError(f"{key} is in FP8, but the checkpoint has no {key}_scale_inv or _scale")
            if not scale.dtype.is_floating_point:
                if scale.dtype != torch.uint8 or config.get("scale_fmt") != "ue8m0":
                    raise ModelError(
                        f'{scale.name} holds integers, and the config does not call them exponents ("ue8m0")'
                    )
                scale = replace(scale, dtype=torch.float8_e8m0fnu)
            blocks = [config.get("weight_block_size") or (128, 128)]
            weights.append(scaled(tensor, scale, blocks, divides=config.get("weight_scale_semantics") == "inverse"))
    return weights


def scaled(
    tensor: FileTensor, scale: FileTensor, blocks: Sequence[Sequence[int]], *zero: FileTensor, divides: bool = False
) -> Quantised:
    """A weight of one byte a value, with its scale and perhaps its zero point.

    The scale's shape shows whether it is for the whole tensor, for each row or column, or for blocks of one of the
    sizes in `blocks`. Whatever its name it multiplies, except in what gptqmodel writes, where it `divides`.
    """
    *lead, rows, columns = tensor.shape
    shape = scale.shape
    if math.prod(shape) == 1:
        shape = (1,) * len(tensor.shape)
    elif shape in (tensor.shape[:-1], tuple(lead)):
        shape += (1,) * (len(tensor.shape) - len(shape))
    kinds = [*blocks, (rows, columns), (1, columns), *([(rows, 1)] if lead else [])]
    counts = [(*lead, -(-rows // block_rows), -(-columns // block_columns)) for block_rows, block_columns in kinds]
    if math.prod(shape) > 1 and shape not in counts:
        size = "×".join(map(str, kinds[0]))
        raise ModelError(f"{scale.name} has shape {list(scale.shape)}, but {size} blocks need {list(counts[0])}")
    block = kinds[counts.index(shape)] if shape in counts else (rows, columns)
    cut = None if shape[0] == 1 else ROWS if lead else Cut(per_row=Fraction(1, block[0]))

    def dequantise(values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        upcast = values.float()
        if zeros is not None:
            upcast -= spread(zeros.float(), upcast.shape, block)
        return (upcast.div_ if divides else upcast.mul_)(spread(scales.float(), upcast.shape, block))

    others = [replace(part, shape=shape) for part in (scale, *zero)]
    return Quantised(
        name=tensor.name,
        shape=tensor.shape,
        parts=(tensor, *others),
        cuts=(ROWS, *[cut] * len(others)),
        dequantise=dequantise,
    )
