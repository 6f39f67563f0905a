"""Layouts, each with its parts' dtypes: the formats as they are published, and the options that those leave out."""

from dataclasses import replace

import torch

from mmlu_fast.kernels.dequantise.bnb import Bnb
from mmlu_fast.kernels.dequantise.fp4 import Fp4
from mmlu_fast.kernels.dequantise.ggml import BLOCK_TYPES, Ggml
from mmlu_fast.kernels.dequantise.integers import Awq, CompressedIntegers, Gptq
from mmlu_fast.kernels.dequantise.scaled import Scaled

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
BYTE, WORD, HALF, FLOAT = torch.uint8, torch.int32, torch.float16, torch.float32

PUBLISHED = {
    "FP8": (Scaled(code_type="e4m3", block_rows=128, block_columns=128), (E4M3, FLOAT)),
    "MXFP4": (Fp4(group_size=32, scale_type="e8m0"), (BYTE, E8M0)),
    "NVFP4": (Fp4(group_size=16, scale_type="e4m3", global_scale="multiplies"), (BYTE, E4M3, FLOAT)),
    "GPTQ": (Gptq(bits=4, group_size=128, reordered=True, zero_offset=1), (WORD, HALF, WORD, WORD)),
    "AWQ": (Awq(group_size=128), (WORD, HALF, WORD)),
    "compressed-tensors int4": (CompressedIntegers(bits=4, group_size=32), (WORD, torch.bfloat16)),
    "NF4": (Bnb(block_size=64, nested_size=256), (BYTE, BYTE, FLOAT, FLOAT, FLOAT, FLOAT)),
    **{f"GGUF {name}": (Ggml.of(name), (BYTE,)) for name in BLOCK_TYPES},
}
OPTIONS = {
    "one scale that divides": (Scaled(code_type="e5m2", divides=True), (E5M2, HALF)),
    "int8 with zeros": (Scaled(code_type="plain", zero_type="plain", block_rows=1), (torch.int8, FLOAT, torch.int8)),
    "odd blocks": (Scaled(code_type="e4m3", scale_type="e8m0", block_rows=3, block_columns=5), (E4M3, E8M0)),
    "FP4 by columns": (
        Fp4(group_size=16, scale_type="e4m3", global_scale="divides", by_columns=True),
        (BYTE, E4M3, FLOAT),
    ),
    "GPTQ, 2 bits": (Gptq(bits=2, group_size=0), (WORD, HALF, WORD)),
    "GPTQ, 3 bits": (Gptq(bits=3, group_size=32, zero_offset=1), (WORD, HALF, WORD)),
    "GPTQ, 8 bits": (Gptq(bits=8, group_size=64, zero_offset=1), (WORD, HALF, WORD)),
    "5 bits, reordered": (
        CompressedIntegers(bits=5, group_size=32, reordered=True, has_zeros=True),
        (WORD, FLOAT, WORD, WORD),
    ),
    "8 bits, one scale": (CompressedIntegers(bits=8, group_size=0, one_scale=True), (WORD, FLOAT)),
    "bitsandbytes, not nested": (Bnb(block_size=64), (BYTE, FLOAT, FLOAT)),
    "paired heads": (replace(Ggml.of("Q4_0"), paired_head_size=12), (BYTE,)),
}


def random_parts(name, *, rows, columns, matrices=1, device="cpu"):
    layout, dtypes = (PUBLISHED | OPTIONS)[name]
    return layout, [
        part.to(device) for part in layout.random_parts(dtypes, matrices=matrices, rows=rows, columns=columns)
    ]
