import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.setting import DEVICE, PACK_TOKENS, SHAPE, SIMULATED, assert_agree, noise
from mmlu_fast.benchmark.kernel_cases import typical_layout
from mmlu_fast.kernels.tree_attention import tree_attention


@pytest.fixture(scope="module")
def layout():
    return typical_layout(PACK_TOKENS, DEVICE)


@pytest.mark.parametrize("way", ["ours", "FlexAttention", "sdpa with the mask"])
def test_tree_attention(time_kernel, layout, way):
    queries, keys, size = len(layout.query_rows), len(layout.positions), SHAPE.width // SHAPE.heads
    query, key, value = (
        noise(queries, SHAPE.heads, size),
        noise(keys, SHAPE.kv_heads, size),
        noise(keys, SHAPE.kv_heads, size),
    )
    theirs = [x.transpose(0, 1)[None].contiguous() for x in (query, key, value)]
    repeated = [x.repeat_interleave(SHAPE.heads // x.shape[1], 1) for x in theirs]  # with a mask, sdpa groups slowly
    mask = layout.visible(slice(None), None)
    ways = {
        "ours": lambda: tree_attention(query, key, value, layout),
        "sdpa with the mask": lambda: F.scaled_dot_product_attention(*repeated, mask),
    }
    if way == "FlexAttention":
        if SIMULATED:
            pytest.skip("torch.compile cannot build for the simulated device")
        ends, prefix = F.pad(layout.subtree_end, (0, 128)), keys - queries
        blocks = create_block_mask(
            lambda b, h, q, k: (k <= q + prefix) & (q + prefix < ends[k]), None, None, queries, keys, DEVICE
        )
        compiled = torch.compile(flex_attention)
        ways[way] = lambda: compiled(*theirs, block_mask=blocks, enable_gqa=True)
    assert_agree(ways["ours"](), ways["sdpa with the mask" if way == "ours" else way]()[0].transpose(0, 1))
    time_kernel("tree attention", ways[way], operations=4 * int(mask.sum()) * SHAPE.width)
