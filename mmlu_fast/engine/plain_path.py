"""The `plain` path: the model's own forward over whole prompts, with the head only where it is read."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mmlu_fast.engine.agreement import Unfit, rounding, trial
from mmlu_fast.engine.batches import by_length, most_rows, padded, take_batch
from mmlu_fast.engine.head import Taken, find_head, score_together
from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.paths import Job, StepDown
from mmlu_fast.engine.tally import Scored


class PlainPath:
    name = "plain"

    def __init__(self, model: LanguageModel, probe: np.ndarray, step_down: StepDown) -> None:
        self._model = model
        probe = probe[: min(32, model.rope_threshold or 32)]
        short = probe[: max(2, len(probe) // 2)]
        self._head = find_head(model, partial(self._forward, [short[:3]], [short]))
        self._batches = True
        try:
            self._check_padding(short, probe)
        except Unfit as reason:
            self._batches = False
            step_down("batched plain", reason)

    def run(self, job: Job) -> Iterator[Scored]:
        return score_together(self._head, job.requests, self._take(job), 256)

    def _take(self, job: Job) -> Iterator[Taken]:
        requests, sequences = job.requests, job.sequences
        lengths = requests.input_lengths[sequences]
        rows = most_rows(self._head, requests) if self._batches else 1
        # Shortest first also suits dynamic RoPE, whose frequencies follow the longest input so far.
        batches = list(by_length(lengths, job.pack_tokens, most_rows=rows, exact_past=self._model.rope_threshold))
        sizes = [len(batch) * int(lengths[batch[-1]]) for batch in batches]
        job.meter.expect(sum(sizes))
        for batch, size in zip(batches, sizes, strict=True):
            chosen = sequences[batch]
            sources = requests.sources and [requests.sources[s] for s in chosen]
            forward = partial(self._forward, [requests.sequence(s) for s in chosen], sources)
            taken = take_batch(self._head, forward, requests, chosen)
            job.meter.advance(size)
            yield taken

    def _forward(self, sequences: Sequence[np.ndarray], sources: Sequence[np.ndarray] | None) -> Any:
        tokens, mask = padded(sequences, self._model.device)
        if sources and self._model.encoder_decoder:
            source, source_mask = padded(sources, self._model.device)
            return self._model.forward(input_ids=source, attention_mask=source_mask, decoder_input_ids=tokens)
        # Padding on the right needs no mask in a causal model, and attention is faster without one.
        return self._model.forward(input_ids=tokens, attention_mask=mask.fill_(1))

    def _check_padding(self, short: np.ndarray, long: np.ndarray) -> None:
        alone = self._head.take(partial(self._forward, [short], [short]), lambda states: states[0, -2:]).float()
        with trial("running it on a padded batch"):
            end = len(short) - len(long) or None
            both = partial(self._forward, [short, long[::-1]], [short, long[::-1]])
            batched = self._head.take(both, lambda states: states[0, :end][-2:]).float()
        if (batched - alone).norm() > 16 * rounding(self._model.dtype) * alone.norm():
            raise Unfit("its output depends on padding or on other prompts in a batch, so prompts run one at a time")
