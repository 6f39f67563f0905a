"""Qwen3.5-9B's recurrence with its convolution.

flash-linear-attention has no tree, so the two are compared on one sequence as long as a pack. Ours is also timed on
a pack of questions, whose short branches leave chunks partly empty.
"""

from functools import partial

import numpy as np
import pytest
import torch

from bench.setting import DEVICE, DTYPE, ON_GPU, PACK_TOKENS, SIMULATED, TINY, assert_agree, noise
from mmlu_fast.benchmark.kernel_cases import typical_slots
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size

KEY_HEADS, HEADS, SIZE, TAPS = (1, 2, 16, 4) if TINY else (16, 32, 128, 4)
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE


def flash_linear_attention(inputs, filters, log_decay, beta):
    """The peer's call on these tensors."""
    if SIMULATED or not ON_GPU:
        pytest.skip("flash-linear-attention needs a real GPU")
    convolution = pytest.importorskip("fla.modules").ShortConvolution(CHANNELS, TAPS, activation="silu")
    convolution.requires_grad_(False).weight.data = filters[:, None]
    chunked = pytest.importorskip("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def work():
        mixed, _ = convolution(inputs[None])
        query, key, value = mixed.unflatten(2, (-1, SIZE)).split([KEY_HEADS, KEY_HEADS, HEADS], dim=2)
        query, key = (x.repeat_interleave(HEADS // KEY_HEADS, dim=2) for x in (query, key))  # as transformers does
        return chunked(query, key, value, g=log_decay[None], beta=beta[None], use_qk_l2norm_in_kernel=True)[0][0]

    return work


@pytest.mark.parametrize("way", ["ours, a pack of questions", "ours, one sequence", "flash-linear-attention"])
def test_gated_delta_rule(time_kernel, way):
    if "questions" in way:
        slots = typical_slots(PACK_TOKENS)
    else:
        slots = StateSlots(*np.zeros((2, PACK_TOKENS), np.int32))
        slots.loads[0] = 1  # the empty state, however often it is repeated
    gates = noise(2, PACK_TOKENS, HEADS).float().sigmoid()
    given = noise(PACK_TOKENS, CHANNELS), noise(CHANNELS, TAPS, scale=0.5), -gates[0] / 8, gates[1]
    states = torch.zeros(slots.needed, HEADS, state_size(SIZE, SIZE, TAPS), device=DEVICE)
    work = partial(gated_delta_rule, *given, slots, states, key_heads=KEY_HEADS, key_size=SIZE)
    if way == "flash-linear-attention":
        theirs = flash_linear_attention(*given)
        assert_agree(work(), theirs())
        work = theirs
    time_kernel("gated delta rule", work, moved=PACK_TOKENS * (CHANNELS + HEADS * SIZE) * DTYPE.itemsize)
