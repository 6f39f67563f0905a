"""Log-likelihoods of any texts, on the same engine."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle, QueryStream
from mmlu_fast.errors import UsageError, check_count, recorded_warnings, warn
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.kernels.choice_softmax import MAX_CHOICES
from mmlu_fast.prompts.encoder import QueryEncoder, spanning_warnings
from mmlu_fast.queries import Prompt, Query, Share, Wanted
from mmlu_fast.results.record import grouped

_ALIKE = 200  # characters: contexts that agree this far are tokenised together


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool  # every token of the continuation is the model's first choice


def score(
    model: Any,
    tokenizer: Any,
    pairs: Iterable[tuple[str, str]],
    *,
    max_length: int | None = None,
    max_memory: int | str | None = None,
    trust_hooks: bool = False,
    progress: bool = False,
) -> list[Likelihood]:
    """The log-probability of each continuation after its context, in order, by lm-eval's rules.

    What the pairs have in common is computed once. An empty context stands for the BOS (or else the EOS),
    and an input longer than `max_length` loses its first tokens.
    """
    check_count("max_length", max_length)
    pairs = list(pairs)
    for number, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise UsageError(f"pair {number} must be two strings, a context and a continuation, not {pair!r:.80}")
    engine = Engine(ModelHandle(model, tokenizer), EngineOptions(max_memory=max_memory, trust_hooks=trust_hooks))
    return score_pairs(engine, pairs, max_length or engine.handle.context_length(), progress)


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
            for group in (same[i : i + MAX_CHOICES] for i in range(0, len(same), MAX_CHOICES)):
                yield group, Prompt(group[0], f"pair {group[0]}", beginning, ending, tuple(pairs[n][1] for n in group))


def score_queries(engine: Engine, queries: Sequence[Query], max_length: int, progress: bool) -> list[list[Likelihood]]:
    """In the order of the queries, each of which has a number of its own."""
    if not queries:
        return []
    engine.handle.check_ids(queries)
    if cut := sum(query.fed_tokens(engine.handle.encoder_decoder) > max_length for query in queries):
        warn(f"{cut:,} of {len(queries):,} contexts were shortened to fit {max_length:,} tokens, losing their first")
    stream, found = QueryStream([queries], len(queries), Wanted(max_length, probs=False, greedy=True)), {}
    session, bar = engine.session(stream), ProgressBar()
    with recorded_warnings(), closing(bar), closing(session.score(Share(), bar if progress else None)) as steps:
        for outcome in chain.from_iterable(steps):
            found[outcome.number] = list(map(Likelihood, outcome.logprobs, outcome.greedy))
    return [found[query.number] for query in queries]
