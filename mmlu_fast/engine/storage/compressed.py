"""Finding compressed-tensors' weights: integers in words, NVFP4 and MXFP4, and a byte a weight in FP8 or int8."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from mmlu_fast.engine.storage.fp4 import fp4_weight
from mmlu_fast.engine.storage.integers import group_size_of
from mmlu_fast.engine.storage.parts import as_exponents, beside, require_words, siblings, those_present
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.engine.storage.scaled import FP8, scaled
from mmlu_fast.engine.storage.stored import FileTensor, read_whole
from mmlu_fast.kernels.dequantise.integers import CompressedIntegers

_LAYOUTS = {f"{kind}-quantized" for kind in ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack")}


def schemes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The config's groups, each of which says how some layers' weights and activations are quantised."""
    return [group for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)]


def is_readable(config: Mapping[str, Any]) -> bool:
    """Whether we can dequantise it: not if it is sparse, or rotated by transforms that are undone at run time."""
    layouts = {group.get("format") or config.get("format") for group in schemes(config)}
    dense = (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
    return bool(layouts) and layouts <= _LAYOUTS and dense and not config.get("transform_config")


def compressed_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    stated = [group["weights"] for group in schemes(config) if group.get("weights")]
    blocks = [scheme.get("block_structure") or (1, scheme["group_size"]) for scheme in stated if _has_blocks(scheme)]
    stated_bits = {scheme["num_bits"] for scheme in stated}
    shapes = read_whole(tensor for key, tensor in tensors.items() if key.endswith(".weight_shape"))
    weights = []
    for stem, (codes, scales) in siblings(tensors, "_packed", "_scale"):
        if codes.dtype == torch.uint8:
            global_scale = those_present(tensors, f"{stem}_global_scale")
            weights.append(fp4_weight(stem, codes, scales, *global_scale, that="divides"))
        else:
            (shape,) = beside(tensors, codes.name, stem, ["_shape"])
            weights.append(_integers(stem, tensors, shape=shapes[shape].tolist(), stated_bits=stated_bits))
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.dtype in (*FP8, torch.int8):
            (scales,) = beside(tensors, key, key, ["_scale"])
            weights.append(scaled(tensor, as_exponents(scales), blocks, *those_present(tensors, f"{key}_zero_point")))
    return weights


def _has_blocks(weights: Mapping[str, Any]) -> bool:
    return bool(weights.get("block_structure")) or (weights.get("group_size") or -1) > 0


def _integers(stem: str, tensors: Mapping[str, FileTensor], *, shape: list[int], stated_bits: set[int]) -> Quantised:
    columns, codes, scales = shape[-1], tensors[f"{stem}_packed"], tensors[f"{stem}_scale"]
    zeros, order = those_present(tensors, f"{stem}_zero_point"), those_present(tensors, f"{stem}_g_idx")
    require_words(codes, *zeros)
    layout = CompressedIntegers(
        bits=min(stated_bits, key=lambda bits: abs(codes.shape[-1] * 32 - columns * bits)),
        group_size=group_size_of(scales, groups=scales.shape[-1] if scales.shape else 1, inputs=columns),
        reordered=bool(order),
        has_zeros=bool(zeros),
        one_scale=math.prod(scales.shape) == 1,
    )
    return Quantised.of(stem, shape, layout, [codes, scales, *zeros, *order])
