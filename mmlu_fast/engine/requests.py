"""Queries as flat arrays: the sequences that a model is fed, and the positions that are read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mmlu_fast.kernels.backends import native
from mmlu_fast.prompts.queries import Query


@dataclass(frozen=True)
class Wanted:
    probs: bool = True  # among a query's continuations
    logprobs: bool = True  # over the vocabulary
    greedy: bool = False


@dataclass(frozen=True)
class Requests:
    """A read is one position of a sequence, with the tokens to score there; a sequence's reads end it.

    Continuations that differ only in their last token share one sequence, and each has a column of its
    targets. Others have a sequence each, and use the first column.
    """

    queries: Sequence[Query]
    numbers: Sequence[int]  # the caller's number for each query
    wanted: Wanted
    tokens: np.ndarray  # int32; sequence s is tokens[offsets[s] : offsets[s + 1]]
    offsets: np.ndarray
    sources: Sequence[np.ndarray] | None  # by sequence: an encoder-decoder's input to its encoder
    first_sequence: np.ndarray  # [queries + 1]
    first_read: np.ndarray  # [sequences + 1]
    targets: np.ndarray  # int64 [reads, columns]; -1 where there is none

    @classmethod
    def build(
        cls,
        queries: Sequence[Query],
        numbers: Sequence[int],
        wanted: Wanted,
        max_length: int,
        decoder_start: int | None = None,
    ) -> Self:
        """Inputs longer than `max_length` lose their first tokens."""
        for query in queries:
            query.check_lengths(max_length)
        shares = [_shares_a_sequence(query) for query in queries]
        if not all(shares):  # comparing whole continuations takes their log-probabilities
            wanted = Wanted(wanted.probs, True, wanted.greedy)
        columns = max([2, *(len(q.continuations) for q, shared in zip(queries, shares, strict=True) if shared)])
        start = None if decoder_start is None else np.array([decoder_start], np.int32)
        sequences, sources, targets, first_sequence, first_read = [], [], [], [0], [0]
        for query, shared in zip(queries, shares, strict=True):
            context = query.context if start is None else start
            for alike in [query.continuations] if shared else [[ids] for ids in query.continuations]:
                lead, absent = alike[0][:-1], [-1] * (columns - len(alike))
                sequences.append((np.append(context, np.array(lead, np.int32)) if lead else context)[-max_length:])
                sources.append(query.context[-max_length:])
                if wanted.logprobs:
                    targets += [[token] * len(alike) + absent for token in lead]
                targets.append([ids[-1] for ids in alike] + absent)
                first_read.append(len(targets))
            first_sequence.append(len(sequences))
        return cls(
            queries,
            numbers,
            wanted,
            np.concatenate(sequences),
            np.cumsum([0, *map(len, sequences)]),
            None if start is None else sources,
            np.array(first_sequence),
            np.array(first_read),
            np.array(targets, np.int64),
        )

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def read_counts(self) -> np.ndarray:
        return np.diff(self.first_read)

    @property
    def input_lengths(self) -> np.ndarray:
        """By sequence: its length, or that of its encoder's input."""
        return self.lengths if self.sources is None else np.array([len(source) for source in self.sources])

    @property
    def longest(self) -> int:
        return int(self.input_lengths.max())

    def sequence(self, number: int) -> np.ndarray:
        return self.tokens[self.offsets[number] : self.offsets[number + 1]]

    def reads(self, sequences: np.ndarray) -> np.ndarray:
        """The reads of the sequences, in their order."""
        firsts, ends = self.first_read[sequences], self.first_read[sequences + 1]
        counts = ends - firsts
        return np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())

    def sorted(self, sequences: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sequences in the tree's order, and how many tokens each shares with the one before."""
        chosen = np.arange(len(self.offsets) - 1) if sequences is None else sequences
        return native.sort_sequences(self.tokens, self.offsets, chosen)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (self.tokens, self.targets, *(self.sources or ())):
            digest.update(array.data)
        return digest.hexdigest()

    def tree_tokens(self) -> int:
        return int(self.offsets[-1] - self.sorted()[1].sum())


def _shares_a_sequence(query: Query) -> bool:
    lead = query.continuations[0][:-1]
    return all(ids[:-1] == lead for ids in query.continuations)
