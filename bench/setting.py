"""A GPU is measured at the size of an 8B Llama in bfloat16, and a CPU at SmolLM2-135M's in float32."""

import pytest
import torch

from mmlu_fast.benchmark.shapes import SHAPES

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SHAPE = SHAPES["8b" if ON_GPU else "135m"]
PACK_TOKENS = 16384 if ON_GPU else 1024
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
cpu_only = pytest.mark.skipif(ON_GPU, reason="measures the CPU; hide the GPU with CUDA_VISIBLE_DEVICES=")


def noise(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


def assert_agree(ours, theirs):
    """Within a few roundings of the largest value: a peer in bfloat16 rounds its intermediate results."""
    unit = 1e-5 if torch.float32 == DTYPE else torch.finfo(DTYPE).eps
    assert (ours.float() - theirs.float()).abs().max() <= 3 * unit * theirs.abs().max()
