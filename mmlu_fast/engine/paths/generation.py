"""Greedy generation by transformers' own loop. A decoder goes on from a shared prefix's KV cache where it can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicLayer

from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.memory.plan import UNBATCHED
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import why_unshared
from mmlu_fast.engine.paths.batches import by_length, padded
from mmlu_fast.engine.paths.cached import prefix_groups
from mmlu_fast.engine.paths.forks import fork_cache, named_cache
from mmlu_fast.engine.runtime.failures import NotFinite, Unsupported, trial
from mmlu_fast.engine.waves import Job
from mmlu_fast.kernels.backends import upload
from mmlu_fast.queries import Generated, Stopping
from mmlu_fast.tolerances import agrees

_SHORT_ANSWER = 32  # tokens: up to here sharing a prefix saves more than batching does
_NOTHING = np.empty(0, np.int32)
# A checkpoint's own settings may ask for any of these, which greedy decoding has none of.
_GREEDY = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False, "num_return_sequences": 1}
_GREEDY |= {"min_length": 0, "no_repeat_ngram_size": 0}


class _Prefix(NamedTuple):
    tokens: np.ndarray = _NOTHING
    name: str = ""  # of the cache
    cache: Any = None


class Generator:
    """Rows of a batch end together, so their padding lies between the prefix and the rest, where it is masked."""

    def __init__(self, model: LanguageModel, stopping: Stopping, *, path: str, probe: np.ndarray, longest: int) -> None:
        self._model, self._stopping, self._path, self._probe, self._longest = model, stopping, path, probe, longest
        stated = model.base.generation_config.eos_token_id
        self._ends = sorted({*np.ravel([] if stated is None else stated).tolist(), *stopping.end_tokens})
        self._works = cache(self._tried)

    def generate(self, job: Job) -> Iterator[tuple[list[int], list[Generated]]]:
        """Batch by batch: sequences, and what follows them. Each query is one sequence, and its source the prompt."""
        requests, groups = job.requests, list(self._groups(job))
        self._decoder_start = int(requests.tokens[0])
        job.usage.expect(
            sum(n + sum(int((requests.input_lengths[b] - n).sum()) for b in batches) for n, batches in groups)
        )
        for length, batches in groups:
            prefix = self._prefix(requests.source(batches[0][0])[:length])
            job.usage.advance(length)
            for chosen in batches:
                endings, queries = [requests.source(s)[length:] for s in chosen], [requests.queries[s] for s in chosen]
                lengths: list[int] = [0] * len(chosen)  # at which each was done
                check = partial(self._require_finite, [query.label for query in queries], lengths)
                rows = self._generate(prefix, endings, requests.wanted.new_tokens, check, lengths)
                job.usage.advance(sum(map(len, endings)))
                kept = [row[: count or None] for row, count in zip(rows, lengths, strict=True)]
                found = zip(queries, kept, lengths, strict=True)
                generated = [
                    Generated(
                        number=query.number, tokens=row, ended=row[-1] in self._ends, cut_off=not length_when_done
                    )
                    for query, row, length_when_done in found
                ]
                yield chosen.tolist(), generated

    def _groups(self, job: Job) -> Iterator[tuple[int, list[np.ndarray]]]:
        """The length of each prefix, and the batches that go on from it."""
        requests, model, new, works = job.requests, self._model, job.requests.wanted.new_tokens, self._works
        alone = self._path == UNBATCHED or (not model.encoder_decoder and bool(why_unshared(model, self._longest)))
        order, groups = job.sequences, [(0, np.arange(len(job.sequences)))]
        if self._path == "cached" and (
            works(shares=True, pads=True)
            or (works(shares=True, pads=False) and not (new > _SHORT_ANSWER and works(shares=False, pads=True)))
        ):
            order, shared = requests.sorted(job.sequences)
            longest_prefix = requests.lengths[order] - 2  # given one token, some models take it for a step of decoding
            shared[1:] = np.minimum.reduce([shared[1:], longest_prefix[1:], longest_prefix[:-1]])
            groups = prefix_groups(shared)
        for length, members in groups:
            lengths = requests.input_lengths[order[members]]
            rows = 1 if alone else int(np.clip(4 * job.pack_tokens // (lengths.max() + new), 1, 64))
            pads = rows == 1 or len(members) == 1 or model.encoder_decoder or works(shares=length > 0, pads=True)
            batches = by_length(lengths - length, job.pack_tokens, most_rows=rows, exact_past=None if pads else 0)
            yield length, [order[members[batch]] for batch in batches]

    def _tried(self, *, shares: bool, pads: bool) -> bool:
        """Whether two steps taken in that way give the logits of a lone prompt."""
        probe, half = self._probe, len(self._probe) // 2
        try:
            with trial("generating"):
                prefix = self._prefix(probe[: half * shares])
                gap = 4 * pads
                if shares and pads:
                    if {type(layer) for layer in prefix.cache.layers} != {DynamicLayer}:
                        return False  # a window or a recurrent state would count the padding
                    # No gap in a run is wider, so a window that the cache does not tell of shows here. Most of
                    # it is put straight into the cache, which costs nothing.
                    unfed = max(0, self._longest - len(probe) - gap - 2)
                    for layer in prefix.cache.layers:
                        layer.update(*(x[:, :, -1:].expand(-1, -1, unfed, -1) for x in (layer.keys, layer.values)))
                    gap += unfed
                found = self._two_steps(prefix, gap)
                return agrees(
                    found, self._alone, given=-self._alone, dtype=self._model.precision, routed=self._model.routed
                )
        except Unsupported:
            return False

    @cached_property
    def _alone(self) -> Tensor:
        return self._two_steps(_Prefix(), 0)

    def _two_steps(self, prefix: _Prefix, gap: int) -> Tensor:
        seen = []

        def note(_: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores.nan_to_num(torch.nan, torch.inf, 0))
            forced = next(int(token) for token in self._probe[::-1] if token not in self._ends)
            return torch.zeros_like(scores).index_fill_(1, upload(np.array([forced]), scores.device), 1)

        self._generate(prefix, [self._probe[len(prefix.tokens) :]], 2, note, None, gap)
        return torch.cat(seen)

    def _prefix(self, tokens: np.ndarray) -> _Prefix:
        if not len(tokens):
            return _Prefix()
        model, ids = self._model, upload(tokens[None].astype(np.int64), self._model.device)
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in model.arguments else {}
        with fastest_matmuls(model):
            return _Prefix(tokens, *named_cache(model.forward(input_ids=ids, use_cache=True, **last_only)))

    def _generate(
        self,
        prefix: _Prefix,
        endings: Sequence[np.ndarray],
        new: int,
        process: Callable[[Tensor, Tensor], Tensor],
        lengths: list[int] | None,
        gap: int = 0,
    ) -> list[list[int]]:
        """Each row's new tokens. `lengths` is filled in as rows are done."""
        model, settings = self._model, dict[str, Any]()
        if model.encoder_decoder:
            tokens, mask = padded(endings)
            settings["decoder_start_token_id"], start = self._decoder_start, 1
        else:
            width = max(map(len, endings)) + gap
            # The padding repeats a token of its row, so that it adds nothing to a repetition penalty.
            rows = [np.r_[prefix.tokens, np.pad(row, (width - len(row), 0), "edge")] for row in endings]
            tokens, start = np.stack(rows).astype(np.int64), len(prefix.tokens) + width
            after = np.arange(start) - len(prefix.tokens)
            mask = np.stack([(after < 0) | (after >= width - len(row)) for row in endings]).astype(np.int64)
        if prefix.cache is not None:
            fork = fork_cache(prefix.cache, rows=len(endings), device=model.device)
            settings |= {prefix.name: fork, "cache_implementation": None}
        if not self._stopping.own_penalties:
            settings["repetition_penalty"] = 1.0
        if lengths is not None:
            settings["stopping_criteria"] = [partial(self._are_done, start, lengths)]
        with nullcontext() if self._path == UNBATCHED else fastest_matmuls(model), model.positions_forgotten():
            output = model.module.generate(
                input_ids=upload(tokens, model.device),
                attention_mask=upload(mask, model.device),
                max_new_tokens=new,
                max_length=None,
                eos_token_id=self._ends or None,
                pad_token_id=int(endings[0][-1]),
                logits_processor=[process],
                use_cache=True,
                **_GREEDY | settings,
            )
        return output[:, start:].tolist()

    def _are_done(self, start: int, lengths: list[int], tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        is_done = self._stopping.is_done
        for number, row in enumerate(tokens[:, start:].tolist()):
            if not lengths[number] and (row[-1] in self._ends or (is_done and is_done(row))):
                lengths[number] = len(row)
        return upload(np.array(lengths) > 0, tokens.device)

    def _require_finite(self, labels: Sequence[str], lengths: Sequence[int], _: Tensor, scores: Tensor) -> Tensor:
        for label, done, broken in zip(
            labels, lengths, (scores.isnan() | scores.isposinf()).any(1).tolist(), strict=True
        ):
            if broken and not done:
                raise NotFinite(label)
        return scores
