import copy

import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from mmlu_fast.kernels.grouped_experts import Experts, Gating, add_experts_, grouped_experts, sort_routes
from tests.kernels.cases import device_for, dtypes, far_apart, needs_triton, noise

backends = pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton), "torch"])
GPT_OSS = Gating("silu", interleaved=True, slope=1.702, limit=1.5, up_offset=1.0)
EXPERTS, TOP_K = 5, 3


def module_of(kind, hidden_size, intermediate_size):
    how = {"hidden_size": hidden_size, "experts_implementation": "eager"}
    if kind == "gpt-oss":
        config = transformers.GptOssConfig(num_local_experts=EXPERTS, intermediate_size=intermediate_size, **how)
        module = GptOssExperts(config)
        module.limit = GPT_OSS.limit
    else:
        activation = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}[kind]
        sizes = {"num_experts": EXPERTS, "moe_intermediate_size": intermediate_size}
        module = Qwen3MoeExperts(transformers.Qwen3MoeConfig(hidden_act=activation, **sizes, **how))
    for seed, parameter in enumerate(module.requires_grad_(False).parameters()):
        parameter.copy_(noise(*parameter.shape, seed=seed) * (hidden_size**-0.5 if parameter.ndim == 3 else 0.5))
    return module


def experts_of(kind, module):
    if kind == "gpt-oss":
        biases = module.gate_up_proj_bias, module.down_proj_bias
        return Experts(module.gate_up_proj.mT, module.down_proj.mT, *biases, GPT_OSS)
    return Experts(module.gate_up_proj, module.down_proj, gating=Gating(kind))


def routed(tokens, hidden_size, dtype=torch.float32, backend="torch"):
    """The second expert is never chosen, and the last always."""
    logits = noise(tokens, EXPERTS, backend=backend)
    weights, index = (logits + logits.new_tensor([0, -9, 0, 0, 9])).topk(TOP_K)
    return noise(tokens, hidden_size, dtype=dtype, backend=backend), index, weights.tanh().to(dtype)


def some_of(experts, chosen):
    return Experts(*(None if tensor is None else tensor[chosen] for tensor in experts[:4]), experts.gating)


@backends
@dtypes
@pytest.mark.parametrize(
    ("kind", "tokens", "hidden_size", "intermediate_size"),
    [("silu", 131, 80, 144), ("gelu_tanh", 1, 37, 21), ("gpt-oss", 70, 64, 48), ("gpt-oss", 9, 300, 7)],
)
def test_error_is_at_most_the_models(backend, dtype, kind, tokens, hidden_size, intermediate_size):
    module = module_of(kind, hidden_size, intermediate_size).to(device_for(backend), dtype)
    hidden_states, index, weights = routed(tokens, hidden_size, dtype, backend)
    exact = copy.deepcopy(module).double()(hidden_states.double(), index, weights.double())
    found = grouped_experts(hidden_states, index, weights, experts_of(kind, module), backend=backend)
    allowed = 1e-6 * exact.norm() if dtype == torch.float32 else (module(hidden_states, index, weights) - exact).norm()
    assert found.dtype == dtype and (found - exact).norm() <= allowed


@backends
def test_groups_of_experts_and_windows_of_rows_add_up_to_the_whole(backend):
    experts = experts_of("gpt-oss", module_of("gpt-oss", 24, 20).to(device_for(backend)))
    hidden_states, index, weights = routed(90, 24, backend=backend)
    routes, total = sort_routes(index, weights, EXPERTS), torch.ones_like(hidden_states)
    for first, count in ((0, 2), (2, 3)):
        group = some_of(experts, slice(first, first + count))
        for rows in (range(100), range(100, 100), range(100, 270)):  # each has rows of both groups, or of neither
            add_experts_(total, hidden_states, routes.of_experts(first, count), group, rows, backend=backend)
    torch.testing.assert_close(total, 1 + grouped_experts(hidden_states, index, weights, experts, backend="torch"))


@backends
def test_a_nan_stays_in_its_token_and_an_index_outside_adds_nothing(backend):
    experts = experts_of("gpt-oss", module_of("gpt-oss", 16, 16).to(device_for(backend)))
    hidden_states, index, weights = routed(6, 16, backend=backend)
    weights[:2, 0] = 0
    expected = grouped_experts(hidden_states, index, weights, experts, backend="torch")
    index[0, 0], index[1, 0], weights[:2, 0] = -1, EXPERTS, torch.nan
    hidden_states[5, 3] = expected[5] = torch.nan
    found = grouped_experts(hidden_states, index, weights, experts, backend=backend)
    torch.testing.assert_close(found, expected, equal_nan=True)


@needs_triton
@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_offsets_past_32_bits(dimension):
    experts = experts_of("silu", module_of("silu", 16, 16).to(device_for("triton"), torch.float16))
    spread = experts._replace(gate_up=far_apart(experts.gate_up, dimension))
    given = routed(4, 16, torch.float16, "triton")
    assert torch.equal(*(grouped_experts(*given, weights, backend="triton") for weights in (spread, experts)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("error::mmlu_fast.MMLUFastWarning")
def test_it_passes_its_first_use_check_and_then_never_waits(simulate, dtype):
    gpu = simulate(interpret=True)
    experts = experts_of("gpt-oss", module_of("gpt-oss", 32, 16).to("cuda", dtype))
    hidden_states, index, weights = (x.cuda() for x in routed(7, 32, dtype))
    for _ in range(2):
        gpu.waits.clear()
        total = grouped_experts(hidden_states, index, weights, experts).float()
        add_experts_(total, hidden_states, sort_routes(index, weights, EXPERTS), experts, range(21))
    assert not gpu.waits and gpu.launches["_grouped_matmul_kernel"] == 2 * 6


def test_bad_arguments():
    experts = experts_of("silu", module_of("silu", 8, 4))
    hidden_states, index, weights = routed(3, 8)
    routes = sort_routes(index, weights, EXPERTS)
    for message, call in {
        "gate_up must have shape": lambda: grouped_experts(*routed(3, 8), experts._replace(gate_up=noise(5, 7, 8))),
        "top_k_index must be integers": lambda: grouped_experts(hidden_states, index.float(), weights, experts),
        "top_k_weights must have shape": lambda: grouped_experts(hidden_states[:2], index, weights, experts),
        "not among the 9 routes": lambda: add_experts_(noise(3, 8), hidden_states, routes, experts, range(10)),
        "are for 2 experts": lambda: add_experts_(
            noise(3, 8), hidden_states, routes.of_experts(0, 2), experts, range(9)
        ),
        "contiguous float32": lambda: add_experts_(noise(3, 8).half(), hidden_states, routes, experts, range(9)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
