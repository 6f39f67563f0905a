"""`mmlu-fast bench --kernels`"""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from mmlu_fast.benchmark.speed_ups import heads, timing
from mmlu_fast.benchmark.speed_ups.case import Sizes
from mmlu_fast.cli import main
from tests.engine.families import FAMILIES

TOY = ["bench", "--kernels", "--shape=tiny", "--vocabulary=200", "--rows=9"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(heads, "_CHUNK_ROWS", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(timing, "matmul_limit", lambda *_: 1e11)
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def cases(capsys):
    def run(*words):
        assert main([*words, "--json", "--no-compile"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)["cases"]

    return run


def names(case):
    return [own["name"] for own in case["timings"]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_kernel_is_set_beside_its_fastest_peer(request, cases, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    found = cases(*TOY, f"--device={device}")
    passes = [(kernel, backward) for kernel in heads.HEADS for backward in (False, True)]
    assert [(case["kernel"], case["backward"]) for case in found] == [*passes, ("tree_attention", False)]
    assert names(found[-2]) == ["mmlu_fast", "full logits", "row chunks", "vocabulary tiles"]
    for case in found:
        ours, *peers = (own["seconds"] for own in case["timings"])
        assert case["speed_up"] == min(peers) / ours and len(peers) >= 2


def test_a_models_sizes_come_from_its_config_alone(capsys, llama_folder, tmp_path):
    pytest.importorskip("matplotlib")
    folder, plot = tmp_path / "model", tmp_path / "speed.svg"
    folder.mkdir()
    shutil.copy(llama_folder / "config.json", folder)
    words = ["bench", "--kernels", str(folder), "--rows=3,5", "--only=tree_attention", "--device=cpu", f"--plot={plot}"]
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert "hidden size 32, vocabulary 700, 4 heads of 8 over 2 KV heads" in printed
    assert "tree_attention, forward, 5 rows" in printed and "SDPA, whole mask" in plot.read_text()


@pytest.mark.parametrize(("name", "heads"), [("Gemma 4", 4), ("Mamba", 0)])
def test_sizes_of_models_whose_attention_varies_or_is_absent(name, heads):
    config = next(family for family in FAMILIES if family.name == name).model().config
    assert Sizes.of_config(config)[:3] == (32, 700, heads)


def test_a_wrong_gradient_stops_the_benchmark(capsys, monkeypatch):
    def with_half_the_weights_gradient(hidden, weight, *args, label_logprobs=heads.label_logprobs, **options):
        return label_logprobs(hidden, (weight + weight.detach()) / 2, *args, **options)

    monkeypatch.setattr(heads, "label_logprobs", with_half_the_weights_gradient)
    assert main([*TOY, "--device=cpu", "--only=label_logprobs"]) == 2
    assert "by full logits: its gradient of weight differs from ours by 1 of" in capsys.readouterr().err


def test_another_package_that_fails_or_disagrees_is_left_out(cases, monkeypatch):
    packages = {"broken": lambda reduction, x: 1 / 0, "wrong": lambda reduction, x: heads._full_labels(x) * 1.01}
    monkeypatch.setattr(heads, "_fused_losses", lambda device: packages)
    for case in cases(*TOY, "--device=cpu", "--only=label_logprobs"):
        assert case["left_out"] == {
            "broken": "it fails (ZeroDivisionError: division by zero)",
            "wrong": "its result differs from ours by 0.01 of its norm",
        }


def test_what_does_not_fit_is_not_tried(cases, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=80 * 2**20))
    monkeypatch.setitem(heads._ON_FULL_LOGITS, "choice_softmax", lambda x: pytest.fail("it was tried"))
    for case in cases(*TOY, "--device=cpu", "--only=choice_softmax", "--rows=4000", "--vocabulary=4000"):
        assert names(case) == ["mmlu_fast", "gathered rows"] and "80MiB is free" in case["left_out"]["full logits"]
    monkeypatch.setattr(torch, "randn", lambda *args, **options: pytest.fail("it was tried"))
    assert main([*TOY, "--device=cpu", "--rows=1,1000000000"]) == 2
    assert "on 1,000,000,000 rows at these sizes needs at least" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "--shape=tiny", "--rows=4"], "--rows needs --kernels"),
        ([*TOY, "--limit=4"], "--limit has no meaning with --kernels"),
        ([*TOY, "--width=0"], "--width must be a whole number"),
        ([*TOY, "--only=softmax"], "not 'softmax'"),
        ([*TOY, "--plot=speed.txt"], "a .png or .svg file"),
        ([*TOY, "gpt2"], "not both"),
    ],
)
def test_bad_flags(capsys, words, message):
    assert main(words) == 2
    assert message in capsys.readouterr().err
