import pytest
import torch

from mmlu_fast import choice_softmax, token_logprobs
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.tree_attention import tree_attention
from tests.kernels.cases import backends, device_for, few_shot_sequences, noise, pack_layout

IN_PLACE = {
    "rotary": lambda x, other, **how: rotary_(x[:, None], other.cos(), other.sin(), **how),
    "gated_activation": lambda x, other, **how: gated_activation_(x, other, "silu", **how),
    "rms_norm": lambda x, other, **how: rms_norm(other, other[0], 0.1, out=x, **how),
}
in_place = pytest.mark.parametrize("kernel", IN_PLACE.values(), ids=IN_PLACE)


def attention(hidden, weight, ids, backend):
    layout = pack_layout(few_shot_sequences(1, 20), device=hidden.device)
    states = weight[: len(layout.positions)].unflatten(1, (2, -1))
    return tree_attention(states, states, states, layout, backend=backend)


@backends
@pytest.mark.parametrize("kernel", [choice_softmax, token_logprobs, attention])
def test_autocast_changes_nothing(backend, kernel):
    arguments = noise(5, 32, backend=backend), noise(300, 32, backend=backend), [1, 20, 299]
    expected = kernel(*arguments, backend=backend)
    with torch.autocast(device_for(backend), torch.bfloat16):
        found = kernel(*arguments, backend=backend)
        assert torch.is_autocast_enabled(device_for(backend))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@backends
@in_place
def test_a_backward_pass_that_needs_the_old_values_raises(backend, kernel):
    states, weight = noise(3, 8, backend=backend), noise(3, 8, backend=backend).requires_grad_()
    loss = (states * weight).sum()
    kernel(states, noise(3, 8, backend=backend, seed=1), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@backends
@in_place
def test_a_backward_pass_through_the_kernel_raises(backend, kernel):
    states = noise(3, 8, backend=backend).requires_grad_() + 1
    expected, other = states.detach().clone(), noise(3, 8, backend=backend, seed=1)
    for target in (states, expected):
        kernel(target, other, backend=backend)
    assert torch.equal(states, expected)
    with pytest.raises(RuntimeError, match="has no gradient"):
        states.sum().backward()
