"""Adapters and wrappers, each against the model's own forward."""

import pytest
import torch
import transformers

from mmlu_fast import evaluate
from mmlu_fast.errors import ModelError
from tests.engine.families import FAMILIES
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved

peft = pytest.importorskip("peft")


def lora(model, *targets, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("targets", [("q_proj", "down_proj"), ("lm_head",), ("embed_tokens",)])
def test_lora_is_scored_unmerged(llama, tokenizer, targets):
    base = own_logprobs(llama, tokenizer)
    model = lora(llama, *targets)
    expected = own_logprobs(model, tokenizer)
    result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path in ("fused", "tree") and (expected - base).abs().max() > 0.1
    assert_scores(result, expected)
    with model.disable_adapter():
        assert_scores(evaluate(model, tokenizer, **QUICK), base)


@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("llama", {}, "fused"),
        ("llama", {"use_rslora": True, "lora_dropout": 0.5}, "fused"),
        ("phi3", {}, "fused"),
        ("llama", {"use_dora": True}, "tree"),
    ],
)
def test_plain_lora_takes_the_fused_block(tokenizer, family, options, path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(make_model(family), config).eval()
    for change in (lambda: None, model.merge_adapter):
        change()
        result = evaluate(model, tokenizer, **QUICK)
        assert result.stats.path == path, result.stats.path_reason
        assert_scores(result, own_logprobs(model, tokenizer))


def test_adapter_folder(llama_folder, tokenizer, tmp_path):
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(llama_folder), "v_proj")
    model.save_pretrained(tmp_path)
    assert_scores(evaluate(tmp_path, device="cpu", **QUICK), own_logprobs(model, tokenizer))


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_adapters_that_add_tokens(llama, tokenizer, kind):
    model = peft.get_peft_model(llama, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path == "plain"
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
@pytest.mark.parametrize("kind", ["prompt tuning", "aLoRA"])
def test_so_do_such_adapters_by_folder(llama_folder, tokenizer, tmp_path, kind):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
    if kind == "aLoRA":
        model = lora(base, "v_proj", alora_invocation_tokens=tokenizer.encode("Answer:", add_special_tokens=False))
    else:
        model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    model.save_pretrained(tmp_path)
    result = evaluate(tmp_path, device="cpu", **QUICK)
    assert (result.stats.path, result.stats.path_reason) == ("plain", "its adapter works on the whole prompt")
    assert_scores(result, own_logprobs(model, tokenizer))


def test_compiled_and_distributed_wrappers(llama, tokenizer, tmp_path):
    expected = own_logprobs(llama, tokenizer)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        result = evaluate(torch.compile(torch.nn.parallel.DistributedDataParallel(llama)), tokenizer, **QUICK)
    finally:
        torch.distributed.destroy_process_group()
    assert result.stats.path == "fused"
    assert_scores(result, expected)
    llama.compile()
    assert_scores(evaluate(llama, tokenizer, **QUICK), expected)


@pytest.mark.parametrize("offloaded", [["model.layers.1"], ["model.embed_tokens", "model.layers.0", "lm_head"]])
def test_device_map(llama, llama_folder, tokenizer, tmp_path, offloaded):
    parts = [
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    ]
    places = {part: "disk" if part in offloaded else "cpu" for part in parts}
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_folder, device_map=places, offload_folder=tmp_path)
    result = evaluate(model, output=tmp_path / "run", **QUICK)
    assert result.stats.path == "tree"
    assert_scores(result, own_logprobs(llama, tokenizer))


def test_remote_code_runs_only_when_asked(llama, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = saved(llama, tokenizer, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = folder / "config.json"
    auto_map = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config.write_text(config.read_text().replace('"model_type": "llama"', f'"model_type": "own", {auto_map}'))
    with pytest.raises(ModelError, match="trust_remote_code"):
        evaluate(folder, **QUICK)
    assert_scores(evaluate(folder, trust_remote_code=True, device="cpu", **QUICK), own_logprobs(llama, tokenizer))


def test_models_that_do_not_predict_the_next_token_are_refused(tokenizer, tmp_path):
    masked = make_model("bert", auto="AutoModelForMaskedLM")
    for model in (masked, saved(masked, tokenizer, tmp_path), make_model("llama", auto="AutoModel")):
        with pytest.raises(ModelError, match="does not predict the next token"):
            evaluate(model, tokenizer, **QUICK)


def test_a_decoder_that_starts_from_a_language_code_is_refused(tokenizer):
    bart = next(family for family in FAMILIES if family.name == "BART")
    with pytest.raises(ModelError, match="language code"):
        evaluate(make_model("mbart", **bart.settings), tokenizer, **QUICK)
