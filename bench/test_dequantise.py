"""One matrix, as large as an MLP's. On a CPU the plain PyTorch is what runs, so only a GPU has anything to compare."""

from functools import partial

import pytest
import torch

from bench.setting import DEVICE, DTYPE, SHAPE, SIMULATED, TINY, assert_agree, gpu_only
from mmlu_fast.kernels.dequantise import dequantise_into
from tests.kernels.quantised_formats import random_parts

FORMATS = ["FP8", "MXFP4", "NVFP4", "GPTQ", "AWQ", "NF4", "GGUF Q8_0", "GGUF Q4_K"]


@gpu_only
@pytest.mark.parametrize("way", ["ours", "PyTorch", *([] if SIMULATED else ["torch.compile"])])
@pytest.mark.parametrize("name", FORMATS[:1] if TINY else FORMATS)
def test_dequantise(time_kernel, name, way):
    rows, columns = (128, 256) if TINY else (SHAPE.intermediate_size, SHAPE.hidden_size)
    layout, parts = random_parts(name, rows=rows, columns=columns, device=DEVICE)
    by_name = {part_name: part[0] for part_name, part in zip(layout.parts(rows, columns), parts, strict=True)}
    out = torch.empty(rows, columns, dtype=DTYPE, device=DEVICE)

    def by_pytorch():
        return layout.reference(rows, columns, **by_name).to(DTYPE)

    work = partial(dequantise_into, out, layout, parts) if way == "ours" else by_pytorch
    if way == "torch.compile":
        torch.compiler.reset()  # each format would count as a recompilation
        work = torch.compile(by_pytorch)
    assert_agree(work(), by_pytorch())
    time_kernel(f"dequantise, {name}", work, moved=out.nbytes + sum(part.nbytes for part in parts))
