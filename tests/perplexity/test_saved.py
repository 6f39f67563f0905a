"""`output=`: an interrupted study goes on, and no saved figure is given for another model or text."""

import json
import shutil
from itertools import count

import pytest
import torch

from mmlu_fast import evaluate, perplexity
from mmlu_fast.engine import Run, divergence
from mmlu_fast.engine.memory import saved_wave
from mmlu_fast.errors import ModelError, ResultError
from mmlu_fast.evaluation.perplexity.kept_states import KeptStates
from mmlu_fast.results.journal import Journal
from tests.evaluation.interrupted import contents
from tests.evaluation.test_reference import nudged
from tests.perplexity.plain import SMALL, TEXT, assert_as_plain
from tests.tiny import QUICK

SETTINGS = SMALL | {"noise_floor": False, "pack_tokens": 64}


def interrupt(owner, method, *args, after, **settings):
    """Run a study that is stopped by Ctrl-C once a method has been called so often."""
    original, calls = getattr(owner, method), count(1)

    def stopping(*arguments, **keywords):
        original(*arguments, **keywords)
        if next(calls) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, stopping)
        patch.setattr(divergence, "_MOST_SECONDS", 0)
        patch.setattr("mmlu_fast.engine.loop._GATHER_SECONDS", 0)
        perplexity(*args, **settings)


@pytest.fixture
def scored(monkeypatch):
    """For each of the engine's runs, how many chunks it was to score."""
    counts, score = [], Run.score
    monkeypatch.setattr(
        Run, "score", lambda run, share, bar: counts.append(9 - len(share.done)) or score(run, share, bar)
    )
    return counts


@pytest.mark.parametrize(("damage", "reference_chunks"), [(None, 4), ("torn", 5), ("a changed byte", 7)])
def test_an_interrupted_reference_goes_on(family, tokenizer, tmp_path, scored, damage, reference_chunks):
    settings = SETTINGS | {"reference": family.folders.base, "output": tmp_path}
    interrupt(KeptStates, "add", family.folders.far, TEXT, after=5, **settings)
    (states,) = tmp_path.glob(".reference/*/states-0.bin")
    data = bytearray(states.read_bytes())
    if damage == "torn":
        del data[-10:]
    elif damage:
        data[len(data) // 2] ^= 1  # in the third of the five chunks
    states.write_bytes(data)
    assert_as_plain(perplexity(family.folders.far, TEXT, **settings), family.far, tokenizer, reference=family.base)
    assert scored == [9, reference_chunks, 9]
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["perplexity.json"]


def test_an_interrupted_variant_goes_on_and_a_finished_one_is_not_run(family, tokenizer, tmp_path, scored):
    near, far = family.folders.near, family.folders.far
    settings = SETTINGS | {"reference": family.folders.base, "output": tmp_path}
    interrupt(Journal, "append", far, TEXT, after=1, **settings)
    (journal,) = tmp_path.glob("*/journal.jsonl")
    saved_chunks = journal.read_text().count('"chunk_kl"')
    first = perplexity(far, TEXT, **settings)
    assert_as_plain(first, family.far, tokenizer, reference=family.base)
    assert 0 < saved_chunks < 9 and scored == [9, 9, 1, 9 - saved_chunks]  # one chunk shows the reference's head

    scored.clear()
    again, added = perplexity([far, near], TEXT, name=["mine", "near"], **settings)
    assert (again.chunks, again.model.name, again.stats.computed_tokens) == (first.chunks, "mine", 0)
    assert_as_plain(added, family.near, tokenizer, reference=family.base)
    assert perplexity(far, TEXT, **settings).divergence == first.divergence and scored == [9, 9]


def test_a_streamed_wave_is_resumed(family, tokenizer, tmp_path, never_resident, monkeypatch):
    monkeypatch.setattr(saved_wave, "SECONDS_BETWEEN", 0)
    settings = SETTINGS | {"output": tmp_path, "max_memory": "100MiB", "device": "cpu"}
    interrupt(saved_wave.WaveFile, "write_if_due", family.folders.far, TEXT, after=3, **settings)
    result = perplexity(family.folders.far, TEXT, **settings)
    assert_as_plain(result, family.far, tokenizer)
    assert result.stats.computed_tokens < result.stats.prompt_tokens / 2


@pytest.mark.parametrize("finished", [True, False])
def test_a_folder_of_another_run_is_refused_and_kept(family, tmp_path, finished):
    model, reference = (shutil.copytree(family.folders.far, tmp_path / name) for name in ("model", "reference"))
    settings = SETTINGS | {"model": model, "text": TEXT, "reference": reference, "output": tmp_path / "run"}
    perplexity(**settings) if finished else interrupt(Journal, "append", after=1, **settings)
    before = contents(tmp_path / "run")

    def assert_refused(difference, **changes):
        with pytest.raises(ResultError, match=f"differs in {difference}"):
            perplexity(**settings | changes)
        assert contents(tmp_path / "run") == before

    assert_refused("text", text=TEXT.replace("the", "The", 1))
    assert_refused(r"context \(32, not 16\)", context=16)
    assert_refused("chunks", chunks=8)
    assert_refused("dtype", dtype="bfloat16")
    assert_refused("reference", reference=None)
    family.near.save_pretrained(reference)
    assert_refused(r"reference \(its weights")
    family.near.save_pretrained(model)
    assert_refused(r"model \(weights")
    if not finished:
        with pytest.raises(ResultError, match="differs in kind"):
            evaluate(model, output=next((tmp_path / "run").glob("*model")), **QUICK)


def test_weights_that_change_while_the_reference_runs_are_not_scored(family, tmp_path, monkeypatch):
    model, add = shutil.copytree(family.folders.far, tmp_path / "model"), KeptStates.add

    def add_and_replace(kept, number, *rest):
        add(kept, number, *rest)
        if number == 0:
            family.near.save_pretrained(model)

    monkeypatch.setattr(KeptStates, "add", add_and_replace)
    with pytest.raises(ModelError, match="changed"):
        perplexity(model, TEXT, reference=family.folders.base, output=tmp_path / "run", **SETTINGS)


@pytest.mark.parametrize(("changed", "difference"), [("model", "behaviour"), ("reference", "reference")])
def test_a_loaded_model_is_asked_again(llama, tokenizer, tmp_path, changed, difference):
    settings = SETTINGS | {"model": nudged(llama), "reference": llama, "tokenizer": tokenizer, "output": tmp_path}
    assert perplexity(text=TEXT, **settings).chunks == perplexity(text=TEXT, **settings).chunks
    settings[changed].model.layers[1].mlp.act_fn = torch.nn.GELU()
    with pytest.raises(ResultError, match=f"differs in {difference} .*9 chunks get another score"):
        perplexity(text=TEXT, **settings)


def test_a_damaged_result_is_refused(family, tmp_path):
    settings = SETTINGS | {"reference": family.folders.base, "output": tmp_path}
    perplexity(family.folders.far, TEXT, **settings)
    (path,) = tmp_path.glob("*/perplexity.json")
    sound = path.read_text()
    for damage, complaint in [
        (lambda run: run.update(format_version=2), "format version 2, newer"),
        (lambda run: run["chunks"][3].update(logprob=-1.0), "summary.perplexity is .* but the chunks give"),
        (lambda run: run["chunks"][3].update(kl=run["chunks"][4]["kl"]), "summary.divergence.mean"),
        (lambda run: run["chunks"][3].update(kl="AAAAAA=="), r"chunks\[3\] needs a KL"),
        (lambda run: run["chunks"].pop(), "summary.perplexity"),
        (lambda run: run["chunks"].clear(), "chunks are missing"),
        (lambda run: run["settings"].pop("context"), "settings.context is missing"),
    ]:
        damage(document := json.loads(sound))
        path.write_text(json.dumps(document))
        with pytest.raises(ResultError, match=complaint):
            perplexity(family.folders.far, TEXT, **settings)
