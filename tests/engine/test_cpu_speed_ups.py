"""What makes a CPU fast leaves the scores as they were."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mmlu_fast import evaluate, score
from mmlu_fast.engine import Engine
from mmlu_fast.engine.layers import cpu_matmuls, delta_net
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.kernels import linear
from mmlu_fast.kernels.backends import native
from tests.engine.test_streaming import BY_NAME
from tests.tiny import QUICK, assert_scores, logprobs_of, make_model, own_logprob, own_logprobs

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(please report|doctor)")


@pytest.mark.parametrize("library", ["native", "onednn"])
@pytest.mark.parametrize(
    "name", ["Llama, SmolLM2", "Phi-3", "Gemma 2", "Qwen3.5-MoE", "GPT-2", "DeepSeek-V3", "gpt-oss", "BLOOM", "Flan-T5"]
)
def test_every_path_takes_the_chosen_library(name, library, tokenizer, monkeypatch):
    model, calls, own = BY_NAME[name].model(), [], native.linear
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", library)
    monkeypatch.setattr(native, "linear", lambda **arguments: calls.append(1) or own(**arguments))
    result = evaluate(model, tokenizer, max_length=2048, **QUICK)
    assert result.stats.path == BY_NAME[name].path and bool(calls) == (library == "native")
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.filterwarnings("default:self-check")
@pytest.mark.parametrize("library", ["native", "onednn"])
def test_the_audit_does_not_share_a_fault_of_the_runs_library(library, llama, tokenizer, monkeypatch):
    """The fault needs more rows than the other checks have."""
    expected, run = own_logprobs(llama, tokenizer), linear._KERNEL.run

    def wrong_on_many_rows(backend, hidden_states, *arguments):
        is_wrong = backend == library and len(hidden_states) > 150
        return run(backend, hidden_states * 1.1 if is_wrong else hidden_states, *arguments)

    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", library)
    monkeypatch.setattr(linear, "_KERNEL", replace(linear._KERNEL, run=wrong_on_many_rows))
    monkeypatch.setattr("mmlu_fast.engine.verify._LONGEST_PROBE", 24)
    with pytest.warns(match="away from the model's own forward"):
        assert_scores(evaluate(llama, tokenizer, **QUICK), expected)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_audit_upcasts_where_bfloat16_is_slow(has_bias, monkeypatch):
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", "native")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(cpu_matmuls, "_MOST_TILE_ROWS", 16)
    # Small whole numbers, so that a sum in float32 is exact in any order.
    rows, weight, bias = (torch.randint(-9, 10, shape).bfloat16() for shape in [(2, 21, 70), (37, 70), (37,)])
    bias = bias if has_bias else None
    expected = F.linear(rows.double(), weight.double(), bias.double() if has_bias else None).bfloat16()

    model, dtypes = LanguageModel(make_model("llama").bfloat16()), set()

    class NoteDtypes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear:
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    with NoteDtypes(), cpu_matmuls.independent_matmuls(model):
        found = F.linear(rows, weight, bias)
    assert torch.equal(found, expected)
    assert dtypes == {torch.float32}


def test_a_hybrid_computes_no_more_tokens_than_a_llama(llama, tokenizer):
    results = [evaluate(model, tokenizer, pack_tokens=50, **QUICK) for model in (llama, BY_NAME["Qwen3.5"].model())]
    assert results[0].stats.computed_tokens == results[1].stats.computed_tokens


def test_a_hybrid_whose_prompts_fork_too_often_steps_down(tokenizer, monkeypatch):
    model = BY_NAME["Qwen3.5"].model()
    pairs = [("the" + " heart" * n + " of the", " body") for n in range(delta_net.MOST_FORKS + 5)]
    expected = [own_logprob(model, tokenizer, *pair)[0] for pair in pairs]
    assert [found.logprob for found in score(model, tokenizer, pairs)] == pytest.approx(expected, abs=1e-4)
    monkeypatch.setattr(delta_net, "MOST_FORKS", 1)
    result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path == "cached" and "fork more than 1 times" in result.stats.path_reason
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.parametrize(
    ("instructions", "settings", "said"),
    [("avx512_bf16", {}, 1), ("avx512_bf16", {"dtype": "float32"}, 0), ("avx2", {}, 0)],
)
def test_bfloat16_is_suggested_where_it_is_faster(llama_folder, monkeypatch, capsys, instructions, settings, said):
    monkeypatch.setattr(native, "instruction_set", lambda: instructions)
    monkeypatch.setattr(Engine, "parameters", 10**9)
    result = evaluate(llama_folder, device="cpu", **QUICK | settings | {"progress": True})
    assert result.model.dtype == "float32" and capsys.readouterr().err.count("--dtype bfloat16") == said


@pytest.mark.slow
def test_the_real_model_errs_no_more_in_bfloat16_than_its_own_forward(pretrained):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(name),
    )
    settings = QUICK | {"subjects": None, "shots": 1}
    ours, own = logprobs_of(evaluate(model, tokenizer, **settings)), own_logprobs(model, tokenizer, **settings)
    exact = logprobs_of(evaluate(model.float(), tokenizer, **settings))
    assert (ours - exact).abs().mean() <= (own - exact).abs().mean()
