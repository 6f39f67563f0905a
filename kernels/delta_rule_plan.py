"""Where the gated delta rule keeps its recurrent states in a token tree, and how a GPU shares out a pack.

Tokens come in depth-first order. A state is stored in a *slot* at each fork on the way down, and a later branch
starts by loading that copy. Slot 0 holds the running state, and slot 1 the empty one that a root starts from.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.kernels.backends import upload

ROOT_SLOT = 1
_FIRST_FORK_SLOT = 2


class ChunkPlan(NamedTuple):
    """A pack, cut up for the Triton kernels.

    A *segment* is a run of tokens with no load or store inside it, and a *chunk* is a matmul's worth of a segment.
    A *lane* is a run of segments that goes on in parallel with the others, in its own copy of the slots. It first
    repeats those of its ancestors that belong to earlier lanes, which are at most one prompt.

    The convolution's inputs are numbered as one list: the `taps - 1` that each slot remembers, then the pack's tokens.
    """

    chunks: Tensor  # int32 [chunks, 2]: the first token, and the end
    segments: Tensor  # int32 [segments of all lanes, 4]: the first token, the end, the slot to load, and to store
    lane_starts: Tensor  # int32 [lanes + 1], among those segments
    windows: Tensor  # int32 [tokens, taps]: the inputs under the convolution, oldest first
    remembered: Tensor  # int32 [slots * (taps - 1)]: the inputs that each slot remembers after the pack


@dataclass(frozen=True)
class StateSlots:
    """For each token of a pack, the slot that it starts from and the one that keeps its state. 0 means none."""

    loads: np.ndarray
    stores: np.ndarray
    _plans: dict[tuple[int, int, int, torch.device], ChunkPlan] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, positions: np.ndarray, subtree_end: np.ndarray, forks: np.ndarray, prefix: int) -> Self:
        """From arrays that go by key, the first `prefix` of them cached. `forks` marks keys with several children."""
        closed = np.bincount(subtree_end[forks], minlength=len(forks) + 1).cumsum()[:-1]
        slot = _FIRST_FORK_SLOT + forks.cumsum() - forks - closed  # the next after those of the forks above it
        starts_branch = (np.diff(positions, prepend=0) != 1) | np.r_[False, forks[:-1]]
        loads, stores = np.where(starts_branch, slot - 1, 0), np.where(forks, slot, 0)
        return cls(loads[prefix:].astype(np.int32), stores[prefix:].astype(np.int32))

    @cached_property
    def needed(self) -> int:
        """How many slots the pack uses."""
        return int(max(self.loads.max(initial=1), self.stores.max(initial=1))) + 1

    def plan(self, *, chunk_tokens: int, lanes: int, taps: int, device: torch.device) -> ChunkPlan:
        """Worked out on the host once, and then shared by every layer."""
        key = (chunk_tokens, lanes, taps, device)
        if key not in self._plans:
            arrays = self._plan(chunk_tokens, lanes, taps)
            self._plans[key] = ChunkPlan(*(upload(array.astype(np.int32), device) for array in arrays))
        return self._plans[key]

    def _plan(self, chunk_tokens: int, lanes: int, taps: int) -> list[np.ndarray]:
        starts = np.flatnonzero((self.loads != 0) | np.r_[True, self.stores[:-1] != 0])
        ends = np.r_[starts[1:], len(self.loads)]
        segments = np.stack([starts, ends, self.loads[starts], self.stores[ends - 1]], axis=1)

        chunks = []
        parents: list[int | None] = []  # the segment whose state each continues; None for one from before the pack
        last_writers: dict[int, int] = {}  # by slot
        for segment, (start, end, load, store) in enumerate(segments.tolist()):
            chunks += [(first, min(first + chunk_tokens, end)) for first in range(start, end, chunk_tokens)]
            parents.append(last_writers.get(load))
            last_writers[0] = last_writers[store] = segment

        work = np.cumsum(-(-(ends - starts) // chunk_tokens))
        cuts = np.unique(np.r_[0, work.searchsorted(work[-1] * np.arange(1, lanes) / lanes), len(segments)])
        own = [list(range(first, end)) for first, end in pairwise(cuts)]
        own[-1] += last_writers.values()  # the last lane's copy of the slots is the one that is kept
        by_lane = [_with_ancestors(lane, parents) for lane in own]
        lane_starts = np.cumsum([0, *map(len, by_lane)])

        # Each input's predecessor under the convolution, and each slot's newest input.
        history = self.needed * (taps - 1)
        newest = np.arange(1, self.needed + 1) * (taps - 1) - 1
        previous = np.arange(history + len(self.loads)) - 1
        previous[history + starts] = [
            newest[load] if parent is None else history + ends[parent] - 1
            for load, parent in zip(segments[:, 2], parents, strict=True)
        ]
        for slot, segment in last_writers.items():
            newest[slot] = history + ends[segment] - 1
        windows = _ending_at(history + np.arange(len(self.loads)), previous, taps)
        remembered = _ending_at(newest, previous, taps - 1).flatten()
        return [np.array(chunks), segments[np.concatenate(by_lane)], lane_starts, windows, remembered]


def slots_for(forks: int) -> int:
    """How many slots a path with so many forks on it needs."""
    return _FIRST_FORK_SLOT + forks


def _with_ancestors(segments: list[int], parents: list[int | None]) -> list[int]:
    found: set[int] = set()
    for first in segments:
        segment: int | None = first
        while segment is not None and segment not in found:
            found.add(segment)
            segment = parents[segment]
    return sorted(found)


def _ending_at(newest: np.ndarray, previous: np.ndarray, length: int) -> np.ndarray:
    """[len(newest), length]: each of those inputs after its predecessors."""
    runs = np.empty((len(newest), length), np.int64)
    for column in reversed(range(length)):
        runs[:, column] = newest
        newest = previous[newest]
    return runs
