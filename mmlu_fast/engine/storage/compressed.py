"""compressed-tensors: packed integers, NVFP4 and MXFP4, and a byte a weight in FP8 or int8."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.fp4 import as_exponents, fp4_values
from mmlu_fast.engine.storage.parts import beside, require_shapes, siblings
from mmlu_fast.engine.storage.quantised import ROWS, Cut, Quantised, fields, spread
from mmlu_fast.engine.storage.scaled import FP8, scaled
from mmlu_fast.engine.storage.stored import FileTensor, read_whole
from mmlu_fast.errors import ModelError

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
    shapes = read_whole(tensor for key, tensor in tensors.items() if key.endswith(".weight_shape"))
    weights = []
    for stem, (words, scale) in siblings(tensors, "_packed", "_scale"):
        if words.dtype == torch.uint8:
            columns = 2 * words.shape[1]
            require_shapes({scale: (words.shape[0], columns // (32 if scale.dtype == torch.uint8 else 16))})
            global_scale = [tensors[name] for name in [f"{stem}_global_scale"] if name in tensors]
            parts, cuts = (words, as_exponents(scale), *global_scale), (ROWS, ROWS, *[None] * len(global_scale))
            weights.append(
                Quantised(name=stem, shape=(words.shape[0], columns), parts=parts, cuts=cuts, dequantise=fp4_values)
            )
        else:
            (shape,) = beside(tensors, words.name, stem, ["_shape"])
            stated_bits = {scheme["num_bits"] for scheme in stated}
            weights.append(_integers(stem, tensors, shape=shapes[shape].tolist(), stated_bits=stated_bits))
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.dtype in (*FP8, torch.int8):
            (scale,) = beside(tensors, key, key, ["_scale"])
            zero = [tensors[name] for name in [f"{key}_zero_point"] if name in tensors]
            weights.append(scaled(tensor, as_exponents(scale), blocks, *zero))
    return weights


def _has_blocks(weights: Mapping[str, Any]) -> bool:
    return bool(weights.get("block_structure")) or (weights.get("group_size") or -1) > 0


def _integers(stem: str, tensors: Mapping[str, FileTensor], *, shape: list[int], stated_bits: set[int]) -> Quantised:
    """Values and zeros are both stored with half their range added. Zeros are packed down the rows."""
    (rows, columns), words, scale = shape, tensors[f"{stem}_packed"], tensors[f"{stem}_scale"]
    bits = min(stated_bits, key=lambda bits: abs(words.shape[1] * 32 - columns * bits))
    scale = replace(scale, shape=(1, 1)) if scale.shape in ((), (1,)) else scale
    groups = scale.shape[-1]
    require_shapes({words: (rows, -(-columns * bits // 32)), scale: (scale.shape[0] if groups == 1 else rows, groups)})
    parts, cuts = {"words": words, "scales": scale}, [ROWS, ROWS if scale.shape[0] > 1 else None]
    if zeros := tensors.get(f"{stem}_zero_point"):
        require_shapes({zeros: (-(-rows * bits // 32), groups)})
        parts["zeros"], cuts = zeros, [*cuts, Cut(per_row=Fraction(bits, 32))]
    if order := tensors.get(f"{stem}_g_idx"):
        require_shapes({order: (columns,)})
        parts["order"], cuts = order, [*cuts, None]
    if columns % groups:
        raise ModelError(f"{scale.name} has {groups} groups, which do not divide {columns} inputs")

    def dequantise(*given: Tensor) -> Tensor:
        part = dict(zip(parts, given, strict=True))
        values = fields(part["words"], bits)[:, :columns].float()

        def by_column(of_groups: Tensor) -> Tensor:
            if "order" in part:
                return of_groups.index_select(1, part["order"])
            return spread(of_groups, values.shape, (1, columns // groups))

        zero = by_column(fields(part["zeros"].T, bits).T[: len(values)]) if "zeros" in part else 1 << bits - 1
        return values.sub_(zero).mul_(by_column(part["scales"]))

    return Quantised(
        name=stem, shape=(rows, columns), parts=tuple(parts.values()), cuts=tuple(cuts), dequantise=dequantise
    )
