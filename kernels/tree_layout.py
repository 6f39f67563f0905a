"""Who may see whom in a pack, and which blocks of keys that leaves to visit."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.backends import is_capturing, upload
from mmlu_fast.kernels.operators import is_traced


class BlockSchedule(NamedTuple):
    """For each block of queries: the key blocks that need a mask, then those that are wholly visible."""

    key_blocks: Tensor  # int32 [query blocks, key blocks]
    counts: Tensor  # int32 [query blocks, 2]: where the masked ones end, and where the whole ones do


@dataclass(frozen=True)
class TreeLayout:
    """The keys are a prefix cache followed by a pack, in the tree's depth-first order.

    Query i sees key j when j <= query_rows[i] < subtree_end[j] and, under a window, their positions
    differ by less than it. All three are int32 vectors on one device.
    """

    query_rows: Tensor  # [queries], ascending: each query's own key
    positions: Tensor  # [keys]
    subtree_end: Tensor  # [keys]
    _schedules: dict[tuple[int, int, int | None], BlockSchedule] = field(default_factory=dict, init=False, repr=False)
    _blocks: dict[int, list[tuple[slice, Tensor]]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        rows = self.query_rows
        for name in ("query_rows", "positions", "subtree_end"):
            vector = getattr(self, name)
            if vector.dtype != torch.int32 or vector.ndim != 1 or not vector.is_contiguous():
                raise TypeError(f"{name} must be a contiguous int32 vector, not {vector.dtype} {list(vector.shape)}")
            if vector.device != rows.device:
                raise ValueError(f"{name} is on device {vector.device}, but query_rows is on {rows.device}")
        keys = len(self.positions)
        if len(self.subtree_end) != keys:
            raise ValueError(f"there are {keys} positions but {len(self.subtree_end)} subtree ends")
        # On a GPU the kernel clamps its one read by row, so no check has to wait for the device.
        if not rows.is_cpu or is_traced(rows):
            return
        if len(rows) and (rows[0] < 0 or rows[-1] >= keys or (rows[1:] < rows[:-1]).any()):
            raise ValueError(f"query_rows must ascend and lie among the {keys} keys")

    @classmethod
    def from_arrays(
        cls, query_rows: np.ndarray, positions: np.ndarray, subtree_end: np.ndarray, device: torch.device
    ) -> Self:
        """It keeps the host's arrays too, so that no back end has to wait for a copy from the device."""
        arrays = query_rows, positions, subtree_end
        joined = upload(np.concatenate(arrays).astype(np.int32), device)
        layout = cls(*(part.clone() for part in joined.split(list(map(len, arrays)))))  # each aligned, as Triton likes
        vars(layout)["_on_host"] = query_rows, subtree_end
        return layout

    @cached_property
    def _on_host(self) -> tuple[np.ndarray, np.ndarray]:
        return self.query_rows.cpu().numpy(), self.subtree_end.cpu().numpy()

    def visible(self, queries: slice, window: int | None, keys: Tensor | None = None) -> Tensor:
        """bool [queries, keys], by default for all the keys."""
        rows = self.query_rows[queries, None]
        keys = torch.arange(len(self.positions), device=rows.device) if keys is None else keys
        mask = (keys <= rows) & (rows < self.subtree_end[keys])
        return mask if window is None else mask & (self.positions[rows] - self.positions[keys] < window)

    def blocks(self, size: int) -> list[tuple[slice, Tensor]]:
        """Blocks of queries, each with the keys that some of it may see. Every layer shares them."""
        if size not in self._blocks and len(self.query_rows):
            rows, ends = self._on_host
            blocks = [slice(start, start + size) for start in range(0, len(rows), size)]
            seen = [np.flatnonzero(ends[: rows[block][-1] + 1] > rows[block][0]) for block in blocks]
            placed = upload(np.concatenate(seen), self.positions.device).split(list(map(len, seen)))
            self._blocks[size] = list(zip(blocks, placed, strict=True))
        return self._blocks.get(size, [])

    def schedule(self, block_queries: int, block_keys: int, window: int | None) -> BlockSchedule:
        """Worked out on the device once, and then shared by every layer."""
        key = (block_queries, block_keys, window)
        if is_capturing(self.positions):  # a graph must neither leave an unfilled one here, nor rely on ours to last
            return self._plan(*key)
        if key not in self._schedules:
            self._schedules[key] = self._plan(*key)
        return self._schedules[key]

    def _plan(self, block_queries: int, block_keys: int, window: int | None) -> BlockSchedule:
        first_row, last_row = (x[:, None] for x in _block_range(self.query_rows, block_queries))
        soonest_end, latest_end = _block_range(self.subtree_end, block_keys)
        first_key = torch.arange(0, len(self.positions), block_keys, device=first_row.device)
        some = (first_key <= last_row) & (first_row < latest_end)
        whole = (first_key + block_keys <= first_row.clamp(max=len(self.positions) - 1) + 1) & (last_row < soonest_end)
        if window is not None:
            depths = _in_blocks(self.positions[self.query_rows], block_queries)
            # A key's nearest query in a block is the shallowest one before its subtree ends.
            first_query = torch.arange(0, len(self.query_rows), block_queries, device=depths.device)
            reached = torch.searchsorted(self.query_rows, self.subtree_end) - first_query[:, None]
            below = reached > 0
            nearest = depths.cummin(1).values.gather(1, reached.clamp_(1, block_queries).sub_(1))
            seen = F.pad(below & (nearest.sub_(self.positions) < window), (0, -len(self.positions) % block_keys))
            some &= seen.view(len(seen), -1, block_keys).any(2)
            oldest, _ = _block_range(self.positions, block_keys)
            whole &= depths.amax(1, keepdim=True) - oldest < window
        kind = torch.where(some, whole.int(), 2)
        counts = torch.stack([(kind == 0).sum(1), some.sum(1)], dim=1)
        return BlockSchedule(kind.argsort(dim=1, stable=True).int(), counts.int())


def _in_blocks(values: Tensor, block: int) -> Tensor:
    return torch.cat([values, values[-1:].expand(-len(values) % block)]).view(-1, block)


def _block_range(values: Tensor, block: int) -> tuple[Tensor, Tensor]:
    return _in_blocks(values, block).aminmax(dim=1)
