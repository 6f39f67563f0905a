import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from bench.setting import DEVICE, DTYPE, PACK_TOKENS, SHAPE, assert_agree, noise
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_

pytestmark = pytest.mark.parametrize("way", ["ours", "transformers"])


def compare(time_kernel, name, way, ours, theirs, moved):
    expected = theirs()  # first, since ours may work in place
    assert_agree(ours(), expected)
    time_kernel(name, ours if way == "ours" else theirs, moved=moved)


def test_rms_norm(time_kernel, way):
    states, norm = (
        noise(PACK_TOKENS, SHAPE.hidden_size),
        LlamaRMSNorm(SHAPE.hidden_size).to(DEVICE, DTYPE).requires_grad_(False),
    )
    compare(
        time_kernel,
        "rms_norm",
        way,
        lambda: rms_norm(states, norm.weight, 1e-6),
        lambda: norm(states),
        2 * states.nbytes,
    )


def test_rotary(time_kernel, way):
    size = SHAPE.head_size
    states, angles = noise(PACK_TOKENS, SHAPE.heads, size), noise(PACK_TOKENS, size // 2).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()

    def theirs():
        return apply_rotary_pos_emb(states, states[:, :0], cos, sin)[0]

    compare(time_kernel, "rotary", way, lambda: rotary_(states, cos, sin), theirs, 2 * states.nbytes)


def test_gated_activation(time_kernel, way):
    gate = noise(PACK_TOKENS, SHAPE.intermediate_size).abs() + 2
    up = (1 / gate.float().sigmoid()).to(DTYPE)  # so that repeating it in place does not run down to zero

    def theirs():
        return torch.nn.functional.silu(gate) * up

    compare(
        time_kernel,
        "gated_activation",
        way,
        lambda: gated_activation_(gate, up, "silu"),
        theirs,
        3 * gate.nbytes,
    )
