import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmlu_fast import evaluate, score
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.memory.activations import HostOffload
from mmlu_fast.engine.memory.experts import ExpertChunk
from mmlu_fast.engine.memory.read_ahead import ReadAhead
from mmlu_fast.engine.memory.streaming import StreamedWeights
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import BudgetError, ModelError, UsageError
from tests.engine.families import BY_NAME
from tests.tiny import QUICK, assert_scores, edit_config, logprobs_of, make_model, own_logprob, own_logprobs, saved

CPU = QUICK | {"device": "cpu"}


def least_budget(model, tokenizer=None, **settings):
    with pytest.raises(BudgetError, match="the least that works is") as refusal:
        evaluate(model, tokenizer, max_memory=1, **CPU | settings)
    return re.search(r"works is (\S+)", str(refusal.value))[1]


def streamed(model, tokenizer=None, **settings):
    result = evaluate(model, tokenizer, max_memory=least_budget(model, tokenizer, **settings), **CPU | settings)
    assert result.stats.streamed
    return result


@pytest.mark.parametrize("name", ["Llama, SmolLM2", "GPT-2", "Qwen3-MoE", "gpt-oss", "Qwen3.5", "Llama 4", "Flan-T5"])
def test_the_least_budget_works_with_whole_choices(name, tokenizer, tmp_path, never_resident):
    model, settings = BY_NAME[name].model(), {"protocol": "continuation", "limit": 2, "max_length": 2048}
    assert_scores(
        streamed(saved(model, tokenizer, tmp_path), **settings), own_logprobs(model, tokenizer, **settings), 5e-4
    )


def test_a_layer_of_experts_need_not_fit(tokenizer, tmp_path, monkeypatch):
    model = BY_NAME["Qwen3-MoE"].model(num_experts=128, moe_intermediate_size=64)
    chunks, own = [], ExpertChunk.run
    monkeypatch.setattr(ExpertChunk, "run", lambda self: chunks.append(len(sums := own(self))) or sums)
    budget = sum(p.nbytes for p in model.model.layers[0].parameters()) // 3
    result = evaluate(saved(model, tokenizer, tmp_path), max_memory=budget, pack_tokens=64, **CPU)
    assert result.stats.path == "fused" and max(chunks) > 1
    assert_scores(result, own_logprobs(model, tokenizer))


def test_experts_wait_in_memory_for_later_chunks(tokenizer, tmp_path, monkeypatch, never_resident, reads):
    monkeypatch.setattr("mmlu_fast.engine.memory.planner.LARGEST_CHUNK", 128)
    model = BY_NAME["Mixtral"].model()
    result = evaluate(saved(model, tokenizer, tmp_path), max_memory="64MiB", pack_tokens=64, **CPU)
    assert result.stats.computed_tokens > 500 and set(reads.values()) == {1}
    assert_scores(result, own_logprobs(model, tokenizer))


ADAPTERS = {
    "LoRA": ("LoraConfig", {"target_modules": "all-linear"}, "fused"),
    "DoRA": ("LoraConfig", {"target_modules": ["v_proj"], "use_dora": True}, "tree"),
    "on the head and embedding": ("LoraConfig", {"target_modules": ["lm_head", "embed_tokens"]}, "fused"),
    "a saved head": ("LoraConfig", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, "fused"),
    "prompt tuning": ("PromptTuningConfig", {"num_virtual_tokens": 3}, "plain"),
}


@pytest.mark.filterwarnings("error:self-check", "error:.*please report")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_by_folder(llama_folder, tokenizer, tmp_path, never_resident, kind):
    peft, (config, settings, path) = pytest.importorskip("peft"), ADAPTERS[kind]
    base = transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
    model = peft.get_peft_model(base, getattr(peft, config)(task_type="CAUSAL_LM", **settings)).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data + 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path)
    result = evaluate(tmp_path, max_memory="64MiB", **CPU)
    assert (result.stats.path, result.stats.streamed) == (path, True), result.stats.path_reason
    assert_scores(result, own_logprobs(model, tokenizer))


def test_the_least_budget_is_the_least(llama_folder):
    least = parse_size(least_budget(llama_folder), "least")
    with pytest.raises(BudgetError):
        evaluate(llama_folder, max_memory=least - 1024, **CPU)


def test_waves_read_ahead_and_host_offload(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(
        StreamedWeights, "activation_store", lambda self: HostOffload(torch.device("cpu"), self.model.base)
    )
    monkeypatch.setattr("mmlu_fast.engine.memory.streaming.ReadAhead", lambda device, _: ReadAhead(device, True))
    plans, own = [], StreamedWeights.steps
    monkeypatch.setattr(StreamedWeights, "steps", lambda self, *a, **k: plans.append(self.plan) or own(self, *a, **k))
    model = make_model("llama", num_hidden_layers=24)
    folder = saved(model, tokenizer, tmp_path)
    result = evaluate(folder, max_memory="900KiB", max_host_memory=250 * 48 * 4, pack_tokens=50, **CPU)
    assert len(plans) > 1 and plans[0].wave_tokens == 250
    assert not plans[0].reads_ahead  # left to itself, a CPU leaves that to the file cache
    assert_scores(result, own_logprobs(model, tokenizer), 1e-3)  # 24 layers deep


def test_it_streams_by_itself_when_memory_is_short(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("mmlu_fast.engine.memory.planner.free_memory", lambda device: 700_000)
    assert evaluate(saved(make_model("llama", num_hidden_layers=24), tokenizer, tmp_path), **CPU).stats.streamed


def test_a_loaded_model_streams_untouched(llama, tokenizer):
    before = {name: p.data_ptr() for name, p in llama.named_parameters()}
    assert_scores(streamed(llama, tokenizer), own_logprobs(llama, tokenizer))
    assert before == {name: p.data_ptr() for name, p in llama.named_parameters()}


def test_whole_texts_and_greedy_flags_over_slices_of_the_head(llama, llama_folder, tokenizer, monkeypatch):
    monkeypatch.setattr("mmlu_fast.engine.options.best_device", lambda: torch.device("cpu"))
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


def test_generation_is_not_streamed(tokenizer, tmp_path, never_resident):
    folder = saved(BY_NAME["Flan-T5"].model(), tokenizer, tmp_path)
    with pytest.raises(BudgetError, match="cannot be streamed: this protocol generates text"):
        evaluate(folder, max_memory="64MiB", **CPU | {"protocol": "unifiedqa", "shots": 0})


def test_the_self_check_runs_on_streamed_layers(llama, tokenizer, never_resident):
    from tests.engine.test_self_check import scales_its_mlp, shifts_tokens

    scales_its_mlp(llama)
    with pytest.warns(UserWarning, match="self-check"):
        assert_scores(streamed(llama, tokenizer), own_logprobs(llama, tokenizer))
    shifts_tokens(llama)
    with pytest.warns(UserWarning, match="self-check"):
        result = streamed(llama, tokenizer)  # the least budget has room for whole prompts, though packs take less
    assert (result.stats.path, result.stats.streamed) == ("plain", True)
    assert_scores(result, own_logprobs(llama, tokenizer))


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
    own, state = Sublayer.__call__, SimpleNamespace(calls=0)

    def tight(self, states, *args, **how):
        state.calls += 1
        if state.calls > 8 and states.shape[1] > 40:
            raise torch.OutOfMemoryError("out of memory")
        return own(self, states, *args, **how)

    monkeypatch.setattr(Sublayer, "__call__", tight)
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
