"""Finding four-bit floats in a checkpoint: gpt-oss's MXFP4, and any weight of FP4 pairs beside its scales."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from mmlu_fast.engine.storage.parts import as_exponents, siblings
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise.fp4 import Fp4
from mmlu_fast.kernels.dequantise.scaled import FLOAT8_TYPES

_MX_GROUP, _NV_GROUP = 32, 16


def mxfp4_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    """gpt-oss's experts: stored as [experts, outputs, groups, 16], and used as [experts, inputs, outputs]."""
    weights, layout = [], Fp4(group_size=_MX_GROUP, scale_type="e8m0")
    for stem, (blocks, scales) in siblings(tensors, "_blocks", "_scales"):
        experts, outputs, groups = scales.shape
        codes = replace(blocks, shape=(*blocks.shape[:-2], math.prod(blocks.shape[-2:])))
        shape = (experts, _MX_GROUP * groups, outputs)
        weights.append(Quantised.of(stem, shape, layout, [codes, as_exponents(scales)], transposed=True))
    return weights


def fp4_weight(
    name: str,
    pairs: FileTensor,
    scales: FileTensor,
    *global_scale: FileTensor,
    that: Literal["multiplies", "divides"] = "multiplies",
) -> Quantised:
    """MXFP4, or with a `global_scale` NVFP4. The pairs run along the last dimension.

    In a stack that is used as [experts, inputs, outputs], as Llama 4's and gpt-oss's are, they run along the inputs.
    """
    if len(pairs.shape) < 2:
        raise ModelError(f"{pairs.name} in {pairs.file.name} has shape {list(pairs.shape)}, which is not a matrix")
    scales, (*stack, rows, columns) = as_exponents(scales), pairs.shape
    by_columns = bool(stack) and scales.shape[-1:] == (columns,)
    shape = (*stack, 2 * rows, columns) if by_columns else (*stack, rows, 2 * columns)
    layout = Fp4(
        group_size=_NV_GROUP if global_scale or scales.dtype == torch.float8_e4m3fn else _MX_GROUP,
        scale_type=FLOAT8_TYPES.get(scales.dtype, "plain"),
        global_scale=that if global_scale else None,
        by_columns=by_columns,
    )
    parts = [replace(pairs, dtype=torch.uint8), scales, *global_scale]
    return Quantised.of(name, shape, layout, parts, transposed=by_columns)
