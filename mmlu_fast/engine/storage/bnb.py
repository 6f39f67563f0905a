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
    """Each weight's shape and block size are in a tensor of JSON text beside it."""
    weights = []
    for tensor, text in read_whole(tensor for key, tensor in tensors.items() if STATE in key).items():
        state, name = json.loads(text.numpy().tobytes()), tensor.name.partition(STATE)[0]
        shape, block_size = tuple(state["shape"]), state["blocksize"]
        count, columns = math.prod(shape), math.prod(shape[1:])
        # By suffix, how many values share an entry; None for a table that every row needs.
        values_per_entry = {"": 2, ".absmax": block_size, ".quant_map": None}
        if "nested_offset" in state:
            values_per_entry |= {".nested_absmax": block_size * state["nested_blocksize"], ".nested_quant_map": None}
        codes, scales, *tables = beside(tensors, tensor.name, name, list(values_per_entry))
        codes = replace(codes, shape=(codes.nbytes,), dtype=torch.uint8)
        require_shapes({codes: (-(-count // 2),), scales: (-(-count // block_size),)})
        weights.append(
            Quantised(
                name=name,
                shape=shape,
                parts=(codes, scales, *tables),
                cuts=tuple(
                    Cut(per_row=Fraction(columns, size)) if size else None for size in values_per_entry.values()
                ),
                dequantise=partial(_dequantise, state=state, columns=columns),
            )
        )
    return weights


def _dequantise(
    codes: Tensor, scales: Tensor, table: Tensor, *nested: Tensor, state: Mapping[str, Any], columns: int
) -> Tensor:
    codes, scales = codes.flatten(), scales.flatten()
    if nested:
        nested_scales, nested_table = nested
        scales = _scaled_by_block(looked_up(nested_table, scales), nested_scales, state["nested_blocksize"])
        scales = scales + state["nested_offset"]
    values = looked_up(table.float(), torch.stack([codes >> 4, codes & 15], -1).flatten())
    return _scaled_by_block(values, scales, state["blocksize"])[: len(values) // columns * columns]


def _scaled_by_block(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    return values.mul_(scales.repeat_interleave(block_size)[: len(values)])
