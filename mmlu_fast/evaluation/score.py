"""Log-likelihoods of any texts, on the same engine."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle, QueryStream, Run
from mmlu_fast.errors import UsageError, check_count, recorded_warnings, warn
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.prompts.encoder import QueryEncoder, spanning_warnings
from mmlu_fast.queries import Prompt, Query, Share, Wanted
from mmlu_fast.results.record import grouped

_ALIKE = 200  # characters: contexts that agree this far are tokenised together
_MOST_CONTINUATIONS = 26  # in one query, since every scored position of a stage is padded to the widest


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool  # every token of the continuation is the model's first choice


def score(
    model: Any,
    tokenizer: Any,
    pairs: Iterable[tuple[Any, Any]],
    *,
    max_length: int | None = None,
    device: str | int | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    max_memory: int | str | None = None,
    trust_hooks: bool = False,
    progress: bool = False,
) -> list[Likelihood]:
    """The log-probability of each continuation after its context, in order, by lm-eval's rules.

    What the pairs have in common is computed once. An empty context stands for the BOS (or else the EOS),
    and an input longer than `max_length` loses its first tokens. Pairs of token ids are taken as they are, and need
    no tokenizer. The other arguments are as for `evaluate`.
    """
    check_count("max_length", max_length)
    pairs = list(pairs)
    as_ids = bool(pairs) and isinstance(pairs[0], tuple | list) and not any(isinstance(own, str) for own in pairs[0])
    queries = [_query_of(number, pair) for number, pair in enumerate(pairs)] if as_ids else []
    for number, pair in enumerate(() if as_ids else pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise UsageError(f"pair {number} must be two strings, a context and a continuation, not {pair!r:.80}")
    handle = ModelHandle(model, tokenizer, revision=revision, needs_tokenizer=not as_ids)
    engine = Engine(handle, EngineOptions(device=device, dtype=dtype, max_memory=max_memory, trust_hooks=trust_hooks))
    max_length = max_length or handle.context_length()
    if not as_ids:
        return score_pairs(engine, pairs, max_length, progress)
    for query in queries:
        query.check_lengths(max_length)
    return [own for (own,) in score_queries(engine, queries, max_length, progress)]


def _query_of(number: int, pair: Any) -> Query:
    parts = [own.tolist() if hasattr(own, "tolist") else own for own in pair] if isinstance(pair, tuple | list) else []
    arrays = [np.array(own) for own in parts if isinstance(own, list | tuple) and all(map(np.isscalar, own))]
    if (
        len(parts) != 2
        or len(arrays) != 2
        or not all(x.dtype.kind in "iu" and x.min() >= 0 and x.max() < 2**31 for x in arrays)
    ):
        raise UsageError(f"pair {number} must be two lists of token ids with neither empty, not {pair!r:.80}")
    context = arrays[0].astype(np.int32)
    return Query(number, f"pair {number}", context[:0], context, (tuple(arrays[1].tolist()),))


def score_pairs(engine: Engine, pairs: Sequence[tuple[str, str]], max_length: int, progress: bool) -> list[Likelihood]:
    if not pairs:
        return []
    encoder = QueryEncoder(engine.handle.tokenizer, encoder_decoder=engine.handle.encoder_decoder)
    encoder.announce()
    groups, prompts = zip(*_prompts(pairs), strict=True)
    queries = encoder.encode(prompts)
    for message in spanning_warnings(queries):
        warn(message)
    for group, query in zip(groups, queries, strict=True):
        for number, ids in zip(group, query.continuations, strict=True):
            query._replace(label=f"pair {number}", continuations=(ids,)).check_lengths(max_length)
    found = score_queries(engine, queries, max_length, progress)
    by_number = {n: x for group, own in zip(groups, found, strict=True) for n, x in zip(group, own, strict=True)}
    return [by_number[number] for number in range(len(pairs))]


def _prompts(pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[list[int], Prompt]]:
    """A prompt for each few pairs with one context, with those pairs' numbers."""
    by_context = grouped(range(len(pairs)), lambda number: pairs[number][0])
    for contexts in grouped(by_context, lambda context: context[:_ALIKE]).values():
        beginning = os.path.commonprefix(contexts)
        for context in contexts:
            same, ending = by_context[context], context[len(beginning) :]
            for group in (same[i : i + _MOST_CONTINUATIONS] for i in range(0, len(same), _MOST_CONTINUATIONS)):
                yield group, Prompt(group[0], f"pair {group[0]}", beginning, ending, tuple(pairs[n][1] for n in group))


def score_queries(engine: Engine, queries: Sequence[Query], max_length: int, progress: bool) -> list[list[Likelihood]]:
    """In the order of the queries, each of which has a number of its own."""
    if not queries:
        return []
    engine.handle.check_ids(queries)
    if cut := sum(query.fed_tokens(engine.handle.encoder_decoder) > max_length for query in queries):
        warn(f"{cut:,} of {len(queries):,} contexts were shortened to fit {max_length:,} tokens, losing their first")
    stream, found = QueryStream([queries], len(queries), Wanted(max_length, probs=False, greedy=True)), {}
    run, bar = Run(engine, stream), ProgressBar()
    with recorded_warnings(), closing(bar), closing(run.score(Share(), bar if progress else None)) as steps:
        for answer in chain.from_iterable(steps):
            found[answer.number] = list(map(Likelihood, answer.logprobs or (), answer.greedy))
    return [found[query.number] for query in queries]
