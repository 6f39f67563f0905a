"""What every kernel does about gradients that it lacks, and about tensors that are not what their address says."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from mmlu_fast import choice_softmax, token_logprobs
from mmlu_fast.kernels.add_expert import add_expert_
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size
from mmlu_fast.kernels.linear import Gate, linear
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout, build_tree
from tests.kernels.cases import noise


def chain(tokens):
    rows = torch.arange(tokens, dtype=torch.int32)
    return TreeLayout(rows, rows.clone(), torch.full_like(rows, tokens))


def delta_rule(x, plain):
    slots, gates = StateSlots(np.zeros(6, np.int32), np.zeros(6, np.int32)), plain[:, :2].sigmoid()
    states = torch.zeros(2, 2, state_size(2, 2, 6))
    return gated_delta_rule(plain, x.T, -gates, gates, slots, states, key_heads=1, key_size=2)


# `x` [6, 8] is the argument under test, and `plain` another of that shape.
WITHOUT_GRADIENTS = {
    "rms_norm": lambda x, plain: rms_norm(x, plain[0], 1e-6),
    "rms_norm's weight": lambda x, plain: rms_norm(plain.view(2, 3, 8), x[0], 1e-6),
    "rms_norm's residual, into out": lambda x, plain: rms_norm(plain, plain[0], 1e-6, residual=x, out=plain * 2),
    "rotary_'s cos": lambda x, plain: rotary_(plain[:, None] * 2, x, plain),
    "gated_activation_'s up": lambda x, plain: gated_activation_(plain * 2, x, "silu"),
    "gated_activation_'s up, with a strided gate": lambda x, plain: gated_activation_((plain * 2).T, x.T, "silu"),
    "tree_attention's value": lambda x, plain: tree_attention(plain[:, None], plain[:, None], x[:, None], chain(6)),
    "tree_attention's sinks": lambda x, plain: tree_attention(*[plain[:, None]] * 3, chain(6), sinks=x[0, :1]),
    "linear's gate": lambda x, plain: linear(plain, plain, gate=Gate(x, None, "silu")),
    "linear, added into a tensor": lambda x, plain: linear(x, plain, add_into=torch.zeros(6, 6)),
    "add_expert_": lambda x, p: add_expert_(p * 2, p, torch.arange(3), p[0, :3], p, x, p.T, "silu"),
    "gated_delta_rule": delta_rule,
}
each_kernel = pytest.mark.parametrize("call", WITHOUT_GRADIENTS.values(), ids=WITHOUT_GRADIENTS)


@each_kernel
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_term_without_a_gradient_raises_in_the_backward_pass(call, compiled):
    x, plain = noise(6, 8).requires_grad_(), noise(6, 8, seed=1)
    torch.compiler.reset()
    term = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x, plain)
    with torch.no_grad():
        assert torch.equal(term, call(x, plain))
    with pytest.raises(RuntimeError, match="has no gradient"):
        (x.sum() + term.sum()).backward()


def test_a_backward_pass_that_does_not_need_the_kernel_runs():
    x, factor = noise(6, 8).requires_grad_(), noise(6, 8, seed=1).requires_grad_()
    normed = rms_norm(x, torch.ones(8), 1e-6)
    assert torch.equal(torch.autograd.grad((normed * factor).sum(), factor)[0], normed)


@each_kernel
def test_a_view_with_the_negative_bit(call):
    x, plain = noise(6, 8), noise(6, 8, seed=1)
    torch.testing.assert_close(call(torch._neg_view(-x), plain), call(x, plain))


def freed(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize("head", [choice_softmax, token_logprobs])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (freed, "weight needs 1,600 bytes, but its storage holds 0"),
        (lambda weight: freed(weight, 1596), "storage holds 1,596"),
        (lambda weight: torch._efficientzerotensor(weight.shape), "storage holds 0"),
        (lambda weight: TwoTensor(weight, weight), "weight is a TwoTensor, which wraps its values"),
        (torch.Tensor.to_sparse, "weight must be a dense tensor"),
    ],
)
def test_a_tensor_that_does_not_hold_its_values_is_refused(head, spoil, message):
    with pytest.raises((ValueError, TypeError), match=message):
        head(noise(2, 8), spoil(noise(50, 8)), [1, 49])


def test_a_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        rms_norm(forward_ad.make_dual(noise(2, 8), noise(2, 8)), torch.ones(8), 1e-6)


@pytest.mark.parametrize(
    ("vector", "change", "message"),
    [
        ("query_rows", 10**9, "query_rows must ascend and lie among the 6 keys"),
        ("query_rows", -1, "query_rows must ascend"),
        ("subtree_end", -1, r"subtree_end\[j\] must be more than j"),
        ("positions", -1, "positions must not be negative"),
    ],
)
def test_a_layout_is_checked_again_after_a_change(vector, change, message):
    layout, x = chain(6), noise(6, 1, 8)
    getattr(layout, vector).numpy()[:] += change  # which no version counter sees
    with pytest.raises(ValueError, match=message):
        tree_attention(x, x, x, layout)


def test_a_bad_layout_on_a_gpu_is_an_assertion_and_no_wait(simulate):
    gpu, rows = simulate(), torch.arange(6, dtype=torch.int32, device="cuda")
    layout = TreeLayout(rows, rows, rows + 1)
    assert not gpu.waits
    layout.subtree_end.sub_(1)
    with pytest.raises(RuntimeError, match="must be more than j"):
        layout.check()


def test_a_changed_layout_drops_its_schedule():
    x = noise(300, 1, 8)
    layout = TreeLayout(*(torch.arange(start, start + 300, dtype=torch.int32) for start in (0, 0, 1)))
    torch.testing.assert_close(tree_attention(x, x, x, layout, backend="torch"), x)
    layout.subtree_end.fill_(300)
    torch.testing.assert_close(tree_attention(x, x, x, layout, backend="torch"), tree_attention(x, x, x, chain(300)))


def test_build_tree_attends_as_each_sequence_alone():
    sequences = [[5, 6, 7, 8], [9], [5, 6], [5, 6, 1, 2, 3], [5, 6, 7, 8]]
    tokens, layout, last_rows = build_tree([*sequences[:3], np.array(sequences[3]), torch.tensor(sequences[4])])
    assert tokens.tolist() == [5, 6, 1, 2, 3, 7, 8, 9] and layout.positions.tolist() == [0, 1, 2, 3, 4, 2, 3, 0]
    embedding = noise(10, 2, 8)
    found = tree_attention(*[embedding[tokens]] * 3, layout)[last_rows]
    alone = [tree_attention(*[embedding[ids]] * 3, chain(len(ids)))[-1] for ids in sequences]
    torch.testing.assert_close(found, torch.stack(alone))


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "at least one sequence"),
        ([[1], []], "sequence 1 is empty"),
        ([1, 2], "sequence 0 must be a list of token ids"),
        (["text"], "sequence 0 must be a list of token ids"),
        ([[1.5]], "sequence 0 must be a list of token ids"),
        ([[1], [2**32 + 1]], "sequence 1 has a token id outside"),
    ],
)
def test_build_tree_refuses(sequences, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_tree(sequences)
