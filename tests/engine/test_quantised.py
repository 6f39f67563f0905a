"""Quantised models, each against its own forward."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import require_agreement
from tests.engine.families import LOCAL_EXPERTS
from tests.tiny import QUICK, VOCABULARY, assert_scores, edit_config, logprobs_of, make_model, own_logprobs, saved

# With bfloat16 instructions, bitsandbytes takes outputs only in 32s.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": -(-VOCABULARY // 32) * 32}


def test_torchao_with_a_quantised_head(tokenizer):
    ao = pytest.importorskip("torchao.quantization")
    model = make_model("llama", **WIDE)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    assert type(model.lm_head.weight) is not torch.nn.Parameter
    result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path == "tree"
    assert_scores(result, own_logprobs(model, tokenizer))


def bitsandbytes_folder(tokenizer, folder, **options):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(llm_int8_skip_modules=[], **options)
    saved(make_model("llama", **WIDE), tokenizer, folder / "wide")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "wide", quantization_config=config, device_map="cpu"
    )
    return model, saved(model, tokenizer, folder / "narrow")


def test_bitsandbytes_four_bit(tokenizer, tmp_path, monkeypatch):
    """In float32 on any CPU. With bfloat16 instructions it would compute in bfloat16, which is tested below."""
    monkeypatch.setattr(pytest.importorskip("bitsandbytes.nn.modules"), "has_avx512bf16", lambda: False)
    model, folder = bitsandbytes_folder(tokenizer, tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert type(model.lm_head).__name__ == "Linear4bit"
    expected = own_logprobs(model, tokenizer)
    for given in (model, folder):
        result = evaluate(given, tokenizer, device="cpu", **QUICK)
        assert result.stats.path == ("tree" if given is model else "fused")
        assert result.model.quantisation == "bitsandbytes nf4"
        assert_scores(result, expected)


@pytest.mark.filterwarnings("ignore:.*whole batch")
@pytest.mark.parametrize("how", [{"load_in_4bit": True}, {"load_in_8bit": True}], ids=["by us", "by its library"])
def test_a_quantised_folder_runs_in_the_dtype_that_it_records(tokenizer, tmp_path, how):
    model, folder = bitsandbytes_folder(tokenizer, tmp_path, **how)
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.add(output.dtype) if type(module).__name__ == "LlamaMLP" else None
    ):
        result = evaluate(folder, device="cpu", dtype="bfloat16", **QUICK)
    assert result.model.dtype == "bfloat16" and seen == {torch.bfloat16}
    require_agreement("float32", logprobs_of(result), own_logprobs(model, tokenizer), torch.bfloat16)


class Rounding(torch.nn.Linear):
    """Computes in bfloat16 whatever it is given, as bitsandbytes does on a CPU with those instructions."""

    def forward(self, states):
        return torch.nn.functional.linear(states.bfloat16(), self.weight.bfloat16()).to(states.dtype)


@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
def test_a_layer_is_judged_at_the_precision_that_it_computes_in(tokenizer):
    model = make_model("llama", **WIDE)
    for module in model.model.layers.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Rounding
    result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path == "tree", result.stats.path_reason
    require_agreement("its own forward", logprobs_of(result), own_logprobs(model, tokenizer), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
def test_the_real_model_in_nf4_shares_its_prefixes(pretrained):
    pytest.importorskip("bitsandbytes")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        dtype=torch.float32,
        device_map="cpu",
    )
    stats = evaluate(model, **QUICK | {"subjects": ["anatomy"]}).stats
    assert stats.path == "tree" and stats.computed_tokens < stats.prompt_tokens / 1.5, stats.path_reason


def test_int8_warns_that_scores_depend_on_the_batch(tokenizer, tmp_path):
    model, _ = bitsandbytes_folder(tokenizer, tmp_path, load_in_8bit=True)
    with pytest.warns(UserWarning, match="LLM.int8.*whole batch"):
        result = evaluate(model, tokenizer, **QUICK)
    expected = own_logprobs(model, tokenizer)
    quantisation_error = (expected - own_logprobs(make_model("llama", **WIDE), tokenizer)).abs().mean()
    assert (logprobs_of(result) - expected).abs().mean() < quantisation_error


def assert_loads_as_transformers_does(folder, tokenizer, tensors, quantisation):
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=quantisation)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    if any(parameter.dtype == torch.bfloat16 for parameter in model.parameters()):
        pytest.skip(f"transformers {transformers.__version__} widens these weights only to bfloat16")
    results = [evaluate(given, tokenizer, device="cpu", **QUICK) for given in (folder, model)]
    for result in results:
        assert result.stats.path in ("fused", "tree"), result.stats.path_reason
        assert_scores(result, own_logprobs(model, tokenizer))


def test_compressed_tensors_four_bit(tokenizer, tmp_path):
    pytest.importorskip("compressed_tensors")
    tensors = load_file(saved(make_model("llama", **WIDE), tokenizer, tmp_path) / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors.pop(key).shape
        tensors[f"{key}_packed"] = torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)
        tensors[f"{key}_scale"] = torch.rand(rows, columns // 32) / 20
        tensors[f"{key}_shape"] = torch.tensor([rows, columns])
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    quantisation = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    assert_loads_as_transformers_does(tmp_path, tokenizer, tensors, quantisation)


def test_mxfp4_widened_by_transformers(tokenizer, tmp_path):
    model = make_model("gpt_oss", **WIDE, **LOCAL_EXPERTS)
    tensors = load_file(saved(model, tokenizer, tmp_path) / "model.safetensors")
    for key in [key for key in tensors if "experts" in key and key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    assert_loads_as_transformers_does(tmp_path, tokenizer, tensors, {"quant_method": "mxfp4", "dequantize": True})


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq(tokenizer, tmp_path, method):
    pytest.importorskip("gptqmodel")
    pytest.importorskip("optimum")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    tensors = load_file(saved(make_model("llama", **sizes).half(), tokenizer, tmp_path) / "model.safetensors")
    for name in [key.removesuffix("weight") for key in tensors if key.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(f"{name}weight").shape
        packed = (inputs // 8, outputs) if method == "gptq" else (inputs, outputs // 8)
        tensors[f"{name}qweight"] = torch.randint(-(2**31), 2**31, packed, dtype=torch.int32)
        tensors[f"{name}qzeros"] = torch.full((inputs // 64, outputs // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{name}scales"] = (torch.rand(inputs // 64, outputs) / 30).half()
        if method == "gptq":
            tensors[f"{name}g_idx"] = torch.arange(inputs, dtype=torch.int32) // 64
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": method, "bits": 4, "group_size": 64})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16, device_map="cpu")
    expected = own_logprobs(model, tokenizer)
    for given in (tmp_path, model):
        result = evaluate(given, tokenizer, device="cpu", dtype="float16", **QUICK)
        assert result.stats.path == ("tree" if given is model else "fused"), result.stats.path_reason
        require_agreement("its own forward", logprobs_of(result), expected, torch.float16)
