"""GGUF's tensors. The common block types have a kernel, and the gguf package dequantises the rest on the host."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.quantised import Quantised, Weight, transformed
from mmlu_fast.engine.storage.stored import FileTensor, Shard
from mmlu_fast.errors import ModelError, import_extra
from mmlu_fast.kernels.dequantise.ggml import BLOCK_TYPES, Ggml, halves_from_pairs
from mmlu_fast.kernels.dequantise.layout import ROWS

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def ggml_weight(name: str, kind: Any, shape: tuple[int, ...], file: Shard, offset: int) -> Weight:
    """The weight at `offset` in a file. `kind` is its `GGMLQuantizationType`, and `shape` counts values."""
    if kind.name in _PLAIN:
        return FileTensor(name=name, shape=shape, dtype=_PLAIN[kind.name], file=file, offset=offset)
    gguf = import_extra("gguf", "gguf")
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    row_bytes = shape[-1] // block_values * block_bytes
    raw = FileTensor(name=name, shape=(*shape[:-1], row_bytes), dtype=torch.uint8, file=file, offset=offset)
    if kind.name in BLOCK_TYPES and len(shape) in (2, 3):
        return Quantised.of(name, shape, Ggml.of(kind.name), [raw])
    if not hasattr(gguf.quants, kind.name):
        raise ModelError(f"{name} in {file.name} is of type {kind.name}, which the gguf package cannot dequantise")

    def on_host(rows: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind)).to(rows.device)

    return Quantised(name=name, shape=shape, parts=(raw,), cuts=(ROWS,), dequantise=on_host)


def without_rope_permutation(weight: Weight, head_size: int) -> Weight:
    """A query or key projection with its rows in transformers' order. The kernel writes them so at no cost."""
    if isinstance(weight, Quantised) and isinstance(weight.dequantise, Ggml) and len(weight.shape) == 2:
        layout = replace(weight.dequantise, paired_head_size=head_size)
        return replace(weight, dequantise=layout, rows_together=head_size)
    return transformed(weight, partial(halves_from_pairs, head_size=head_size), rows_together=head_size)
