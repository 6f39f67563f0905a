"""The `plain` path: the model's own forward over whole prompts, with the head only where it is read."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.head import OwnHead, find_head
from mmlu_fast.engine.loop import Job
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.paths.batches import Batch, BatchPath, by_length, padded, unaudited
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.runtime.failures import Disagreement, Unsupported, trial
from mmlu_fast.engine.runtime.tolerances import rounding
from mmlu_fast.kernels.backends import upload


class PlainPath(BatchPath):
    """With `alone`, it runs as the caller's own code would: a prompt at a time, no probe, and all its logits."""

    def __init__(self, weights: Weights, probe: np.ndarray, known: Findings | None = None, *, alone: bool) -> None:
        super().__init__(weights)
        self._alone = alone
        if known or (alone and not weights.streamed):
            self.head = known.head(self.model.base.get_output_embeddings()) if known else OwnHead(None, "")
            return
        if not alone:
            probe = probe[: min(32, self.model.rope_threshold or 32)]
        short = probe if alone else probe[: max(2, len(probe) // 2)]
        self.head = find_head(self.model, self.batch([short if alone else short[:3]], [short]).output, weights.head)
        if weights.streamed and isinstance(self.head, OwnHead):
            raise Unsupported(self.head.reason)
        if not alone:
            self._check_padding(short, probe)

    def products(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._alone else super().products()

    def batches(self, job: Job) -> Iterator[Batch]:
        requests, lengths = job.requests, job.requests.input_lengths[job.sequences]
        rows = 1 if self._alone else self.most_rows(requests)
        # Shortest first suits dynamic RoPE, whose frequencies follow the longest input of a wave so far.
        groups = list(by_length(lengths, job.pack_tokens, most_rows=rows, exact_past=self.model.rope_threshold))
        job.usage.expect(sum(len(group) * int(lengths[group[-1]]) for group in groups))
        for chosen in sorted((job.sequences[group] for group in groups), key=partial(unaudited, job)):
            batch = self.batch([requests.sequence(s) for s in chosen], [requests.source(s) for s in chosen])
            yield batch.reading(requests, chosen)

    def batch(self, sequences: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> Batch:
        return _EncodedBatch(self, sequences, sources) if self.model.encoder_decoder else Batch(self, sequences)

    def _check_padding(self, short: np.ndarray, long: np.ndarray) -> None:
        alone = self.head.take(self.batch([short], [short]).output, lambda states: states[0, -2:]).float()
        with trial("running it on a padded batch"):
            end, both = len(short) - len(long) or None, [short, long[::-1]]
            batched = self.head.take(self.batch(both, both).output, lambda states: states[0, :end][-2:]).float()
        if (batched - alone).norm() > 16 * rounding(self.model.precision) * alone.norm():
            raise Disagreement("its output depends on padding or on other prompts in a batch")


class _EncodedBatch(Batch):
    def __init__(self, path: BatchPath, sequences: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> None:
        super().__init__(path, sequences)
        self._sources = padded(sources)
        self.tokens = self._sources[0].ravel()

    def forward(self, tokens: Tensor) -> Any:
        source, mask = (upload(array, tokens.device) for array in self._sources)
        return self.path.model.forward(input_ids=source, attention_mask=mask, decoder_input_ids=tokens)
