"""Run a module on the simulated device, and fail on a race: python -m tests.simulated_gpu mmlu_fast run ..."""

import os
import runpy
import sys

from tests.simulated_gpu import simulated_gpu

os.environ["MMLU_FAST_SIMULATED_GPU"] = "1"  # for whatever starts processes of its own
with simulated_gpu() as gpu:
    sys.argv = sys.argv[1:]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        if gpu.races:
            sys.exit("\n".join(["races on the simulated device:", *gpu.races]))
