"""Scores on their way from the device to the host."""

import numpy as np
import torch

from mmlu_fast.engine.packing.scores import LastState, Outcome, ScoreAccumulator, Scored
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.transfers import Download


class Arrival:
    def __init__(self, stage: ScoreAccumulator, scored: Scored, *, are_logits: bool) -> None:
        self._stage, self.reads, self._states = stage, scored.reads, None
        if scored.states is not None:  # first, so that they are there when the scores are
            self._kind = dtype_name(scored.states.dtype), are_logits
            self._states = Download(scored.states.contiguous().view(torch.uint8))
        self._scores = Download(scored.scores)

    def ready(self) -> bool:
        return self._scores.ready()

    def scores(self) -> np.ndarray:
        return self._scores.result()

    def outcomes(self) -> list[Outcome]:
        """Those that it completes."""
        states = [LastState(*self._kind, row.tobytes()) for row in self._states.result()] if self._states else []
        return self._stage.add(self.reads, self.scores(), states)
