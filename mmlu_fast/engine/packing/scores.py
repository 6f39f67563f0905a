"""From the scores of single positions, which arrive in any order, to the answers of whole queries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.failures import NotFinite
from mmlu_fast.queries import Answer, LastState, States

PROBS, LOGPROBS, GREEDY = range(3)


class Scored(NamedTuple):
    """What the head gave for some scored positions. The tensors are still on the device."""

    positions: np.ndarray  # their numbers in the Requests
    scores: Tensor  # float32 [positions, 3, columns], in the order above; 0 where not wanted
    states: Tensor | None = None  # the head's input, at those of the positions where states are wanted
    states_are_logits: bool = False  # as they are where the head is not fused


class Stage:
    """The queries of one token tree, and the scores that have arrived for them."""

    def __init__(self, requests: Requests, chosen: Sequence[int] | None = None) -> None:
        """`chosen` are the indices of the queries that this process scores; by default all."""
        self.requests = requests
        positions, columns = requests.targets.shape
        self._scores = np.zeros((positions, 3, columns), np.float32)
        self._missing = np.diff(requests.first_scored[requests.first_sequence])  # positions, by query
        self._query_of = np.repeat(np.arange(len(self._missing)), self._missing)  # by position
        self._done = np.zeros(positions, bool) if chosen is None else ~np.isin(self._query_of, chosen)
        self._states: dict[int, LastState] = {}  # by query, until it is complete
        self._chunk_states: dict[int, States] = {}  # the same, for running text

    def pending(self) -> np.ndarray:
        """The sequences with a score still to come."""
        return np.flatnonzero(~np.logical_and.reduceat(self._done, self.requests.first_scored[:-1]))

    def add(self, positions: np.ndarray, scores: np.ndarray, states: States | None = None) -> list[Answer]:
        """Take in scores, and return the answers that they complete."""
        requests = self.requests
        finite = (np.isfinite(scores).all(1) | (requests.targets[positions] < 0)).all(1)
        if not finite.all():
            raise NotFinite(requests.queries[self._query_of[positions[~finite]].min()].label)
        if states and requests.wanted.running_text:
            self._add_chunk_states(positions, states)
        elif states:
            queries = self._query_of[positions[requests.is_answer[positions]]]
            self._states.update((query, LastState.of(states, row)) for row, query in enumerate(queries.tolist()))
        touched, counts = np.unique(self._query_of[positions[~self._done[positions]]], return_counts=True)
        self._scores[positions], self._done[positions] = scores, True
        self._missing[touched] -= counts
        return [self._answer(query) for query in touched[self._missing[touched] == 0].tolist()]

    def _add_chunk_states(self, positions: np.ndarray, states: States) -> None:
        """A chunk is one sequence. After a change of path or dtype it is scored again from its first position."""
        queries, first_scored = self._query_of[positions], self.requests.first_scored
        for query in np.unique(queries).tolist():
            kept = self._chunk_states.get(query)
            if kept is None or (kept.dtype, kept.is_logits) != (states.dtype, states.is_logits):
                shape = (self.requests.scored_counts[query], states.rows.shape[1])
                kept = self._chunk_states[query] = states._replace(rows=np.empty(shape, np.uint8))
            in_chunk = queries == query
            kept.rows[positions[in_chunk] - first_scored[query]] = states.rows[in_chunk]

    def _answer(self, query: int) -> Answer:
        requests = self.requests
        first, end = requests.first_sequence[query : query + 2]
        bounds = requests.first_scored[first : end + 1]
        scores = self._scores[bounds[0] : bounds[-1]].astype(np.float64)
        greedy: Any
        if end - first == 1:  # the continuations share a sequence, and each has a column
            scores = scores[..., : len(requests.queries[query].continuations)]
            probs, logprobs, greedy = scores[-1, PROBS], scores[:, LOGPROBS].sum(0), scores[:, GREEDY].all(0)
        else:
            starts = bounds[:-1] - bounds[0]
            logprobs = np.add.reduceat(scores[:, LOGPROBS, 0], starts)
            greedy = np.logical_and.reduceat(scores[:, GREEDY, 0] > 0, starts)
            probs = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        return Answer(
            number=requests.queries[query].number,
            probs=probs.tolist(),
            logprobs=logprobs.tolist(),
            state=self._states.pop(query, None),
            chunk_states=self._chunk_states.pop(query, None),
            greedy=greedy.tolist() if requests.wanted.greedy else (),
        )
