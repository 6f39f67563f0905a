"""The CUDA branches against the CPU's answers: on the GPU where there is one, and otherwise on the simulated device."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from mmlu_fast import evaluate, load_result, score
from mmlu_fast.cli import main
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.memory.allocator_cap import allocator_capped
from mmlu_fast.engine.paths.fallback import PATHS
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import BudgetError
from mmlu_fast.kernels import tuning
from tests.engine.families import FAMILIES
from tests.tiny import QUICK, assert_scores, logprobs_of, make_model, own_logprob, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(doctor|please report)")
BY_NAME = {family.name: family for family in FAMILIES}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEEP = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "head_dim": 16}


def least_budget(model, tokenizer, **settings):
    with pytest.raises(BudgetError) as refusal:
        evaluate(model, tokenizer, device="cuda", max_memory=1, **QUICK | settings)
    return parse_size(re.search(r"works is (\S+)", str(refusal.value))[1], "least")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("protocol", ["lm-eval", "continuation"])
def test_every_path(llama, tokenizer, gpu, path, protocol):
    expected = own_logprobs(llama, tokenizer, protocol, limit=2)
    result = evaluate(llama.to(gpu), tokenizer, path=path, protocol=protocol, pack_tokens=150, **QUICK | {"limit": 2})
    assert (result.stats.path, result.stats.device) == (path, torch.cuda.get_device_name())
    assert_scores(result, expected, 5e-4)


@pytest.mark.parametrize("name", ["Gemma 3", "GPT-2", "gpt-oss", "Qwen3.5", "Flan-T5"])
def test_other_kinds_of_model_by_name(tokenizer, tmp_path, gpu, name):
    model = BY_NAME[name].model()
    result = evaluate(saved(model, tokenizer, tmp_path), output=tmp_path / "run", **QUICK)
    assert (result.stats.path, result.stats.device) == (BY_NAME[name].path, torch.cuda.get_device_name())
    assert_scores(result, own_logprobs(model, tokenizer), 5e-4)


def test_score_and_generation(llama, tokenizer, gpu):
    pairs, t5 = [("The heart is", " a pump"), ("The heart is", " a")], BY_NAME["Flan-T5"].model()
    expected = [own_logprob(llama, tokenizer, *pair)[0] for pair in pairs]
    assert [found.logprob for found in score(llama.to(gpu), tokenizer, pairs)] == pytest.approx(expected, abs=5e-4)
    settings = QUICK | {"protocol": "unifiedqa", "shots": 0, "limit": 1, "subjects": ["anatomy"]}
    with pytest.warns(UserWarning, match="name no choice"):
        on_cpu, on_gpu = (evaluate(model, tokenizer, **settings) for model in (t5, copy.deepcopy(t5).to(gpu)))
    assert on_gpu.questions == on_cpu.questions


@pytest.mark.parametrize(("path", "loaded"), [("fused", False), ("tree", True), ("cached", False), ("plain", True)])
def test_streaming_stays_under_the_cap(tokenizer, tmp_path, gpu, path, loaded):
    model, settings = make_model("llama", **DEEP), {"path": path, "pack_tokens": 64, "limit": 2}
    given = model if loaded else saved(model, tokenizer, tmp_path)
    cap = least_budget(given, tokenizer, **settings) + 22 * 2**20  # room to read a layer ahead
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    result = evaluate(given, tokenizer, device="cuda", max_memory=cap, **QUICK | settings)
    assert (result.stats.path, result.stats.streamed) == (path, True)
    assert torch.cuda.max_memory_reserved() - before <= cap and torch.cuda.get_per_process_memory_fraction() == 1
    assert_scores(result, own_logprobs(model, tokenizer, limit=2), 1e-3)


@pytest.mark.parametrize("name", ["Gemma 3n", "DeepSeek-V3", "gpt-oss", "Qwen3.5-MoE", "Llama 4", "Jamba", "Flan-T5"])
def test_other_kinds_of_model_streamed(tokenizer, tmp_path, gpu, never_resident, monkeypatch, name):
    monkeypatch.setattr("mmlu_fast.engine.memory.planner.LARGEST_CHUNK", 128)
    model, settings = BY_NAME[name].model(), {"limit": 2, "shots": 1}
    result = evaluate(saved(model, tokenizer, tmp_path), max_memory="400MiB", pack_tokens=64, **QUICK | settings)
    assert (result.stats.path, result.stats.streamed) == (BY_NAME[name].path, True)
    assert_scores(result, own_logprobs(model, tokenizer, **settings), 5e-4)


def test_the_cap_is_enforced_and_an_aborted_wave_goes_on(llama, llama_folder, tokenizer, gpu, monkeypatch):
    own, calls = Sublayer.__call__, []

    def greedy(self, states, *args, **how):
        calls.append(1)
        if len(calls) == 10:  # in the middle of a wave, with states on their way in and out
            torch.empty(2**28, dtype=torch.uint8, device=gpu)
        return own(self, states, *args, **how)

    monkeypatch.setattr(Sublayer, "__call__", greedy)
    cap = least_budget(llama, tokenizer) + 2**20
    with pytest.warns(UserWarning, match="packs of 32 tokens"):
        result = evaluate(llama, tokenizer, device="cuda", max_memory=cap, pack_tokens=64, **QUICK)
    assert result.stats.streamed
    assert_scores(result, own_logprobs(llama, tokenizer), 5e-4)


def test_cudnn_attention_is_off_for_the_run_alone(llama, tokenizer, gpu):
    seen = set()
    llama.to(gpu).model.norm.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    evaluate(llama, tokenizer, path="cached", trust_hooks=True, **QUICK)
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_bench_agrees_in_bfloat16(gpu, capsys):
    assert (
        main(["bench", "--shape=tiny", "--subjects=anatomy", "--limit=6", "--shots=0", "--lm-eval-every=1", "--json"])
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert (found["dtype"], found["path"]) == ("bfloat16", "fused") and len(found["timings"]) > 1


def run_on_both(folder, output, *flags):
    for device in ("cpu", "cuda"):
        assert (
            main(["run", str(folder), f"--device={device}", f"--output={output / device}", "--no-progress", *flags])
            == 0
        )
    on_cpu, on_gpu = load_result(output / "cpu"), load_result(output / "cuda")
    assert (on_gpu.stats.path, on_gpu.stats.device) == ("fused", torch.cuda.get_device_name())
    assert_scores(on_gpu, logprobs_of(on_cpu), 5e-4)
    return on_gpu


@pytest.fixture
def real_tokens(pretrained, tmp_path):
    """A tiny model's folder, with SmolLM2's tokenizer."""
    model = make_model(
        "llama", vocab_size=49152, max_position_embeddings=8192, num_attention_heads=2, num_key_value_heads=1
    )
    return saved(model, transformers.AutoTokenizer.from_pretrained(pretrained(SMOLLM2)), tmp_path / "model")


@pytest.mark.slow
def test_the_whole_test_has_the_cpus_answers(shared, real_tokens, tmp_path, gpu):
    assert run_on_both(real_tokens, tmp_path, f"--data={shared / 'mmlu'}").data.is_whole_test


@pytest.mark.slow
def test_a_whole_subject_through_the_interpreted_kernels(shared, tokenizer, tmp_path, simulate, monkeypatch):
    monkeypatch.setitem(tuning.DEFAULTS, "least", tuning.DEFAULTS["hopper"])  # float32 in the tiles that 16 bits take
    gpu, folder = (
        simulate(interpret=True),
        saved(make_model("qwen3", num_attention_heads=2, num_key_value_heads=1), tokenizer, tmp_path / "model"),
    )
    result = run_on_both(folder, tmp_path, f"--data={shared / 'mmlu'}", "--subjects=management", "--shots=1")
    assert len(result.questions) == 103 and sum(name.endswith("_kernel") for name in gpu.launches) == 7


@pytest.mark.parametrize(("path", "installed"), [("cached", False), ("cached", True), ("fused", False)])
def test_a_hybrid_off_the_tree_names_the_library_that_it_lacks(gpu, tokenizer, monkeypatch, path, installed):
    monkeypatch.setattr("mmlu_fast.engine.layers.delta_net.find_spec", lambda _: installed)
    model, settings = BY_NAME["Qwen3.5"].model(), {"limit": 2, "shots": 1}
    expected = own_logprobs(model, tokenizer, **settings)
    result = evaluate(model.to(gpu), tokenizer, path=path, pack_tokens=64, **QUICK | settings)
    assert result.stats.path == path
    advised = any("pip install flash-linear-attention" in line for line in result.warnings)
    assert advised == (path == "cached" and not installed)
    assert_scores(result, expected)


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_runs_that_overlap_leave_the_allocators_cap_as_they_found_it(gpu, first_to_end):
    fraction = torch.cuda.get_per_process_memory_fraction
    runs = [allocator_capped(SimpleNamespace(device=gpu, headroom=2**28)) for _ in range(2)]
    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        runs[0].__enter__()
        for_one = fraction()
        runs[1].__enter__()
        assert for_one < fraction() < 0.5
        runs.pop(first_to_end).__exit__(None, None, None)
        assert fraction() == for_one
        runs.pop().__exit__(None, None, None)
        assert fraction() == 0.5
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
