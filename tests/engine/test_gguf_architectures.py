"""Each architecture in GGUF, against the model that the file was written from and against llama.cpp."""

import functools
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.memory.loading import load_whole
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.engine.gguf_models import MODELS, model_of
from tests.engine.test_streaming import CPU
from tests.tiny import assert_scores, own_logprobs, saved

gguf = pytest.importorskip("gguf")

from tests.gguf_files import round_as_stored, write_gguf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report", "ignore:these weights are")
FEW = {"subjects": ["anatomy"], "limit": 2, "shots": 1}
TEXT = PROTOCOLS["lm-eval"].prompt(load_questions("sample").questions[0], [])
# Each of these shares nearly all its code with another, so only the slow tests run it through the engine.
VARIANTS = {"qwen2", "qwen3.5", "gemma3", "gemma4_moe", "glm4_moe", "deepseek_v2", "llama4_maverick"}


@pytest.fixture(scope="module")
def written(tokenizer, tmp_path_factory):
    @functools.cache
    def write(name):
        model = model_of(name)
        path = write_gguf(model, tokenizer, tmp_path_factory.mktemp("gguf") / "model.gguf")
        return SimpleNamespace(model=model, path=path)

    return write


@torch.no_grad()
def logprobs(model, tokenizer):
    """Of the whole vocabulary, after each token of TEXT."""
    return model(torch.tensor([tokenizer.encode(TEXT)])).logits[0].log_softmax(-1)


def loaded(path):
    return load_whole(ModelHandle(path).checkpoint, torch.device("cpu"), torch.float32, asked=True, quiet=True).eval()


def assert_holds(path, model, tokenizer):
    torch.testing.assert_close(logprobs(loaded(path), tokenizer), logprobs(model, tokenizer), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in VARIANTS else ()) for name in MODELS]
)
def test_resident_and_streamed(name, written, tokenizer, request):
    file = written(name)
    expected = own_logprobs(file.model, tokenizer, **FEW)
    resident = evaluate(file.path, **CPU | FEW)
    assert_scores(resident, expected, 5e-4)
    request.getfixturevalue("never_resident")
    streamed = evaluate(file.path, max_memory="64MiB", **CPU | FEW)
    assert (resident.stats.streamed, streamed.stats.streamed, streamed.model.quantisation) == (False, True, "gguf F32")
    assert_scores(streamed, expected, 5e-4)
    assert resident.stats.path in ("fused", "tree") and streamed.stats.path == resident.stats.path


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_same_tokens_and_scores(name, written, tokenizer, tmp_path):
    if not shutil.which("llama-results"):
        pytest.skip("needs llama.cpp's llama-results")
    path, output = written(name).path, tmp_path / "results.gguf"
    in_float32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = ["llama-results", "--model", path, "--prompt", TEXT, "--output", output, *in_float32]
    subprocess.run([*command, "--threads", "1", "--ctx-size", "512", "--fit", "off"], capture_output=True, check=True)
    tokens, logits = (torch.tensor(tensor.data) for tensor in gguf.GGUFReader(output).tensors)
    assert ModelHandle(path).tokenizer.encode(TEXT) == tokens.tolist()
    tolerance = 0.03 if name.startswith("gemma") else 5e-4  # llama.cpp looks GELU up in a float16 table
    expected = logits.reshape(len(tokens), -1).log_softmax(-1)
    torch.testing.assert_close(logprobs(loaded(path), tokenizer), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_files_that_llama_cpps_converter_wrote(tokenizer, tmp_path):
    if not (source := os.environ.get("MMLU_FAST_LLAMA_CPP")):
        pytest.skip("needs llama.cpp's converter: set MMLU_FAST_LLAMA_CPP to its source")
    models = {name: model_of(name) for name in MODELS}
    folders = [saved(model, tokenizer, tmp_path / name) for name, model in models.items()]
    subprocess.run([sys.executable, "-m", "tests.engine.run_gguf_converter", source, *folders], check=True)
    for name, model in models.items():
        assert_holds(tmp_path / f"{name}.gguf", model, tokenizer)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt-oss", "MXFP4"),
        *(
            pytest.param(name, "Q4_0", marks=pytest.mark.slow)
            for name in ("qwen3.5_moe", "deepseek_v3", "llama4_scout")
        ),
    ],
)
def test_quantised_weights_that_are_rearranged_stream_to_a_gpu(name, kind, tokenizer, tmp_path, gpu, never_resident):
    model = model_of(name)
    plain = write_gguf(model, tokenizer, tmp_path / "plain.gguf", edit=functools.partial(round_as_stored, kind=kind))
    path = write_gguf(model, tokenizer, tmp_path / "model.gguf", kind)
    result = evaluate(path, **CPU | FEW | {"device": "cuda", "dtype": "float32", "max_memory": "300MiB"})
    assert result.stats.streamed and result.model.quantisation == f"gguf {kind}"
    assert_scores(result, own_logprobs(loaded(plain), tokenizer, **FEW), 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5_moe", "gemma4_small", "deepseek_v3"])
def test_plan_is_that_of_the_same_model_in_safetensors(name, written, tokenizer, tmp_path, capsys):
    plans = []
    for model in written(name).path, saved(written(name).model, tokenizer, tmp_path):
        capsys.readouterr()
        assert main(["plan", str(model), "--json", "--data=sample", "--limit=1", "--shots=1", "--device=cpu"]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0]["format"] == "gguf F32"
    for figure in ("parameters", "expected_path", "weights", "computed_tokens", "flop"):
        assert plans[0][figure] == plans[1][figure], figure


def stacking(fused, *parts, layer, dim=0):
    def edit(tensors):
        stacked = torch.cat([tensors.pop(f"blk.{layer}.{part}.weight") for part in parts], dim)
        tensors[f"blk.{layer}.{fused}.weight"] = stacked

    return edit


def with_whole_kv_b(tensors):
    for layer in range(2):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = torch.cat([keys.mT, values], dim=1).flatten(0, 1)


def with_prediction_layer(tensors):
    tensors |= {name.replace("blk.1.", "blk.2."): -values for name, values in tensors.items() if "blk.1." in name}
    tensors["blk.2.nextn.eh_proj.weight"] = torch.ones(128, 256)


def with_unused_kv(tensors):
    """Gemma 4's small checkpoints have these in the layers that take another's keys and values."""
    for part in ("attn_k", "attn_v", "attn_k_norm"):
        tensors[f"blk.2.{part}.weight"] = -tensors[f"blk.0.{part}.weight"]


BEFORE_THE_LATENT = {
    "deepseek2.attention.head_count_kv": 4,
    "deepseek2.attention.key_length": 48,
    "deepseek2.attention.value_length": 24,
    "deepseek2.attention.key_length_mla": None,
    "deepseek2.attention.value_length_mla": None,
    "deepseek2.expert_gating_func": None,
}
LAYOUTS = {
    "qkv": ("qwen3.5", stacking("attn_qkv", "attn_q", "attn_k", "attn_v", layer=1), {}),
    "qkv_gate": ("qwen3.5", stacking("attn_qkv_gate", "attn_qkv", "attn_gate", layer=0), {}),
    "beta_alpha": ("qwen3.5", stacking("ssm_beta_alpha", "ssm_beta", "ssm_alpha", layer=0), {}),
    "gate_up": ("deepseek_v3", stacking("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", layer=1, dim=1), {}),
    "kv_b": ("deepseek_v2", with_whole_kv_b, BEFORE_THE_LATENT),
    "prediction": ("glm4_moe", with_prediction_layer, {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}),
    "unused_kv": ("gemma4_small", with_unused_kv, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_older_and_newer_converters(layout, written, tokenizer, tmp_path):
    name, edit, metadata = LAYOUTS[layout]
    model = written(name).model
    assert_holds(write_gguf(model, tokenizer, tmp_path / "model.gguf", edit=edit, **metadata), model, tokenizer)


def test_fused_tensors_that_stay_in_their_stored_size(written, tokenizer, tmp_path, only_in_stored_size):
    def fuse(tensors):
        for layout in ("qkv", "qkv_gate", "beta_alpha"):
            LAYOUTS[layout][1](tensors)

    path = write_gguf(written("qwen3.5_moe").model, tokenizer, tmp_path / "model.gguf", "Q8_0", edit=fuse)
    result = evaluate(path, **CPU | FEW)
    assert not result.stats.streamed
    assert_scores(result, own_logprobs(loaded(path), tokenizer, **FEW), 5e-4)


@pytest.mark.parametrize(
    ("name", "changes", "metadata"),
    [
        ("deepseek_v2", {"q_lora_rank": None, "n_shared_experts": 2}, {}),  # DeepSeek-V2-Lite
        ("deepseek_v2", {"n_group": 4, "topk_group": 1, "topk_method": "group_limited_greedy"}, {}),
        ("qwen3.5", {"linear_num_value_heads": 2}, {}),
        (
            "gemma3",
            {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
            {"gemma3.attention.sliding_window": None},
        ),
    ],
)
def test_other_settings(name, changes, metadata, tokenizer, tmp_path):
    model = model_of(name, **changes)
    assert_holds(write_gguf(model, tokenizer, tmp_path / "model.gguf", **metadata), model, tokenizer)
