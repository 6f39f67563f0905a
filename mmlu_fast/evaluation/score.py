"""Log-likelihoods of any texts, on the same engine."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.placement import EngineOptions, Placement
from mmlu_fast.engine.requests import Requests, Wanted
from mmlu_fast.engine.tally import Outcome, Tally
from mmlu_fast.errors import UsageError, check_count, warn
from mmlu_fast.evaluation.progress import Progress
from mmlu_fast.kernels.choice_softmax import MAX_CHOICES
from mmlu_fast.prompts.queries import Query, QueryEncoder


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
    handle = ModelHandle(model, tokenizer)
    encoder = QueryEncoder(handle.tokenizer, encoder_decoder=handle.encoder_decoder)
    placement = Placement(handle, EngineOptions(max_memory=max_memory))
    return score_pairs(placement, encoder, pairs, max_length or handle.context_length(), progress)


def score_pairs(
    placement: Placement,
    encoder: QueryEncoder,
    pairs: Sequence[tuple[str, str]],
    max_length: int,
    progress: bool,
) -> list[Likelihood]:
    by_context: dict[str, list[int]] = {}
    for number, (context, _) in enumerate(pairs):
        by_context.setdefault(context, []).append(number)
    groups = [same[i : i + MAX_CHOICES] for same in by_context.values() for i in range(0, len(same), MAX_CHOICES)]
    queries = encoder.encode(
        [f"pair {group[0]}" for group in groups],
        [pairs[group[0]][0] for group in groups],
        [[pairs[number][1] for number in group] for group in groups],
    )
    for group, query in zip(groups, queries, strict=True):
        for number, ids in zip(group, query.continuations, strict=True):
            query._replace(label=f"pair {number}", continuations=[ids]).check_lengths(max_length)
    for message in encoder.cautions():
        warn(message)
    found = score_queries(placement, queries, max_length, progress)
    by_number = {n: x for group, own in zip(groups, found, strict=True) for n, x in zip(group, own, strict=True)}
    return [by_number[number] for number in range(len(pairs))]


def score_queries(
    placement: Placement, queries: Sequence[Query], max_length: int, progress: bool
) -> list[list[Likelihood]]:
    if not queries:
        return []
    handle = placement.handle
    requests = Requests.build(
        queries, range(len(queries)), Wanted(probs=False, greedy=True), max_length, handle.decoder_start
    )
    handle.check_ids(requests)
    if cut := sum(query.fed_tokens(handle.encoder_decoder) > max_length for query in queries):
        warn(f"{cut:,} of {len(queries):,} contexts were shortened to fit {max_length:,} tokens, losing their first")
    outcomes: list[Outcome] = []
    with Progress(placement.device, show=progress) as meter:
        placement.start(requests.longest, warn, quiet=not progress).run([Tally(requests)], meter, outcomes.extend)
    return [list(map(Likelihood, outcome.logprobs, outcome.greedy)) for outcome in sorted(outcomes)]
