"""What each release stored still opens, is recognised as finished, and resumes."""

import shutil

import pytest
import transformers

from mmlu_fast import evaluate, load_result
from mmlu_fast.errors import ResultError
from tests.releases.stored import FIRST, RUNS, SECOND, arguments_of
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
def test_a_journal_of_8b21a63_resumes(name, tmp_path, server):
    folder, whole = copy_of(SECOND / "unfinished" / name, tmp_path), load_result(SECOND / "finished" / name)
    resumed = evaluate(**arguments_of(RUNS[name], tmp_path, server.url), output=folder)
    assert_same_answers(resumed, whole)
    if name != "permuted-reference":  # only its reference had begun
        assert 0 < resumed.stats.computed_tokens < whole.stats.computed_tokens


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
