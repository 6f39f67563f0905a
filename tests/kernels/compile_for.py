"""Compile every kernel for a GPU that need not be present, as its launcher would: compile_for.py 90

Prints one JSON line for each distinct binary.
"""

import json
import sys
import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmlu_fast.kernels import backends, tuning
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout

GENERATIONS = {75: "turing", 80: "ampere", 86: "small", 90: "hopper"}


def attention(tokens, size, dtype, **options):
    rows = torch.arange(tokens, dtype=torch.int32)
    query, key = torch.empty(tokens, 32, size, dtype=dtype), torch.empty(tokens, 8, size, dtype=dtype)
    tree_attention(query, key, key, TreeLayout(rows, rows, rows + 1), backend="triton", **options)


def llama(tokens, dtype):
    """What a run of an 8B Llama launches."""
    states, weight = torch.empty(tokens, 4096, dtype=dtype), torch.empty(1024, 4096, dtype=dtype)
    rms_norm(states, weight[0], 1e-5, backend="triton")
    for heads in (32, 8):
        rotary_(torch.empty(tokens, heads, 128, dtype=dtype), states[:, :128], states[:, :128], backend="triton")
    attention(tokens, 128, dtype)
    gated_activation_(states, states, "silu", backend="triton")
    choice_softmax(states, weight, [1, 2, 3, 4], backend="triton")
    scan_vocabulary(states, weight, [1, 2, 3, 4], backend="triton")


def every_option(dtype):
    states, weight = torch.empty(100, 1000, dtype=dtype), torch.empty(999, 1000, dtype=dtype)
    head = {"bias": weight[0, :999], "scale": 2.0, "softcap": 30.0, "backend": "triton"}
    ids = torch.ones(100, 26, dtype=torch.int64)
    rms_norm(states, weight[0], 1e-5, offset=1.0, residual=states, backend="triton")
    gated_activation_(states, states, "gelu_tanh", backend="triton")
    choice_softmax(states, weight, ids, **head)
    choice_softmax(states, weight, ids[0], **head)
    scan_vocabulary(states, weight, ids, argmax=True, **head)
    for size in (64, 80, 256):
        attention(100, size, dtype, window=9, softcap=30.0, sinks=torch.zeros(32))


def main(capability, dtypes):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    backends.INTERPRETED = True  # lets the launchers take CPU tensors
    tuning.generation = lambda device: GENERATIONS[capability]
    seen, stage = set(), ""

    def compile_only(kernel, grid):
        def warm_up(*args, **constants):
            start = time.perf_counter()
            binary = kernel.warmup(*args, grid=grid, **constants)
            if binary.hash not in seen:
                seen.add(binary.hash)
                facts = {"stage": stage, "kernel": binary.name, "shared": binary.metadata.shared}
                facts |= {"asserts": "__assertfail" in binary.asm["ptx"], "cubin": len(binary.asm["cubin"])}
                print(json.dumps(facts | {"seconds": time.perf_counter() - start}))

        return warm_up

    triton.JITFunction.__getitem__ = compile_only
    for dtype in dtypes:
        stage = "llama"
        for tokens in (3, 200):
            llama(tokens, dtype)
        stage = "other lengths"
        for tokens in (1, 16, 64, 65, 1024):
            llama(tokens, dtype)
        stage = "every option"
        every_option(dtype)


if __name__ == "__main__":
    main(int(sys.argv[1]), [getattr(torch, name) for name in sys.argv[2:] or ["bfloat16"]])
