"""The `plain` path: the model's own forward over whole prompts, with the head only at the scored positions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.head import ModelHead
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.paths.batches import Batch, BatchPath, Trial, by_length, padded, unaudited
from mmlu_fast.engine.runtime.failures import Disagreement
from mmlu_fast.engine.waves import Job, Microbatch
from mmlu_fast.kernels.backends import upload
from mmlu_fast.tolerances import SAME_WHEN_PADDED, within


class PlainPath(BatchPath):
    """An `unbatched` one runs as the caller's own code would: a prompt at a time, with no probe and all its logits."""

    shares_tokens = False

    def __init__(self, weights: Weights, *, probe: np.ndarray, unbatched: bool) -> None:
        super().__init__(weights)
        self._unbatched = unbatched
        if unbatched and not weights.streamed:
            self.head = ModelHead(None, "")
            return
        short = probe if unbatched else self._probes(probe)[0]
        self.check(self.batch([short if unbatched else short[:3]], [short]), probe)

    def trial(self, probe: np.ndarray) -> Trial | None:
        return None if self._unbatched else _PaddingTrial(self, *self._probes(probe))

    def matmuls(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._unbatched else super().matmuls()

    def microbatches(self, job: Job, sequences: np.ndarray) -> list[Microbatch]:
        requests, lengths = job.requests, job.requests.input_lengths[sequences]
        most_rows = 1 if self._unbatched else self.most_rows(job)
        groups = by_length(lengths, job.pack_tokens, most_rows=most_rows, exact_past=self.model.rope_threshold)
        return [
            self.batch([requests.sequence(s) for s in rows], [requests.source(s) for s in rows]).scoring(requests, rows)
            for rows in sorted((sequences[group] for group in groups), key=partial(unaudited, job))
        ]

    def batch(self, sequences: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> Batch:
        return _EncodedBatch(self, sequences, sources) if self.model.encoder_decoder else Batch(self, sequences)

    def _probes(self, probe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        long = np.resize(probe, np.clip(len(probe), 4, min(32, self.model.rope_threshold or 32)))
        return long[: max(2, len(long) // 2)], long


class _PaddingTrial(Trial):
    what = "running it on a padded batch"

    def __init__(self, path: PlainPath, short: np.ndarray, long: np.ndarray) -> None:
        both, self._end = [short, long[::-1]], len(short) - len(long) or None
        self._alone, self._padded = path.batch([short], [short]), path.batch(both, both)
        super().__init__(path, [self._alone, self._padded])

    def judge(self) -> None:
        alone = self.path.head.take(self._alone.run_to_the_end, lambda states: states[0, -2:]).float()
        batched = self.path.head.take(self._padded.run_to_the_end, lambda states: states[0, : self._end][-2:]).float()
        if not alone.isfinite().all():
            return  # which the run reports for the question that it comes from
        if not within(batched, alone, roundings=SAME_WHEN_PADDED, dtype=self.path.model.precision):
            raise Disagreement("its output depends on padding or on other prompts in a batch")


class _EncodedBatch(Batch):
    def __init__(self, path: BatchPath, sequences: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> None:
        super().__init__(path, sequences)
        self._sources = padded(sources)
        self.tokens = self._sources[0].ravel()

    def forward(self, tokens: Tensor) -> Any:
        source, mask = (upload(array, tokens.device) for array in self._sources)
        return self.path.model.forward(input_ids=source, attention_mask=mask, decoder_input_ids=tokens)
