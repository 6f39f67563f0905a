"""The `cached` path: each shared prefix once, then copies of its KV cache for batches of what follows it."""

from collections.abc import Iterator

import numpy as np

from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.traits import shares_kv
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.batches import BatchPath, by_length, unaudited
from mmlu_fast.engine.paths.cache_trial import CacheTrial
from mmlu_fast.engine.paths.forks import Endings, Prefix
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.engine.waves import Job, Microbatch

_LEAST_SAVING = 64  # tokens: below this, a call for the prefix costs more than it saves


class CachedPath(BatchPath):
    def __init__(self, weights: Weights, *, probe: np.ndarray) -> None:
        super().__init__(weights)
        self._probe_length, self._shares_kv = len(probe), shares_kv(self.model)
        if self.model.layers is None:
            raise Unsupported("it has no single list of layers to check its cache against")
        with trial(CacheTrial.what):
            self.check(Endings(self, None, [probe[:3]]), probe)

    def trial(self, probe: np.ndarray) -> CacheTrial:
        return CacheTrial(self, np.resize(probe, np.clip(len(probe), 4, self._probe_length)))

    def tokens_held(self, microbatch: Microbatch) -> int:
        """Where later blocks take an earlier block's keys and values, each row keeps those of its prefix too."""
        if self._shares_kv and isinstance(microbatch, Endings):
            return microbatch.tokens.size + microbatch.copied_tokens
        return microbatch.tokens.size

    def microbatches(self, job: Job, sequences: np.ndarray) -> list[Microbatch]:
        requests, microbatches = job.requests, list[Microbatch]()
        by_prefix = batches_by_prefix(requests, sequences, pack_tokens=job.pack_tokens, rows=self.most_rows(job))
        for length, groups in sorted(by_prefix, key=lambda entry: unaudited(job, np.concatenate(entry[1]))):
            groups.sort(key=lambda group: unaudited(job, group))
            prefix = Prefix(self, [requests.sequence(groups[0][0])[:length]]) if length else None
            microbatches += [prefix] if prefix else []
            for chosen in groups:
                endings = [requests.sequence(s)[length:] for s in chosen]
                microbatches.append(Endings(self, prefix, endings, last=chosen is groups[-1]).scoring(requests, chosen))
        return microbatches


def batches_by_prefix(
    requests: Requests, sequences: np.ndarray, *, pack_tokens: int, rows: int
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each prefix's length, and the sequences that go on from it in batches of at most so many `rows`."""
    order, shared = requests.sorted(sequences)
    lengths = requests.lengths[order]
    unscored = lengths - requests.scored_counts[order]  # a prefix must end before any scored position
    shared[1:] = np.minimum.reduce([shared[1:], unscored[1:], unscored[:-1]])
    for length, members in prefix_groups(shared):
        most_rows = min(rows, max(1, 4 * pack_tokens // max(length, 1)))  # each has a copy of the prefix's cache
        batches = by_length(lengths[members] - length, pack_tokens, most_rows=most_rows)
        yield length, [order[members[batch]] for batch in batches]


def prefix_groups(shared: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Divide sorted sequences into runs with one prefix each, so as to save the most tokens.

    shared[i] is what sequence i has in common with the one before. Returns (prefix length, members);
    sequences with no prefix worth caching form one group of length 0.
    """
    # Neighbouring runs are joined from the longest common beginning down. Each run keeps its best division.
    runs = {i: (i + 1, 0, [(0, i, i + 1)]) for i in range(len(shared))}  # first: end, saving, groups
    first_of = {i + 1: i for i in range(len(shared))}
    for joint in (np.argsort(-shared[1:], kind="stable") + 1).tolist():
        first, (end, saving, groups) = first_of.pop(joint), runs.pop(joint)
        _, left_saving, left_groups = runs[first]
        joined = (end - first - 1) * int(shared[joint]) - _LEAST_SAVING
        if joined > left_saving + saving:
            runs[first] = end, joined, [(int(shared[joint]), first, end)]
        else:
            left_groups += groups
            runs[first] = end, left_saving + saving, left_groups
        first_of[end] = first
    groups = runs[0][2]
    loners = np.array([first for length, first, _ in groups if length == 0], np.int64)
    cached = [(length, np.arange(first, end)) for length, first, end in groups if length]
    return [*cached, (0, loners)] if len(loners) else cached
