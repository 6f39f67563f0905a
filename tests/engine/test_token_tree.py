import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmlu_fast import _native
from mmlu_fast.engine.cached_path import prefix_groups
from mmlu_fast.engine.packs import Tree, share_of, split_tree
from mmlu_fast.engine.requests import Requests, Wanted
from mmlu_fast.prompts.queries import Query

tokens = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7)
pairs = st.lists(st.tuples(tokens, tokens), min_size=1, max_size=12)


def requests_of(pairs):
    queries = [Query(str(i), np.array(context, np.int32), [ending]) for i, (context, ending) in enumerate(pairs)]
    return Requests.build(queries, range(len(queries)), Wanted(), 99)


@given(pairs, st.integers(1, 20))
def test_every_beginning_stands_once_and_each_read_sees_just_its_own(pairs, pack_tokens):
    requests = requests_of(pairs)
    seen, carried, rows = {}, [], 0
    for pack in Tree(requests, requests.sorted()[0]).packs(pack_tokens):
        assert len(carried) == pack.prefix
        keys = np.r_[carried, pack.tokens].astype(int)
        for row, read in zip(pack.scored + pack.prefix, pack.reads, strict=True):
            visible = (np.arange(len(keys)) <= row) & (row < pack.subtree_end)
            assert pack.positions[visible].tolist() == list(range(visible.sum()))
            seen[read] = keys[visible].tolist()
        carried, rows = keys[pack.carried], rows + len(pack.tokens)
    expected = [context + ending[:i] for context, ending in pairs for i in range(len(ending))]
    assert [seen[read] for read in range(len(expected))] == expected
    assert rows == requests.tree_tokens() == len({tuple(text[: n + 1]) for text in expected for n in range(len(text))})


@given(pairs, st.integers(13, 40), st.integers(1, 4))
def test_waves_and_ranks_divide_the_work(pairs, most, ranks):
    requests, everything = requests_of(pairs), np.arange(len(pairs))
    waves = split_tree(requests, everything, most)
    assert sorted(np.concatenate(waves)) == list(everything)
    assert all(len(Tree(requests, wave)) <= most for wave in waves)
    assert sorted(n for rank in range(ranks) for n in share_of(requests, everything, rank, ranks)) == list(everything)


def test_prefix_groups_prefer_subjects_to_the_header_that_all_share():
    groups = prefix_groups(np.array([0, 500, 503, 500, 10, 300, 300, 2, 1]))
    assert [(length, members.tolist()) for length, members in groups] == [
        (500, [0, 1, 2, 3]),
        (300, [4, 5, 6]),
        (0, [7, 8]),
    ]


@pytest.mark.parametrize(
    ("offsets", "order", "scored"),
    [([0, 9], [0], [1]), ([0, 0], [0], [0]), ([0, 3], [1], [1]), ([0, 3], [0], [4])],
)
def test_native_builder_refuses_what_lies_outside(offsets, order, scored):
    with pytest.raises(ValueError, match="sequence"):
        _native.TokenTree(np.zeros(3, np.int32), *map(np.array, (offsets, order, scored)))
