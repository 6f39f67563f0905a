import os
import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

from mmlu_fast import evaluate, load_result
from mmlu_fast.errors import ResultError
from tests.evaluation.interrupted import contents, interrupt
from tests.tiny import QUICK, assert_scores, make_model, make_tokenizer, own_logprobs, saved

SMALL_PACKS = QUICK | {"pack_tokens": 64}


@pytest.mark.parametrize("damage", ["none", "torn end", "flipped digit"])
@pytest.mark.parametrize("settings", [{}, {"permute": True}, {"protocol": "continuation", "pack_tokens": 32}])
def test_an_interrupted_run_goes_on(llama, tokenizer, tmp_path, damage, settings):
    settings = SMALL_PACKS | settings
    whole = evaluate(llama, tokenizer, **settings)
    interrupt(llama, tokenizer, output=tmp_path, **settings)
    journal = tmp_path / "journal.jsonl"
    text = journal.read_bytes()
    if damage != "none":
        at = text.rindex(b"[-") + 2
        journal.write_bytes(text[:-9] if damage == "torn end" else text[:at] + b"9" + text[at:])
    with pytest.raises(ResultError, match="unfinished"):
        load_result(tmp_path)
    resumed = evaluate(llama, tokenizer, output=tmp_path, **settings)
    assert_scores(resumed, own_logprobs(llama, tokenizer, settings.get("protocol", "lm-eval")), 5e-4)
    assert [q.rotations for q in resumed.questions] == [q.rotations for q in whole.questions]
    assert 0 < resumed.stats.computed_tokens < whole.stats.computed_tokens
    assert resumed.stats.prompt_tokens == whole.stats.prompt_tokens
    again = evaluate(llama, tokenizer, output=tmp_path, **settings)
    assert (again.questions, again.stats.computed_tokens) == (resumed.questions, 0)


def test_sigkill_in_a_streamed_run(llama, llama_folder, tokenizer, tmp_path):
    settings = QUICK | {"max_memory": "360KiB", "device": "cpu", "output": str(tmp_path)}
    code = f"""
import os, signal, mmlu_fast
from mmlu_fast.results.journal import Journal
own = Journal.append
Journal.append = lambda *args: (own(*args), os.kill(os.getpid(), signal.SIGKILL))
mmlu_fast.evaluate({str(llama_folder)!r}, **{settings!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    resumed, whole = evaluate(llama_folder, **settings), evaluate(llama_folder, **settings | {"output": None})
    assert resumed.stats.streamed and resumed.stats.computed_tokens < whole.stats.computed_tokens
    assert_scores(resumed, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("room", [2400, 3400])  # the journal fills the disk, or the result does
def test_a_full_disk_loses_nothing(llama, tokenizer, tmp_path, room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ResultError, match="cannot save"):
            evaluate(llama, tokenizer, output=tmp_path, **SMALL_PACKS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = evaluate(llama, tokenizer, output=tmp_path, **SMALL_PACKS)
    assert_scores(resumed, own_logprobs(llama, tokenizer))
    assert resumed.stats.computed_tokens < evaluate(llama, tokenizer, **SMALL_PACKS).stats.computed_tokens


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("change", ["weights", "config", "questions", "shots", "tokenizer"])
def test_another_run_is_refused_and_left_whole(tokenizer, tmp_path, finished, by_name, change):
    def given(model):
        return saved(model, tokenizer, tmp_path / "model") if by_name else model

    folder = tmp_path / "run"
    (evaluate if finished else interrupt)(given(make_model("llama")), tokenizer, output=folder, **SMALL_PACKS)
    before, other = contents(folder), make_model("llama", rms_norm_eps=0.1 if change == "config" else 1e-6)
    if change == "weights":
        other.model.layers[1].mlp.up_proj.weight.data[17, 5] += 1e-3
    if change == "tokenizer":
        tokenizer = make_tokenizer(template="$A")
    changes = {"questions": {"subjects": ["anatomy"]}, "shots": {"shots": 1}}.get(change, {})
    with pytest.raises(ResultError, match=f"holds another run, which differs in .*{change}"):
        evaluate(given(other), tokenizer, output=folder, **SMALL_PACKS | changes)
    assert contents(folder) == before


def test_a_copied_checkpoint_is_the_same_model(llama_folder, tmp_path):
    evaluate(llama_folder, output=tmp_path / "run", **QUICK)
    copy = shutil.copytree(llama_folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert evaluate(copy, output=tmp_path / "run", **QUICK).stats.computed_tokens == 0


def test_a_folder_in_use_is_refused(llama, tokenizer, tmp_path):
    result = evaluate(llama, tokenizer, **QUICK)
    with FileLock(tmp_path / ".lock"):
        with pytest.raises(ResultError, match="in use"):
            evaluate(llama, tokenizer, output=tmp_path, **QUICK)
        with pytest.raises(ResultError, match="in use"):
            result.save(tmp_path, overwrite=True)


def test_an_output_that_is_a_file_is_refused_at_once(llama, tokenizer):
    with pytest.raises(ResultError, match="cannot save in"):
        evaluate(llama, tokenizer, output=os.devnull, **QUICK)
