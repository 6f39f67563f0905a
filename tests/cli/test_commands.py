import json
import shutil
import subprocess
import sys

import pytest

from mmlu_fast import evaluate, load_result
from mmlu_fast.benchmark import comparison
from mmlu_fast.cli import main
from mmlu_fast.engine import engine
from tests.tiny import assert_scores, make_model, own_logprobs, saved

FEW = ["--data", "sample", "--subjects", "anatomy,astronomy", "--limit", "4"]


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main([str(word) for word in words]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_run(command, llama, llama_folder, tokenizer, tmp_path):
    printed = command("run", llama_folder, *FEW, "--shots", 2, "--output", tmp_path, "--max-length", 999)
    assert_scores(load_result(tmp_path), own_logprobs(llama, tokenizer))
    assert printed.out == f"{load_result(tmp_path)}\n"
    assert (
        json.loads(command("run", llama_folder, *FEW, "--json", "--no-logprobs").out)["settings"]["logprobs"] is False
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "./absent\x1b[2J", "--data", "sample"], "no model folder at ./absent\\x1b[2J"),
        (["run", "./absent", "--data", "sample", "--subjects", "anatomie"], "anatomy"),
        (["prompt", "anatomy", "99", "--data", "sample"], "rows go from 0 to 5"),
        (["prompt", "stem", "0", "--data", "sample"], "that is a category"),
        (["bench"], "either a MODEL or a --shape"),
    ],
)
def test_an_error_is_one_message(command, words, message):
    printed = command(*words, status=2)
    assert printed.err.startswith("mmlu-fast: error:") and message in printed.err and not printed.out


def test_prompt_shows_the_text_and_tokens(command, llama_folder, tokenizer):
    words = ["prompt", "anatomy", 1, "--data", "sample", "--shots", 1]
    facts = json.loads(command(*words, "--model", llama_folder, "--json").out)
    assert facts["token_ids"] == tokenizer.encode(facts["prompt"]) and facts["prompt"].count("Answer:") == 2
    assert [choice["token_ids"] for choice in facts["scored"]] == [tokenizer.encode(f" {x}")[1:] for x in "ABCD"]
    assert command(*words).out.startswith(facts["prompt"] + "\n")
    cut = json.loads(command(*words, "--model", llama_folder, "--json", "--max-length", 20).out)
    assert cut["token_ids"] == facts["token_ids"][-20:]


@pytest.mark.parametrize("budget", ["520KiB", "1GiB"])
def test_plan_needs_no_weights_and_tells_the_truth(command, llama_folder, tmp_path, budget):
    bare = shutil.copytree(llama_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    words = ["plan", bare, "--data", "sample", "--device", "cpu", "--max-memory", budget]
    facts = json.loads(command(*words, "--json").out)
    stats = evaluate(llama_folder, data="sample", device="cpu", max_memory=budget, progress=False).stats
    assert (facts["expected_path"], facts["computed_tokens"]) == (stats.path, stats.computed_tokens)
    assert facts["weights"] == ("streamed" if stats.streamed else "resident")
    assert stats.streamed == (budget == "520KiB") and "estimated peak" in command(*words).out


def test_sweep_loads_each_model_once(command, llama, llama_folder, tokenizer, tmp_path, monkeypatch):
    other, loads, own = saved(make_model("qwen2"), tokenizer, tmp_path / "other"), [], engine.load_whole
    monkeypatch.setattr(
        engine, "load_whole", lambda self, *args, **how: loads.append(self.name) or own(self, *args, **how)
    )
    printed = command("sweep", llama_folder, other, *FEW, "--shots", "0,2-3", "--output", tmp_path / "runs")
    assert loads == [str(llama_folder), str(other)] and printed.out.count(str(other)) == 1  # a row a model
    results = [load_result(folder) for folder in (tmp_path / "runs").iterdir()]
    assert sorted(result.settings.shots for result in results) == [0, 0, 2, 2, 3, 3]
    for result in results:
        if result.model.name == str(llama_folder):
            assert_scores(result, own_logprobs(llama, tokenizer, shots=result.settings.shots))


@pytest.mark.filterwarnings("always")
def test_a_sweep_gives_a_repeated_warning_once(command, llama_folder):
    printed = command("sweep", llama_folder, *FEW, "--shots", "1-2", "--max-length", 20, "--json")
    warning = "8 of 8 prompts were shortened to 20 tokens, losing their first tokens"
    assert printed.err.count(warning) == 1
    assert [warning in result["warnings"] for result in json.loads(printed.out)] == [True, True]


def test_bench_checks_that_the_peers_agree(command, monkeypatch):
    pytest.importorskip("lm_eval")
    words = [
        "bench",
        "--shape",
        "tiny",
        "--subjects",
        "anatomy",
        "--limit",
        6,
        "--lm-eval-every",
        2,
        "--dtype",
        "float32",
    ]
    facts = json.loads(command(*words, "--json").out)
    assert [timing["name"].partition(",")[0] for timing in facts["timings"]] == [
        "mmlu_fast",
        "prefix cache by hand",
        "lm-eval",
    ]
    own = comparison.with_prefix_cache
    monkeypatch.setattr(comparison, "with_prefix_cache", lambda *args: own(*args) + 0.01)
    assert "differ by up to 0.01" in command(*words, status=2).err


def test_help_imports_nothing_heavy():
    code = "import sys; from mmlu_fast.cli import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "transformers"} & set(modules)


def test_a_missing_extra_names_its_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "mmlu_fast.integrations.lm_eval", raising=False)
    assert 'pip install -e ".[lm-eval]"' in command("lm-eval", "--tasks", "x", status=2).err
