"""Large quantised checkpoints with the names, shapes and configs that their makers publish, at a tiny size."""

import copy
import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from mmlu_fast import evaluate
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.tokenizer import load_tokenizer
from mmlu_fast.errors import ModelError
from tests.engine.families import EXPERTS, LATENT
from tests.engine.test_formats import assert_same_when_it_stays_quantised, words_of
from tests.engine.test_plan import plan  # noqa: F401
from tests.engine.test_streaming import BY_NAME, CPU
from tests.tiny import assert_scores, edit_config, make_model, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report", "ignore:these weights are")
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
ONE_QUESTION = {"subjects": ["anatomy"], "limit": 1}
ONE_LAYER = {"num_hidden_layers": 1}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def family(name, **changes):
    found = BY_NAME[name]
    return make_model(found.model_type, **found.settings | changes)


def published(model, tokenizer, folder, quantise, *, names=r"_proj\w*\.weight$", **config):
    """Saves the model as `quantise(key, weight)` stores each matrix, and returns it with the values that result."""
    plain = {key: x.clone() for key, x in load_file(saved(model, tokenizer, folder) / "model.safetensors").items()}
    stored = dict(plain)
    for key in [key for key, x in plain.items() if re.search(names, key) and x.ndim > 1]:
        parts, plain[key] = quantise(key, stored.pop(key))
        stored |= parts
    values = {key: x.contiguous() for key, x in plain.items()}
    save_file(values, saved(model, tokenizer, folder / "dequantised") / "model.safetensors")
    save_file({key: x.contiguous() for key, x in stored.items()}, folder / "model.safetensors")
    edit_config(folder, **config)
    return type(model).from_pretrained(folder / "dequantised")


def fp8(weight):
    """With a scale for each matrix."""
    scale = weight.abs().amax((-2, -1), keepdim=True) / 448
    codes = (weight / scale).to(E4M3)
    return codes, scale, codes.float() * scale


def deepseek_v4(tokenizer, folder):
    """As its inference/convert.py reads it: experts in int8 pairs, and every scale an exponent named `scale`."""
    in_fp4 = []

    def quantise(key, weight):
        rows, columns = weight.shape
        if ".experts." in key:
            in_fp4.append(key)
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            scales = (2.0 ** torch.randint(-5, -3, (rows, columns // 32))).to(E8M0)
        else:
            codes, scales = (weight * 64).to(E4M3), torch.full((1, 1), 1 / 64).to(E8M0)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {key: codes, key.removesuffix("weight") + "scale": scales}, values

    model, names = family("DeepSeek-V4", moe_intermediate_size=64), r"\.(w[123]|wq_[ab]|wkv|wo_[ab])\.weight$"
    config = {"expert_dtype": "fp4", "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}}
    model = published(model, tokenizer, folder, quantise, names=names, **config)
    assert "layers.1.ffn.experts.0.w1.weight" in {key.removeprefix("model.") for key in in_fp4}
    return model


def mistral_small_4(tokenizer, folder):
    """As Mistral's convert_mistral4_weight_to_hf.py writes it: stacked experts, and static scales for activations."""

    def quantise(key, weight):
        codes, scale, values = fp8(weight)
        if weight.ndim == 3:
            return {key: codes, f"{key}_scale_inv": scale, f"{key}_activation_scale": torch.rand(len(weight))}, values
        activation = {key.removesuffix("weight") + "activation_scale": torch.rand(())}
        return {key: codes, f"{key}_scale_inv": scale.squeeze()} | activation, values

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = family("Mistral Small 4")
    model.save_pretrained = lambda path: type(model).save_pretrained(model, path, save_original_format=False)
    return published(model, tokenizer, folder, quantise, names=r"_proj\w*(\.weight)?$", quantization_config=config)


def llama_4(tokenizer, folder):
    """llm-compressor makes each expert an MLP of its own, whose matrices compressed-tensors then writes."""
    ct = pytest.importorskip("compressed_tensors")
    scheme = ct.quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    compressor = ct.BaseCompressor.get_value_from_registry("float-quantized")

    def quantise(key, stack):
        stem, _, leaf = key.rpartition(".")
        roles, stored, values = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf], {}, []
        for expert, matrices in enumerate(stack):
            for role, matrix in zip(roles, matrices.T.chunk(len(roles)), strict=True):
                state = {"weight": matrix, "weight_scale": matrix.abs().amax(1, keepdim=True) / 448}
                parts = compressor.compress(state, scheme)
                stored |= {f"{stem}.{expert}.{role}.{name}": part for name, part in parts.items()}
                values.append(compressor.decompress(parts, scheme)["weight"])
        return stored, torch.cat(values).unflatten(0, (len(stack), -1)).mT

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    model = BY_NAME["Llama 4"].model()
    return published(model, tokenizer, folder, quantise, names=r"\.experts\.\w+_proj$", quantization_config=config)


KIMI_K2 = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}}


def kimi_k2(tokenizer, folder):
    def quantise(key, weight):
        codes, scale, values = fp8(weight)
        return {key: codes, f"{key}_scale_inv": scale}, values

    return published(family("DeepSeek-V3"), tokenizer, folder, quantise, quantization_config=BLOCK_FP8, **KIMI_K2)


def kimi_k2_thinking(tokenizer, folder):
    """Its routed experts alone are quantised, to four bits in groups of 32."""

    def quantise(key, weight):
        groups = weight.unflatten(1, (-1, 32))
        scales = groups.abs().amax(2, keepdim=True) / 7
        codes = (groups / scales).round()
        parts = {"packed": words_of(codes.flatten(1).long() + 8, 4), "scale": scales[..., 0]}
        parts["shape"] = torch.tensor(weight.shape, dtype=torch.int32)
        return {f"{key}_{name}": part for name, part in parts.items()}, (codes * scales).flatten(1)

    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32}}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    model = make_model("deepseek_v3", **LATENT | {"moe_intermediate_size": 32})
    return published(model, tokenizer, folder, quantise, names=r"\.experts\.", quantization_config=config, **KIMI_K2)


def modelopt(algorithm):
    """Written from the format's description. Its earlier releases state the format only in hf_quant_config.json."""

    def quantise(key, weight):
        stem = key.removesuffix("weight")
        unused = {f"{stem}input_scale": torch.rand(())} | (
            {f"{stem}k_scale": torch.rand(())} if "k_proj" in key else {}
        )
        if algorithm == "FP8":
            codes, scale, values = fp8(weight)
            return {key: codes, f"{key}_scale": scale.squeeze()} | unused, values
        codes, factor = torch.randint(16, weight.shape), torch.tensor(0.003)
        scales = (torch.rand(len(weight), weight.shape[1] // 16) * 20 + 10).to(E4M3)
        parts = {key: (codes[:, ::2] | codes[:, 1::2] << 4).byte(), f"{key}_scale": scales, f"{key}_scale_2": factor}
        return parts | unused, E2M1[codes] * (scales.float() * factor).repeat_interleave(16, 1)

    def write(tokenizer, folder):
        model = published(make_model("qwen3_moe", **EXPERTS), tokenizer, folder, quantise)
        settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return model

    return write


CHECKPOINTS = {  # the function that writes it, and the name of its format
    "DeepSeek-V4": (deepseek_v4, "fp8+fp4"),
    "Mistral Small 4": (mistral_small_4, "fp8"),
    "Llama 4": (llama_4, "compressed-tensors float8"),
    "Kimi K2": (kimi_k2, "fp8"),
    "Kimi K2 Thinking": (kimi_k2_thinking, "compressed-tensors int4"),
    "ModelOpt FP8": (modelopt("FP8"), "modelopt fp8"),
    "ModelOpt NVFP4": (modelopt("NVFP4"), "modelopt nvfp4"),
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def checkpoint(request, tokenizer, tmp_path_factory):
    write, format_name = CHECKPOINTS[request.param]
    folder = tmp_path_factory.mktemp("published")
    return folder, write(tokenizer, folder), format_name


def test_the_weights_are_the_makers(checkpoint):
    folder, model, format_name = checkpoint
    assert ModelHandle(folder).checkpoint.format.name == format_name
    torch.testing.assert_close(assert_same_when_it_stays_quantised(folder), model.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_it_streams_as_planned(checkpoint, tokenizer, plan, never_resident):  # noqa: F811
    folder, model, format_name = checkpoint
    result = evaluate(folder, max_memory="64MiB", **CPU | ONE_QUESTION)
    assert_scores(result, own_logprobs(model, tokenizer, **ONE_QUESTION), 5e-4)
    found = plan(folder, "--device=cpu", "--max-memory=64MiB")
    assert (found["format"], found["expected_path"]) == (format_name, result.stats.path)
    assert result.stats.streamed and found["weights"].startswith("streamed")


@pytest.mark.parametrize(
    ("config", "built"),
    [
        (KIMI_K2 | ONE_LAYER, "DeepseekV3ForCausalLM"),
        (KIMI_K2 | {"model_type": "kimi_k25", "text_config": KIMI_K2 | ONE_LAYER}, "Kimi_K25ForConditionalGeneration"),
    ],
)
def test_kimis_remote_model_is_left_alone_when_its_tokenizer_is_trusted(config, built, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert type(Checkpoint(str(tmp_path), None, trust_remote_code=True).skeleton(torch.bfloat16)).__name__ == built


def test_kimis_tokenizer_is_its_remote_code(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    tokenizer.save_pretrained(tmp_path)
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(KIMI_K2 | {"rope_theta": 5e4, "rope_scaling": yarn}))
    (tmp_path / "kimi.py").write_text("import transformers\nclass Kimi(transformers.PreTrainedTokenizerFast): pass\n")
    settings = tmp_path / "tokenizer_config.json"
    remote = {"tokenizer_class": "Kimi", "auto_map": {"AutoTokenizer": ["kimi.Kimi", None]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | remote))
    load = partial(load_tokenizer, str(tmp_path), revision=None, auto_tokenizer=False)
    with pytest.raises(ModelError, match="trust_remote_code"):
        load(trust_remote_code=False)
    assert type(load(trust_remote_code=True)).__name__ == "Kimi"


def test_a_modelopt_format_that_scales_its_inputs_is_refused(llama, tokenizer, tmp_path):
    config = {"quantization": {"quant_algo": "NVFP4_AWQ"}}
    (saved(llama, tokenizer, tmp_path) / "hf_quant_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="modelopt nvfp4_awq"):
        evaluate(tmp_path, **CPU)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Llama 4"])
@pytest.mark.parametrize(("recipe", "most_error"), [("FP8_DEFAULT_CFG", 0.04), ("NVFP4_DEFAULT_CFG", 0.12)])
def test_what_modelopt_itself_exports(name, recipe, most_error, tokenizer, tmp_path):
    """Each weight is within the format's rounding of the original, and a matrix is what ModelOpt dequantises."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = BY_NAME[name].model()
    model.config.architectures, original = [type(model).__name__], copy.deepcopy(model.state_dict())
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.arange(200)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    tokenizer.save_pretrained(tmp_path)
    found, stored = assert_same_when_it_stays_quantised(tmp_path), load_file(tmp_path / "model.safetensors")
    for key, weight in original.items():
        assert (found[key] - weight).norm() <= most_error * weight.norm(), key
    assert not any(torch.equal(found[key], original[key]) for key in original if "experts" in key)

    key = "model.layers.0.self_attn.o_proj.weight"
    codes, scale = stored[key], stored[f"{key}_scale"]
    if codes.dtype == E4M3:
        expected = codes.float() * scale
    else:
        scales = {"scale": scale, "double_scale": stored[f"{key}_scale_2"], "block_sizes": {-1: 16}}
        expected = NVFP4QTensor(original[key].shape, torch.float32, codes).dequantize(**scales)
    torch.testing.assert_close(found[key], expected, rtol=1e-6, atol=0)
