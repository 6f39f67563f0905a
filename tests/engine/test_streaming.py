import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmlu_fast import evaluate, score
from mmlu_fast.engine.layers.fused import FusedLayer
from mmlu_fast.engine.memory.activations import HostOffload
from mmlu_fast.engine.memory.streaming import StreamedWeights
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import BudgetError, ModelError, UsageError
from tests.engine.families import FAMILIES
from tests.engine.test_conformance import Fresh
from tests.tiny import QUICK, assert_scores, edit_config, logprobs_of, make_model, own_logprob, own_logprobs, saved

BY_NAME = {family.name: family for family in FAMILIES}
CPU = QUICK | {"device": "cpu"}


def least_budget(model, tokenizer=None, **settings):
    with pytest.raises(BudgetError, match="the least that works is") as refusal:
        evaluate(model, tokenizer, max_memory=1, **CPU | settings)
    return re.search(r"works is (\S+)", str(refusal.value))[1]


def streamed(model, tokenizer=None, **settings):
    result = evaluate(model, tokenizer, max_memory=least_budget(model, tokenizer, **settings), **CPU | settings)
    assert result.stats.streamed
    return result


@pytest.mark.parametrize(
    "name",
    [
        "Llama, SmolLM2", "Qwen3", "Phi-3", "Gemma", "Gemma 3", "Gemma 3, multimodal", "GPT-2", "OPT", "Phi-2",
        "GPT-NeoX, Pythia", "Granite", "Mixtral", "Qwen2-MoE", "Qwen3-MoE", "PhiMoE", "DeepSeek-V3", "gpt-oss",
        "Qwen3.5", "Qwen3-Next",
    ],
)  # fmt: skip
def test_streamed_scores_are_the_models_own(name, tokenizer, tmp_path):
    model = BY_NAME[name].model()
    result = streamed(saved(model, tokenizer, tmp_path, max_shard_size="40KB"))
    assert result.stats.path == BY_NAME[name].path
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
@pytest.mark.parametrize(
    "name", [f.name for f in FAMILIES if f.path in ("cached", "plain") and f.model_type not in ("t5", "bart")]
)
def test_so_they_are_on_the_other_two_paths(name, tokenizer, tmp_path, never_resident):
    model = BY_NAME[name].model()
    result = evaluate(saved(model, tokenizer, tmp_path), max_memory="64MiB", pack_tokens=64, max_length=2048, **CPU)
    assert (result.stats.path, result.stats.streamed) == (BY_NAME[name].path, True), result.stats.path_reason
    assert_scores(result, own_logprobs(Fresh(model) if "dynamic" in name else model, tokenizer))


def test_the_least_budget_is_the_least(llama_folder):
    least = parse_size(least_budget(llama_folder), "least")
    with pytest.raises(BudgetError):
        evaluate(llama_folder, max_memory=least - 1024, **CPU)


def test_waves_read_ahead_and_host_offload(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(StreamedWeights, "activation_store", lambda self: HostOffload(torch.device("cpu")))
    plans, own = [], StreamedWeights.layers
    monkeypatch.setattr(StreamedWeights, "layers", lambda self: plans.append(self.plan) or own(self))
    model = make_model("llama", num_hidden_layers=24)
    folder = saved(model, tokenizer, tmp_path)
    result = evaluate(folder, max_memory="900KiB", max_host_memory=250 * 32 * 4, pack_tokens=50, **CPU)
    assert len(plans) > 1 and plans[0].reads_ahead and plans[0].wave_tokens == 250
    assert_scores(result, own_logprobs(model, tokenizer), 1e-3)  # 24 layers deep


def test_it_streams_by_itself_when_memory_is_short(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("mmlu_fast.engine.memory.plan.free_memory", lambda device: 700_000)
    assert evaluate(saved(make_model("llama", num_hidden_layers=24), tokenizer, tmp_path), **CPU).stats.streamed


def test_a_loaded_model_streams_untouched(llama, tokenizer):
    before = {name: p.data_ptr() for name, p in llama.named_parameters()}
    assert_scores(streamed(llama, tokenizer), own_logprobs(llama, tokenizer))
    assert before == {name: p.data_ptr() for name, p in llama.named_parameters()}


def test_whole_texts_and_greedy_flags_over_slices_of_the_head(llama, llama_folder, tokenizer, monkeypatch):
    monkeypatch.setattr("mmlu_fast.engine.placement.best_device", lambda: torch.device("cpu"))
    settings = {"protocol": "continuation"}
    assert_scores(streamed(llama_folder, **settings), own_logprobs(llama, tokenizer, **settings), 5e-4)
    context = "The heart is"
    best = llama(torch.tensor([tokenizer.encode(context)])).logits[0, -1].argmax()
    pairs = [(context, tokenizer.decode(best)), (context, " a pump")]
    expected = [own_logprob(llama, tokenizer, *pair) for pair in pairs]
    found = score(llama_folder, None, pairs, max_memory="250KiB")
    assert [flag for _, flag in found] == [flag for _, flag in expected] == [True, False]
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], abs=1e-4)


def test_a_narrow_checkpoint_is_widened_and_its_own_head_wins(llama, tokenizer, tmp_path):
    saved(llama.bfloat16(), tokenizer, tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    rotary = make_model("llama").model.rotary_emb  # its frequencies are not rounded
    llama.float().model.rotary_emb = rotary
    assert_scores(streamed(tmp_path), own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-MoE"])
def test_block_scaled_fp8(name, tokenizer, tmp_path):
    folders = [saved(BY_NAME[name].model(), tokenizer, tmp_path / kind) for kind in ("fp8", "widened")]
    narrow, wide = (load_file(folder / "model.safetensors") for folder in folders)
    for key in [key for key in narrow if key.endswith("_proj.weight")]:
        rows, columns = narrow[key].shape
        scale = torch.rand(-(-rows // 12), -(-columns // 20)) / 100 + 0.005
        spread = torch.kron(scale, torch.ones(12, 20))[:rows, :columns]
        narrow[key], narrow[f"{key}_scale_inv"] = (narrow[key] / spread).to(torch.float8_e4m3fn), scale
        wide[key] = narrow[key].float() * spread
    for tensors, folder in zip((narrow, wide), folders, strict=True):
        save_file(tensors, folder / "model.safetensors")
    edit_config(folders[0], quantization_config={"quant_method": "fp8", "weight_block_size": [12, 20]})
    assert_scores(streamed(folders[0]), logprobs_of(evaluate(folders[1], **CPU)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Flan-T5", "encoder-decoder"),
        ("Gemma 3n", "its layers"),
    ],
)
def test_what_cannot_be_streamed_is_refused(name, reason, tokenizer, tmp_path):
    folder = saved(BY_NAME[name].model(), tokenizer, tmp_path)
    budget = least_budget(folder) if name == "Gemma 3n" else 1000
    with pytest.raises((BudgetError, ModelError), match=f"cannot be streamed: .*{reason}"):
        evaluate(folder, max_memory=budget, **CPU)


def test_the_self_check_runs_on_streamed_layers(llama, tokenizer, never_resident):
    from tests.engine.test_self_check import scales_its_mlp, shifts_tokens

    scales_its_mlp(llama)
    with pytest.warns(UserWarning, match="self-check"):
        assert_scores(streamed(llama, tokenizer), own_logprobs(llama, tokenizer))
    shifts_tokens(llama)
    with pytest.warns(UserWarning, match="self-check"):
        with pytest.raises(BudgetError, match="the least that works is"):  # whole prompts take more than packs
            streamed(llama, tokenizer)
        result = evaluate(llama, tokenizer, max_memory="8MiB", **CPU)
    assert (result.stats.path, result.stats.streamed) == ("plain", True)
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("path", ["cached", "plain"])
def test_batches_share_each_read_of_a_layer(llama, tokenizer, monkeypatch, never_resident, path):
    passes, own = [], StreamedWeights.layers
    monkeypatch.setattr(StreamedWeights, "layers", lambda self: passes.append(1) or own(self))
    counts = []
    for limit in (3, None):
        passes.clear()
        result = evaluate(llama, tokenizer, path=path, max_memory="40MiB", pack_tokens=32, **CPU | {"limit": limit})
        assert (result.stats.path, result.stats.streamed) == (path, True)
        assert_scores(result, own_logprobs(llama, tokenizer, limit=limit))
        counts.append(len(passes))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("budget", [None, "380KiB"])
@pytest.mark.parametrize("damage", ["missing shard", "truncated shard", "wrong shape", "missing tensor"])
def test_damage_is_named(llama, tokenizer, tmp_path, damage, budget):
    saved(llama, tokenizer, tmp_path, max_shard_size="40KB")
    key, index_path = "model.layers.1.mlp.up_proj.weight", tmp_path / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    shard = tmp_path / index["weight_map"][key]
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    if damage == "missing shard":
        shard.unlink()
    elif damage == "truncated shard":
        shard.write_bytes(shard.read_bytes()[:-10])
    elif damage == "wrong shape":
        save_file(tensors | {key: tensors[key][1:]}, shard)
    else:
        del tensors[key], index["weight_map"][key]
        save_file(tensors, shard)
        index_path.write_text(json.dumps(index))
    with pytest.raises(ModelError, match=shard.name if "shard" in damage else key):
        evaluate(tmp_path, max_memory=budget, **CPU)


@pytest.mark.parametrize("streams", [False, True])
def test_out_of_memory_halves_the_pack(llama, llama_folder, tokenizer, monkeypatch, streams):
    own, state = FusedLayer.__call__, SimpleNamespace(calls=0)

    def tight(self, states, *args, **how):
        state.calls += 1
        if state.calls > 8 and states.shape[1] > 40:
            raise torch.OutOfMemoryError("out of memory")
        return own(self, states, *args, **how)

    monkeypatch.setattr(FusedLayer, "__call__", tight)
    with pytest.warns(UserWarning, match="packs of 32 tokens"):
        result = streamed(llama_folder) if streams else evaluate(llama_folder, pack_tokens=128, **CPU)
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize(("text", "size"), [("8GiB", 2**33), ("1.5 mb", 1_500_000), ("4096", 4096), (1e9, 10**9)])
def test_sizes(text, size):
    assert parse_size(text, "max_memory") == size


@pytest.mark.parametrize("text", ["lots", "-1GiB", 0, True, "8 GiBs", float("inf")])
def test_bad_sizes(text):
    with pytest.raises(UsageError, match="max_memory"):
        parse_size(text, "max_memory")
