"""The engine's front door. It scores token sequences with a model, and knows nothing of MMLU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mmlu_fast.engine.memory.plan import TREE_PATHS
from mmlu_fast.engine.model.fingerprint import model_fingerprint
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.packing.packs import Tree, split_tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.stages import Stages
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.findings import PassedChecks
from mmlu_fast.engine.placement import EngineOptions, Placement
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.session import Session
from mmlu_fast.queries import Query, Share, Wanted


class Engine:
    """Kept between runs, it loads a model given by name only once."""

    def __init__(
        self, handle: ModelHandle, options: EngineOptions | None = None, passed: PassedChecks | None = None
    ) -> None:
        """Engines that share their `passed` checks make them once for each structure."""
        self.handle, self._placement = handle, Placement(handle, options or EngineOptions(), passed)

    @property
    def device(self) -> torch.device:
        return self._placement.device

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    @property
    def dtype_name(self) -> str:
        return dtype_name(self._placement.dtype)

    @property
    def parameters(self) -> int:
        return self._placement.parameters()

    def session(self, queries: QueryStream) -> Session:
        """A run, planned but not started: iterate over its `score` or `generate`."""
        return Session(self._placement, queries)

    def fingerprint(self, *, portable: bool = False) -> str:
        return model_fingerprint(self.handle, self._placement.foreign_code, portable=portable)

    def tokens_fingerprint(self, queries: Sequence[Query], wanted: Wanted) -> str:
        return Requests.build(queries, wanted, self.handle.decoder_start).fingerprint()

    def preview(self, queries: QueryStream) -> dict[str, Any]:
        """What a run would do, from the model's structure alone."""
        placement, ladder, base = self._placement, self._placement.ladder(), self._placement.structure.base
        longest = max(query.fed_tokens(self.handle.encoder_decoder) for group in queries for query in group)
        longest = min(longest, queries.wanted.max_length)
        ladder.rule_out(longest)
        ladder.foresee_fusing()
        plan, trees = placement.plan(longest, ladder.rung, from_config=True), []
        for stage in Stages(queries, self.handle.decoder_start, Share(), plan.wave_tokens):
            requests, most = stage.requests, plan.wave_tokens or int(stage.requests.lengths.sum())
            waves = split_tree(requests, np.arange(len(requests.lengths)), most) if ladder.rung in TREE_PATHS else ()
            trees += [len(Tree(requests, wave)) for wave in waves]
        return {
            "parameters": base.num_parameters(),
            "device": str(self.device),
            "dtype": self.dtype_name,
            "expected_path": ladder.name,
            "why_no_faster": ladder.reason,
            "weights": "streamed" if plan.streamed else "resident",
            "weight_size_bytes": sum(parameter.nbytes for parameter in base.parameters()),
            "estimated_peak_bytes": plan.peak,
            "host_memory_bytes": plan.host_bytes if self.device.type != "cpu" else None,
            "longest_prompt": longest,
            "computed_tokens": sum(trees),
            "pack_tokens": plan.pack_tokens,
            "waves": len(trees) if plan.streamed else None,
        }
