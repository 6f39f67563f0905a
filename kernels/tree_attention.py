"""Attention over a pack of the token tree and its KV cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    address,
    ceil_div,
    check_device,
    check_tensor,
    jit,
    launch,
    native,
    native_dtype,
    native_heads,
    power_of_two,
    tl,
)
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.operators import Operator, is_traced
from mmlu_fast.kernels.primitives import dot, downcast, soft_cap
from mmlu_fast.kernels.tree_layout import TreeLayout

MAX_HEAD_SIZE = 512
_NO_WINDOW = 2**31 - 1


class _Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # float32


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Attend from each query to its own token and that token's ancestors in the tree.

    Args:
        query: [queries, heads, head size]. Head sizes go up to 512.
        key: [keys, KV heads, head size].
        value: [keys, KV heads, value size]. Keys and values must be finite, also where they are not visible.
        layout: Which keys each query sees.
        scale: Of the scores. By default `head size ** -0.5`.
        window: A query sees only the last `window` positions, its own among them.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        sinks: [heads]: one more logit for each head, which joins the softmax and has no value.

    Returns:
        [queries, heads, value size].
    """
    if is_traced(query):
        return _OPERATOR(
            query,
            key=key,
            value=value,
            query_rows=layout.query_rows,
            positions=layout.positions,
            subtree_end=layout.subtree_end,
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=sinks,
            backend=backend,
        )
    return _attend(query, key, value, layout, scale=scale, window=window, softcap=softcap, sinks=sinks, backend=backend)


def _from_tensors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    backend: str,
) -> Tensor:
    layout = TreeLayout(query_rows, positions, subtree_end)
    return _attend(query, key, value, layout, scale=scale, window=window, softcap=softcap, sinks=sinks, backend=backend)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    *,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    backend: str,
) -> Tensor:
    check_tensor("query", query, (len(layout.query_rows), "heads", "head size"))
    _, heads, head_size = query.shape
    check_tensor("key", key, (len(layout.positions), "kv heads", head_size), like=query)
    check_tensor("value", value, (*key.shape[:2], "value size"), like=query)
    check_device("the layout", layout.positions, query)
    layout.check()
    _, kv_heads, value_size = value.shape
    if min(heads, kv_heads) == 0 or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot be grouped over {kv_heads} key heads")
    if not (0 < head_size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        raise ValueError(f"head sizes must be 1 to {MAX_HEAD_SIZE}, not {head_size} and {value_size}")
    for name, limit in (("window", window), ("softcap", softcap)):
        if limit is not None and not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a positive number or None, not {limit}")
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,))
        check_device("sinks", sinks, query)

    options = _Options(
        scale=head_size**-0.5 if scale is None else float(scale),
        window=None if window is None else min(window, _NO_WINDOW),
        softcap=None if softcap is None else float(softcap),
        sinks=None if sinks is None else sinks.float().contiguous(),
    )
    order = backend_order(backend, query, library="sdpa" if softcap is None and sinks is None else "torch")
    in_use = (window is not None, softcap is not None, sinks is not None)
    return _KERNEL(order, (heads, kv_heads, head_size, value_size, *in_use), query, key, value, layout, options)


def _run(backend: str, query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, options: _Options) -> Tensor:
    if backend == "torch" or len(query) == 0:
        return tree_attention_reference(query, key, value, layout, **options._asdict())
    if backend == "sdpa":
        return _run_sdpa(query, key, value, layout, options)
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
    if backend == "triton":
        return _run_triton(query, key, value, layout, options)
    if query.dtype in NATIVE_DTYPES:
        return _run_native(query, key, value, layout, options)
    return _run_native(query.float(), key.float(), value.float(), layout, options).to(query.dtype)


def _run_triton(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, options: _Options) -> Tensor:
    queries, heads, head_size = query.shape
    keys, kv_heads, value_size = value.shape
    group = heads // kv_heads
    tile = tuning.attention_tile(query, max(head_size, value_size))
    # A tile's rows are (query, head) pairs of one group, so that its heads share each block of keys.
    block_heads = max(count for count in range(1, min(group, tile.rows // 8) + 1) if group % count == 0)
    # Registers do not hold the sums for all of a head of 512, so several programs each take some of its values.
    block_values = power_of_two(min(value_size, tile.block_k or value_size), 16)
    schedule = layout.schedule(tile.rows // block_heads, tile.columns, options.window)
    output = query.new_empty((queries, heads, value_size))
    launch(
        _tree_attention_kernel,
        (len(schedule.counts), heads // block_heads, ceil_div(value_size, block_values)),
        query,
        key=key,
        value=value,
        output=output,
        query_rows=layout.query_rows,
        positions=layout.positions,
        subtree_end=layout.subtree_end,
        key_blocks=schedule.key_blocks,
        counts=schedule.counts,
        queries=queries,
        keys=keys,
        query_stride=query.stride(0),
        query_head_stride=query.stride(1),
        key_stride=key.stride(0),
        key_head_stride=key.stride(1),
        value_stride=value.stride(0),
        value_head_stride=value.stride(1),
        **options._asdict(),
        HEADS=heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        BLOCK_ROWS=tile.rows,
        BLOCK_HEADS=block_heads,
        BLOCK_KEYS=tile.columns,
        BLOCK_SIZE=power_of_two(head_size, 16),
        BLOCK_VALUES=block_values,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
    )
    return output


def _run_native(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, options: _Options) -> Tensor:
    queries, heads, head_size = query.shape
    keys, kv_heads, value_size = value.shape
    output = query.new_empty((queries, heads, value_size))
    native.tree_attention(
        dtype=native_dtype(query),
        query=native_heads(query),
        key=native_heads(key),
        value=native_heads(value),
        output=native_heads(output),
        query_rows=address(layout.query_rows),
        positions=address(layout.positions),
        subtree_end=address(layout.subtree_end),
        sinks=address(options.sinks),
        queries=queries,
        keys=keys,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        key_size=head_size,
        value_size=value_size,
        window=options.window or _NO_WINDOW,
        scale=options.scale,
        softcap=options.softcap or 0.0,
        threads=torch.get_num_threads(),
    )
    return output


@torch.no_grad()
def _run_sdpa(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, options: _Options) -> Tensor:
    """KV heads are SDPA's batch, each spread over its group: with a mask, its own grouping takes a slow route."""
    kv_heads = key.shape[1]
    group = query.shape[1] // kv_heads
    output = query.new_empty((len(query), kv_heads, group, value.shape[2]))
    for block, seen in layout.blocks(512):
        grouped = query[block].unflatten(1, (kv_heads, group)).permute(1, 2, 0, 3)
        k, v = (x.index_select(0, seen).transpose(0, 1)[:, None].expand(-1, group, -1, -1) for x in (key, value))
        mask = layout.visible(block, options.window, seen)
        output[block] = F.scaled_dot_product_attention(grouped, k, v, mask, scale=options.scale).permute(2, 0, 1, 3)
    return output.flatten(1, 2)


def _examples(
    noise: Noise, heads: int, kv_heads: int, head_size: int, value_size: int, windowed: bool, capped: bool, sinks: bool
) -> Iterator[tuple[Any, ...]]:
    """Two branches after a cached prefix, so that a block of queries skips, masks and wholly sees blocks of keys."""
    prefix, first, second = 200, 140, 53
    keys = prefix + first + second
    key, value = noise(keys, kv_heads, head_size), noise(keys, kv_heads, value_size)
    positions = np.r_[: prefix + first, prefix : prefix + second]
    subtree_end = np.repeat([keys, prefix + first, keys], [prefix, first, second])
    options = _Options(
        scale=head_size**-0.5,
        window=150 if windowed else None,
        softcap=5.0 if capped else None,
        sinks=5 + noise(heads).float() if sinks else None,
    )
    across_the_fork, after_the_fork = np.arange(prefix + first - 9, keys), np.arange(keys - 5, keys)
    for rows in (across_the_fork, after_the_fork):
        layout = TreeLayout.from_arrays(rows, positions, subtree_end, key.device)
        yield 2 * noise(len(rows), heads, head_size), key, value, layout, options


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value.shape[2]))


_KERNEL = Kernel("tree_attention", _run, _examples)
_OPERATOR = Operator("tree_attention", _from_tensors, _fake)


@torch.no_grad()
def tree_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`tree_attention` in plain PyTorch, a block of queries at a time."""
    output = query.new_empty((*query.shape[:2], value.shape[2]))
    for block, seen in layout.blocks(256):
        grouped = query[block].float().unflatten(1, (key.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, key[seen].float()) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(~layout.visible(block, window, seen), -math.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            lse = torch.logaddexp(lse, sinks.view(key.shape[1], -1, 1, 1))
        output[block] = torch.einsum("hgqk,khd->qhgd", (scores - lse).exp(), value[seen].float()).flatten(1, 2)
    return output


@jit()
def _load_heads(
    starts: tl.tensor, live: tl.tensor, column: tl.tensor, MASKED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Some columns of the heads that begin at `starts`, with no mask where none is needed."""
    if MASKED:
        heads = tl.load(starts[:, None] + column, live[:, None] & (column < SIZE), other=0.0)
    elif SIZE % BLOCK != 0:
        heads = tl.load(starts[:, None] + column, column < SIZE, other=0.0)
    else:
        heads = tl.load(starts[:, None] + column)
    return heads


@jit("queries", "keys")
def _tree_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    query_rows: tl.tensor,
    positions: tl.tensor,
    subtree_end: tl.tensor,
    key_blocks: tl.tensor,
    counts: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Flash attention over the blocks of keys in the layout's schedule: first those that need a mask, then the rest."""
    LOG2_E: tl.constexpr = 1.4426950408889634  # scores are kept in base 2, which the hardware exponentiates
    BLOCK_QUERIES: tl.constexpr = BLOCK_ROWS // BLOCK_HEADS
    block = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS
    lane = tl.arange(0, BLOCK_ROWS)
    token = block * BLOCK_QUERIES + lane // BLOCK_HEADS
    head = first_head + lane % BLOCK_HEADS
    live = (lane < BLOCK_QUERIES * BLOCK_HEADS) & (token < queries)
    key_column = tl.arange(0, BLOCK_SIZE)[None, :]
    value_column = tl.arange(0, BLOCK_VALUES)[None, :]
    if VALUE_SIZE > BLOCK_VALUES:
        value_column += tl.program_id(2) * BLOCK_VALUES

    q = _load_heads(
        query + token * query_stride + head * query_head_stride, live, key_column, True, HEAD_SIZE, BLOCK_SIZE
    )
    query_row = tl.load(query_rows + token, live, other=0)
    if window is not None:
        horizon = tl.load(positions + tl.maximum(tl.minimum(query_row, keys - 1), 0)) - window
    key += first_head // GROUP * key_head_stride
    value += first_head // GROUP * value_head_stride
    key_blocks += block * tl.cdiv(keys, BLOCK_KEYS)

    row_max = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
    sum_exp = tl.zeros((BLOCK_ROWS,), tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_VALUES), tl.float32)
    begin = 0
    for WHOLE in tl.static_range(2):
        end = tl.load(counts + 2 * block + WHOLE)
        # Each block's number is read a visit ahead. Were the keys' address to wait on a load, so would their copy.
        next_block = tl.load(key_blocks + begin, begin < end, other=0)
        for visit in range(begin, end):
            key_row = next_block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            next_block = tl.load(key_blocks + visit + 1, visit + 1 < end, other=0)
            inside = key_row < keys
            key_starts = key + key_row.to(tl.int64) * key_stride
            k = _load_heads(key_starts, inside, key_column, WHOLE == 0, HEAD_SIZE, BLOCK_SIZE)
            scores = dot(q, tl.trans(k), tl.zeros((BLOCK_ROWS, BLOCK_KEYS), tl.float32))
            if softcap is not None:
                scores = soft_cap(scores * scale, softcap) * LOG2_E
            else:
                scores *= scale * LOG2_E
            if WHOLE == 0:
                ends = tl.load(subtree_end + key_row, inside, other=0)
                visible = (key_row[None, :] <= query_row[:, None]) & (query_row[:, None] < ends[None, :])
                if window is not None:
                    visible &= tl.load(positions + key_row, inside, other=0)[None, :] > horizon[:, None]
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            decay = tl.exp2(row_max - new_max)
            sum_exp = sum_exp * decay + tl.sum(weights, 1)
            row_max = new_max
            value_starts = value + key_row.to(tl.int64) * value_stride
            v = _load_heads(value_starts, inside, value_column, WHOLE == 0, VALUE_SIZE, BLOCK_VALUES)
            total = dot(downcast(weights, v.dtype), v, total * decay[:, None])
        begin = end

    if sinks is not None:
        sum_exp += tl.exp2(tl.load(sinks + head) * LOG2_E - row_max)
    cells = output + ((token * HEADS + head) * VALUE_SIZE)[:, None] + value_column
    result = downcast(total / sum_exp[:, None], output.dtype.element_ty)
    tl.store(cells, result, live[:, None] & (value_column < VALUE_SIZE))
