"""`mmlu-fast plan`, given a config and a tokenizer and no weights."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mmlu_fast import evaluate
from mmlu_fast.benchmark.rates import keep_matmul_rate
from mmlu_fast.cli import main
from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.engine.cost import Cost
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.paths.self_check import TreeCheck
from mmlu_fast.engine.plan import plan_memory
from mmlu_fast.engine.runtime.failures import Disagreement
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import BudgetError, MMLUFastError
from mmlu_fast.queries import Query, Wanted
from tests.engine.test_streaming import BY_NAME, CPU, least_budget
from tests.published_shapes import SHAPES, config_of
from tests.tiny import saved

QUESTIONS = ["--data=sample", "--subjects=anatomy,astronomy", "--limit=4", "--shots=2", "--max-length=2048"]
LONGEST, WHOLE_TEST = 3147, 1_375_632  # in tokens, under SmolLM2's tokenizer


@pytest.fixture
def folder_of(tokenizer, tmp_path):
    def write(config):
        config.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return tmp_path

    return write


@pytest.fixture
def plan(capsys):
    def run(folder, *flags):
        capsys.readouterr()
        assert main(["plan", str(folder), "--json", *QUESTIONS, *flags]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", BY_NAME)
def test_the_path_is_foreseen(name, folder_of, plan):
    found = plan(folder_of(BY_NAME[name].model().config), "--device=cpu")
    assert found["expected_path"] == BY_NAME[name].path, found["why_no_faster"]


def test_it_is_for_a_card_that_is_not_there(folder_of, plan, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = folder_of(BY_NAME["Qwen3.5"].model().config)
    found = plan(folder, "--device=cuda", "--max-memory=1GiB")
    assert (found["device"], found["expected_path"], found["weights"]) == ("cuda", "fused", "resident")
    assert main(["plan", str(folder), "--device=cuda", *QUESTIONS]) == 2
    assert "give the size of the card as --max-memory" in capsys.readouterr().err


def test_the_work_and_the_time(llama, tokenizer, tmp_path, plan, monkeypatch, never_resident):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, flags = saved(llama, tokenizer, tmp_path / "model"), ["--device=cpu", "--max-memory=64MiB"]
    found, stats = plan(folder, *flags), evaluate(folder, max_memory="64MiB", **CPU).stats
    products = 2 * sum(p.numel() for p in llama.model.layers.parameters() if p.ndim > 1) * stats.computed_tokens
    assert found["computed_tokens"] == stats.computed_tokens and products < found["flop"] < 3 * products
    unread = sum(p.nbytes for p in llama.parameters()) - found["read_bytes"]  # the rows of tokens that no prompt has
    assert 0 < unread < llama.model.embed_tokens.weight.nbytes and "least_seconds" not in found
    keep_matmul_rate(torch.device("cpu"), "float32", 1e6)
    assert plan(folder, *flags)["least_seconds"] == found["flop"] / 1e6
    timed = plan(folder, *flags, "--tflops=1", "--read-rate=1KB")
    assert (timed["least_seconds"], timed["bound_by"]) == (found["read_bytes"] / 1000, "reading")


def test_memory_is_what_the_questions_need_not_what_is_allowed(llama, folder_of, plan, never_resident):
    folder, flags = folder_of(llama.config), ["--device=cuda", "--max-memory=1GiB", "--dtype=float32"]
    small, large = (plan(folder, *flags, f"--max-host-memory={size}") for size in ("1GiB", "2GiB"))
    states = small["computed_tokens"] * llama.config.hidden_size * 4
    assert states <= small["host_memory_bytes"] == large["host_memory_bytes"] <= 4 * states


def too_small(folder):
    return {"max_memory": "100KiB"}


def generating(folder):
    return {"protocol": "cot", "shots": 0}


def without_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if "1.mlp.up" not in name}, folder / "model.safetensors")
    return {}


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return {}


@pytest.mark.parametrize("obstacle", [too_small, generating, without_a_tensor, pickled])
def test_it_fails_as_the_run_does(llama, tokenizer, tmp_path, capsys, never_resident, obstacle):
    folder = saved(llama, tokenizer, tmp_path)
    settings = {"max_memory": "64MiB"} | obstacle(folder)
    with pytest.raises(MMLUFastError) as refusal:
        evaluate(folder, max_length=2048, **CPU | settings)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["plan", str(folder), "--device=cpu", *QUESTIONS, *flags]) != 0
    assert str(refusal.value) in capsys.readouterr().err


@pytest.mark.parametrize(("name", "loaded"), [("Phi-3, longrope, long prompts", False), ("Mamba", True)])
def test_the_least_budget_allows_for_slower_paths(name, loaded, tokenizer, tmp_path):
    """The one steps down for its longest prompts, and the other when its self-check fails."""
    model, settings = BY_NAME[name].model(), {"limit": 2, "max_length": 2048}
    given = model if loaded else saved(model, tokenizer, tmp_path)
    least = least_budget(given, tokenizer, **settings)
    assert evaluate(given, tokenizer, max_memory=least, **CPU | settings).stats.path == "plain"


def test_the_least_budget_allows_for_a_failed_self_check(llama_folder, monkeypatch):
    def disagree(*_, **__):
        raise Disagreement("its tokens meet outside attention")

    for_packs = least_budget(llama_folder)
    monkeypatch.setattr(TreeCheck, "check_step", disagree)
    with pytest.warns(UserWarning, match="self-check"):
        result = evaluate(llama_folder, max_memory=least_budget(llama_folder), **CPU)
    assert result.stats.path == "plain" and least_budget(llama_folder) != for_packs


def test_the_least_host_memory_works(tokenizer, tmp_path, never_resident):
    folder = saved(BY_NAME["Mixtral"].model(intermediate_size=4), tokenizer, tmp_path)
    settings = CPU | {"max_memory": "64MiB", "limit": 1}
    with pytest.raises(BudgetError, match="max_host_memory is too small") as refusal:
        evaluate(folder, max_host_memory=1, **settings)
    assert evaluate(folder, max_host_memory=re.search(r"works is (\S+)", str(refusal.value))[1], **settings).questions


def placed(folder, monkeypatch, **options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    engine = Engine(ModelHandle(folder), EngineOptions(only_planned=True, **options))
    fallback = engine.fallback_order()
    fallback.skip_unsupported(LONGEST)
    return plan_memory(engine, longest=LONGEST, path=fallback.current, from_config=True)


@cache
def like_the_whole_test():
    endings = np.random.default_rng(0).integers(49152, size=(14042, 99), dtype=np.int32)
    choices, nothing = ((0,), (1,), (2,), (3,)), np.zeros(0, np.int32)
    queries = [
        Query(number=number, beginning=nothing, ending=ending, continuations=choices, label="")
        for number, ending in enumerate(endings)
    ]
    return Requests.build(queries, Wanted(max_length=LONGEST, probs=True, logprobs=True))


@pytest.mark.parametrize("name", SHAPES)
def test_large_models_fit_small_cards_in_one_wave(name, folder_of, monkeypatch):
    budget = SHAPES[name][0] * 2**30
    found = placed(folder_of(config_of(name)), monkeypatch, device="cuda", max_memory=budget, max_host_memory="200GiB")
    assert found.peak <= budget and found.wave_tokens > WHOLE_TEST and found.pack_tokens >= 256


@pytest.mark.parametrize(
    ("name", "most_terabytes"), [("DeepSeek-V3, FP8", 16), ("Llama 4 Scout", 8), ("Qwen3-235B", 10)]
)
def test_large_mixtures_send_little_to_small_cards(name, most_terabytes, folder_of, monkeypatch):
    """As many tokens and questions as MMLU has, from the config alone."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    options = EngineOptions(
        only_planned=True, device="cuda", max_memory=SHAPES[name][0] * 2**30, max_host_memory="128GiB"
    )
    engine = Engine(ModelHandle(folder_of(config_of(name))), options)
    cost = Cost(*engine.source.estimated_sizes, rope_threshold=None)
    found = plan_memory(engine, longest=LONGEST, path="fused", from_config=True)
    cost.add_stage(like_the_whole_test(), path="fused", plan=found)
    assert cost.tokens >= WHOLE_TEST and engine.source.estimated_sizes[1].whole < cost.sent <= most_terabytes * 1e12


def test_so_they_do_on_a_cpu(folder_of, monkeypatch):
    found = placed(folder_of(config_of("Qwen3-235B")), monkeypatch, device="cpu", max_memory="56GiB")
    assert found.wave_tokens > WHOLE_TEST and found.keeps_experts


def test_quantised_sizes_are_counted(folder_of, monkeypatch):
    nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    folder = folder_of(config_of("Llama-70B, AWQ", quantization_config=nf4))
    for device, size, fits in (("cuda", "48GiB", True), ("cuda", "24GiB", False), ("cpu", "56GiB", True)):
        found = placed(folder, monkeypatch, device=device, max_memory=size)
        assert (found.stays_quantised, found.streamed) == (fits, not fits) and found.peak <= parse_size(size, "")
