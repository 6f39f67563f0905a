"""Saved answers are reused for the model that gave them, and for no other."""

import json
import os
import random
import shutil

import pytest
import torch
import transformers

from mmlu_fast import evaluate, load_result
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.model import fingerprint
from mmlu_fast.errors import MMLUFastWarning, ResultError, recorded_warnings
from tests.evaluation.interrupted import contents, interrupt
from tests.server.mock import Mock
from tests.tiny import QUICK, edit_config, make_model, saved

pytestmark = pytest.mark.filterwarnings("ignore::mmlu_fast.MMLUFastWarning")
SMALL_PACKS = QUICK | {"pack_tokens": 64}
COT = QUICK | {"protocol": "cot", "max_new_tokens": 6, "shots": 0}
SERVED = QUICK | {"subjects": None}


def fingerprint_of(model):
    return fingerprint.model_fingerprint(ModelHandle(model, needs_tokenizer=False), [])


def assert_refused(match, *args, output, **settings):
    before = contents(output)
    with pytest.raises(ResultError, match=f"holds another run, which differs in {match}"):
        evaluate(*args, output=output, **settings)
    assert contents(output) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.down_proj.weight.neg_(),
        lambda mlp: mlp.down_proj.weight.mul_(2),
        lambda mlp: mlp.down_proj.weight.view(torch.int32)[-1, -1].add_(1),
        lambda mlp: mlp.down_proj.weight.copy_(mlp.down_proj.weight.flip(0)),
        lambda mlp: torch.utils.swap_tensors(mlp.gate_proj.weight, mlp.up_proj.weight),
    ],
    ids=["negated", "doubled", "last bit", "rows reversed", "two swapped"],
)
@torch.no_grad()
def test_any_change_of_a_loaded_models_weights_shows(change):
    model = make_model(
        "llama", hidden_size=256, intermediate_size=2048, num_hidden_layers=1
    )  # sums of bits cancel here
    before = fingerprint_of(model)
    change(model.model.layers[0].mlp)
    assert fingerprint_of(model) != before


def test_the_scales_of_a_bitsandbytes_layer_count(llama):
    bnb = pytest.importorskip("bitsandbytes")
    layer = llama.model.layers[0].mlp.down_proj = bnb.nn.Linear4bit(48, 32, bias=False, compress_statistics=False).to(
        "cpu"
    )
    before = fingerprint_of(llama)
    layer.weight.quant_state.absmax.mul_(2)
    assert fingerprint_of(llama) != before


def test_a_model_has_one_fingerprint_on_any_device(llama, gpu, monkeypatch):
    monkeypatch.setattr(fingerprint, "_STAGING_BYTES", 1000)
    on_the_cpu = fingerprint_of(llama)
    assert fingerprint_of(llama.to(gpu)) == on_the_cpu


def test_a_folder_is_known_by_all_its_bytes_and_not_by_its_times(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SEGMENT_BYTES", 2**14)
    monkeypatch.setattr(fingerprint, "_READ_BYTES", 2**12)
    original = fingerprint_of(llama_folder)
    weights = shutil.copytree(llama_folder, tmp_path / "copy") / "model.safetensors"
    os.utime(weights, (1, 1))
    assert fingerprint_of(weights.parent) == original

    content = weights.read_bytes()
    for place in (2**14 - 1, 2**14, 5 * 2**14 + 2**12, len(content) - 1):
        weights.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        os.utime(weights, (1, 1))
        assert fingerprint_of(weights.parent) != original


def test_another_version_of_transformers_keeps_the_fingerprints(llama, tokenizer, tmp_path, monkeypatch):
    folder = saved(llama, tokenizer, tmp_path)
    before = fingerprint_of(folder), fingerprint_of(llama)
    to_dict = transformers.LlamaConfig.to_dict
    monkeypatch.setattr(transformers.LlamaConfig, "to_dict", lambda config: to_dict(config) | {"new_default": 1})
    edit_config(folder, transformers_version="5.99.0")
    assert (fingerprint_of(folder), fingerprint_of(llama)) == before


def test_generated_answers_belong_to_their_end_tokens(llama, tokenizer, tmp_path):
    folder = saved(llama, tokenizer, tmp_path / "model")
    file = folder / "generation_config.json"
    stated = json.loads(file.read_text())
    letters, texts = tmp_path / "letters", tmp_path / "texts"
    evaluate(folder, output=letters, **QUICK)
    evaluate(folder, output=texts, **COT)

    file.write_text(json.dumps(stated | {"do_sample": True, "temperature": 0.5}))
    assert evaluate(folder, output=texts, **COT).stats.computed_tokens == 0
    file.write_text(json.dumps(stated | {"eos_token_id": [2, 699]}))
    assert_refused(r"generation_config .*\[2\].*\[2, 699\]", folder, output=texts, **COT)
    assert evaluate(folder, output=letters, **QUICK).stats.computed_tokens == 0


CHANGES = {
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "rope table": lambda model: model.model.rotary_emb.inv_freq.copy_(model.model.rotary_emb.inv_freq.flip(0)),
}


@pytest.mark.parametrize(
    ("change", "first_attempt", "settings"),
    [
        ("activation", evaluate, SMALL_PACKS),
        ("activation", interrupt, SMALL_PACKS | {"logprobs": False}),
        ("activation", evaluate, COT),
        ("rope table", evaluate, SMALL_PACKS | {"logprobs": False, "permute": True}),
        ("rope table", interrupt, COT | {"pack_tokens": 16}),
    ],
)
def test_a_loaded_model_that_behaves_otherwise_is_refused(llama, tokenizer, tmp_path, change, first_attempt, settings):
    first_attempt(llama, tokenizer, output=tmp_path, **settings)
    CHANGES[change](llama)
    assert_refused("behaviour", llama, tokenizer, output=tmp_path, **settings)


def test_a_hook_that_changes_nothing_loses_no_work(llama, tokenizer, tmp_path):
    calls = []
    evaluate(llama, tokenizer, output=tmp_path, **QUICK)
    llama.model.norm.register_forward_hook(lambda *_: calls.append(1))
    assert evaluate(llama, tokenizer, output=tmp_path, **QUICK).stats.computed_tokens == 0


def test_a_checkpoint_that_was_scored_under_a_patch_is_not_taken_for_the_plain_one(llama_folder, tmp_path):
    def double_the_norms(module, args, output):
        return 2 * output if "RMSNorm" in type(module).__name__ else output

    with torch.nn.modules.module.register_module_forward_hook(double_the_norms):
        evaluate(llama_folder, output=tmp_path, **QUICK)
    assert_refused("behaviour", llama_folder, output=tmp_path, **QUICK)


@pytest.mark.parametrize(
    "settings", [QUICK, QUICK | {"protocol": "continuation"}, COT], ids=["letters", "continuation", "cot"]
)
def test_rounding_in_bfloat16_is_no_reason_to_refuse(llama, tokenizer, tmp_path, settings):
    llama.bfloat16()
    first = evaluate(llama, tokenizer, output=tmp_path, path="plain", **settings)
    assert evaluate(llama, tokenizer, output=tmp_path, pack_tokens=64, **settings).questions == first.questions
    CHANGES["rope table"](llama)
    assert_refused("behaviour", llama, tokenizer, output=tmp_path, **settings)


def test_a_run_goes_on_on_another_device(llama, tokenizer, tmp_path, request):
    interrupt(llama.bfloat16(), tokenizer, output=tmp_path, **SMALL_PACKS)
    resumed = evaluate(llama.to(request.getfixturevalue("gpu")), tokenizer, output=tmp_path, **QUICK)
    assert resumed.stats.device != "cpu" and len(resumed.questions) == 8


@pytest.mark.parametrize("first_attempt", [evaluate, interrupt])
def test_a_loaded_reference_that_behaves_otherwise_is_refused(llama_folder, tokenizer, tmp_path, first_attempt):
    reference = make_model("llama", seed=1)
    settings = SMALL_PACKS | {"reference": reference}
    first_attempt(llama_folder, output=tmp_path, **settings)
    CHANGES["activation"](reference)
    assert_refused("(reference|behaviour)", llama_folder, output=tmp_path, **settings)
    reference.model.layers[0].mlp.act_fn = torch.nn.SiLU()
    assert evaluate(llama_folder, output=tmp_path, **settings).divergence.mean > 0.1


@pytest.fixture
def mock():
    server = Mock()
    yield server
    server.close()


def favours(letter):
    return lambda text, space: {space + own: -0.1 if own == letter else -4.0 for own in "ABCD"}


@pytest.mark.parametrize("first_attempt", [evaluate, interrupt])
def test_another_model_behind_a_server_is_refused(mock, tmp_path, first_attempt):
    mock.top = favours("A")
    first_attempt(mock.url, output=tmp_path, **SERVED)
    mock.top = favours("C")
    assert_refused(r"behaviour \(the model behind the server", mock.url, output=tmp_path, **SERVED)


def test_a_server_that_rounds_otherwise_keeps_its_answers_with_no_warning(mock, tmp_path):
    first, exact, noise = evaluate(mock.url, output=tmp_path, **SERVED), mock.top, random.Random(0)
    mock.top = lambda *prompt: {token: value + noise.gauss(0, 0.15) for token, value in exact(*prompt).items()}
    with recorded_warnings() as warnings:
        assert evaluate(mock.url, output=tmp_path, **SERVED).questions == first.questions
    assert warnings == list(first.warnings)


def test_a_servers_texts_are_compared_and_a_sampling_one_is_allowed_for(mock, tmp_path):
    settings, noise = SERVED | {"protocol": "cot", "chat": True}, random.Random(0)
    evaluate(mock.url, output=tmp_path / "greedy", **settings)
    mock.write = lambda text: {"content": "Let me think.\nAnswer: C"}
    assert_refused("behaviour", mock.url, output=tmp_path / "greedy", **settings)

    mock.write = lambda text: {"content": f"{noise.random()}\nAnswer: {noise.choice('ABCD')}"}
    first = evaluate(mock.url, output=tmp_path / "sampled", **settings)
    with pytest.warns(MMLUFastWarning, match="vary from one request to the next"):
        assert evaluate(mock.url, output=tmp_path / "sampled", **settings).questions == first.questions


def test_save_replaces_another_run_only_when_told_to(llama, tokenizer, tmp_path):
    finished, unfinished, foreign = tmp_path / "finished", tmp_path / "unfinished", tmp_path / "foreign"
    first = evaluate(llama, tokenizer, output=finished, name="long run", **QUICK)
    interrupt(llama, tokenizer, output=unfinished, **SMALL_PACKS)
    foreign.mkdir()
    (foreign / "result.json").write_text("{}")
    first.save(finished)  # its own run

    other = evaluate(make_model("llama", seed=1), tokenizer, **QUICK)
    for folder, held in (
        (finished, "another run, of long run"),
        (unfinished, "unfinished"),
        (foreign, "cannot be read"),
    ):
        before = contents(folder)
        with pytest.raises(ResultError, match=f"{held}.*overwrite=True"):
            other.save(folder)
        assert contents(folder) == before
        other.save(folder, overwrite=True)
        assert load_result(folder) == other and not (folder / "journal.jsonl").exists()
