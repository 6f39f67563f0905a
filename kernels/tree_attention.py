"""Attention over a pack of the token tree and its prefix cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    address,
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
from mmlu_fast.kernels.primitives import dot, narrow, soft_cap
from mmlu_fast.kernels.tree_layout import TreeLayout

MAX_HEAD_SIZE = 256
_NO_WINDOW = 2**31 - 1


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
    """query [queries, heads, size], key [keys, kv heads, size], value [keys, kv heads, value size].

    Returns [queries, heads, value size]. `sinks` holds one logit a head, which joins the softmax and has
    no value. Keys and values must be finite, also where they are not visible.
    """
    if is_traced(query):
        tree = layout.query_rows, layout.positions, layout.subtree_end
        return _OPERATOR(query, key, value, *tree, scale, window, softcap, sinks, backend)
    return _attend(query, key, value, layout, scale, window, softcap, sinks, backend)


def _from_tensors(
    query: Tensor, key: Tensor, value: Tensor, query_rows: Tensor, positions: Tensor, subtree_end: Tensor,
    scale: float | None, window: int | None, softcap: float | None, sinks: Tensor | None, backend: str,
) -> Tensor:  # fmt: skip
    layout = TreeLayout(query_rows, positions, subtree_end)
    return _attend(query, key, value, layout, scale, window, softcap, sinks, backend)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout,
    scale: float | None, window: int | None, softcap: float | None, sinks: Tensor | None, backend: str,
) -> Tensor:  # fmt: skip
    layout.check()
    check_tensor("query", query, (len(layout.query_rows), "heads", "size"))
    _, heads, size = query.shape
    check_tensor("key", key, (len(layout.positions), "kv heads", size), like=query)
    check_tensor("value", value, (*key.shape[:2], "value size"), like=query)
    check_device("the layout", layout.positions, query)
    _, kv_heads, value_size = value.shape
    if min(heads, kv_heads) == 0 or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot be grouped over {kv_heads} key heads")
    if not (0 < size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        raise ValueError(f"head sizes must be 1 to {MAX_HEAD_SIZE}, not {size} and {value_size}")
    for name, limit in (("window", window), ("softcap", softcap)):
        if limit is not None and not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a positive number or None, not {limit}")
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,))
        check_device("sinks", sinks, query)
        sinks = sinks.float().contiguous()
    scale = size**-0.5 if scale is None else float(scale)
    window = window and min(window, _NO_WINDOW)

    shape = (heads, kv_heads, size, value_size, window is not None, softcap is not None, sinks is not None)
    order = backend_order(backend, query, library="sdpa" if softcap is None and sinks is None else "torch")
    return _KERNEL(order, shape, query, key, value, layout, scale, window, softcap, sinks)


def _run(
    backend: str, query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout,
    scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (queries, heads, size), (keys, kv_heads, value_size) = query.shape, value.shape
    group = heads // kv_heads
    if backend == "torch" or queries == 0:
        return tree_attention_reference(query, key, value, layout, scale, window, softcap, sinks)
    if backend == "sdpa":
        return _with_sdpa(query, key, value, layout, scale, window)

    given = query.dtype
    dtype = torch.float32 if backend == "native" and given not in NATIVE_DTYPES else given
    query, key, value = (x.to(dtype) if x.stride(2) == 1 else x.to(dtype).contiguous() for x in (query, key, value))
    output = query.new_empty((queries, heads, value_size))
    if backend == "native":
        native.tree_attention(
            native_dtype(query), *map(native_heads, (query, key, value, output)),
            *map(address, (layout.query_rows, layout.positions, layout.subtree_end, sinks)),
            queries, keys, kv_heads, group, size, value_size, window or _NO_WINDOW, scale, softcap or 0.0,
            torch.get_num_threads(),
        )  # fmt: skip
        return output.to(given)

    tile = tuning.attention_tile(query, max(size, value_size))
    # A tile's rows are (query, head) pairs of one group, so that its heads share each block of keys.
    together = max(n for n in range(1, min(group, tile.rows // 8) + 1) if group % n == 0)
    schedule = layout.schedule(tile.rows // together, tile.columns, window)
    launch(
        _tree_attention_kernel, (len(schedule.counts), heads // together),
        query, key, value, output, sinks, layout.query_rows, layout.positions, layout.subtree_end, *schedule,
        queries, keys, *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        scale, window, softcap and float(softcap),
        HEADS=heads, GROUP=group, TOGETHER=together, SIZE=size, VALUE_SIZE=value_size,
        SIZE_BLOCK=power_of_two(size, 16), VALUE_BLOCK=power_of_two(value_size, 16),
        ROWS=tile.rows, KEYS=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
    )  # fmt: skip
    return output


def _examples(
    noise: Noise, heads: int, kv_heads: int, size: int, value_size: int, windowed: bool, capped: bool, sinks: bool
) -> Iterator[tuple[Any, ...]]:
    """Two branches after a cached prefix, so that a block of queries skips, masks and wholly sees blocks of keys."""
    prefix, first, second = 200, 140, 53
    keys = prefix + first + second
    key, value = noise(keys, kv_heads, size), noise(keys, kv_heads, value_size)
    positions = np.r_[: prefix + first, prefix : prefix + second]
    ends = np.repeat([keys, prefix + first, keys], [prefix, first, second])
    options = 150 if windowed else None, 5.0 if capped else None, 5 + noise(heads).float() if sinks else None
    for rows in (np.r_[prefix + first - 9 : keys], np.r_[keys - 5 : keys]):  # across the fork, and well after it
        layout = TreeLayout.from_arrays(rows, positions, ends, key.device)
        yield 2 * noise(len(rows), heads, size), key, value, layout, size**-0.5, *options


_KERNEL = Kernel("tree_attention", _run, _examples)
_OPERATOR = Operator("tree_attention", _from_tensors, lambda q, _, v, *__: q.new_empty((*q.shape[:2], v.shape[2])))


@torch.no_grad()
def _with_sdpa(
    query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scale: float, window: int | None
) -> Tensor:
    """Key heads are SDPA's batch, each spread over its group: with a mask, its own grouping takes a slow route."""
    kv_heads, group = key.shape[1], query.shape[1] // key.shape[1]
    output = query.new_empty((len(query), kv_heads, group, value.shape[2]))
    for block, seen in layout.blocks(512):
        grouped = query[block].unflatten(1, (kv_heads, group)).permute(1, 2, 0, 3)
        k, v = (x.index_select(0, seen).transpose(0, 1)[:, None].expand(-1, group, -1, -1) for x in (key, value))
        mixed = F.scaled_dot_product_attention(grouped, k, v, layout.visible(block, window, seen), scale=scale)
        output[block] = mixed.permute(2, 0, 1, 3)
    return output.flatten(1, 2)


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
    starts: tl.tensor, live: tl.tensor, MASKED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, BLOCK)[None, :]
    if MASKED:
        heads = tl.load(starts[:, None] + d, live[:, None] & (d < SIZE), other=0.0)
    elif SIZE < BLOCK:
        heads = tl.load(starts[:, None] + d, d < SIZE, other=0.0)
    else:
        heads = tl.load(starts[:, None] + d)
    return heads


@jit("queries", "keys")
def _tree_attention_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, sinks: tl.tensor,
    query_rows: tl.tensor, positions: tl.tensor, subtree_end: tl.tensor, key_blocks: tl.tensor, counts: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor, value_stride: tl.tensor, value_head_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TOGETHER: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634  # scores are kept in base 2, which the hardware exponentiates
    QUERIES: tl.constexpr = ROWS // TOGETHER
    block = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1).to(tl.int64) * TOGETHER
    lane = tl.arange(0, ROWS)
    token, head = block * QUERIES + lane // TOGETHER, first_head + lane % TOGETHER
    live = (lane < QUERIES * TOGETHER) & (token < queries)
    q = _load_heads(query + token * query_stride + head * query_head_stride, live, True, SIZE, SIZE_BLOCK)
    row = tl.load(query_rows + token, live, other=0)
    if window is not None:
        horizon = tl.load(positions + tl.maximum(tl.minimum(row, keys - 1), 0)) - window
    key += first_head // GROUP * key_head_stride
    value += first_head // GROUP * value_head_stride
    key_blocks += block * tl.cdiv(keys, KEYS)

    row_max = tl.full((ROWS,), -1e30, tl.float32)
    sum_exp = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, VALUE_BLOCK), tl.float32)
    begin = 0
    for WHOLE in tl.static_range(2):
        end = tl.load(counts + 2 * block + WHOLE)
        # Each block's number is read a visit ahead. Were the keys' address to wait on a load, so would their copy.
        next_block = tl.load(key_blocks + begin, begin < end, other=0)
        for visit in range(begin, end):
            column = next_block * KEYS + tl.arange(0, KEYS)
            next_block = tl.load(key_blocks + visit + 1, visit + 1 < end, other=0)
            inside = column < keys
            k = _load_heads(key + column.to(tl.int64) * key_stride, inside, WHOLE == 0, SIZE, SIZE_BLOCK)
            scores = dot(q, tl.trans(k), tl.zeros((ROWS, KEYS), tl.float32))
            if softcap is not None:
                scores = soft_cap(scores * scale, softcap) * LOG2_E
            else:
                scores *= scale * LOG2_E
            if WHOLE == 0:
                ends = tl.load(subtree_end + column, inside, other=0)
                visible = (column[None, :] <= row[:, None]) & (row[:, None] < ends[None, :])
                if window is not None:
                    visible &= tl.load(positions + column, inside, other=0)[None, :] > horizon[:, None]
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            decay = tl.exp2(row_max - new_max)
            sum_exp = sum_exp * decay + tl.sum(weights, 1)
            row_max = new_max
            v = _load_heads(value + column.to(tl.int64) * value_stride, inside, WHOLE == 0, VALUE_SIZE, VALUE_BLOCK)
            total = dot(narrow(weights, v.dtype), v, total * decay[:, None])
        begin = end

    if sinks is not None:
        sum_exp += tl.exp2(tl.load(sinks + head) * LOG2_E - row_max)
    d = tl.arange(0, VALUE_BLOCK)[None, :]
    to = output + ((token * HEADS + head) * VALUE_SIZE)[:, None] + d
    tl.store(to, narrow(total / sum_exp[:, None], output.dtype.element_ty), live[:, None] & (d < VALUE_SIZE))
