"""A stream of queries in stages, each of which becomes one token tree.

The first is small, so that work starts early, and they double, so that little is lost at their joints. Their
bounds follow from the queries alone, never from timing: repeated runs give the same scores, and ranks agree.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from mmlu_fast.engine.packing.packs import share_of
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import Stage
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.queries import Query, Share

_FIRST_TOKENS = 2**15
_MOST_TOKENS = 2**20  # the tree takes about 30 bytes of host memory for each
_MOST_TEXT_TOKENS = 2**16  # chunks share no prefix, so small stages lose nothing, and their scores take more memory


class _Size(NamedTuple):
    shared: int  # about the tokens of its tree
    whole: int  # of its prompts


class Stages:
    def __init__(
        self,
        stream: QueryStream,
        *,
        decoder_start: int | None,
        share: Share,
        wave_tokens: int,
        first: Collection[int] = (),
        length_limit: int | None = None,
    ) -> None:
        """The queries with the `first` numbers make a stage before all others, whoever has answered them.

        Those that are longer than the `length_limit` are put off, and come last in stages of their own.
        """
        self._length_limit, self._taking_long_ones = length_limit, False
        self.longest_put_off = 0
        self._first = set(first)
        self._stream, self._decoder_start, self._share = stream, decoder_start, share
        self._wave_tokens = wave_tokens if share.ranks == 1 else 0  # ranks may have planned other waves
        self._sizes: list[_Size] = []  # by group, without what is done
        self._taken = 0

    def __iter__(self) -> Iterator[Stage]:
        if self._first:
            first_queries = [query for group in self._stream for query in group if query.number in self._first]
            yield Stage(Requests.build(first_queries, self._stream.wanted, self._decoder_start))
        yield from self._pass_over_the_stream()
        if self.longest_put_off:
            self._taking_long_ones, self._sizes, self._taken = True, [], 0
            yield from self._pass_over_the_stream()

    def _pass_over_the_stream(self) -> Iterator[Stage]:
        """A stage ends as soon as it has enough. One that is streamed ends before it would need another wave."""
        enough, tokens = max(_FIRST_TOKENS, self._wave_tokens), 0
        growth = 2 if self._share.ranks == 1 else 8  # ranks may be streaming, and each stage then reads every weight
        most = max(_MOST_TEXT_TOKENS if self._stream.wanted.running_text else _MOST_TOKENS, 4 * self._wave_tokens)
        queries: list[Query] = []
        for position, group in enumerate(self._stream):
            queries += self._left(group)
            tokens += self._measured()[position].shared // self._share.ranks
            self._taken = position + 1
            if tokens + (self._next_size() if self._wave_tokens else 0) > enough and queries:
                yield self._stage(queries)
                queries, tokens, enough = [], 0, min(growth * enough, most)
        if queries:
            yield self._stage(queries)

    def _next_size(self) -> int:
        following = next(islice(self._stream, self._taken, None), None)
        return 0 if following is None else self._measured()[self._taken].shared

    def later_tokens(self, *, shared: bool) -> int:
        """An estimate for the queries that are made but not yet in a stage."""
        return (
            sum(size.shared if shared else size.whole for size in self._measured()[self._taken :]) // self._share.ranks
        )

    def _stage(self, queries: Sequence[Query]) -> Stage:
        requests = Requests.build(queries, self._stream.wanted, self._decoder_start)
        rank, ranks = self._share.rank, self._share.ranks
        chosen = list(range(len(queries)))
        if ranks > 1:
            chosen = share_of(requests, np.arange(len(requests.spans)), rank, ranks)
        # The first stage's queries stay in this one too, since ranks have to agree on it.
        return Stage(requests, [index for index in chosen if queries[index].number not in self._first])

    def _left(self, group: Sequence[Query]) -> list[Query]:
        left = [query for query in group if query.number not in self._share.done]
        if (limit := self._length_limit) is None:
            return left
        lengths = [min(query.fed_tokens(False), self._stream.wanted.max_length) for query in left]
        self.longest_put_off = max([self.longest_put_off, *(length for length in lengths if length > limit)])
        return [q for q, length in zip(left, lengths, strict=True) if (length > limit) == self._taking_long_ones]

    def _measured(self) -> list[_Size]:
        for queries in map(self._left, self._stream.made[len(self._sizes) :]):
            if self._share.ranks == 1:
                queries = [query for query in queries if query.number not in self._first]
            beginnings = [len(query.beginning) for query in queries]
            unshared = sum(len(query.ending) + sum(len(ids) - 1 for ids in query.continuations) for query in queries)
            self._sizes.append(_Size(unshared + max(beginnings, default=0), unshared + sum(beginnings)))
        return self._sizes
