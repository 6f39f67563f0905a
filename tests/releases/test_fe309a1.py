"""What release fe309a1 published and stored. Everything in fe309a1/ was written by that release; never edit it."""

import argparse
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from mmlu_fast import compare, evaluate, load_result
from mmlu_fast.cli import build_parser
from mmlu_fast.errors import ResultError
from tests.tiny import QUICK, probs_of

RELEASE = Path(__file__).with_name("fe309a1")
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
SETTINGS = QUICK | {"device": "cpu"}


@pytest.mark.parametrize("name", INTERFACE["calls"])
def test_a_documented_call_keeps_its_arguments(name):
    module, attribute = name.split(":")
    found = getattr(importlib.import_module(module), attribute)
    released = INTERFACE["calls"][name]
    if not released:
        assert issubclass(found, Exception)
        return
    parameters = inspect.signature(found).parameters.values()
    now = [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters]
    positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional and set(released) <= set(now)
    assert all("=" in parameter or parameter.startswith("VAR_") for parameter in set(now) - set(released))


def test_commands_keep_their_flags():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in INTERFACE["flags"].items():
        assert set(flags) <= {flag for action in commands.choices[command]._actions for flag in action.option_strings}


def test_a_saved_result_opens_whole(tmp_path):
    result = load_result(RELEASE / "finished")
    assert result.save(tmp_path).read_bytes() == (RELEASE / "finished" / "result.json").read_bytes()
    parts = {name: getattr(result, name) for name in ("stats", "settings", "model", "data")}
    parts |= {"result": result, "question": result.questions[0], "comparison": compare(result, result)}
    for name, attributes in INTERFACE["attributes"].items():
        assert set(attributes) <= set(dir(parts[name]))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of a run's folder, and the model that it was made with."""

    def copy(name):
        model, form = RELEASE / "model", "loaded" if name == "loaded" else "by-name"
        if form == "loaded":
            model = transformers.AutoModelForCausalLM.from_pretrained(model)
        if INTERFACE["transformers"] != transformers.__version__:  # each version fills in other defaults
            monkeypatch.setattr("mmlu_fast.engine.model.fingerprint._config_text", lambda _: INTERFACE["configs"][form])
        return model, shutil.copytree(RELEASE / name, tmp_path / name)

    return copy


def test_a_finished_run_is_not_computed_again(stored):
    model, folder = stored("finished")
    result = evaluate(model, output=folder, **SETTINGS)
    assert (result.questions, result.stats.computed_tokens) == (load_result(RELEASE / "finished").questions, 0)


def test_its_journal_is_not_resumed_with_a_hook(stored):
    model, folder = stored("loaded")
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(ResultError, match="differs in code"):
        evaluate(model, output=folder, **SETTINGS)


@pytest.mark.filterwarnings("ignore:.*shortened")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("by-name", {}),
        ("loaded", {}),
        ("continuation", {"protocol": "continuation", "max_length": 150}),
        ("permuted", {"protocol": "original", "permute": True, "logprobs": False, "max_length": 300}),
    ],
)
def test_a_half_written_journal_resumes(stored, name, settings):
    model, folder = stored(name)
    resumed, whole = (evaluate(model, output=output, **SETTINGS | settings) for output in (folder, None))
    assert 0 < resumed.stats.computed_tokens < whole.stats.computed_tokens
    torch.testing.assert_close(probs_of(resumed), probs_of(whole), atol=1e-4, rtol=0)
    assert [q.rotations for q in resumed.questions] == [q.rotations for q in whole.questions]
