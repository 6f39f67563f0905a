import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave as deepseek_rotary
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.glm import modeling_glm
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from mmlu_fast.kernels.backends import DTYPES, NATIVE_DTYPES
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import HeadNorm, rotary_
from tests.kernels.cases import needs_triton, noise

cases = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(("native", dtype) for dtype in NATIVE_DTYPES),
        *(("torch", dtype) for dtype in DTYPES),
        *(pytest.param("triton", dtype, marks=needs_triton) for dtype in DTYPES),
    ],
    ids=str,
)


@cases
@pytest.mark.parametrize(("module", "offset"), [(LlamaRMSNorm, 0.0), (GemmaRMSNorm, 1.0)])
@pytest.mark.parametrize("shape", [(37, 75), (3, 4100)])
def test_rms_norm_is_the_models(backend, dtype, module, offset, shape):
    states, residual = (noise(*shape, dtype=dtype, backend=backend, seed=seed) for seed in (0, 1))
    norm = module(shape[1], eps=0.1)
    norm.weight.data = noise(shape[1], dtype=dtype, backend=backend)
    normed = rms_norm(states, norm.weight, 0.1, offset=offset, backend=backend)
    torch.testing.assert_close(normed, norm(states).detach())
    expected = residual + normed
    rms_norm(states, norm.weight, 0.1, offset=offset, residual=residual, out=residual, backend=backend)
    torch.testing.assert_close(residual, expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rms_norm_with_a_gate_is_the_models(backend, dtype):
    states, gate = (noise(37, 2, 75, dtype=dtype, backend=backend, seed=seed) for seed in (0, 1))
    norm = Qwen3NextRMSNormGated(75, eps=0.1).to(states).requires_grad_(False)
    norm.weight.copy_(noise(75))
    expected = norm(states, gate)
    torch.testing.assert_close(rms_norm(states, norm.weight, 0.1, gate=gate, out=states, backend=backend), expected)


@cases
def test_rms_norm_that_rounds_once_or_has_no_weight(backend, dtype):
    states = noise(37, 2, 75, dtype=dtype, backend=backend)[:, 0]
    norm = modeling_olmo2.Olmo2RMSNorm(75, eps=0.1).to(states).requires_grad_(False)
    torch.testing.assert_close(rms_norm(states, None, 0.1, backend=backend), norm(states))
    norm.weight.copy_(noise(75))
    found = rms_norm(states, norm.weight, 0.1, round_once=True, backend=backend)
    torch.testing.assert_close(found, norm(states))
    if dtype != torch.float32:  # rounding twice changes a quarter of the values
        assert (found != norm(states)).float().mean() < 0.01


@cases
@pytest.mark.parametrize(
    ("apply", "options"),
    [
        (modeling_gpt_oss.apply_rotary_pos_emb, {"half_tables": True}),
        (modeling_glm.apply_rotary_pos_emb, {"pairing": "neighbours"}),
        (lambda q, k, cos, sin: deepseek_rotary(q[None], k[None], cos, sin), {"pairing": "neighbours to halves"}),
        (modeling_olmo2.apply_rotary_pos_emb, {}),
    ],
    ids=["gpt-oss", "GLM", "DeepSeek-V3", "OLMo 2"],
)
@pytest.mark.parametrize(("heads", "size"), [(3, 22), (9, 512)])
def test_rotary_in_other_forms_on_the_end_of_each_head(backend, dtype, apply, options, heads, size):
    whole = noise(5, heads, 10 + size, dtype=dtype, backend=backend)
    angles = noise(5, size // 2, backend=backend).repeat(1, 1 if "half_tables" in options else 2)
    cos, sin = (x.to(dtype) if options else x for x in (angles.cos(), angles.sin()))
    rotated, _ = apply(whole[..., 10:], whole[..., 10:], cos, sin)
    expected = torch.cat([whole[..., :10], rotated.view(5, heads, size)], dim=2)
    rotary_(whole[..., 10:], cos, sin, **options, backend=backend)
    torch.testing.assert_close(whole, expected)


@cases
@pytest.mark.parametrize(
    ("size", "rotated", "pairing", "offset"),
    [(64, 64, "halves", 0.0), (40, 22, "halves", 1.0), (9, 6, "neighbours", 0.0)],
)
def test_rotary_with_a_norm_is_one_after_the_other(backend, dtype, size, rotated, pairing, offset):
    states = noise(5, 3, 2, size, dtype=dtype, backend=backend)[:, :, 0]
    cos, sin = (noise(5, rotated, dtype=dtype, backend=backend, seed=seed).cos() for seed in (1, 2))
    norm = HeadNorm(noise(size, dtype=dtype, backend=backend), 0.1, offset)
    expected = rotary_(rms_norm(states, **norm._asdict(), backend="torch"), cos, sin, pairing=pairing, backend="torch")
    torch.testing.assert_close(rotary_(states, cos, sin, pairing=pairing, norm=norm, backend=backend), expected)


@cases
@pytest.mark.parametrize(("size", "rotated"), [(64, 64), (40, 22)])
def test_rotary_is_the_models(backend, dtype, size, rotated):
    states = noise(3, 5, size, dtype=dtype, backend=backend).transpose(0, 1)
    cos, sin = (noise(5, rotated, dtype=dtype, backend=backend, seed=seed) for seed in (1, 2))
    expected, _ = apply_rotary_pos_emb(states, states, cos, sin)
    rotary_(states, cos, sin, backend=backend)
    torch.testing.assert_close(states, expected)


@cases
@pytest.mark.parametrize(("name", "module"), [("silu", torch.nn.SiLU()), ("gelu_tanh", torch.nn.GELU("tanh"))])
def test_gated_activation_is_torchs(backend, dtype, name, module):
    gate, up = (noise(3, 2100, dtype=dtype, backend=backend, seed=seed) for seed in (0, 1))
    gate[0] *= 50
    expected = module(gate.double()).to(dtype) * up
    gated_activation_(gate, up, name, backend=backend)
    torch.testing.assert_close(gate, expected)


@cases
@pytest.mark.parametrize("tables", [(3, 8), (1, 3, 8), (2, 3, 8)])
def test_a_batch_is_its_rows(backend, dtype, tables):
    states, other = (noise(2, 4, 5, 8, dtype=dtype, backend=backend, seed=seed)[:, 1:] for seed in (0, 1))
    cos, sin = (noise(*tables, dtype=dtype, backend=backend, seed=seed) for seed in (2, 3))
    for kernel in (
        lambda x, y, *_: rms_norm(x, other[0, 0, 0], 0.1, residual=y, backend=backend),
        lambda x, y, *_: gated_activation_(x, y, "silu", backend=backend),
        lambda x, _, *angles: rotary_(x, *angles, backend=backend),
    ):
        rows = zip(states.clone(), other, cos.expand(2, 3, 8), sin.expand(2, 3, 8), strict=True)
        expected = torch.stack([kernel(*row) for row in rows])
        torch.testing.assert_close(kernel(states, other, cos, sin), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm(noise(2, 4), noise(5), 0.1), "weight must have shape"),
        (lambda: rms_norm(noise(2, 4), noise(4), 0.1, out=noise(4, 2).T), "contiguous"),
        (lambda: rms_norm(noise(2, 4), None, 0.1, offset=1.0), "needs a weight"),
        (lambda: rotary_(noise(2, 1, 4), noise(2, 3), noise(2, 3), half_tables=True), "at most the head size"),
        (lambda: rotary_(noise(2, 1, 4), noise(2, 6), noise(2, 6)), "at most the head size"),
        (lambda: gated_activation_(noise(2, 4), noise(2, 3), "silu"), "up must have shape"),
        (lambda: gated_activation_(noise(2, 4), noise(2, 4), "relu"), "activation must be"),
        (lambda: gated_activation_(*[noise(2, 4).half()] * 2, "silu", backend="native"), "does not take"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
