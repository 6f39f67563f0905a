"""Checkpoints that would load as another model than the one that they hold."""

import os
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save, save_file

from mmlu_fast import evaluate
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.layers.fused import FusedLayer
from mmlu_fast.engine.model import handle
from mmlu_fast.errors import ModelError
from tests.engine.test_streaming import CPU, streamed
from tests.tiny import assert_scores, edit_config, make_model, own_logprobs, saved

both = pytest.mark.parametrize("run", [lambda folder: evaluate(folder, **CPU), streamed], ids=["resident", "streamed"])


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.fixture
def midway(monkeypatch):
    """Has something happen once, after the run has started."""

    def arrange(action):
        own, actions = FusedLayer.__call__, [action]

        def call(self, states, call, attention, **how):
            if actions and not attention.isolate:
                actions.pop()()
            return own(self, states, call, attention, **how)

        monkeypatch.setattr(FusedLayer, "__call__", call)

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


def test_a_loaded_models_revision_is_found_for_its_tokenizer(tokenizer, tmp_path, monkeypatch):
    snapshots, asked = tmp_path / "models--us--tiny" / "snapshots", []
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(handle, "_load_tokenizer", lambda source, revision, _: asked.append(revision) or tokenizer)
    models = {commit * 40: make_model("llama", seed=seed, name_or_path="us/tiny") for seed, commit in enumerate("ab")}
    for commit, model in models.items():
        model.save_pretrained(snapshots / commit)
    assert [ModelHandle(model.bfloat16()).revision for model in models.values()] == asked == list(models)
    shutil.copytree(snapshots / ("a" * 40), snapshots / ("c" * 40))
    with pytest.warns(UserWarning, match="not known which revision of us/tiny was loaded"):
        result = evaluate(models["a" * 40], **CPU)
    assert result.model.revision is None and "which revision" in result.warnings[0]
    assert ModelHandle(models["a" * 40], revision="v1").revision == asked[-1] == "v1"


def test_a_real_models_revision_is_the_same_loaded_and_by_name(pretrained):
    name = pretrained("google/flan-t5-small")
    revision = ModelHandle(transformers.AutoModelForSeq2SeqLM.from_pretrained(name)).revision
    assert len(revision) == 40 and revision == ModelHandle(name).revision
