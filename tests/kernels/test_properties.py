"""Whatever the shapes, strides and aliasing, a kernel gives the right values or raises."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import build_tree
from tests.kernels.cases import backends, device_for, noise
from tests.kernels.test_gradients import LOSSES, Fused, assert_exact

_POOL = 8192  # elements, enough for the largest view below


@st.composite
def views(draw, pool, *shape):
    """Somewhere in the pool, so that two may overlap. Its dimensions lie in any order, with gaps or broadcast."""
    strides, pitch = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape))[::-1])):
        strides[dim] = pitch * draw(st.sampled_from([1, 1, 1, 2, 0]))
        pitch = max(pitch, strides[dim] * shape[dim])
    view = pool.as_strided(shape, strides, draw(st.sampled_from([0, 1, 3, 64])))
    return torch._neg_view(view) if draw(st.integers(0, 11)) == 11 else view


def pool_for(backend, dtype=torch.float32):
    return noise(_POOL, dtype=dtype, backend=backend)


rows = st.sampled_from([3, 1, 0, 9])
sizes = st.sampled_from([8, 1, 5, 17])
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def check(backend, examples, holds):
    """Triton's interpreter is slow, and gets fewer examples."""
    settings(max_examples=examples // 5 if backend == "triton" else examples)(given(st.data())(holds))()


@backends
def test_the_heads_and_their_gradients(backend):
    def holds(data):
        count, vocabulary = data.draw(rows), data.draw(st.sampled_from([13, 1, 2, 97]))
        pools = [pool_for(backend, data.draw(dtypes)) / 2 for _ in range(2)]

        def head():
            size, weights = data.draw(sizes), data.draw(st.sampled_from(pools))
            return {
                "hidden": data.draw(views(pools[0], count, size)),
                "weight": data.draw(views(weights, vocabulary, size)),
                "bias": data.draw(st.none() | views(weights, vocabulary)),
                "scale": data.draw(st.sampled_from([1.0, -0.5, 0.0])),
                "softcap": data.draw(st.sampled_from([None, 2.0])),
            }

        loss = data.draw(st.sampled_from([name for name in LOSSES if count or "shared" not in name]))
        generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
        ids = torch.randint(-1, vocabulary, (3, count), generator=generator).T.to(device_for(backend))
        ids[:, 0].clamp_(min=0)  # among no choices at all, the plain softmax is NaN
        assert_exact(Fused(backend), loss, head(), head(), ids)

    check(backend, 80, holds)


def apart(tensor):
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)


def repeats_elements(tensor):
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


# Each takes a maker of tensors, the number of rows and the size. Its first tensor is overwritten.
IN_PLACE = {
    "rms_norm": (
        lambda new, n, size: [new(n, size), new(n, size), new(size), new(n, size)],
        lambda out, x, weight, residual, **how: rms_norm(x, weight, 0.1, residual=residual, out=out, **how),
    ),
    "gated_activation": (
        lambda new, n, size: [new(n, size), new(n, size)],
        lambda gate, up, **how: gated_activation_(gate, up, "silu", **how),
    ),
    "rotary": (lambda new, n, size: [new(n, 2, 2 * size), new(n, 2 * size), new(n, 2 * size)], rotary_),
    "linear": (
        lambda new, n, size: [new(n, 5), new(n, size), new(5, size), new(5)],
        lambda total, x, weight, bias, backend: linear(
            x, weight, bias, add_into=total, backend="native" if backend == "native" and x.numel() else "auto"
        ),
    ),
}


@pytest.mark.filterwarnings("error::mmlu_fast.MMLUFastWarning")
@backends
def test_a_kernel_that_works_in_place_reads_its_inputs_as_they_were(backend):
    accepted = []

    def holds(data):
        pool, expected_pool = pool_for(backend), pool_for(backend)
        make, kernel = IN_PLACE[data.draw(st.sampled_from(list(IN_PLACE)))]
        tensors = make(lambda *shape: data.draw(views(pool, *shape)), data.draw(rows), data.draw(sizes))
        target = tensors[0]
        expected = kernel(*map(apart, tensors), backend="torch")
        try:
            kernel(*tensors, backend=backend)
        except (ValueError, RuntimeError):
            assert not all(tensor.is_contiguous() for tensor in tensors) or not target.numel()
        else:
            accepted.append(kernel)
            assert not (repeats_elements(target) and target.numel())
            written = expected_pool.as_strided(target.shape, target.stride(), target.storage_offset())
            written.copy_(-expected if target.is_neg() else expected)
        torch.testing.assert_close(pool, expected_pool)  # and nothing else was written

    check(backend, 100, holds)
    assert len(accepted) >= 8


@backends
def test_tree_attention_is_causal_attention_over_each_sequence(backend):
    def holds(data):
        sequences = data.draw(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=4))
        tokens, layout, last_rows = build_tree(sequences, device_for(backend))
        pool, size, window = pool_for(backend), data.draw(sizes), data.draw(st.sampled_from([None, 1, 3]))
        query, key, value = (data.draw(views(pool, len(tokens), heads, size)) for heads in (2, 1, 1))
        found = tree_attention(query, key, value, layout, window=window, backend=backend)
        for sequence, last in zip(sequences, last_rows.tolist(), strict=True):
            path = [row for row in range(last + 1) if layout.subtree_end[row] > last]
            assert tokens[path].tolist() == sequence
            seen = path[-(window or len(path)) :]
            scores = query[last].double() @ key[seen, 0].double().T / math.sqrt(size)
            torch.testing.assert_close(found[last], (scores.softmax(1) @ value[seen, 0].double()).float())

    check(backend, 25, holds)
