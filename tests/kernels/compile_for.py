"""Compile every kernel for a GPU that need not be present, as its launcher would: compile_for.py 90 bfloat16

With the names of quantised formats after that, it compiles the kernels that dequantise those instead.
Prints one JSON line for each distinct binary, with what its code shows.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from mmlu_fast.kernels import backends, tuning
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.dequantise import dequantise_into
from mmlu_fast.kernels.divergence import kl_divergence, scan_divergence, token_entropy
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size
from mmlu_fast.kernels.grouped_experts import Experts, Gating, add_experts_, grouped_experts, sort_routes
from mmlu_fast.kernels.head import Head
from mmlu_fast.kernels.label_logprobs import label_logprobs
from mmlu_fast.kernels.logit_gradients import RowTerms, logit_gradients
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import HeadNorm, rotary_
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout
from tests.kernels.quantised_formats import random_parts

REGISTERS_A_CORE = 65536


def attention(tokens, size, dtype, **options):
    rows = torch.arange(tokens, dtype=torch.int32)
    query, key = torch.empty(tokens, 32, size, dtype=dtype), torch.empty(tokens, 8, size, dtype=dtype)
    tree_attention(query, key, key, TreeLayout(rows, rows, rows + 1), backend="triton", **options)


def backward(heads, needed=(True,), choices=0, factor=False):
    """A tile of the heads' backward pass, rounded as it is on a GPU."""
    rows, vector = len(heads[0].hidden), torch.empty(len(heads[0].hidden))
    of_q = [vector if len(heads) == 2 else None] * 2
    chosen = (torch.zeros(rows, choices, dtype=torch.int64), torch.empty(rows, choices)) if choices else (None, None)
    terms = RowTerms(vector, vector, *of_q, vector, vector if factor else None, *chosen)
    logit_gradients("triton", heads, terms, rows, [heads[0].hidden.dtype if each else None for each in needed])


def llama(tokens, dtype):
    """What a run of an 8B Llama launches, and a 1B one's attention."""
    states, weight = torch.empty(tokens, 4096, dtype=dtype), torch.empty(1024, 4096, dtype=dtype)
    rms_norm(states, weight[0], 1e-5, backend="triton")
    for heads in (32, 8):
        rotary_(torch.empty(tokens, heads, 128, dtype=dtype), states[:, :128], states[:, :128], backend="triton")
    for size in (64, 128):
        attention(tokens, size, dtype)
    gated_activation_(states, states, "silu", backend="triton")
    choice_softmax(states, weight, [1, 2, 3, 4], backend="triton")
    scan_vocabulary(states, weight, [1, 2, 3, 4], backend="triton")
    label_logprobs(states, weight, [1] * tokens, backend="triton")
    token_entropy(states, weight, backend="triton")
    head = Head(states, weight, None, 1.0, None)
    scan_divergence(head, head, argmax=True, backend="triton")
    backward([head], choices=1)
    backward([head, head], needed=(False, True), factor=True)


def other_families(tokens, experts, dtype):
    """What Qwen3-30B-A3B, gpt-oss-20b, Qwen3.5-9B, Gemma 4, OLMo 2 and DeepSeek-V3 launch that a Llama does not."""

    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    index = torch.zeros(tokens, 8, dtype=torch.int64)
    qwen = Experts(empty(experts, 1536, 2048), empty(experts, 2048, 768))
    grouped_experts(empty(tokens, 2048), index, empty(tokens, 8), qwen, backend="triton")
    routes = sort_routes(index, empty(tokens, 8), experts + 1).of_experts(1, experts)
    add_experts_(torch.empty(tokens, 2048), empty(tokens, 2048), routes, qwen, range(1, tokens + 1), backend="triton")
    weights = empty(experts, 2880, 5760).mT, empty(experts, 2880, 2880).mT, empty(experts, 5760), empty(experts, 2880)
    gpt_oss = Experts(*weights, Gating("silu", interleaved=True, slope=1.702, limit=7.0, up_offset=1.0))
    grouped_experts(empty(tokens, 2880), index[:, :4], empty(tokens, 4), gpt_oss, backend="triton")

    slots, states = StateSlots(*np.zeros((2, tokens), np.int32)), torch.zeros(2, 32, state_size(128, 128, 4))
    given = empty(tokens, 8192), empty(8192, 4), empty(tokens, 32), empty(tokens, 32), slots, states
    gated_delta_rule(*given, key_heads=16, key_size=128, backend="triton")
    rms_norm(empty(tokens, 128), empty(128), 1e-6, gate=empty(tokens, 128), backend="triton")

    gemma = Head(empty(tokens, 5376), empty(1024, 5376), None, 1.0, 30.0)
    backward([gemma], choices=1, factor=True)
    backward([gemma, gemma], needed=(True, True), factor=True)
    attention(tokens, 512, dtype)
    rms_norm(empty(tokens, 512), None, 1e-6, backend="triton")
    rotary_(
        empty(tokens, 32, 512),
        torch.empty(tokens, 512),
        torch.empty(tokens, 512),
        norm=HeadNorm(empty(512), 1e-6),
        backend="triton",
    )
    norm = HeadNorm(empty(256), 1e-6, offset=1.0)
    rotary_(empty(tokens, 16, 512)[..., :256], empty(tokens, 64), empty(tokens, 64), norm=norm, backend="triton")
    tables = empty(tokens, 32), empty(tokens, 32)
    rotary_(
        empty(tokens, 128, 192)[..., 128:], *tables, pairing="neighbours to halves", half_tables=True, backend="triton"
    )


def every_option(dtype):
    states, weight = torch.empty(100, 1000, dtype=dtype), torch.empty(999, 1000, dtype=dtype)
    head = {"bias": weight[0, :999], "scale": 2.0, "softcap": 30.0, "backend": "triton"}
    ids = torch.ones(100, 26, dtype=torch.int64)
    rms_norm(states, weight[0], 1e-5, offset=1.0, residual=states, backend="triton")
    gated_activation_(states, states, "gelu_tanh", backend="triton")
    choice_softmax(states, weight, ids, **head)
    choice_softmax(states, weight, ids[0], **head)
    many = torch.ones(100, 256, dtype=torch.int64)
    choice_softmax(states, weight, many, **head)
    choice_softmax(states, weight, many[0], **head)
    scan_vocabulary(states, weight, ids, argmax=True, **head)
    label_logprobs(states, weight, ids[:, 0], return_entropy=True, **head)
    capped = Head(states, weight, head["bias"], 2.0, 30.0)
    backward([capped], choices=26, factor=True)
    backward([capped, capped], needed=(True, True), factor=True)
    kl_divergence(states, weight, states[:, :500], weight[:, :500], **head)
    experts = Experts(weight[:300].view(3, 100, 1000), weight[:150].view(3, 1000, 50), gating=Gating("gelu_tanh"))
    grouped_experts(states, ids[:, :3], states[:, :3], experts, backend="triton")
    for size in (80, 256):
        attention(100, size, dtype, window=9, softcap=30.0, sinks=torch.zeros(32))


def dequantise(name, dtype, *, rows):
    """gpt-oss's MXFP4 is written transposed."""
    layout, parts = random_parts(name, rows=rows, columns=512)
    out = torch.empty(512, rows, dtype=dtype).T if name == "MXFP4" else torch.empty(rows, 512, dtype=dtype)
    dequantise_into(out, layout, parts, backend="triton")


def innermost_loops(ir):
    """The body of each loop of Triton's GPU IR that holds a matmul and no other loop."""
    bodies = re.findall(r"(?ms)^(?=( +)[^\n]*scf\.for[^\n]*\n(.*?)^\1\})", ir)
    return [body for _, body in bodies if "scf.for" not in body and re.search(r"tt\.dot|group_dot |_mma ", body)]


def copies_in_flight(loop):
    """The fewest groups of asynchronous copies that any of a loop's waits leaves running."""
    return min(map(int, re.findall(r"async_wait[^\n]*num = (\d+)", loop)), default=0)


def describe(binary, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    warps = binary.metadata.num_warps
    return {
        "kernel": binary.name,
        "heads": 1 + (constants.get("head_q") is not None),
        "head_size": constants.get("HEAD_SIZE"),
        "shared": binary.metadata.shared,
        "warps": warps,
        "blocks_by_registers": REGISTERS_A_CORE // (-(-registers // 8) * 8 * 32 * warps),
        "registers": registers,
        "spilled": spilled,
        "matrix_instructions": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", binary.asm["ptx"])),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg", binary.asm["ptx"])),
        "wide_stores": "st.global.v4" in binary.asm["ptx"],
        "in_flight": [copies_in_flight(loop) for loop in innermost_loops(binary.asm["ttgir"])],
        "asserts": "__assertfail" in binary.asm["ptx"],
    }


def main(capability, dtype, *formats):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    backends.INTERPRETED = True  # lets the launchers take CPU tensors
    torch.cuda.get_device_capability = lambda device: divmod(capability, 10)
    generation = tuning.generation(torch.device("cuda"))
    tuning.generation = lambda device: generation
    seen, stage = set(), ""

    def compile_only(kernel, grid):
        def warm_up(*args, **constants):
            binary = kernel.warmup(*args, grid=grid, **constants)
            if binary.hash not in seen:
                seen.add(binary.hash)
                named = dict(zip(kernel.arg_names, args, strict=False)) | constants
                print(json.dumps({"stage": stage} | describe(binary, named)))

        return warm_up

    triton.JITFunction.__getitem__ = compile_only
    if formats:
        for stage in formats:
            for rows in (128, 4096):
                dequantise(stage, dtype, rows=rows)
        return
    stage = "llama"
    for tokens in (3, 200):
        llama(tokens, dtype)
    stage = "other families"
    other_families(200, 4, dtype)
    stage = "other lengths"
    for tokens in (1, 16, 64, 65, 1024):
        llama(tokens, dtype)
        other_families(tokens, 1 + tokens % 3, dtype)
    stage = "every option"
    every_option(dtype)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), *sys.argv[3:])
