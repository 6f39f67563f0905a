"""Print the launches and the memory traffic of dequantising one matrix: `python -m bench.counts.dequantise`."""

import os

import torch

from tests.simulated_gpu import simulated_gpu

ROWS, COLUMNS = 256, 1024
SHOWN = [
    "FP8",
    "MXFP4",
    "NVFP4",
    "GPTQ",
    "AWQ",
    "compressed-tensors int4",
    "NF4",
    "GGUF Q8_0",
    "GGUF Q4_K",
    "GGUF Q6_K",
]


def counted(gpu, name, backend):
    """Launches, and bytes for each value."""
    from mmlu_fast.kernels.dequantise import dequantise_into
    from tests.kernels.quantised_formats import random_parts

    layout, parts = random_parts(name, rows=ROWS, columns=COLUMNS, device="cuda")
    out, launches = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda"), []
    dequantise_into(out, layout, parts, backend=backend)  # the first call also checks the kernel
    gpu.on_launch = lambda name, tensors, count, traffic: launches.append((count, traffic))
    dequantise_into(out, layout, parts, backend=backend)
    count, traffic = map(sum, zip(*launches, strict=True))
    return [str(count), f"{traffic / out.numel():.1f}"]


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # which is read when the kernels are imported
    print("| Format | Launches | Bytes a value | Plain PyTorch: launches | Bytes a value |\n|---|---|---|---|---|")
    with simulated_gpu(capability=(9, 0)) as gpu:
        for name in SHOWN:
            print("|", " | ".join([name, *counted(gpu, name, "triton"), *counted(gpu, name, "torch")]), "|")
