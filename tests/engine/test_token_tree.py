import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmlu_fast import _native
from mmlu_fast.engine.packing.packs import Tree, share_of, split_tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.cached import prefix_groups
from mmlu_fast.queries import Query, Wanted

tokens = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7)
pairs = st.lists(st.tuples(tokens, tokens), min_size=1, max_size=12)


def requests_of(pairs, max_length=99):
    """Contexts with the same first two tokens hold one array of them."""
    beginnings = {tuple(context[:2]): np.array(context[:2], np.int32) for context, _ in pairs}
    queries = [
        Query(i, str(i), beginnings[tuple(context[:2])], np.array(context[2:], np.int32), (tuple(ending),))
        for i, (context, ending) in enumerate(pairs)
    ]
    return Requests.build(queries, Wanted(max_length))


@given(pairs, st.integers(7, 12))
def test_a_long_sequence_loses_its_first_tokens_from_either_part(pairs, most):
    requests = requests_of(pairs, most)
    assert [requests.sequence(i).tolist() for i in range(len(pairs))] == [(a + b[:-1])[-most:] for a, b in pairs]


@given(pairs, st.data())
def test_any_sequence_can_come_first_at_no_cost(pairs, data):
    requests, first = requests_of(pairs), data.draw(st.integers(0, len(pairs) - 1))
    order = requests.sorted_from(np.arange(len(pairs)), first)
    assert order[0] == first and sorted(order) == list(range(len(pairs)))
    assert len(Tree(requests, order)) == requests.tree_tokens()


@given(pairs, st.integers(1, 20))
def test_every_beginning_stands_once_and_each_read_sees_just_its_own(pairs, pack_tokens):
    requests = requests_of(pairs)
    seen, carried, rows = {}, [], 0
    for pack in Tree(requests, requests.sorted()[0]).packs(pack_tokens):
        assert len(carried) == pack.prefix
        keys = np.r_[carried, pack.tokens].astype(int)
        for row, read in zip(pack.scored_rows + pack.prefix, pack.scored_positions, strict=True):
            visible = (np.arange(len(keys)) <= row) & (row < pack.subtree_end)
            assert pack.positions[visible].tolist() == list(range(visible.sum()))
            seen[read] = keys[visible].tolist()
        carried, rows = keys[pack.cached_keys], rows + len(pack.tokens)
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
    ("spans", "order", "scored"),
    [([0, 1, 1, 9], 0, 1), ([0, 0, 2, 2], 0, 0), ([2, 1, 0, 3], 0, 1), ([0, 1, 1, 3], 1, 1), ([0, 1, 1, 3], 0, 4)],
)
def test_native_builder_refuses_what_lies_outside(spans, order, scored):
    with pytest.raises(ValueError, match="sequence"):
        _native.TokenTree(np.zeros(3, np.int32), *(np.array([x]) for x in (spans, order, scored)))
