"""Four-bit floats, two to a byte: MXFP4 with a power of two for each 32, and NVFP4 with an FP8 scale for each 16."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.parts import require_shapes, siblings
from mmlu_fast.engine.storage.quantised import ROWS, Quantised, fields, looked_up
from mmlu_fast.engine.storage.stored import FileTensor


def fp4_values(pairs: Tensor, scales: Tensor, divisor: Tensor | None = None) -> Tensor:
    """Dequantise codes of [..., bytes] with scales of [..., groups], to float32 [..., values]."""
    codes = torch.arange(16, device=pairs.device)
    exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
    table = torch.where(exponent > 0, (1 + half) * 2 ** (exponent - 1), half) * (1 - 2 * (codes >> 3))
    values = looked_up(table.float(), fields(pairs, 4)).unflatten(-1, (scales.shape[-1], -1))
    factors = scales.float() if divisor is None else scales.float() / divisor.float()
    return values.mul_(factors[..., None]).flatten(-2)


def as_exponents(scales: FileTensor) -> FileTensor:
    """A scale that is stored as a plain byte is a power of two."""
    return replace(scales, dtype=torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def mxfp4_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    """gpt-oss's experts: stored as [experts, outputs, groups, 16], and used as [experts, inputs, outputs]."""
    weights = []
    for stem, (blocks, scales) in siblings(tensors, "_blocks", "_scales"):
        require_shapes({blocks: (*scales.shape, 16)})
        experts, outputs, groups = scales.shape
        weights.append(
            Quantised(
                name=stem,
                shape=(experts, 32 * groups, outputs),
                parts=(blocks, as_exponents(scales)),
                cuts=(ROWS, ROWS),
                dequantise=_dequantise_experts,
            )
        )
    return weights


def _dequantise_experts(blocks: Tensor, scales: Tensor) -> Tensor:
    return fp4_values(blocks.flatten(-2), scales).mT
