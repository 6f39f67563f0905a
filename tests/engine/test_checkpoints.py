"""Checkpoints that would load as another model than the one that they hold."""

import json
import os
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save, save_file

from mmlu_fast import evaluate
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.model import handle
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import ModelError
from tests.engine.families import FAMILIES, rope
from tests.engine.test_streaming import BY_NAME, CPU, least_budget, streamed
from tests.tiny import assert_scores, edit_config, make_model, own_logprobs, saved

both = pytest.mark.parametrize("run", [lambda folder: evaluate(folder, **CPU), streamed], ids=["resident", "streamed"])


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.fixture
def midway(monkeypatch):
    """Has something happen once, after the run has started."""

    def arrange(action):
        own, actions = Sublayer.__call__, [action]

        def call(self, states, inputs):
            if actions and not inputs.attention.isolate:
                actions.pop()()
            return own(self, states, inputs)

        monkeypatch.setattr(Sublayer, "__call__", call)

    return arrange


@pytest.mark.parametrize("how", ["renamed over", "written in place", "removed"])
@pytest.mark.parametrize("streams", [True, False])
def test_a_checkpoint_that_changes_during_a_run(llama, tokenizer, tmp_path, midway, how, streams):
    path = saved(llama, tokenizer, tmp_path / "model") / "model.safetensors"
    other = saved(make_model("llama", seed=1), tokenizer, tmp_path / "next") / "model.safetensors"

    def write_in_place():
        with path.open("r+b") as file:
            file.write(other.read_bytes())

    midway(
        {"renamed over": lambda: os.replace(other, path), "written in place": write_in_place, "removed": path.unlink}[
            how
        ]
    )
    if streams or how == "written in place":
        with pytest.raises(ModelError, match=r"model\.safetensors was changed or removed"):
            streamed(path.parent) if streams else evaluate(path.parent, **CPU)
    else:  # what is loaded is still the old one
        assert_scores(evaluate(path.parent, **CPU), own_logprobs(llama, tokenizer))


FP8_LAYOUTS = {
    "AutoFP8": ("weight_scale", (), {"quant_method": "fp8", "activation_scheme": "static"}),
    "by row, no config": ("weight_scale", "rows", None),
    "blocks": ("weight_scale_inv", "blocks", {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    "ue8m0": ("scale", "blocks", {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}),
}


def in_fp8(model, tokenizer, folder, layout):
    """Rounds the model's projections to FP8, and saves them so."""
    suffix, shape, config = FP8_LAYOUTS[layout]
    tensors = load_file(saved(model, tokenizer, folder) / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            rows, columns = weight.shape
            exponents = torch.randint(-9, -5, {"rows": (rows, 1), "blocks": (rows // 16, columns // 16)}.get(shape, ()))
            spread = torch.kron(2.0**exponents, torch.ones(16, 16)) if shape == "blocks" else 2.0**exponents
            tensors[name] = (weight.data / spread).to(torch.float8_e4m3fn)
            weight.data = tensors[name].float() * spread
            scale = (exponents + 127).to(torch.uint8) if layout == "ue8m0" else 2.0**exponents
            tensors |= {name.replace("weight", suffix): scale, name.replace("weight", "input_scale"): torch.ones(())}
    content = save(tensors)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_bytes(content)
    if config:
        edit_config(folder, quantization_config=config)
    return folder


@both
@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_fp8_is_given_its_scales(tokenizer, tmp_path, run, layout):
    model = make_model("llama", tie_word_embeddings=True)
    assert_scores(run(in_fp8(model, tokenizer, tmp_path, layout)), own_logprobs(model, tokenizer))


@both
def test_fp8_with_no_scales_or_unexplained_ones_is_refused(llama, tokenizer, tmp_path, run):
    edit_config(in_fp8(llama, tokenizer, tmp_path, "ue8m0"), quantization_config=FP8_LAYOUTS["blocks"][2])
    with pytest.raises(ModelError, match="scale holds integers"):
        run(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if "scale" not in name})
    with pytest.raises(ModelError, match="is in FP8, but the checkpoint has no"):
        run(tmp_path)


@both
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_should_matter_and_goes_unused_is_an_error(llama, tokenizer, tmp_path, run, name):
    edit_tensors(saved(llama, tokenizer, tmp_path), lambda tensors: tensors | {name: torch.ones(32)})
    with pytest.raises(ModelError, match=f"has {name}, which the model .* would not use"):
        run(tmp_path)


def test_so_it_is_in_a_pickled_checkpoint_and_in_an_adapter(llama, llama_folder, tokenizer, tmp_path):
    (saved(llama, tokenizer, tmp_path / "old") / "model.safetensors").unlink()
    torch.save(llama.state_dict() | {"model.norm.bias": torch.ones(32)}, tmp_path / "old" / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"has model\.norm\.bias"):
        evaluate(tmp_path / "old", **CPU)
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama_folder), config).save_pretrained(
        tmp_path
    )
    config.target_modules, config.base_model_name_or_path = {"q_proj"}, str(llama_folder)
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"v_proj\.lora_A\.weight, which its config would not use"):
        evaluate(tmp_path, **CPU)


@both
def test_tensors_that_cannot_matter_are_passed_over(llama, tokenizer, tmp_path, run):
    spare = ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight"]
    edit_tensors(saved(llama, tokenizer, tmp_path), lambda tensors: tensors | {name: torch.ones(4) for name in spare})
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.bias": torch.zeros(48)})
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert_scores(run(tmp_path), own_logprobs(llama, tokenizer))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def lora_on(base, **settings):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()


def save_as(layout, model, folder):
    """Leaves whatever else is in the folder, and returns the name that stands for these weights."""
    if layout == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        return "pytorch_model.bin"
    model.save_pretrained(folder / "aside", max_shard_size="1GB" if layout == "single" else "60KB")
    for path in (folder / "aside").glob("model*"):
        path.rename(folder / path.name)
    if layout == "unlisted shards":
        (folder / "model.safetensors.index.json").unlink()
        return "model-00001-of-"
    return "model.safetensors" if layout == "single" else "model.safetensors.index.json"


@pytest.mark.parametrize("layout", ["shards", "unlisted shards", "pickle"])
def test_two_models_in_one_folder_are_refused_and_two_copies_of_one_are_not(llama, tokenizer, tmp_path, layout):
    saved(llama, tokenizer, tmp_path)
    expected = own_logprobs(llama, tokenizer)
    save_as(layout, llama.bfloat16(), tmp_path)
    assert_scores(evaluate(tmp_path, **CPU), expected)
    llama.model.layers[1].self_attn.v_proj.weight.data *= 1.1
    name = save_as(layout, llama, tmp_path)
    with pytest.raises(ModelError, match=rf"two different sets of weights, in model\.safetensors and in {name}"):
        evaluate(tmp_path, **CPU)


def test_files_that_hold_no_model_are_passed_over(llama, tokenizer, tmp_path):
    save_as("shards", make_model("llama", seed=1), saved(llama, tokenizer, tmp_path))
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    assert_scores(evaluate(tmp_path, **CPU), own_logprobs(llama, tokenizer))


@both
def test_the_weights_that_the_config_names_are_the_ones_read(llama, tokenizer, tmp_path, run):
    index = save_as("shards", llama, saved(make_model("llama", seed=1), tokenizer, tmp_path))
    edit_config(tmp_path, transformers_weights=index)
    assert_scores(run(tmp_path), own_logprobs(llama, tokenizer))


def test_a_whole_model_beside_an_adapter_is_refused(llama, llama_folder, tokenizer, tmp_path):
    model = lora_on(transformers.AutoModelForCausalLM.from_pretrained(llama_folder))
    llama.config.save_pretrained(saved(model, tokenizer, tmp_path))  # a config alone is no second model
    assert_scores(evaluate(tmp_path, **CPU), own_logprobs(model, tokenizer))
    llama.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"whole model, in model\.safetensors, and an adapter .*adapter_config\.json"):
        evaluate(tmp_path, **CPU)


@pytest.mark.parametrize("max_memory", [None, "1MiB"])
def test_shards_without_their_index(llama, tokenizer, tmp_path, max_memory):
    (saved(llama, tokenizer, tmp_path, max_shard_size="60KB") / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"but not the model\.safetensors\.index\.json that lists them"):
        evaluate(tmp_path, max_memory=max_memory, **CPU)


WRAPPED = {
    "DDP around compile": lambda name: f"module._orig_mod.{name}",
    "each layer compiled": lambda name: name.replace("layers.0.", "layers.0._orig_mod."),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_names_saved_from_under_a_wrapper(llama, tokenizer, tmp_path, wrapper):
    state = {WRAPPED[wrapper](name): tensor for name, tensor in llama.state_dict().items()}
    expected = own_logprobs(llama, tokenizer)
    save_file(state, saved(llama, tokenizer, tmp_path) / "model.safetensors")
    assert_scores(evaluate(tmp_path, **CPU), expected)
    assert_scores(streamed(tmp_path), expected)
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_scores(evaluate(tmp_path, **CPU), expected)


YARN = {"factor": 4.0, "original_max_position_embeddings": 512}


@both
def test_rope_scaling_added_by_hand_keeps_the_theta(tokenizer, tmp_path, run):
    saved(make_model("llama", **rope("default", rope_theta=1e6)), tokenizer, tmp_path)
    edit_config(tmp_path, rope_scaling={"type": "yarn", **YARN})
    assert_scores(run(tmp_path), own_logprobs(make_model("llama", **rope("yarn", rope_theta=1e6, **YARN)), tokenizer))


def test_so_it_does_in_a_multimodal_models_text_config(tokenizer, tmp_path):
    config = next(family for family in FAMILIES if family.name == "Qwen3-VL").model().config
    config.save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text["rope_parameters"]["rope_theta"] = 1234.0
    edit_config(tmp_path, text_config=text | {"rope_scaling": {"rope_type": "yarn", **YARN}})
    found = ModelHandle(tmp_path, tokenizer).config.text_config.rope_parameters
    assert found.items() >= (text["rope_parameters"] | {"rope_type": "yarn", **YARN}).items()


@pytest.mark.parametrize(
    ("older", "message"),
    [
        ({"rope_theta": 5e5}, "rope_theta as 10000.0 in rope_parameters and as 500000.0 in the top level"),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, "rope_type as 'yarn' in .* 'linear' in rope_scaling"),
    ],
)
def test_spellings_of_rope_that_disagree_are_refused(tokenizer, tmp_path, older, message):
    edit_config(saved(make_model("llama", **rope("yarn", rope_theta=1e4, **YARN)), tokenizer, tmp_path), **older)
    with pytest.raises(ModelError, match=message):
        ModelHandle(tmp_path)


@both
def test_a_soft_cap_on_attention_is_applied_by_name(tokenizer, tmp_path, run):
    model = make_model("gemma2", attn_logit_softcapping=0.5, query_pre_attn_scalar=8, attn_implementation="eager")
    assert_scores(run(saved(model, tokenizer, tmp_path)), own_logprobs(model, tokenizer))


@pytest.mark.parametrize("base", ["/cluster/models/heron", "runs/heron/final"])
def test_an_adapter_whose_base_has_moved(llama_folder, tokenizer, tmp_path, base):
    saved(lora_on(transformers.AutoModelForCausalLM.from_pretrained(llama_folder)), tokenizer, tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=base)
    with pytest.raises(ModelError, match=rf"{base}, which is base_model_name_or_path in .*adapter_config\.json"):
        evaluate(tmp_path, **CPU)


@both
def test_an_adapter_of_the_image_and_text_class(tokenizer, tmp_path, run):
    text = next(family for family in FAMILIES if family.name == "Qwen3.5").model().config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    auto = transformers.AutoModelForImageTextToText
    whole = make_model("qwen3_5", sizes={}, auto=auto.__name__, text_config=text, vision_config=vision)
    model = lora_on(auto.from_pretrained(saved(whole, tokenizer, tmp_path / "base")), target_modules=["down_proj"])
    assert_scores(run(saved(model, tokenizer, tmp_path / "adapter")), own_logprobs(model, tokenizer), 5e-4)


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"r": 1024, "target_modules": "all-linear"}]
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapters_weights_count_against_the_budget(tokenizer, tmp_path, settings):
    base = saved(make_model("llama", vocab_size=2**14, tie_word_embeddings=True), tokenizer, tmp_path / "base")
    model = lora_on(transformers.AutoModelForCausalLM.from_pretrained(base), **settings)
    folder = saved(model, tokenizer, tmp_path / "adapter")
    least = least_budget(folder)
    assert parse_size(least, "max_memory") > (folder / "adapter_model.safetensors").stat().st_size
    result = evaluate(folder, max_memory=least, **CPU)
    assert result.stats.streamed or parse_size(least, "max_memory") > sum(p.nbytes for p in model.parameters())
    assert_scores(result, own_logprobs(model, tokenizer))


def test_a_loaded_models_revision_is_found_for_its_tokenizer(tokenizer, tmp_path, monkeypatch):
    repository, asked = tmp_path / "models--us--tiny", []
    first, second, third = (repository / "snapshots" / (letter * 40) for letter in "abc")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(handle, "load_tokenizer", lambda source, revision, **_: asked.append(revision) or tokenizer)
    models = [make_model("llama", seed=seed, name_or_path="us/tiny") for seed in range(3)]
    with pytest.warns(UserWarning, match="not known which revision was loaded"):
        ModelHandle(models[0]).announce()
    saved(models[0], tokenizer, first)
    saved(models[1], tokenizer, second)
    assert [ModelHandle(model.bfloat16()).revision for model in models[:2]] == asked[1:] == [first.name, second.name]
    assert ModelHandle(models[0], revision="v1").revision == asked[-1] == "v1"

    # Two commits have its weights, so the tokenizer of either is right.
    shutil.copytree(first, third)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(third.name)
    assert ModelHandle(models[0]).revision is None and asked[-1] == third.name

    # None has the weights of a model that was trained since, which matters only if their tokenizers differ.
    assert ModelHandle(models[2]).revision is None
    (second / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match="have different tokenizers"):
        ModelHandle(models[2])


def test_a_real_models_revision_is_the_same_loaded_and_by_name(pretrained):
    name = pretrained("google/flan-t5-small")
    revision = ModelHandle(transformers.AutoModelForSeq2SeqLM.from_pretrained(name)).revision
    assert len(revision) == 40 and revision == ModelHandle(name).revision


@both
def test_a_missing_buffer_is_named(run, tokenizer, tmp_path):
    folder = saved(BY_NAME["DeepSeek-V3"].model(), tokenizer, tmp_path)
    edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if "correction_bias" not in name})
    with pytest.raises(ModelError, match=r"no tensor for \S+e_score_correction_bias"):
        run(folder)
