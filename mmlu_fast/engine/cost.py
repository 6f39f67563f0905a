"""Counting a run's tokens, FLOP and bytes, by cutting its stages into waves and chunks as the run itself would."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from mmlu_fast.engine.loop import POSITIONS_A_PACK_TOKEN
from mmlu_fast.engine.memory.footprint import Footprint, StoredSize
from mmlu_fast.engine.memory.plan import TREE_PATHS, UNBATCHED, MemoryPlan
from mmlu_fast.engine.packing.packs import Tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.batches import by_length, rows_a_batch
from mmlu_fast.engine.paths.cached import batches_by_prefix
from mmlu_fast.engine.waves import divide_into_waves, in_chunks

_ID_BYTES = 32  # a token's id and position, and its place in the tree
_TRIAL_TOKENS = {"cached": 240, "plain": 80}  # about; these paths' self-checks ride along in every wave


class _Outline(NamedTuple):
    """A microbatch with nothing in it."""

    size: int  # its tokens, padding included
    scored: int  # its scored positions
    pairs: int  # of a query and a key that it sees
    copied: int = 0  # the tokens in its rows' copies of a prefix's KV cache

    @property
    def tokens(self) -> np.ndarray:
        return np.broadcast_to(0, self.size)


class Cost:
    """Sizes are in bytes. Tokens are taken to choose among a mixture's experts evenly."""

    def __init__(self, size: Footprint, stored: StoredSize, *, rope_threshold: int | None) -> None:
        self._size, self._stored, self._rope_threshold = size, stored, rope_threshold
        self.tokens = self.flop = self.waves = self.peak = self.host_memory = 0
        self.read = self.sent = 0.0
        self._has_weights = False  # on the device, where they stay

    def add_stage(self, requests: Requests, *, path: str, plan: MemoryPlan) -> None:
        sequences, cut = np.arange(len(requests.lengths)), partial(self._microbatches, requests, path=path, plan=plan)
        if plan.streamed:
            shares = path in (*TREE_PATHS, "cached")
            divided = divide_into_waves(
                requests, sequences, plan=plan, most=plan.wave_tokens, shares=shares, cut=cut, held=self._held
            )
            waves = [segments for _, segments in divided]
        else:
            waves = [[cut(sequences)]]
        if not self._has_weights and (plan.keeps_weights or not plan.streamed):
            self.read, self.sent = self.read + self._stored.whole, self.sent + self._stored.whole
            self._has_weights = True

        for segments in waves:
            tokens, scored, pairs, _ = map(sum, zip(*chain(*segments), strict=True))
            self.tokens += tokens
            self.flop += tokens * self._size.flop_a_token + pairs * self._size.flop_a_pair
            peak, host_memory = plan.needs(sum(map(self._held, chain(*segments))))
            self.peak, self.host_memory = max(self.peak, peak), max(self.host_memory, host_memory)
            self.sent += tokens * _ID_BYTES
            if plan.streamed:
                self.waves += 1
                self.sent += self._hidden_state_bytes(tokens=tokens, scored=scored, path=path)
            if plan.streamed and not plan.keeps_weights:
                self._add_weights(requests, segments, tokens=tokens, scored=scored, path=path, plan=plan)

    def _held(self, outline: _Outline) -> int:
        return outline.size + (outline.copied if self._size.shares_kv else 0)

    def _microbatches(
        self, requests: Requests, sequences: np.ndarray, *, path: str, plan: MemoryPlan
    ) -> list[_Outline]:
        if path in TREE_PATHS:
            return [
                _Outline(len(pack.tokens), len(pack.scored_rows), int((pack.positions[pack.prefix :] + 1).sum()))
                for pack in Tree(requests, requests.sorted(sequences)[0]).packs(plan.pack_tokens)
            ]

        def batch(rows: np.ndarray, *, prefix: int = 0) -> _Outline:
            length = int(requests.input_lengths[rows].max())
            pairs = (length * (length + 1) - prefix * (prefix + 1)) // 2
            return _Outline(
                size=len(rows) * (length - prefix),
                scored=int(requests.scored_counts[rows].sum()),
                pairs=len(rows) * pairs,
                copied=len(rows) * prefix,
            )

        most_rows = rows_a_batch(plan.pack_tokens, forks_states=plan.streamed and path == "cached")
        if path != "cached":
            groups = by_length(
                requests.input_lengths[sequences],
                plan.pack_tokens,
                most_rows=1 if path == UNBATCHED else most_rows,
                exact_past=self._rope_threshold,
            )
            return [batch(sequences[group]) for group in groups]
        outlines = []
        for prefix, batches in batches_by_prefix(requests, sequences, pack_tokens=plan.pack_tokens, rows=most_rows):
            outlines += [_Outline(prefix, 0, prefix * (prefix + 1) // 2)] if prefix else []
            outlines += [batch(rows, prefix=prefix) for rows in batches]
        return outlines

    def _hidden_state_bytes(self, *, tokens: int, scored: int, path: str) -> int:
        """They come to the device for each step, and once more for the head."""
        size = self._size
        if path != "fused":
            embedding = 0 if path == "tree" else size.hidden_state  # a paused forward still holds it
            return (tokens + _TRIAL_TOKENS.get(path, 0)) * (size.depth + 1) * (size.fetched + embedding)
        visits = size.sublayer_visits + 1
        dropped = tokens - min(scored, tokens) if size.last_block_splits else 0  # after the last token mixer
        return tokens * visits * size.fetched - 2 * dropped * size.hidden_state

    def _add_weights(
        self,
        requests: Requests,
        segments: Sequence[Sequence[_Outline]],
        *,
        tokens: int,
        scored: int,
        path: str,
        plan: MemoryPlan,
    ) -> None:
        """One wave's: the blocks once, their experts once a chunk, the embedding's rows in use, and the head."""
        size, stored = self._size, self._stored
        embedding = stored.embedding * min(tokens, len(np.unique(requests.tokens))) / size.vocabulary
        head_calls = math.ceil(scored / (POSITIONS_A_PACK_TOKEN * plan.pack_tokens)) if requests.wanted.logprobs else 0
        dense = stored.dense + embedding + head_calls * stored.head
        self.read, self.sent = self.read + dense, self.sent + dense
        if not size.experts:
            return

        def passes(rows_by_segment: list[list[int]]) -> float:
            """How often each expert of a block is loaded, on average."""
            chunks = [sum(chunk) for rows in rows_by_segment for chunk in in_chunks(rows, plan.chunk_tokens, size=int)]
            is_checked = self.waves == 1 or path not in TREE_PATHS  # with one expert
            unchosen = 1 - size.experts_a_token / size.experts
            return sum(1 - unchosen**rows for rows in chunks) + is_checked / size.experts

        usual = last = passes([[each.size for each in segment] for segment in segments])
        if path == "fused" and size.last_block_splits:
            last = passes([[min(each.scored, each.size) for each in segment] for segment in segments])
        sent = (stored.all_experts - stored.last_experts) * usual + stored.last_experts * last
        self.sent += sent
        self.read += min(sent, stored.all_experts) if plan.keeps_experts else sent
