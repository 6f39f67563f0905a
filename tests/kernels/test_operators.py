"""Every kernel under torch.compile, torch.export, opcheck and CUDA graphs."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mmlu_fast import choice_softmax, kl_divergence, label_logprobs, token_entropy, token_logprobs
from mmlu_fast.kernels.add_expert import add_expert_
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size
from mmlu_fast.kernels.grouped_experts import Experts, add_experts_, grouped_experts, sort_routes
from mmlu_fast.kernels.linear import Gate, linear
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout
from tests.kernels.cases import needs_gpu, noise


def attention(x, weight, ids):
    rows = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    states = x[0].unflatten(1, (2, 16))
    return tree_attention(states, states, states, TreeLayout(rows, rows, rows + 2), window=3)


def delta_rule(x, weight, ids):
    slots, states = StateSlots(np.zeros(5, np.int32), np.zeros(5, np.int32)), torch.zeros(2, 2, state_size(8, 8, 3))
    gates = x[1, :, :2].sigmoid()
    return gated_delta_rule(x[0], weight[:3].T, -gates, gates, slots, states, key_heads=1, key_size=8).sum() + states


def experts(x, weight, ids):
    stacked = Experts(weight.view(2, 20, 32), weight[:20].view(2, 10, 32).mT, down_bias=weight[:2])
    return grouped_experts(x[0], ids.T % 2, x[1, :, :2], stacked)


def streamed_experts(x, weight, ids):
    routes = sort_routes(ids.T % 3, x[1, :, :2], 3).of_experts(1, 2)
    stacked = Experts(weight.view(2, 20, 32), weight[:20].view(2, 10, 32).mT)
    return add_experts_(x[1] + 1, x[0], routes, stacked, range(1, 9))


ON_ANY_DEVICE = {
    "choice_softmax": lambda x, weight, ids: choice_softmax(x.bfloat16(), weight, ids[0], scale=2),
    "token_logprobs": lambda x, weight, ids: token_logprobs(x, weight, ids[..., None], bias=weight[:, 0]),
    "argmax": lambda x, weight, ids: scan_vocabulary(x, weight, ids[0], argmax=True).top_id,
    "label_logprobs": lambda x, weight, ids: label_logprobs(x, weight, ids, ignore_index=3),
    "token_entropy": lambda x, weight, ids: token_entropy(x, weight, softcap=9.0),
    "kl_divergence": lambda x, weight, ids: kl_divergence(x, weight, x[..., :16], weight[:, :16], scale=(1.0, 2.0)),
    "rms_norm": lambda x, weight, ids: rms_norm(x, weight[0], 1e-5, residual=x),
    "rms_norm into its input": lambda x, weight, ids: rms_norm(y := x + 1, weight[0], 1e-5, out=y),
    "rotary": lambda x, weight, ids: rotary_(x.unflatten(2, (2, 16)) + 1, x[..., :8].cos(), x[..., :8].sin()),
    "gated_activation": lambda x, weight, ids: gated_activation_(x + 1, x, "silu"),
    "tree_attention": attention,
    "grouped_experts": experts,
}
CALLS = ON_ANY_DEVICE | {
    "a list of ids": lambda x, weight, ids: choice_softmax(x, weight, [3, 1, 4]),
    "linear": lambda x, weight, ids: linear(x[0], weight, gate=Gate(weight, None, "silu")),
    "gated_delta_rule": delta_rule,
    "add_experts": streamed_experts,
    "add_expert": lambda x, w, ids: add_expert_(x[1] + 1, x[0], ids[0, 1:], x[0, 1:, 0], w, w, w.T, "silu"),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def inputs(tokens=5, seed=0, device="cpu"):
    weight = torch.nn.Parameter(noise(40, 32).to(device) / 4)
    return noise(2, tokens, 32, seed=seed).to(device), weight, torch.arange(2 * tokens, device=device).view(2, -1)


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, weight, ids):
        return self.call(x, weight, ids)


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


@each_call
def test_compile_in_one_graph(call):
    found = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs())
    expected = call(*inputs())
    assert torch.equal(found, expected) and found.requires_grad == expected.requires_grad


@pytest.mark.slow
def test_inductor_with_lengths_that_vary():
    def everything(*args):
        return [call(*args) for call in ON_ANY_DEVICE.values()]

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        torch.testing.assert_close(compiled(*inputs(tokens)), everything(*inputs(tokens)))


@each_call
def test_export(call):
    program = torch.export.export(Module(call), inputs())
    assert "torch.ops.mmlu_fast." in program.graph_module.code
    assert torch.equal(program.module()(*inputs(seed=1)), call(*inputs(seed=1)))


@each_call
def test_opcheck(call):
    checked = []

    class Checking(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            # The backward pass of without_gradient is there to raise, and opcheck would run it.
            if getattr(target, "namespace", None) == "mmlu_fast" and "without_gradient" not in str(target):
                checked.append(torch.library.opcheck(target, args, kwargs))
            return super().call_function(target, args, kwargs)

    # With no table, torch 2.14's make_fx turns each detach into an alias.
    Checking(make_fx(call, decomposition_table={})(*inputs())).run(*inputs())
    assert checked and all(set(found.values()) == {"SUCCESS"} for found in checked)


def test_tracing_refuses_to_lose_a_gradient():
    with pytest.raises(RuntimeError, match="has no gradient"):
        make_fx(lambda x, weight, _: gated_activation_(x @ weight[:32], x, "silu"))(*inputs())


@pytest.mark.parametrize("call", ON_ANY_DEVICE.values(), ids=ON_ANY_DEVICE)
def test_nothing_waits_for_the_host_while_a_graph_is_captured(simulate, monkeypatch, call):
    expected, gpu = call(*inputs()), simulate()
    given = inputs(device="cuda")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    gpu.waits.clear()
    found = call(*given)
    assert not gpu.waits and any(name.endswith("_kernel") for name in gpu.launches)
    torch.testing.assert_close(found.cpu(), expected)
    with pytest.raises(ValueError, match="must be a tensor on cuda:0"):
        choice_softmax(*given[:2], [1, 2])
    monkeypatch.undo()


@needs_gpu
@pytest.mark.parametrize("call", ON_ANY_DEVICE.values(), ids=ON_ANY_DEVICE)
def test_a_cuda_graph_replays_on_new_values(call):
    given, graph = inputs(device="cuda"), torch.cuda.CUDAGraph()
    call(*given)
    with torch.cuda.graph(graph):
        found = call(*given)
    given[0].copy_(inputs(seed=1)[0])
    graph.replay()
    assert torch.equal(found, call(*given))
