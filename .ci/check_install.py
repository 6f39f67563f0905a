"""Run from outside the checkout: the installed package has all its files, and scores the sample."""

import subprocess
import sys
import tempfile
from pathlib import Path

import mmlu_fast

package = Path(mmlu_fast.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
for name in ("py.typed", "kernels/tree_attention.py", "benchmark/lengths.csv"):
    assert (package / name).is_file(), f"{name} was not installed"

with tempfile.TemporaryDirectory() as folder:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    subprocess.run(["mmlu-fast", "run", model, "--data", "sample", "--no-progress", "--output", folder], check=True)
    result = mmlu_fast.load_result(folder)
    assert result.stats.path == "fused" and not result.data.is_mmlu
    result.report(Path(folder, "report.html"))
