"""Pieces of the PyTorch references: unpacking codes, and spreading scales over them."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def fields(words: Tensor, bits: int) -> Tensor:
    """Unpack the unsigned numbers of `bits` bits that fill the last dimension, lowest bits first, as uint8."""
    raw = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits == 0:
        return torch.stack([raw >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    count = raw.shape[-1] * 8 // bits
    first = torch.arange(count, device=raw.device) * bits
    low, high = (raw.index_select(-1, (first // 8 + i).clamp(max=raw.shape[-1] - 1)).short() for i in (0, 1))
    return ((low | high << 8) >> (first % 8).short() & (1 << bits) - 1).to(torch.uint8)


def looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, with no int64 copy of the codes."""
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def byte_values(codes: Tensor) -> Tensor:
    """A new float32 tensor. On a CPU torch converts FP8 one value at a time, and looking up pairs is much faster."""
    in_pairs = codes.is_contiguous() and codes.shape[-1] % 2 == codes.storage_offset() % 2 == 0
    if codes.dtype != torch.float8_e4m3fn or not codes.is_cpu or not in_pairs:
        return codes.to(torch.float32, copy=True)
    return looked_up(_e4m3_pairs(), codes.view(torch.uint16)).view(torch.float32)


@cache
def _e4m3_pairs() -> Tensor:
    every_pair = torch.arange(2**16, device="cpu").to(torch.uint16)
    return every_pair.view(torch.float8_e4m3fn).float().view(torch.int64)


def e2m1_values(codes: Tensor) -> Tensor:
    """Four-bit floats as float32. Each has a sign, two bits of exponent and one of mantissa."""
    every_code = torch.arange(16, device=codes.device)
    exponent, half = (every_code >> 1 & 3).float(), (every_code & 1) / 2
    table = torch.where(exponent > 0, (1 + half) * 2 ** (exponent - 1), half) * (1 - 2 * (every_code >> 3))
    return looked_up(table.float(), codes)


def spread(scales: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Repeat one value for each block of a matrix, so that it broadcasts over `shape`."""
    for dim in (1, 0):
        if scales.shape[dim] > 1 and block[dim] > 1:
            scales = scales.repeat_interleave(block[dim], dim).narrow(dim, 0, shape[dim])
    return scales
