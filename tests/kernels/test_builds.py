import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmlu_fast.kernels.backends import native
from tests.kernels.cases import needs_triton
from tests.kernels.quantised_formats import PUBLISHED

HERE = Path(__file__).parent
INSTRUCTION_SETS = ["portable", "avx2", "avx512", "avx512_bf16"]


def python(*args, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), str(HERE.parents[1])]))
    run = subprocess.run([sys.executable, *args], env=inherited | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


ATTENTION, SCAN, GRADIENTS = "_tree_attention_kernel", "_scan_kernel", "_logit_gradients_kernel"
EXPERTS, DELTA_CHUNK, DELTA_RECURRENCE = "_grouped_matmul_kernel", "_delta_chunk_kernel", "_delta_recurrence_kernel"
# For each thread. Held to 128 registers on sm_90, attention spills two of them under Triton 3.6, and gains a block.
SPILLED_BYTES = {"llama": 8, "other families": 8, "every option": 64}


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "shared_kib"),
    [
        (90, "bfloat16", 227),
        (80, "bfloat16", 163),
        (89, "float16", 99),
        (120, "bfloat16", 99),
        (80, "float32", 99),
        (75, "float16", 64),
    ],
)
def test_the_compiled_kernels(capability, dtype, shared_kib):
    binaries = [json.loads(line) for line in python(HERE / "compile_for.py", str(capability), dtype).splitlines()]
    assert len({binary["kernel"] for binary in binaries}) == 14
    assert all(binary["shared"] <= shared_kib * 1024 for binary in binaries)
    assert not [binary for binary in binaries if binary["stage"] == "other lengths"]
    assert {b["kernel"] for b in binaries if b["asserts"]} == {"_choice_softmax_kernel", "_finish_kernel"}
    matmuls = [binary for binary in binaries if binary["kernel"] in (ATTENTION, SCAN, GRADIENTS)]
    if capability < 80 or dtype == "float32":  # which is why a T4 takes SDPA and cuBLAS
        assert not any(binary["matrix_instructions"] or any(binary["in_flight"]) for binary in matmuls)
        return

    for binary in binaries:
        assert binary["spilled"] <= SPILLED_BYTES[binary["stage"]], binary
        if binary["kernel"] != "_join_kernel":  # whose threads read one value each
            assert binary["wide_loads"] or binary["stage"] == "every option", binary
        if binary["kernel"] in (EXPERTS, DELTA_CHUNK, DELTA_RECURRENCE):
            assert binary["matrix_instructions"], binary
        if binary["kernel"] in (EXPERTS, DELTA_RECURRENCE) and binary["stage"] == "other families":
            assert len(binary["in_flight"]) == 1 and all(binary["in_flight"]), binary
    for binary in matmuls:
        assert binary["matrix_instructions"], binary
        if binary["kernel"] == ATTENTION or binary["stage"] == "llama":  # the other scan has unaligned rows
            assert len(binary["in_flight"]) == (2 if binary["kernel"] == ATTENTION else binary["heads"]), binary
            assert all(binary["in_flight"]), binary
        if binary["kernel"] == ATTENTION and binary["stage"] == "llama":
            blocks = min(binary["blocks_by_registers"], (shared_kib + 1) // (binary["shared"] // 1024 + 1))
            assert blocks * binary["warps"] >= (16 if (capability, binary["head_size"]) == (90, 64) else 8), binary


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "formats"),
    [
        (75, "float16", list(PUBLISHED)),
        (90, "bfloat16", ["FP8", "NVFP4", "GPTQ", "AWQ", "GGUF Q4_K", "GPTQ, 3 bits"]),
        (120, "bfloat16", ["FP8", "MXFP4", "NF4"]),
    ],
    ids=["with no FP8 type", "H100", "Blackwell"],
)
def test_the_compiled_dequantise_kernels(capability, dtype, formats):
    lines = python(HERE / "compile_for.py", str(capability), dtype, *formats).splitlines()
    binaries = list(map(json.loads, lines))
    assert [binary["stage"] for binary in binaries] == formats  # one for matrices of any size
    for binary in binaries:
        assert binary["wide_stores"] and not binary["spilled"] and binary["shared"] <= 64 * 1024, binary


AGREES_WITH_TORCH = """
import torch
from mmlu_fast import _native, choice_softmax, token_logprobs
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout

torch.manual_seed(0)
x, rows = torch.randn(70, 6, 21), torch.arange(70, dtype=torch.int32)
for kernel, args in [
    (choice_softmax, (x[:, 0], x[:, 1], [1, 2, 3])),
    (token_logprobs, (x[:, 0], x[:, 1], [1, 2, 3])),
    (tree_attention, (x, x[:, :2], x[:, 2:4], TreeLayout(rows, rows, torch.full_like(rows, 70)))),
]:
    torch.testing.assert_close(kernel(*args), kernel(*args, backend="torch"))
print(_native.instruction_set())
"""


def test_portable_loops_without_triton():
    code = "import sys; sys.modules['triton'] = None" + AGREES_WITH_TORCH
    assert python("-c", code, MMLU_FAST_CPU_ISA="portable").strip() == "portable"


@pytest.mark.slow
@pytest.mark.parametrize("lesser", INSTRUCTION_SETS[: INSTRUCTION_SETS.index(native.instruction_set())])
def test_each_lesser_instruction_set(lesser):
    files = [HERE / f"test_{name}.py" for name in ("linear", "gated_delta_rule", "layer_kernels", "tree_attention")]
    files += [HERE / "test_whole_vocabulary.py", HERE / "test_add_expert.py", HERE / "test_gradients.py"]
    assert " passed" in python("-m", "pytest", "-q", *files, "-k", "native", MMLU_FAST_CPU_ISA=lesser)
