import pytest
import torch

from bench.setting import DEVICE, PACK_TOKENS, TINY, assert_agree, gpu_only, noise
from mmlu_fast.kernels.grouped_experts import Experts, Gating, gating_reference, grouped_experts

# Experts, how many a token takes, the hidden size, and an expert's intermediate size.
SIZES = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880)}


def experts_of(model, count, hidden_size, intermediate_size):
    """Laid out as transformers holds them."""
    if model == "gpt-oss-20b":
        return Experts(
            gate_up=noise(count, hidden_size, 2 * intermediate_size, scale=hidden_size**-0.5).mT,
            down=noise(count, intermediate_size, hidden_size, scale=intermediate_size**-0.5).mT,
            gate_up_bias=noise(count, 2 * intermediate_size),
            down_bias=noise(count, hidden_size),
            gating=Gating("silu", interleaved=True, slope=1.702, limit=7.0, up_offset=1.0),
        )
    return Experts(
        gate_up=noise(count, 2 * intermediate_size, hidden_size, scale=hidden_size**-0.5),
        down=noise(count, hidden_size, intermediate_size, scale=intermediate_size**-0.5),
    )


def by_grouped_mm(hidden_states, top_k_index, top_k_weights, experts):
    """Without the count of each expert's routes that makes transformers' own form wait for the device."""
    sorted_experts, order = top_k_index.flatten().sort()
    ends = torch.searchsorted(sorted_experts, torch.arange(len(experts.down), device=DEVICE), right=True).int()

    def project(inputs, weight, bias):
        output = torch._grouped_mm(inputs, weight.mT, offs=ends)
        return output if bias is None else output.add_(bias[sorted_experts])

    gate_up = project(hidden_states[order // top_k_index.shape[1]], experts.gate_up, experts.gate_up_bias)
    if experts.gating == Gating():
        gate, up = gate_up.chunk(2, dim=1)
        activations = torch.nn.functional.silu(gate) * up
    else:
        activations = gating_reference(gate_up, experts.gating)
    outputs = project(activations, experts.down, experts.down_bias)
    by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, top_k_index.shape)
    return (top_k_weights[:, None] @ by_token)[:, 0]


@gpu_only
@pytest.mark.parametrize("way", ["ours", "torch._grouped_mm"])
@pytest.mark.parametrize("model", SIZES)
def test_grouped_experts(time_kernel, model, way):
    count, top_k, hidden_size, intermediate_size = (8, 2, 64, 32) if TINY else SIZES[model]
    experts = experts_of(model, count, hidden_size, intermediate_size)
    logits, top_k_index = (noise(PACK_TOKENS, count) + noise(count, scale=0.5)).topk(top_k)  # some experts are popular
    given = noise(PACK_TOKENS, hidden_size), top_k_index, logits.softmax(1), experts
    assert_agree(grouped_experts(*given), by_grouped_mm(*given))
    run = grouped_experts if way == "ours" else by_grouped_mm
    operations = 6 * PACK_TOKENS * top_k * hidden_size * intermediate_size
    time_kernel(f"experts, {model}", lambda: run(*given), operations=operations)
