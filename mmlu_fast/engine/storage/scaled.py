"""Finding weights of single bytes beside their scales: FP8 in every variant, and the FP4 that is stored among it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mmlu_fast.engine.storage.fp4 import fp4_weight
from mmlu_fast.engine.storage.parts import as_exponents, beside, those_present
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise.scaled import FLOAT8_TYPES, Scaled

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MX_BLOCK = (1, 32)


def fp8_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    """Each weight's dtype and scales say what it is, since DeepSeek and ModelOpt mix formats in one checkpoint."""
    weights = []
    for key, tensor in tensors.items():
        is_fp4 = bool(config) and tensor.dtype in (torch.int8, torch.uint8)
        if not (is_fp4 or tensor.dtype in FP8) or key.endswith(("scale", "scale_inv")):
            continue
        scales = those_present(
            tensors, f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale", f"{key.removesuffix('.weight')}.scale"
        )
        if scales:
            weights.append(_fp4(tensor, scales[0], tensors) if is_fp4 else _fp8(tensor, scales[0], config))
        elif not is_fp4:
            raise ModelError(f"{key} is in FP8, but the checkpoint has no {key}_scale_inv or _scale")
    return weights


def _fp4(pairs: FileTensor, scales: FileTensor, tensors: Mapping[str, FileTensor]) -> Quantised:
    is_nvfp4 = scales.dtype == torch.float8_e4m3fn
    global_scale = beside(tensors, scales.name, scales.name, ["_2"]) if is_nvfp4 else []
    return fp4_weight(pairs.name, pairs, scales, *global_scale)


def _fp8(codes: FileTensor, scales: FileTensor, config: Mapping[str, Any]) -> Quantised:
    if not scales.dtype.is_floating_point and (scales.dtype != torch.uint8 or config.get("scale_fmt") != "ue8m0"):
        raise ModelError(f'{scales.name} holds integers, and the config does not call them exponents ("ue8m0")')
    scales, blocks = as_exponents(scales), [config.get("weight_block_size") or (128, 128)]
    if scales.dtype == torch.float8_e8m0fnu:
        blocks.append(_MX_BLOCK)
    return scaled(codes, scales, blocks, divides=config.get("weight_scale_semantics") == "inverse")


def scaled(
    codes: FileTensor, scales: FileTensor, blocks: Sequence[Sequence[int]], *zeros: FileTensor, divides: bool = False
) -> Quantised:
    """A weight of one byte a value, with its scales and perhaps its zero points.

    The scales' shape shows whether there is one for the whole matrix, for each row or column, or for each block of one
    of the sizes in `blocks`. Whatever their name they multiply, except in what gptqmodel writes, where each `divides`.
    """
    block_rows, block_columns = _block_of(codes, scales, blocks)
    layout = Scaled(
        code_type=FLOAT8_TYPES.get(codes.dtype, "plain"),
        scale_type=FLOAT8_TYPES.get(scales.dtype, "plain"),
        zero_type=FLOAT8_TYPES.get(zeros[0].dtype, "plain") if zeros else None,
        block_rows=block_rows,
        block_columns=block_columns,
        divides=divides,
    )
    return Quantised.of(codes.name, codes.shape, layout, [codes, scales, *zeros])


def _block_of(codes: FileTensor, scales: FileTensor, stated: Sequence[Sequence[int]]) -> Sequence[int]:
    """The rows and columns that share a scale, with 0 for all of them."""
    *stack, rows, columns = codes.shape
    shape = scales.shape
    if math.prod(shape) == 1 or shape == tuple(stack):
        return 0, 0
    if stack and shape == (*stack, rows) == (*stack, columns):  # models differ in which side is the outputs'
        raise ModelError(
            f"{scales.name} has shape {list(shape)}, which may be a scale for each row or for each column of square "
            f"matrices. Save it as {[*stack, rows, 1]} or {[*stack, 1, columns]}"
        )
    if shape == (*stack, rows):
        return 1, 0
    if stack and shape == (*stack, columns):
        return 0, 1
    if not stack and len(shape) == 4 and shape[1::2] == (1, 1):  # ModelOpt keeps a dimension for each side of a block
        shape = shape[::2]

    def counts(block: Sequence[int]) -> tuple[int, ...]:
        return *stack, -(-rows // (block[0] or rows)), -(-columns // (block[1] or columns))

    blocks = [*stated, (0, 0), (1, 0), *([(0, 1)] if stack else [])]
    for block in blocks:
        if counts(block) == shape:
            return block
    size = f"{blocks[0][0] or rows}×{blocks[0][1] or columns}"
    raise ModelError(f"{scales.name} has shape {list(scales.shape)}, but {size} blocks need {list(counts(blocks[0]))}")
