"""Scores token sequences with a transformers model, and knows nothing of MMLU.

Start at run.py. A run plans its memory (plan.py), verifies a path (verify.py) and runs the loop (loop.py).
docs/architecture.md walks through one.
"""

from mmlu_fast.engine.divergence import Projection, ReferenceStates, with_divergence
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.model.fingerprint import greedy_generation_config
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.options import EngineOptions
from mmlu_fast.engine.packing.requests import tokens_fingerprint
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.findings import PassedChecks
from mmlu_fast.engine.preview import estimate_run
from mmlu_fast.engine.run import Run
from mmlu_fast.engine.runtime.sizes import free_memory

__all__ = [
    "Engine",
    "EngineOptions",
    "ModelHandle",
    "PassedChecks",
    "Projection",
    "QueryStream",
    "ReferenceStates",
    "Run",
    "estimate_run",
    "free_memory",
    "greedy_generation_config",
    "tokens_fingerprint",
    "with_divergence",
]
