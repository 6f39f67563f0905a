from bench.setting import PACK_TOKENS


def test_tree_attention(beside_peers):
    times = beside_peers("tree_attention", rows=PACK_TOKENS, compile=True)
    assert not times.left_out
