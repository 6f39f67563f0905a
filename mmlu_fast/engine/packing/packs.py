"""The token tree, cut into waves and packs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.kernels.backends import native, upload
from mmlu_fast.kernels.delta_rule_plan import StateSlots
from mmlu_fast.kernels.tree_layout import TreeLayout


class PackOnDevice(NamedTuple):
    tokens: Tensor  # int64 [1, tokens]
    position_ids: Tensor  # int64 [1, tokens]
    scored_rows: Tensor  # int64
    cached_keys: Tensor  # int64
    layout: TreeLayout
    scored_layout: TreeLayout  # with only the scored rows as queries


@dataclass(frozen=True, kw_only=True)
class Pack:
    """A stretch of the tree. Its keys are its first token's ancestors, from the KV cache, and then its tokens."""

    tokens: np.ndarray
    positions: np.ndarray  # by key
    subtree_end: np.ndarray  # by key
    forks: np.ndarray  # by key: whether several tokens follow it, in this pack or another
    cached_keys: np.ndarray  # those that the next pack finds in the KV cache
    scored_rows: np.ndarray  # ascending; a row stands once for each time that it is scored
    scored_positions: np.ndarray  # the same, by their numbers in the Requests
    _on_device: dict[torch.device, PackOnDevice] = field(default_factory=dict, init=False, repr=False)
    _by_chunk: dict[int, "Pack"] = field(default_factory=dict, init=False, repr=False)

    @property
    def prefix(self) -> int:
        """How many of its keys come from the KV cache."""
        return len(self.positions) - len(self.tokens)

    @cached_property
    def state_slots(self) -> StateSlots:
        """For a recurrence. All blocks share it, and with it the plan that a GPU needs."""
        return StateSlots.of(self.positions, self.subtree_end, self.forks, self.prefix)

    def counted_in(self, chunk: int) -> "Pack":
        """The same pack, with each position replaced by the number of its chunk."""
        if chunk not in self._by_chunk:
            self._by_chunk[chunk] = replace(self, positions=self.positions // chunk)
        return self._by_chunk[chunk]

    def on(self, device: torch.device) -> PackOnDevice:
        def indices(array: np.ndarray) -> Tensor:
            return upload(array.astype(np.int64), device)

        if device not in self._on_device:
            rows = np.arange(self.prefix, len(self.positions))
            self._on_device[device] = PackOnDevice(
                tokens=indices(self.tokens)[None],
                position_ids=indices(self.positions[rows])[None],
                scored_rows=indices(self.scored_rows),
                cached_keys=indices(self.cached_keys),
                layout=TreeLayout.from_arrays(rows, self.positions, self.subtree_end, device),
                scored_layout=TreeLayout.from_arrays(rows[self.scored_rows], self.positions, self.subtree_end, device),
            )
        return self._on_device[device]


class Tree:
    """The token tree of some sequences, which are given in the order in which it is laid out."""

    def __init__(self, requests: Requests, order: np.ndarray) -> None:
        self._tree = native.TokenTree(requests.tokens, requests.spans, order, requests.scored_counts)
        rows = self._tree.scored_rows()
        by_row = rows.argsort(kind="stable")
        self._scored_rows, self._scored_positions = rows[by_row], requests.scored_positions(order)[by_row]

    def __len__(self) -> int:
        return len(self._tree)

    def packs(self, pack_tokens: int, first_tokens: int | None = None) -> Iterator[Pack]:
        """The first pack may be given fewer tokens than the others."""
        cuts = range(min(first_tokens or pack_tokens, pack_tokens), len(self), pack_tokens)
        for start, stop in pairwise([0, *cuts, len(self)]):
            inside = slice(*self._scored_rows.searchsorted([start, stop]))
            tokens, positions, subtree_end, cached_keys = self._tree.pack(start, stop)
            yield Pack(
                tokens=tokens,
                positions=positions,
                subtree_end=subtree_end,
                forks=self._tree.forks(start, stop).view(bool),
                cached_keys=cached_keys,
                scored_rows=self._scored_rows[inside] - start,
                scored_positions=self._scored_positions[inside],
            )


def split_tree(requests: Requests, sequences: np.ndarray, most_tokens: int, *, shares: bool = True) -> list[np.ndarray]:
    """Runs of sorted sequences whose own trees have at most `most_tokens`, or else a single sequence.

    Where nothing `shares` tokens, they are sorted by length.
    """
    lengths = requests.input_lengths
    order, shared = requests.sorted(sequences) if shares else (sequences[lengths[sequences].argsort(kind="stable")], 0)
    ends = (lengths[order] - shared).cumsum()
    # Parts of like size, since a small last one would cost a whole pass over the weights for little.
    target = min(most_tokens, ends[-1] / -(-ends[-1] // most_tokens) * 1.1 + lengths[order].max())
    parts, first = [], 0
    while first < len(order):
        before = ends[first] - lengths[order[first]]  # a part computes its root path again
        end = max(first + 1, int(ends.searchsorted(before + target, side="right")))
        parts.append(order[first:end])
        first = end
    return parts


def share_of(requests: Requests, sequences: np.ndarray, rank: int, ranks: int) -> list[int]:
    """The queries (by position) in one of `ranks` stretches of the tree with equal numbers of tokens."""
    order, shared = requests.sorted(sequences)
    work = requests.input_lengths[order] - (0 if requests.encoder_decoder else shared)
    owner = np.full(len(requests.lengths), -1)
    owner[order] = (work.cumsum() - work / 2) * ranks // (work.sum() + 1)
    return np.flatnonzero(owner[requests.first_sequence[:-1]] == rank).tolist()
