"""Finding bitsandbytes' NF4 and FP4 weights in a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mmlu_fast.engine.storage.parts import beside
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.engine.storage.stored import FileTensor, HostTensor, Stored, read_whole
from mmlu_fast.kernels.dequantise.bnb import Bnb

STATE = ".quant_state.bitsandbytes__"


def bnb_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    """Each weight's shape and block size are in a tensor of JSON text beside it."""
    weights = []
    for tensor, text in read_whole(tensor for key, tensor in tensors.items() if STATE in key).items():
        state, name = json.loads(text.numpy().tobytes()), tensor.name.partition(STATE)[0]
        codes, *others = beside(tensors, tensor.name, name, ["", ".absmax", ".quant_map"])
        parts: list[Stored] = [replace(codes, shape=(codes.nbytes,), dtype=torch.uint8), *others]
        if is_nested := "nested_offset" in state:
            parts += beside(tensors, tensor.name, name, [".nested_absmax", ".nested_quant_map"])
            offset = torch.tensor([state["nested_offset"]], dtype=torch.float32, device="cpu")
            parts.append(HostTensor(tensor.name, offset))
        layout = Bnb(block_size=state["blocksize"], nested_size=state["nested_blocksize"] if is_nested else 0)
        weights.append(_weight(name, tuple(state["shape"]), layout, parts))
    return weights


def _weight(name: str, shape: tuple[int, ...], layout: Bnb, parts: list[Stored]) -> Quantised:
    """The blocks of a stack run on from one matrix into the next, so it is dequantised as a matrix of flat rows."""
    flat = Quantised.of(name, (shape[0], torch.Size(shape[1:]).numel()), layout, parts)
    return replace(flat, shape=shape, flat_rows=len(shape) != 2)
