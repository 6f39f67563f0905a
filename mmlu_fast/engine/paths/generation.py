"""Greedy generation with an encoder-decoder, for the protocol that reads a model's text."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from mmlu_fast.engine.layers.own_products import fastest_products
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.paths.batches import by_length, padded
from mmlu_fast.engine.waves import Job
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload

MAX_NEW_TOKENS = 100


def generate(model: LanguageModel, job: Job, *, alone: bool) -> Iterator[tuple[list[int], list[list[int]]]]:
    """Batch by batch: sequences, and their new tokens. Each query is one sequence, and only its source is used."""
    requests = job.requests
    lengths = requests.input_lengths[job.sequences]
    batches = list(by_length(lengths, job.pack_tokens, most_rows=1 if alone else 64))
    job.usage.expect(sum(len(batch) * int(lengths[batch[-1]]) for batch in batches))
    for batch in batches:
        chosen = job.sequences[batch]
        tokens, mask = (upload(array, model.device) for array in padded([requests.source(s) for s in chosen]))
        # A checkpoint's own settings may ask for beams or penalties, which greedy decoding has none of.
        output = _generate(
            model,
            alone,
            input_ids=tokens,
            attention_mask=mask,
            decoder_start_token_id=int(requests.tokens[0]),
            max_length=MAX_NEW_TOKENS + 1,
            do_sample=False,
            num_beams=1,
            min_length=0,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            return_dict_in_generate=False,
            logits_processor=[partial(_require_finite, model, [requests.queries[s].label for s in chosen])],
        )
        job.usage.advance(tokens.numel())
        yield chosen.tolist(), output.tolist()


def _generate(model: LanguageModel, alone: bool, **arguments: Any) -> Tensor:
    with nullcontext() if alone else fastest_products(model):
        return model.module.generate(**arguments)


def _require_finite(model: LanguageModel, labels: Sequence[str], input_ids: Tensor, scores: Tensor) -> Tensor:
    for label, broken in zip(labels, (scores.isnan() | scores.isposinf()).any(1).tolist(), strict=True):
        if broken:
            raise ModelError(model.not_finite(label))
    return scores
