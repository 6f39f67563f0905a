"""From the scores of reads, which arrive in any order, to the outcomes of whole queries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmlu_fast.engine.packing.requests import Requests

PROBS, LOGPROBS, GREEDY = range(3)


class Scored(NamedTuple):
    reads: np.ndarray
    scores: Tensor  # float32 [reads, 3, columns], in the order above; 0 where not wanted
    states: Tensor | None = None  # what the head was given, for those reads that are answers


class LastState(NamedTuple):
    """What a head was given where a query's answer is read. For a head that is not fused, its logits there."""

    dtype: str
    is_logits: bool
    data: bytes


class Outcome(NamedTuple):
    """Each list has an entry for each of the query's continuations."""

    number: int
    probs: list[float]
    logprobs: list[float]
    greedy: list[bool]
    state: LastState | None = None
    divergence: tuple[float, bool] | None = None


class NotFinite(Exception):
    def __init__(self, stage: "ScoreAccumulator", label: str) -> None:
        self.stage, self.label = stage, label


class ScoreAccumulator:
    def __init__(self, requests: Requests, chosen: Sequence[int] | None = None) -> None:
        """`chosen` are the positions of the queries to score; by default all."""
        self.requests = requests
        reads, columns = requests.targets.shape
        self._scores = np.zeros((reads, 3, columns), np.float32)
        self._missing = np.diff(requests.first_read[requests.first_sequence])  # reads, by query
        self._query_of = np.repeat(np.arange(len(self._missing)), self._missing)
        self._done = np.zeros(reads, bool) if chosen is None else ~np.isin(self._query_of, chosen)
        self._states: dict[int, LastState] = {}  # by query, until it is complete

    def pending(self) -> np.ndarray:
        """The sequences with a read still to come."""
        return np.flatnonzero(~np.logical_and.reduceat(self._done, self.requests.first_read[:-1]))

    def add(self, reads: np.ndarray, scores: np.ndarray, states: Sequence[LastState] = ()) -> list[Outcome]:
        """Take in scores, and return the queries that they complete."""
        sound = (np.isfinite(scores).all(1) | (self.requests.targets[reads] < 0)).all(1)
        if not sound.all():
            raise NotFinite(self, self.requests.queries[self._query_of[reads[~sound]].min()].label)
        if states:
            self._states.update(
                zip(self._query_of[reads[self.requests.is_answer[reads]]].tolist(), states, strict=True)
            )
        touched, counts = np.unique(self._query_of[reads[~self._done[reads]]], return_counts=True)
        self._scores[reads], self._done[reads] = scores, True
        self._missing[touched] -= counts
        return [self._outcome(query) for query in touched[self._missing[touched] == 0].tolist()]

    def _outcome(self, query: int) -> Outcome:
        requests = self.requests
        first, end = requests.first_sequence[query : query + 2]
        bounds = requests.first_read[first : end + 1]
        scores = self._scores[bounds[0] : bounds[-1]].astype(np.float64)
        greedy: Any
        if end - first == 1:
            scores = scores[..., : len(requests.queries[query].continuations)]
            probs, logprobs, greedy = scores[-1, PROBS], scores[:, LOGPROBS].sum(0), scores[:, GREEDY].all(0)
        else:
            starts = bounds[:-1] - bounds[0]
            logprobs = np.add.reduceat(scores[:, LOGPROBS, 0], starts)
            greedy = np.logical_and.reduceat(scores[:, GREEDY, 0] > 0, starts)
            probs = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        number, state = requests.queries[query].number, self._states.pop(query, None)
        return Outcome(number, probs.tolist(), logprobs.tolist(), greedy.tolist(), state)
