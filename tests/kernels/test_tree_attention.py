import pytest
import torch
import torch.nn.functional as F

from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout
from tests.kernels.cases import (
    backends,
    device_for,
    dtypes,
    far_apart,
    few_shot_sequences,
    noise,
    pack_layout,
)


def inputs(layout, heads, kv_heads, size, value_size, **how):
    keys = len(layout.positions)
    return (
        noise(len(layout.query_rows), heads, size, **how),
        noise(keys, kv_heads, size, seed=1, **how),
        noise(keys, kv_heads, value_size, seed=2, **how),
    )


def dense(query, key, value, layout, window=None, softcap=None, sinks=None):
    """Eager attention as models write it, in the inputs' own dtype."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[2] ** -0.5
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~layout.visible(slice(None), window), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores)[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


@backends
@dtypes
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 1, 32, 32), {}),
        ((6, 2, 80, 80), {"window": 100, "softcap": 2.0}),
        ((1, 1, 256, 256), {"window": 5}),
        ((2, 2, 24, 7), {"sinks": True}),
    ],
)
def test_error_is_at_most_eager_attentions(backend, dtype, shape, options):
    layout = pack_layout(few_shot_sequences(), start=165, device=device_for(backend))
    tensors = inputs(layout, *shape, dtype=dtype, backend=backend)
    if "sinks" in options:
        options = {"sinks": noise(shape[0], dtype=dtype, backend=backend) + 3}
    exact = dense(*(x.double() for x in tensors), layout, **options)
    found = tree_attention(*tensors, layout, backend=backend, **options)
    allowed = 5e-6 if dtype == torch.float32 else (dense(*tensors, layout, **options) - exact).abs().max()
    assert found.dtype == dtype
    assert (found - exact).abs().max() <= allowed


@backends
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"), [(torch.float32, 512, 512), (torch.float16, 40, 300)], ids=str
)
def test_heads_too_large_for_one_program(backend, dtype, size, value_size):
    layout = pack_layout([[*range(20), 1, 2, 3], [*range(20), 4, 5]], start=18, device=device_for(backend))
    tensors = inputs(layout, 2, 1, size, value_size, dtype=dtype, backend=backend)
    exact = dense(*(x.double() for x in tensors), layout)
    allowed = 5e-6 if dtype == torch.float32 else (dense(*tensors, layout) - exact).abs().max()
    assert (tree_attention(*tensors, layout, backend=backend) - exact).abs().max() <= allowed


@pytest.mark.parametrize("window", [None, 90])
def test_sdpa_over_several_blocks_of_queries(window):
    layout = pack_layout(few_shot_sequences(subjects=6), start=165)
    tensors = inputs(layout, 6, 2, 24, 7)
    assert len(layout.blocks(512)) > 1 and len(layout.blocks(512)[-1][1]) < len(layout.positions) / 2
    found = tree_attention(*tensors, layout, window=window, backend="sdpa")
    torch.testing.assert_close(found, dense(*tensors, layout, window))


@backends
def test_each_branch_sees_what_it_would_alone(backend):
    layout = pack_layout([[1, 2, 3, 4], [1, 2, 5], [6, 7]], device=device_for(backend))
    query, key, value = inputs(layout, 2, 2, 16, 16, backend=backend)
    found = tree_attention(query, key, value, layout, backend=backend)
    for rows in ([0, 1, 2, 3], [0, 1, 4], [5, 6]):
        alone = F.scaled_dot_product_attention(*(x[rows].transpose(0, 1) for x in (query, key, value)), is_causal=True)
        torch.testing.assert_close(found[rows], alone.transpose(0, 1))


@backends
def test_some_queries_large_group_and_strides(backend):
    whole = pack_layout(few_shot_sequences(), device=device_for(backend))
    layout = TreeLayout(whole.query_rows[::37].contiguous(), whole.positions, whole.subtree_end)
    query, key, value = inputs(layout, 14, 1, 32, 16, backend=backend)
    tensors = query[..., ::2], key[..., 16:], value
    torch.testing.assert_close(
        tree_attention(*tensors, layout, window=90, backend=backend), dense(*tensors, layout, 90)
    )


@backends
def test_offsets_past_32_bits(backend):
    layout = pack_layout([[1, 2], [1, 3]], device=device_for(backend))
    tensors = inputs(layout, 2, 2, 16, 16, dtype=torch.float16, backend=backend)
    for dimension in (0, 1):
        found = tree_attention(*(far_apart(x, dimension) for x in tensors), layout, backend=backend)
        assert torch.equal(found, tree_attention(*tensors, layout, backend=backend))


@pytest.mark.parametrize("window", [None, 40])
def test_schedule_visits_what_is_visible_and_masks_only_where_needed(window):
    layout = pack_layout(few_shot_sequences(subjects=4), start=100)
    visible = F.pad(layout.visible(slice(None), window), (0, 16))
    schedule = layout.schedule(8, 16, window)
    for block, (order, (masked, visited)) in enumerate(zip(*(x.tolist() for x in schedule), strict=True)):
        tiles = [visible[8 * block : 8 * block + 8, 16 * k : 16 * k + 16] for k in order]
        assert all(tile.any() and not tile.all() for tile in tiles[:masked])
        assert all(tile.all() for tile in tiles[masked:visited])
        assert not any(tile.any() for tile in tiles[visited:])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 2, 8, 8), {}, "cannot be grouped"),
        ((1, 1, 513, 8), {}, "1 to 512"),
        ((1, 1, 8, 8), {"window": 0}, "window"),
        ((2, 1, 8, 8), {"sinks": torch.zeros(3)}, "sinks must have shape"),
    ],
)
def test_bad_arguments(shape, options, message):
    layout = pack_layout([[1, 2]])
    with pytest.raises(ValueError, match=message):
        tree_attention(*inputs(layout, *shape), layout, **options)


@pytest.mark.parametrize("rows", [[0, 2], [1, 0], [-1, 0]])
def test_query_rows_must_be_keys(rows):
    layout = pack_layout([[1, 2]])
    with pytest.raises(ValueError, match="must ascend and lie among the 2 keys"):
        TreeLayout(torch.tensor(rows, dtype=torch.int32), layout.positions, layout.subtree_end)
