"""Tree attention's case: a pack of questions after a cached prefix."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mmlu_fast.benchmark.kernel_cases import typical_layout
from mmlu_fast.benchmark.speed_ups.case import Call, Case, Peer, Setting
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout

_MOST_CACHED_KEYS = 1100  # the prefix, and the part of a question that the pack before has begun
_FLEX_BLOCK = 128


def attention_bytes(setting: Setting, rows: int) -> int:
    """The inputs, a peer's copies with a key and a value for each query head, and two outputs."""
    sizes = setting.sizes
    return 8 * (rows + _MOST_CACHED_KEYS) * sizes.heads * sizes.head_size * setting.dtype.itemsize


def attention_case(setting: Setting, *, rows: int) -> Case:
    sizes, layout = setting.sizes, typical_layout(rows, setting.device)
    queries, keys = len(layout.query_rows), len(layout.positions)
    torch.manual_seed(0)
    query = setting.noise(queries, sizes.heads, sizes.head_size)
    key = setting.noise(keys, sizes.kv_heads, sizes.head_size)
    value = setting.noise(keys, sizes.kv_heads, sizes.head_size)

    def with_backend(backend: str) -> Call:
        return lambda: [tree_attention(query, key, value, layout, backend=backend)]  # type: ignore[arg-type]

    mask_bytes = queries * keys * (3 + 2 * setting.dtype.itemsize)  # as it is built, and as SDPA converts and pads it
    peers = [
        Peer("SDPA, whole mask", partial(_with_whole_mask, query, key, value, layout), work_bytes=mask_bytes),
        Peer("SDPA, visible keys", partial(with_backend, "sdpa")),
    ]
    if setting.compile:
        flex = partial(_with_flex_attention, query, key, value, layout)
        peers.append(Peer("FlexAttention", flex, work_bytes=10 * queries * keys, may_fail=True))  # to find its blocks
    visible_pairs = int((layout.positions[layout.query_rows] + 1).sum())
    return Case(
        kernel="tree_attention",
        rows=queries,
        backward=False,
        ours=with_backend("auto"),
        peers=peers,
        operations=4 * visible_pairs * sizes.heads * sizes.head_size,
        moved_bytes=2 * query.nbytes + key.nbytes + value.nbytes,
    )


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None].contiguous()


def _with_whole_mask(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout) -> Call:
    """Keys and values are repeated for each query head, since with a mask SDPA's own grouping takes a slow route."""
    heads = query.shape[1]
    q, k, v = (_heads_first(x.repeat_interleave(heads // x.shape[1], 1)) for x in (query, key, value))
    mask = layout.visible(slice(None), window=None)
    return lambda: [F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)]


def _with_flex_attention(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout) -> Call:
    q, k, v = map(_heads_first, (query, key, value))
    subtree_end, cached = F.pad(layout.subtree_end, (0, _FLEX_BLOCK)), len(key) - len(query)

    def is_visible(batch: Tensor, head: Tensor, query_row: Tensor, key_row: Tensor) -> Tensor:
        return (key_row <= query_row + cached) & (query_row + cached < subtree_end[key_row])

    blocks = create_block_mask(is_visible, B=None, H=None, Q_LEN=len(query), KV_LEN=len(key), device=query.device)
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: [compiled(q, k, v, block_mask=blocks, enable_gqa=True)[0].transpose(0, 1)]
