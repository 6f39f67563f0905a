"""Scores on their way from the device to the host."""

import numpy as np
import torch

from mmlu_fast.engine.packing.scores import Scored, Stage
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.transfers import Download
from mmlu_fast.queries import States


class PendingCopy:
    def __init__(self, stage: Stage, scored: Scored) -> None:
        self.stage, self.positions = stage, scored.positions
        self._states: Download | None = None
        if scored.states is not None:  # queued first, so that they have arrived when the scores have
            self._dtype, self._are_logits = dtype_name(scored.states.dtype), scored.states_are_logits
            self._states = Download(scored.states.contiguous().view(torch.uint8))
        self._scores = Download(scored.scores)

    def ready(self) -> bool:
        return self._scores.ready()

    def scores(self) -> np.ndarray:
        return self._scores.result()

    def last_states(self) -> States | None:
        return None if self._states is None else States(self._dtype, self._are_logits, self._states.result())
