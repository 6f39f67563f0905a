"""bench/first_gpu_run.sh: its order and budget, and what is left when it runs out of time."""

import json
import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "first_gpu_run.sh"

# A pytest plug-in. SIGALRM is how `timeout` learns that time is up, so this does not depend on the machine's speed.
# The process then ignores the interrupt, as one that is stuck on a GPU would, and is killed.
TIME_IS_UP_IN_THE_SECOND_CALL = """
import os, signal, time

def pytest_runtest_setup(item):
    evaluate, calls = item.module.evaluate, []

    def counted(*args, **options):
        if calls:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.kill(os.getppid(), signal.SIGALRM)
            time.sleep(600)
        calls.append(1)
        return evaluate(*args, **options)

    item.module.evaluate = counted
"""


def run_script(results, **environment):
    """Its exit status, and each step's name, budget and outcome."""
    inherited = {name: value for name, value in os.environ.items() if "XDIST" not in name}  # they turn timing off
    status = subprocess.run([SCRIPT, results], env=inherited | environment, capture_output=True).returncode
    lines = [line.split(maxsplit=5) for line in (results / "summary.txt").read_text().splitlines()]
    return status, [(name, int(budget), outcome) for name, _, _, _, budget, outcome in lines]


def test_the_steps_are_in_order_of_worth_and_fit_the_deadline(tmp_path):
    status, steps = run_script(tmp_path, DEADLINE_SECONDS="0")
    names, budgets, outcomes = zip(*steps, strict=True)
    assert names == ("install", "8b", "peers", "experts", "hybrid", "doctor", "kernels", "tests")
    assert sum(budgets) <= 570
    assert (status, set(outcomes)) == (1, {"no time left"})


@pytest.mark.slow
def test_finished_figures_survive_a_time_out(tmp_path):
    (tmp_path / "time_is_up.py").write_text(TIME_IS_UP_IN_THE_SECOND_CALL)
    status, steps = run_script(
        tmp_path,
        STEPS="8b",
        CUDA_VISIBLE_DEVICES="",
        MMLU_FAST_SIMULATED_GPU="1",
        MMLU_FAST_BENCH_TINY="1",
        PYTEST_PLUGINS="time_is_up",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )
    assert (status, steps[0][2]) == (1, "out of time"), (tmp_path / "log.txt").read_text()
    (case,) = json.loads((tmp_path / "gpu-8b.json").read_text())["benchmarks"]
    figures = case["extra_info"]
    assert (figures["path"], figures["first_call_seconds"] > 0, "seconds" in figures) == ("fused", True, False)
