"""Cards before Ampere, which have neither bfloat16 nor flash attention."""

import pytest
import torch
import transformers

from mmlu_fast import evaluate
from mmlu_fast.errors import ModelError
from tests.gpu.test_cuda_paths import least_budget
from tests.simulated_gpu import simulated_gpu
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved

T4, A100 = (7, 5), (8, 0)
OVERFLOW = "overflows in float16"


@pytest.fixture
def overflowing():
    """A bfloat16 model whose last MLP gives values beyond float16's 65,504."""
    model = make_model("llama")
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.mul_(1e3)
        model.model.layers[1].mlp.down_proj.weight.mul_(1e3)
    return model.bfloat16()


@pytest.mark.parametrize("path", ["fused", "plain"])
def test_an_overflow_in_our_float16_goes_on_in_float32(overflowing, tokenizer, tmp_path, simulate, path):
    simulate(capability=T4)
    folder, settings = saved(overflowing, tokenizer, tmp_path / "model"), QUICK | {"output": tmp_path / "run"}
    in_float32 = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with pytest.warns(UserWarning, match=OVERFLOW):
        result = evaluate(folder, path=path, **settings)
    assert (result.model.dtype, result.stats.path) == ("float16 then float32", path)
    assert_scores(result, own_logprobs(in_float32, tokenizer), 5e-4)

    with pytest.warns(UserWarning, match=OVERFLOW):
        again = evaluate(folder, path=path, **settings)
    assert again.stats.computed_tokens == 0 and again.questions == result.questions


def test_an_overflow_in_the_callers_float16_is_an_error(overflowing, tokenizer, tmp_path, simulate):
    simulate(capability=T4)
    with pytest.raises(ModelError, match="float16"):
        evaluate(saved(overflowing, tokenizer, tmp_path), dtype="float16", **QUICK)


def test_generation_goes_on_in_float32_too(overflowing, tokenizer, tmp_path, simulate):
    simulate(capability=T4)
    folder = saved(overflowing, tokenizer, tmp_path)
    settings = QUICK | {"protocol": "cot", "shots": 0, "limit": 1, "max_new_tokens": 4}
    with pytest.warns(UserWarning):  # a random model names no choice
        result, expected = evaluate(folder, **settings), evaluate(folder, dtype="float32", **settings)
    assert any(OVERFLOW in message for message in result.warnings) and result.questions == expected.questions


@pytest.mark.skipif(torch.cuda.is_available(), reason="simulates two cards")
def test_the_plan_counts_the_score_matrix_of_sdpa(tokenizer, tmp_path):
    heads, least = 64, {}
    folder = saved(make_model("llama", num_attention_heads=heads, hidden_size=64).half(), tokenizer, tmp_path)
    for card in (A100, T4):
        with simulated_gpu(capability=card):
            least[card] = least_budget(folder, None)
    assert least[T4] - least[A100] > heads * 512 * 512 * torch.float16.itemsize
