"""Scoring token sequences with a transformers model. Start at engine.py; docs/architecture.md is the tour."""

from mmlu_fast.engine.divergence import Projection, ReferenceStates
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.packing.scores import LastState
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.findings import PassedChecks
from mmlu_fast.engine.placement import EngineOptions
from mmlu_fast.engine.session import Session

__all__ = [
    "Engine",
    "EngineOptions",
    "LastState",
    "ModelHandle",
    "PassedChecks",
    "Projection",
    "QueryStream",
    "ReferenceStates",
    "Session",
]
