"""`mmlu-fast perplexity`: its table in each form, its plot and its gate."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from mmlu_fast import perplexity
from mmlu_fast.analysis.perplexity import Perplexities
from mmlu_fast.analysis.plots import render
from mmlu_fast.cli import main
from mmlu_fast.engine import Engine
from mmlu_fast.errors import ResultError
from mmlu_fast.queries import floats_to_text
from tests.analysis.synthetic import HOSTILE
from tests.evaluation.test_ranks import LOOPBACK, free_port
from tests.perplexity.plain import SMALL, TEXT
from tests.tiny import make_tokenizer, saved


@pytest.fixture(scope="module")
def words(family, tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "sample.txt").write_text(TEXT, encoding="utf-8")
    folders = family.folders
    flags = [f"--text={path}", "--context=32", "--chunks=9", "--name=near", "--name=far", "--no-progress"]
    return ["perplexity", folders.near, folders.far, *flags, f"--reference={folders.base}"]


@pytest.fixture(scope="module")
def results(family):
    folders = family.folders
    return perplexity([folders.near, folders.far], TEXT, reference=folders.base, name=["near", "far"], **SMALL)


def test_the_table_in_each_form(words, results, tmp_path, capsys):
    words, far = [*words, f"--output={tmp_path}/runs"], results[1]
    assert main([*words, f"--plot={tmp_path}/kl.svg"]) == 0
    title, header, base, floor, _, row, *_ = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert title == "Perplexity on sample.txt, in chunks of 32 tokens"
    assert header == "Weights Perplexity Ratio Mean KL Median KL 99% KL Same top %"
    assert f"(reference) 241 kB {far.reference_perplexity.value:.3f} ±" in base and floor.startswith("noise floor (bf")
    assert row.startswith(f"far 241 kB {far.perplexity:.3f} ± {far.stderr:.3f} {far.ratio.value:.4f} ±")
    assert row.endswith(
        f"{far.divergence.median:.3g} {far.divergence.p99:.3g} {100 * far.divergence.top_agreement:.1f}"
    )
    assert all(label in (tmp_path / "kl.svg").read_text() for label in ("near", "far", "noise floor"))

    assert main([*words, "--markdown"]) == 0
    assert MarkdownIt().enable("table").render(capsys.readouterr().out).count("<tr>") == 5
    assert main([*words, "--json", f"--fail-if-kl={far.divergence.mean / 2}"]) == 1
    printed = capsys.readouterr()
    document = json.loads(printed.out)
    assert document["runs"][1]["divergence"] == pytest.approx(vars(far.divergence))
    assert document["noise_floor"]["divergence"]["mean"] == pytest.approx(far.noise_floor.divergence.mean)
    assert printed.err.startswith("mmlu-fast: far has a mean KL of") and printed.err.count("\n") == 1

    for folder in (tmp_path / "runs", next(tmp_path.glob("runs/*far"))):
        assert main(["show", str(folder)]) == 2 and "holds perplexities" in capsys.readouterr().err


@pytest.mark.parametrize(("kl", "cell"), [(0.000526, "0.000526 ± 0.000053"), (0.27, "0.270 ± 0.027"), (0, "0 ± 0")])
def test_a_kl_and_its_error_have_the_same_decimal_places(results, kl, cell):
    far = results[1]
    chunks = [
        replace(chunk, kl=floats_to_text(np.full(15, kl * factor)))
        for chunk, factor in zip(far.chunks, (0.9, 1.1), strict=False)
    ]
    assert cell in replace(far, chunks=tuple(chunks)).table().rows[-1]


def test_bfloat16_is_not_advised_where_kl_is_measured(family, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "speed_hint", lambda _: "Try bfloat16")
    for reference, is_advised in ((None, True), (family.folders.base, False)):
        perplexity(family.folders.near, TEXT, reference=reference, noise_floor=False, context=32, chunks=1)
        assert ("Try bfloat16" in capsys.readouterr().err) == is_advised


def test_a_lossless_variant_is_named_in_the_plot(results):
    chunks = tuple(replace(chunk, kl=floats_to_text(np.zeros(15))) for chunk in results[1].chunks)
    figure = replace(results[1], chunks=chunks, noise_floor=None).plot()
    assert b"far: KL is 0" in render(figure, "svg")


def test_each_limit_fails_just_below_the_figure(results):
    far = results[1]
    if far.ratio.value < 1:  # random weights may be better than their base
        swapped = [replace(c, logprob=c.reference_logprob, reference_logprob=c.logprob) for c in far.chunks]
        far = replace(far, chunks=tuple(swapped))
    figures = {
        "worse": 100 * (far.ratio.value - 1),
        "may_be_worse": 100 * (far.ratio.value * math.exp(2.306 * far.ratio.log_stderr) - 1),  # Student's, for 9
        "changed": 100 * (1 - far.divergence.top_agreement),
        "kl": far.divergence.mean,
    }
    for limit, figure in figures.items():
        assert not far.failures(**{limit: figure * 1.001}) and len(far.failures(**{limit: figure * 0.999})) == 1


def test_names_stay_text(results):
    far = results[1]
    odd = replace(far, model=replace(far.model, name=HOSTILE), text=replace(far.text, name=HOSTILE))
    for table in (odd, Perplexities([odd, odd])):
        page = MarkdownIt().enable("table").render(table.to_markdown()) + table._repr_html_()
        assert "<script" not in page and "<a " not in page and "\x1b" not in str(table) + page


def test_without_a_reference_each_model_has_its_own_tokens(family, tmp_path):
    other = saved(family.base, make_tokenizer("pieces"), tmp_path)
    results = perplexity([family.folders.base, other], TEXT, **SMALL)
    assert results.table().header == ["", "Weights", "Perplexity"] and "cannot be compared" in results.table().note
    with pytest.raises(ResultError, match="was run with none"):
        results.failures(kl=1)


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--fail-if-may-be-worse=1", "--fail-if-may-be-worse needs --reference"),
        ("--plot=kl.png", "--plot needs --reference"),
        ("--plot=kl.pdf", ".png or .svg"),
        ("--text=absent.txt", "cannot read absent.txt"),
    ],
)
def test_a_mistaken_flag_costs_no_work(words, capsys, loads, flag, complaint):
    assert main([*words[:-1], flag]) == 2
    assert complaint in capsys.readouterr().err and not loads


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_share_the_chunks(words, results, tmp_path):
    job = os.environ | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "mmlu_fast", *words, "--json", f"--output={tmp_path}"]
    ranks = [
        subprocess.Popen(command, env=job | {"RANK": rank}, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=200)[0].decode() for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0] and "{" not in second
    for run, alone in zip(json.loads(first[first.index("{") :])["runs"], results, strict=True):
        assert run["perplexity"] == pytest.approx(alone.perplexity, rel=1e-5)
        assert run["divergence"] == pytest.approx(vars(alone.divergence), rel=2e-3)
        assert run["stats"]["computed_tokens"] == pytest.approx(run["stats"]["prompt_tokens"], rel=0.05)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["perplexity.json"] * 3
