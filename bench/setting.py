"""A GPU is measured at the size of an 8B Llama in bfloat16, and a CPU at SmolLM2-135M's in float32.

With MMLU_FAST_BENCH_TINY=1 every case runs at a toy size, which shows only that it works.
"""

import os
import sys

import pytest
import torch
import transformers

from mmlu_fast.benchmark.shapes import SHAPES, random_model

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TINY = os.environ.get("MMLU_FAST_BENCH_TINY") == "1"
SIMULATED = os.environ.get("MMLU_FAST_SIMULATED_GPU") == "1"
SHAPE = SHAPES["tiny"]._replace(vocabulary=2048) if TINY else SHAPES["8b" if ON_GPU else "135m"]
PACK_TOKENS = 256 if TINY else 16384 if ON_GPU else 2048
RUN_MODULE = [sys.executable, "-m", *(["tests.simulated_gpu"] if SIMULATED else [])]
CPU_DTYPES = ["float32", "bfloat16"]  # without its instructions, bfloat16 is upcast and runs at float32's rate
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
cpu_only = pytest.mark.skipif(ON_GPU, reason="measures the CPU; hide the GPU with CUDA_VISIBLE_DEVICES=")


def model_of(shape, layers=None, dtype=DTYPE):
    """Random weights in that shape; for "SmolLM2", the real model."""
    if TINY:
        return random_model(SHAPE, DEVICE, dtype)
    if shape == "SmolLM2":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, use_kernels=False).to(DEVICE)
    return random_model(SHAPES[shape], DEVICE, dtype, layers)


def noise(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


def assert_agree(ours, theirs):
    """Within a few roundings of the largest value: a peer in bfloat16 rounds its intermediate results."""
    unit = 1e-5 if torch.float32 == DTYPE else torch.finfo(DTYPE).eps
    assert (ours.float() - theirs.float()).abs().max() <= 3 * unit * theirs.abs().max()
