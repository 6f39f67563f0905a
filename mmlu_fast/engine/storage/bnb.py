"""bitsandbytes' NF4 and FP4: codes into a table, with a scale for each block that may itself be quantised."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.parts import beside, require_shapes
from mmlu_fast.engine.storage.quantised import Cut, Quantised, looked_up
from mmlu_fast.engine.storage.stored import FileTensor, read_whole

STATE = ".quant_state.bitsandbytes__"


def bnb_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    weights = []
    for tensor, text in read_whole(tensor for key, tensor in tensors.items() if STATE in key).items():
        state, key = json.loads(text.numpy().tobytes()), tensor.name.partition(STATE)[0]
        suffixes = ["", ".absmax", ".quant_map", *[".nested_absmax", ".nested_quant_map"] * ("nested_offset" in state)]
        codes, *others = beside(tensors, tensor.name, key, suffixes)
        shape, codes = tuple(state["shape"]), replace(codes, shape=(codes.nbytes,), dtype=torch.uint8)
        count, columns, block = math.prod(shape), math.prod(shape[1:]), state["blocksize"]
        require_shapes({codes: (-(-count // 2),), others[0]: (-(-count // block),)})
        sizes = (2, block, None, block * state.get("nested_blocksize", 1), None)[: len(suffixes)]
        cuts = tuple(Cut(0, Fraction(columns, size)) if size else None for size in sizes)
        weights.append(Quantised(key, shape, (codes, *others), cuts, partial(_dequantise, state, columns)))
    return weights


def _dequantise(
    state: Mapping[str, Any], columns: int, pairs: Tensor, scales: Tensor, table: Tensor, *nested: Tensor
) -> Tensor:
    pairs, scales = pairs.flatten(), scales.flatten()
    if nested:
        scales = _in_blocks(looked_up(nested[1], scales), nested[0], state["nested_blocksize"]) + state["nested_offset"]
    values = looked_up(table.float(), torch.stack([pairs >> 4, pairs & 15], -1).flatten())
    return _in_blocks(values, scales, state["blocksize"])[: len(values) // columns * columns]


def _in_blocks(values: Tensor, scales: Tensor, size: int) -> Tensor:
    return values.mul_(scales.repeat_interleave(size)[: len(values)])
