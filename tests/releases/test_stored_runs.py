"""What each release stored still opens, is recognised as finished, and resumes."""

import shutil

import pytest
import transformers

from mmlu_fast import evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.errors import MMLUFastError, ResultError
from mmlu_fast.results.journal import Journal
from tests.evaluation.interrupted import interrupt
from tests.releases.stored import FIRST, RUNS, RUNS_UNDER_OLD_DEFAULTS, SECOND, arguments_of
from tests.server.mock import Mock
from tests.tiny import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::mmlu_fast.MMLUFastWarning")
RESULTS = [FIRST / "finished", *sorted((SECOND / "finished").iterdir())]


@pytest.fixture(scope="module")
def server():
    mock = Mock()
    yield mock
    mock.close()


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "run")


def assert_same_answers(found, expected):
    for name in ("prediction", "rotations", "generation", "cut_off", "top_agrees"):
        assert [getattr(q, name) for q in found.questions] == [getattr(q, name) for q in expected.questions]
    for ours, theirs in zip(found.questions, expected.questions, strict=True):
        assert ours.probs == pytest.approx(theirs.probs, abs=1e-4)
        assert ours.kl == pytest.approx(theirs.kl, abs=1e-4)


@pytest.mark.parametrize("folder", RESULTS, ids=lambda folder: folder.name)
def test_a_saved_result_opens_whole(folder, tmp_path):
    assert load_result(folder).save(tmp_path).read_bytes() == (folder / "result.json").read_bytes()


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_of_8b21a63_is_not_computed_again(name, tmp_path, server):
    stored = SECOND / "finished" / name
    result = evaluate(**arguments_of(RUNS[name], tmp_path, server.url), output=copy_of(stored, tmp_path))
    assert (result.questions, result.stats.computed_tokens) == (load_result(stored).questions, 0)


@pytest.mark.parametrize("name", RUNS)
def test_a_journal_of_8b21a63_resumes(name, tmp_path, server, monkeypatch):
    folder, whole = copy_of(SECOND / "unfinished" / name, tmp_path), load_result(SECOND / "finished" / name)
    begun, written_to, append = {path.parent for path in folder.rglob("journal.jsonl")}, set(), Journal.append
    monkeypatch.setattr(Journal, "append", lambda own, answers: written_to.add(own.folder) or append(own, answers))
    resumed = evaluate(**arguments_of(RUNS[name], tmp_path, server.url), output=folder)
    assert_same_answers(resumed, whole)
    assert 0 < resumed.stats.computed_tokens < whole.stats.computed_tokens
    assert written_to <= {folder, *begun}  # a reference goes on in the journal that it had


def test_an_old_journal_that_is_interrupted_again_keeps_both_attempts_work(tmp_path):
    folder, arguments = copy_of(SECOND / "unfinished" / "permuted", tmp_path), arguments_of(RUNS["permuted"], tmp_path)
    once = evaluate(**arguments, output=shutil.copytree(folder, tmp_path / "once"))
    interrupt(**arguments, output=folder, pack_tokens=16, after=1)
    twice = evaluate(**arguments, output=folder)
    assert_same_answers(twice, load_result(SECOND / "finished" / "permuted"))
    assert twice.stats.computed_tokens < once.stats.computed_tokens


@pytest.mark.parametrize("state", ["unfinished", "finished"])
@pytest.mark.parametrize(
    ("name", "change", "difference"),
    [
        ("by-name", {"model": FIRST / "model"}, "behaviour"),
        ("cot", {"model": FIRST / "model"}, "behaviour"),
        ("hooked", {"form": "loaded"}, "behaviour"),
        ("reference", {"reference": SECOND / "model"}, "(reference|behaviour)"),
        ("permuted", {"form": "rebuilt-tokenizer"}, "tokens"),
        ("unifiedqa", {"max_new_tokens": 5}, "max_new_tokens"),
    ],
)
def test_an_old_run_is_not_taken_for_another(name, change, difference, state, tmp_path):
    arguments = arguments_of(RUNS[name] | change, tmp_path)
    arguments["model"] = change.get("model", arguments["model"])
    with pytest.raises(ResultError, match=f"holds another run, which differs in {difference}"):
        evaluate(**arguments, output=copy_of(SECOND / state / name, tmp_path))


@pytest.mark.parametrize("state", ["unfinished", "finished"])
@pytest.mark.parametrize(
    ("name", "advice", "argument"),
    [
        ("thinking", 'chat="as-is"', {"chat": "as-is"}),
        ("always-thinking", 'chat="as-is"', {"chat": "as-is"}),
        ("dropped-system-prompt", 'chat="as-is"', {"chat": "as-is"}),
        ("server-chat", 'chat="as-is"', {"chat": "as-is"}),
        ("rebuilt-tokenizer", "auto_tokenizer=True", {"auto_tokenizer": True}),
        ("given-away", "data_as_is=True", {"data_as_is": True}),
    ],
)
def test_a_run_under_an_old_default_is_told_how_to_go_on(name, advice, argument, state, tmp_path, server, monkeypatch):
    def heeds_the_thinking_switch(handler, body):
        if "chat_template_kwargs" in body:
            return handler.send(200, server.completion(body | {"messages": [*body["messages"], "no thinking"]}))

    monkeypatch.setattr(server, "rule", heeds_the_thinking_switch)
    folder, whole = copy_of(SECOND / state / name, tmp_path), load_result(SECOND / "finished" / name)
    arguments = arguments_of(RUNS_UNDER_OLD_DEFAULTS[name], tmp_path, server.url) | {"output": folder}
    with pytest.raises(MMLUFastError, match=advice):
        evaluate(**arguments)
    resumed = evaluate(**arguments | argument)
    assert_same_answers(resumed, whole)
    assert resumed.stats.computed_tokens < whole.stats.computed_tokens


@pytest.mark.parametrize(
    ("name", "flags", "advice"),
    [("thinking", ["--chat"], "--chat-as-is"), ("rebuilt-tokenizer", [], "--auto-tokenizer")],
)
def test_the_same_command_goes_on_with_the_flag_that_it_is_told(name, flags, advice, tmp_path, capsys):
    folder = copy_of(SECOND / "unfinished" / name, tmp_path)
    model = arguments_of(RUNS_UNDER_OLD_DEFAULTS[name], tmp_path)["model"]
    data = ["--data=sample", "--subjects=anatomy,astronomy", "--limit=3", "--shots=1"]
    command = ["run", str(model), *data, *flags, "--device=cpu", "--no-progress", f"--output={folder}"]
    assert main(command) == 2
    assert advice in capsys.readouterr().err
    assert main([*command, advice]) == 0
    assert_same_answers(load_result(folder), load_result(SECOND / "finished" / name))


def test_a_finished_run_of_fe309a1_is_not_computed_again(tmp_path):
    result = evaluate(FIRST / "model", output=copy_of(FIRST / "finished", tmp_path), device="cpu", **QUICK)
    assert (result.questions, result.stats.computed_tokens) == (load_result(FIRST / "finished").questions, 0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("by-name", {}),
        ("loaded", {}),
        ("continuation", {"protocol": "continuation", "max_length": 150}),
        ("permuted", {"protocol": "original", "permute": True, "logprobs": False, "max_length": 300}),
    ],
)
def test_a_journal_of_fe309a1_resumes(name, settings, tmp_path):
    model, settings = FIRST / "model", QUICK | {"device": "cpu"} | settings
    if name == "loaded":
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    resumed, whole = (evaluate(model, output=output, **settings) for output in (copy_of(FIRST / name, tmp_path), None))
    assert 0 < resumed.stats.computed_tokens < whole.stats.computed_tokens
    assert_same_answers(resumed, whole)


def test_a_journal_of_fe309a1_is_not_resumed_with_a_hook(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(FIRST / "model")
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(ResultError, match="holds another run"):
        evaluate(model, output=copy_of(FIRST / "loaded", tmp_path), **QUICK)
