"""The engine's front door. It scores token sequences with a model, and knows nothing of MMLU."""

from collections.abc import Sequence
from typing import Any

import torch

from mmlu_fast.engine.forecast import forecast
from mmlu_fast.engine.model.fingerprint import model_fingerprint
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.findings import PassedChecks
from mmlu_fast.engine.placement import EngineOptions, Placement
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.session import Session
from mmlu_fast.queries import Query, Wanted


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

    @property
    def weight_bytes(self) -> int:
        return self._placement.weight_bytes()

    @property
    def quantisation(self) -> str | None:
        return self._placement.quantisation

    def session(self, queries: QueryStream) -> Session:
        """A run, planned but not started: iterate over its `score` or `generate`."""
        return Session(self._placement, queries)

    def fingerprint(self, *, portable: bool = False) -> str:
        return model_fingerprint(self.handle, self._placement.user_hooks, portable=portable)

    def tokens_fingerprint(self, queries: Sequence[Query], wanted: Wanted) -> str:
        return Requests.build(queries, wanted, self.handle.decoder_start).fingerprint()

    def preview(self, queries: QueryStream) -> dict[str, Any]:
        return forecast(self._placement, queries)
