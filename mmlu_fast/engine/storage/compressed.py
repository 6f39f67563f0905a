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
    return [group for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)]


def is_readable(config: Mapping[str, Any]) -> bool:
    """Not if it is sparse, or rotated by transforms that a server would undo at run time."""
    layouts = {group.get("format") or config.get("format") for group in schemes(config)}
    dense = (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
    return bool(layouts) and layouts <= _LAYOUTS and dense and not config.get("transform_config")


def compressed_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    stated = [group["weights"] for group in schemes(config) if group.get("weights")]
    blocks = [own.get("block_structure") or (1, own["group_size"]) for own in stated if _has_blocks(own)]
    shapes = read_whole(tensor for key, tensor in tensors.items() if key.endswith(".weight_shape"))
    weights = []
    for stem, (words, scale) in siblings(tensors, "_packed", "_scale"):
        if words.dtype == torch.uint8:
            columns = 2 * words.shape[1]
            require_shapes({scale: (words.shape[0], columns // (32 if scale.dtype == torch.uint8 else 16))})
            whole = [tensors[name] for name in [f"{stem}_global_scale"] if name in tensors]
            parts, cuts = (words, as_exponents(scale), *whole), (ROWS, ROWS, *[None] * len(whole))
            weights.append(Quantised(stem, (words.shape[0], columns), parts, cuts, fp4_values))
        else:
            (shape,) = beside(tensors, words.name, stem, ["_shape"])
            weights.append(_integers(stem, tensors, shapes[shape].tolist(), {own["num_bits"] for own in stated}))
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.dtype in (*FP8, torch.int8):
            (scale,) = beside(tensors, key, key, ["_scale"])
            zero = [tensors[name] for name in [f"{key}_zero_point"] if name in tensors]
            weights.append(scaled(tensor, as_exponents(scale), blocks, *zero))
    return weights


def _has_blocks(weights: Mapping[str, Any]) -> bool:
    return bool(weights.get("block_structure")) or (weights.get("group_size") or -1) > 0


def _integers(stem: str, tensors: Mapping[str, FileTensor], shape: list[int], widths: set[int]) -> Quantised:
    """Values and zeros are both stored with half their range added. Zeros are packed down the rows."""
    (rows, columns), words, scale = shape, tensors[f"{stem}_packed"], tensors[f"{stem}_scale"]
    bits = min(widths, key=lambda bits: abs(words.shape[1] * 32 - columns * bits))
    scale = replace(scale, shape=(1, 1)) if scale.shape in ((), (1,)) else scale
    groups = scale.shape[-1]
    require_shapes({words: (rows, -(-columns * bits // 32)), scale: (scale.shape[0] if groups == 1 else rows, groups)})
    parts, cuts = {"words": words, "scales": scale}, [ROWS, ROWS if scale.shape[0] > 1 else None]
    if zeros := tensors.get(f"{stem}_zero_point"):
        require_shapes({zeros: (-(-rows * bits // 32), groups)})
        parts["zeros"], cuts = zeros, [*cuts, Cut(0, Fraction(bits, 32))]
    if order := tensors.get(f"{stem}_g_idx"):
        require_shapes({order: (columns,)})
        parts["order"], cuts = order, [*cuts, None]
    if columns % groups:
        raise ModelError(f"{scale.name} has {groups} groups, which do not divide {columns} inputs")

    def dequantise(*given: Tensor) -> Tensor:
        own = dict(zip(parts, given, strict=True))
        values = fields(own["words"], bits)[:, :columns].float()

        def by_column(of_groups: Tensor) -> Tensor:
            if "order" in own:
                return of_groups.index_select(1, own["order"])
            return spread(of_groups, values.shape, (1, columns // groups))

        zero = by_column(fields(own["zeros"].T, bits).T[: len(values)]) if "zeros" in own else 1 << bits - 1
        return values.sub_(zero).mul_(by_column(own["scales"]))

    return Quantised(stem, (rows, columns), tuple(parts.values()), tuple(cuts), dequantise)
