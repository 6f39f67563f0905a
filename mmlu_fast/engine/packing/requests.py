"""Queries as flat arrays: the sequences that a model is fed, and the positions that are scored."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mmlu_fast.kernels.backends import native
from mmlu_fast.queries import Query, Wanted, share_a_sequence

_NOTHING = np.empty(0, np.int32)


@dataclass(frozen=True)
class Requests:
    """A sequence's last positions are scored, each for some target tokens. Those positions are numbered throughout.

    Continuations that differ only in their last token share one sequence, and each has a column of its
    targets. Others have a sequence each, and use the first column.
    """

    queries: Sequence[Query]
    wanted: Wanted
    encoder_decoder: bool  # then a sequence is the decoder's input, and its query's context the encoder's
    tokens: np.ndarray  # int32; a beginning that sequences share stands once
    spans: np.ndarray  # [sequences, 4]: where in `tokens` its beginning starts and stops, then its ending
    first_sequence: np.ndarray  # [queries + 1]: where each query's sequences begin
    first_scored: np.ndarray  # [sequences + 1]: where each sequence's scored positions begin
    targets: np.ndarray  # int64 [scored positions, columns]; -1 where there is none

    @classmethod
    def build(cls, queries: Sequence[Query], wanted: Wanted, decoder_start: int | None = None) -> Self:
        shares = {choices: share_a_sequence(choices) for choices in {query.continuations for query in queries}}
        if not all(shares.values()):  # comparing whole continuations takes their log-probabilities
            wanted = replace(wanted, logprobs=True)
        columns = max([2, *(len(choices) for choices, shared in shares.items() if shared)])
        start = None if decoder_start is None else np.array([decoder_start], np.int32)
        pieces: list[np.ndarray] = []
        places: dict[int, int] = {}  # by the id of a beginning: which of the pieces it is
        parts, targets, first_sequence, first_scored = [], [], [0], [0]
        for query in queries:
            beginning, ending = (query.beginning, query.ending) if start is None else (start, _NOTHING)
            if places.setdefault(id(beginning), len(pieces)) == len(pieces):
                pieces.append(beginning)
            for alike in [query.continuations] if shares[query.continuations] else zip(query.continuations):
                lead, absent = alike[0][:-1], [-1] * (columns - len(alike))
                parts.append((places[id(beginning)], len(pieces)))
                pieces.append(np.append(ending, np.array(lead, np.int32)) if lead else ending)
                if wanted.logprobs:
                    targets += [[token] * len(alike) + absent for token in lead]
                targets.append([ids[-1] for ids in alike] + absent)
                first_scored.append(len(targets))
            first_sequence.append(len(parts))

        offsets, index = np.cumsum([0, *map(len, pieces)]), np.array(parts)
        starts, stops = offsets[index], offsets[index + 1]
        starts[:, 1] = np.maximum(starts[:, 1], stops[:, 1] - wanted.max_length)  # a long input loses its first tokens
        starts[:, 0] = np.maximum(starts[:, 0], stops[:, 0] - wanted.max_length + stops[:, 1] - starts[:, 1])
        spans = np.stack([starts, stops], axis=2).reshape(-1, 4)
        return cls(
            queries=queries,
            wanted=wanted,
            encoder_decoder=start is not None,
            tokens=np.concatenate(pieces),
            spans=spans,
            first_sequence=np.array(first_sequence),
            first_scored=np.array(first_scored),
            targets=np.array(targets, np.int64),
        )

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.spans)[:, ::2].sum(1)

    @cached_property
    def scored_counts(self) -> np.ndarray:
        return np.diff(self.first_scored)

    @cached_property
    def query_of(self) -> np.ndarray:
        """By sequence: the position of its query."""
        return np.repeat(np.arange(len(self.queries)), np.diff(self.first_sequence))

    @cached_property
    def input_lengths(self) -> np.ndarray:
        """By sequence: its length, or that of its encoder's input."""
        if not self.encoder_decoder:
            return self.lengths
        return np.minimum([query.fed_tokens(True) for query in self.queries], self.wanted.max_length)[self.query_of]

    @cached_property
    def is_answer(self) -> np.ndarray:
        """By scored position: whether its query's continuations part there. With a sequence each, at their start."""
        bounds, marks = self.first_scored[self.first_sequence], np.zeros(len(self.targets), bool)
        marks[np.where(np.diff(self.first_sequence) == 1, bounds[1:] - 1, bounds[:-1])] = True
        return marks

    @property
    def longest(self) -> int:
        return int(self.input_lengths.max())

    def sequence(self, number: int) -> np.ndarray:
        return np.concatenate([self.tokens[start:stop] for start, stop in self.spans[number].reshape(2, 2).tolist()])

    def source(self, number: int) -> np.ndarray:
        """What a sequence's encoder is given; with no encoder, the sequence."""
        if not self.encoder_decoder:
            return self.sequence(number)
        return self.queries[self.query_of[number]].context[-self.wanted.max_length :]

    def scored_positions(self, sequences: np.ndarray) -> np.ndarray:
        """The numbers of the sequences' scored positions, in their order."""
        ends, counts = self.first_scored[sequences + 1], self.scored_counts[sequences]
        return np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())

    def sorted(self, sequences: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sequences in the tree's order, and how many tokens each shares with the one before."""
        chosen = np.arange(len(self.spans)) if sequences is None else sequences
        return native.sort_sequences(self.tokens, self.spans, chosen)

    def sorted_from(self, sequences: np.ndarray, first: int) -> np.ndarray:
        """Another order of the same tree, with no more tokens in it: the branch of `first` leads at every fork."""
        order, shared = self.sorted(sequences)
        at = int(np.flatnonzero(order == first)[0])
        before, after = np.minimum.accumulate(shared[at:0:-1])[::-1], np.minimum.accumulate(shared[at + 1 :])
        return order[np.argsort(-np.r_[before, self.lengths[first] + 1, after], kind="stable")]

    def tree_tokens(self) -> int:
        return int(self.lengths.sum() - self.sorted()[1].sum())


def tokens_fingerprint(queries: Sequence[Query], wanted: Wanted, *, decoder_start: int | None) -> str:
    """Of every sequence in full, the targets, and the encoder's inputs. Journals hold it, so it must not change."""
    requests, digest = Requests.build(queries, wanted, decoder_start), hashlib.sha256()
    for start, stop in requests.spans.reshape(-1, 2).tolist():
        digest.update(requests.tokens[start:stop].data)
    digest.update(requests.targets.data)
    if requests.encoder_decoder:
        for number in range(len(requests.spans)):
            digest.update(requests.source(number).data)
    return digest.hexdigest()
