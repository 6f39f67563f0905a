"""Who may see whom in a pack, and which blocks of keys that leaves to visit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.backends import is_capturing, is_traced, native, upload
from mmlu_fast.kernels.storage_checks import check_storage

_VECTORS = ("query_rows", "positions", "subtree_end")
_INT32_MAX = 2**31 - 1


class BlockSchedule(NamedTuple):
    """For each block of queries: the key blocks that need a mask, then those that are wholly visible."""

    key_blocks: Tensor  # int32 [query blocks, key blocks]
    counts: Tensor  # int32 [query blocks, 2]: where the masked ones end, and where the whole ones do


@dataclass
class _Cache:
    """What has been worked out from a layout's values. It is dropped if they change."""

    stamp: Any = None  # what `_stamp` gave when the values were checked
    on_host: tuple[np.ndarray, np.ndarray] | None = None  # query_rows and subtree_end
    schedules: dict[tuple[int, int, int | None], BlockSchedule] = field(default_factory=dict)
    blocks: dict[int, list[tuple[slice, Tensor]]] = field(default_factory=dict)


@dataclass(frozen=True)
class TreeLayout:
    """Which keys each query may see. The keys are a KV cache followed by a pack, in the tree's depth-first order.

    Query i sees key j when j <= query_rows[i] < subtree_end[j] and, under a window, their positions
    differ by less than it. All three are int32 vectors on one device. `build_tree` makes one from token ids.
    """

    query_rows: Tensor  # [queries], ascending: each query's own key
    positions: Tensor  # [keys]
    subtree_end: Tensor  # [keys]: one past the last key below each key
    # torch.compile cannot trace a class as the factory.
    _cache: _Cache = field(default_factory=lambda: _Cache(), repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        self.check()

    @classmethod
    def from_arrays(
        cls, query_rows: np.ndarray, positions: np.ndarray, subtree_end: np.ndarray, device: torch.device
    ) -> Self:
        """It is checked on the host and keeps the host's arrays, so no back end has to wait for the device."""
        joined = np.concatenate([query_rows, positions, subtree_end]).astype(np.int32)
        sizes = [len(query_rows), len(positions), len(subtree_end)]
        query_rows, positions, subtree_end = np.split(joined, np.cumsum(sizes[:2]))
        _check_lengths(positions, subtree_end)
        _check_values(query_rows, positions, subtree_end)
        vectors = [part.clone() for part in upload(joined, device).split(sizes)]  # each aligned, as Triton likes
        return cls(*vectors, _cache=_Cache(stamp=_stamp(vectors), on_host=(query_rows, subtree_end)))

    def check(self) -> None:
        """Raise if a kernel would read outside the keys, or leave a query with no key.

        Call it before each use, since the tensors may have been changed in place. On a GPU, bad values trip a device
        assertion, so that the host need not wait.
        """
        vectors = [self.query_rows, self.positions, self.subtree_end]
        for name, vector in zip(_VECTORS, vectors, strict=True):
            if not isinstance(vector, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(vector).__name__}")
            if vector.dtype != torch.int32 or vector.ndim != 1 or not vector.is_contiguous():
                raise TypeError(f"{name} must be a contiguous int32 vector, not {vector.dtype} {list(vector.shape)}")
            if vector.device != self.query_rows.device:
                raise ValueError(f"{name} is on device {vector.device}, but query_rows is on {self.query_rows.device}")
        _check_lengths(self.positions, self.subtree_end)
        if is_traced(self.query_rows):
            return
        for name, vector in zip(_VECTORS, vectors, strict=True):
            check_storage(name, vector)
        if is_capturing(self.query_rows) or (stamp := _stamp(vectors)) == self._cache.stamp:
            return
        _check_values(*([vector.numpy() for vector in vectors] if self.query_rows.is_cpu else vectors))
        object.__setattr__(self, "_cache", _Cache(stamp=stamp))

    def visible(self, queries: slice, window: int | None, keys: Tensor | None = None) -> Tensor:
        """bool [queries, keys], by default for all the keys."""
        rows = self.query_rows[queries, None]
        keys = torch.arange(len(self.positions), device=rows.device) if keys is None else keys
        mask = (keys <= rows) & (rows < self.subtree_end[keys])
        return mask if window is None else mask & (self.positions[rows] - self.positions[keys] < window)

    def blocks(self, size: int) -> list[tuple[slice, Tensor]]:
        """Blocks of queries, each with the keys that some of it may see. Every layer shares them."""
        cache = self._cache
        if size not in cache.blocks and len(self.query_rows):
            cache.on_host = cache.on_host or (self.query_rows.cpu().numpy(), self.subtree_end.cpu().numpy())
            rows, ends = cache.on_host
            blocks = [slice(start, start + size) for start in range(0, len(rows), size)]
            seen = [np.flatnonzero(ends[: rows[block][-1] + 1] > rows[block][0]) for block in blocks]
            placed = upload(np.concatenate(seen), self.positions.device).split(list(map(len, seen)))
            cache.blocks[size] = list(zip(blocks, placed, strict=True))
        return cache.blocks.get(size, [])

    def schedule(self, block_queries: int, block_keys: int, window: int | None) -> BlockSchedule:
        """Worked out on the device once, and then shared by every layer."""
        key = (block_queries, block_keys, window)
        if is_capturing(self.positions):  # a graph must neither leave an unfilled one here, nor rely on ours to last
            return self._plan(*key)
        if key not in self._cache.schedules:
            self._cache.schedules[key] = self._plan(*key)
        return self._cache.schedules[key]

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


class TokenTree(NamedTuple):
    tokens: Tensor  # int64 [rows]: each common prefix stands once. Their positions are `layout.positions`
    layout: TreeLayout
    last_rows: Tensor  # int64 [sequences]: the row of each sequence's last token


def build_tree(sequences: Sequence[Sequence[int]], device: torch.device | str = "cpu") -> TokenTree:
    """Merge lists of token ids into one row of tokens, in which each common prefix stands once.

    Args:
        sequences: Lists or vectors of token ids, in any order. None may be empty.
        device: Where the results go.

    Returns:
        The tokens [rows], their layout for `tree_attention`, and each sequence's last row [sequences].
    """
    arrays = [_token_array(number, sequence) for number, sequence in enumerate(sequences)]
    if not arrays:
        raise ValueError("build_tree needs at least one sequence")
    all_tokens = np.concatenate(arrays)
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
    starts, stops = offsets[:-1], offsets[1:]
    spans = np.stack([starts, starts, starts, stops], axis=1)  # an empty shared beginning, then the whole sequence
    order, _ = native.sort_sequences(all_tokens, spans, np.arange(len(arrays), dtype=np.int64))
    tree = native.TokenTree(all_tokens, spans, order, np.ones(len(arrays), dtype=np.int64))
    tokens, positions, subtree_end, _ = tree.pack(0, len(tree))
    last_rows = np.empty(len(arrays), dtype=np.int64)
    last_rows[order] = tree.scored_rows()
    device = torch.device(device)
    return TokenTree(
        tokens=upload(tokens.astype(np.int64), device),
        layout=TreeLayout.from_arrays(np.arange(len(tokens)), positions, subtree_end, device),
        last_rows=upload(last_rows, device),
    )


def _token_array(number: int, sequence: Any) -> np.ndarray:
    array = np.asarray(sequence.cpu() if isinstance(sequence, Tensor) else sequence)
    if array.size == 0:
        raise ValueError(f"sequence {number} is empty")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"sequence {number} must be a list of token ids, not {sequence!r:.60}")
    if array.min() < 0 or array.max() > _INT32_MAX:
        raise ValueError(f"sequence {number} has a token id outside 0 to {_INT32_MAX}")
    return array.astype(np.int32)


def _stamp(vectors: Sequence[Tensor]) -> Any:
    """Something that changes when their values do. Reading a GPU's values would make the host wait."""
    if vectors[0].is_cpu:
        return [vector.numpy().tobytes() for vector in vectors]
    return [(vector.data_ptr(), None if vector.is_inference() else vector._version) for vector in vectors]


def _check_lengths(positions: Any, subtree_end: Any) -> None:
    if len(positions) != len(subtree_end):
        raise ValueError(f"there are {len(positions)} positions but {len(subtree_end)} subtree ends")


def _check_values(query_rows: Any, positions: Any, subtree_end: Any) -> None:
    """For arrays on the host, or tensors on a GPU."""
    keys, on_host = len(positions), isinstance(positions, np.ndarray)
    key_rows = np.arange(keys) if on_host else torch.arange(keys, device=positions.device)
    rules = {
        f"query_rows must ascend and lie among the {keys} keys": (
            ((query_rows >= 0) & (query_rows < keys)).all() & (query_rows[1:] >= query_rows[:-1]).all()
        ),
        "subtree_end[j] must be more than j: it is one past the last key below key j": (subtree_end > key_rows).all(),
        "positions must not be negative": (positions >= 0).all(),
    }
    for message, holds in rules.items():
        if not on_host:
            torch._assert_async(holds, message)
        elif not holds:
            raise ValueError(message)


def _in_blocks(values: Tensor, block: int) -> Tensor:
    return torch.cat([values, values[-1:].expand(-len(values) % block)]).view(-1, block)


def _block_range(values: Tensor, block: int) -> tuple[Tensor, Tensor]:
    return _in_blocks(values, block).aminmax(dim=1)
