import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.cases import needs_triton

HERE = Path(__file__).parent


def python(*args, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, *args], env=inherited | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "shared_kib"),
    [
        (90, "bfloat16", 227),
        (80, "bfloat16", 163),
        (80, "float32", 99),
        (86, "float16", 99),
        (75, "float16", 64),
    ],
)
def test_kernels_compile_and_fit(capability, dtype, shared_kib):
    binaries = [json.loads(line) for line in python(HERE / "compile_for.py", str(capability), dtype).splitlines()]
    assert len({binary["kernel"] for binary in binaries}) == 7
    assert all(binary["cubin"] and binary["shared"] <= shared_kib * 1024 for binary in binaries)
    assert not [binary for binary in binaries if binary["stage"] == "other lengths"]
    assert {b["kernel"] for b in binaries if b["asserts"]} == {"_choice_softmax_kernel", "_finish_kernel"}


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
