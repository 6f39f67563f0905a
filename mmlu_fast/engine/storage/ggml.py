"""GGUF's block types. The usual ones are dequantised on the device, and the rest on the host by the gguf package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.quantised import ROWS, Quantised, Weight, fields
from mmlu_fast.engine.storage.stored import FileTensor, Shard
from mmlu_fast.errors import ModelError, import_extra

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def ggml_weight(name: str, kind: Any, shape: tuple[int, ...], file: Shard, offset: int) -> Weight:
    """The weight at `offset` in a file. `kind` is its `GGMLQuantizationType`, and `shape` counts values."""
    if kind.name in _PLAIN:
        return FileTensor(name=name, shape=shape, dtype=_PLAIN[kind.name], file=file, offset=offset)
    gguf = import_extra("gguf", "gguf")
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    row_bytes = shape[-1] // block_values * block_bytes
    raw = FileTensor(name=name, shape=(*shape[:-1], row_bytes), dtype=torch.uint8, file=file, offset=offset)
    dequantise = _ON_DEVICE.get(kind.name) or partial(_on_host, gguf, kind)
    if kind.name not in _ON_DEVICE and not hasattr(gguf.quants, kind.name):
        raise ModelError(f"{name} in {file.name} is of type {kind.name}, which the gguf package cannot dequantise")
    return Quantised(
        name=name,
        shape=shape,
        parts=(raw,),
        cuts=(ROWS,),
        dequantise=lambda rows: dequantise(rows.reshape(-1, block_bytes)),
    )


def _on_host(gguf: Any, kind: Any, blocks: Tensor) -> Tensor:
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(blocks.device)


# The functions below take uint8 [blocks, bytes].


def _float16_at(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _planes(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives that many values from its lowest bits, then as many from the next, and so on."""
    runs = raw.unflatten(1, (-1, 1, run))
    return torch.cat([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _blocks_of_32(blocks: Tensor, *, bits: int, has_minimum: bool) -> Tensor:
    codes = _planes(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= fields(blocks[:, -20:-16], 1) << 4
    if has_minimum:
        return codes.float().mul_(_float16_at(blocks, 0)).add_(_float16_at(blocks, 2))
    return codes.float().sub_(1 << bits - 1).mul_(_float16_at(blocks, 0))


def _k_quant(blocks: Tensor, *, bits: int) -> Tensor:
    """Eight sub-blocks of 32 values, each with a scale and a minimum of six bits."""
    first, second, third = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1) * _float16_at(blocks, 0)
    minimums = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1) * _float16_at(blocks, 2)
    codes = _planes(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    return codes.view(-1, 8, 32).float().mul_(scales[..., None]).sub_(minimums[..., None])


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    scales = blocks[:, 192:208].view(torch.int8) * _float16_at(blocks, 208)
    return codes.view(-1, 16, 16).float().sub_(32).mul_(scales[..., None])


_ON_DEVICE: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": partial(_blocks_of_32, bits=4, has_minimum=False),
    "Q4_1": partial(_blocks_of_32, bits=4, has_minimum=True),
    "Q5_0": partial(_blocks_of_32, bits=5, has_minimum=False),
    "Q5_1": partial(_blocks_of_32, bits=5, has_minimum=True),
    "Q8_0": lambda blocks: blocks[:, 2:].view(torch.int8) * _float16_at(blocks, 0),
    "Q4_K": partial(_k_quant, bits=4),
    "Q5_K": partial(_k_quant, bits=5),
    "Q6_K": _q6_k,
}
