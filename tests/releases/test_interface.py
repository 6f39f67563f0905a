"""The names, arguments and flags that each release documented."""

import argparse
import importlib
import inspect
import json
from operator import attrgetter

import pytest

from mmlu_fast import compare, load_result
from mmlu_fast.cli import build_parser
from mmlu_fast.data import DataOptions, load_questions
from tests.releases.stored import FIRST, SECOND

INTERFACES = {release.name: json.loads((release / "interface.json").read_text()) for release in (FIRST, SECOND)}
CALLS = [(release, name) for release, interface in INTERFACES.items() for name in interface["calls"]]


def assert_takes(function, released):
    """Every call that the released signature allowed still means the same."""
    parameters = inspect.signature(function).parameters.values()
    now = [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters]
    positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in parameter or parameter.startswith("VAR_") for parameter in set(now) - set(released))


@pytest.fixture(scope="module")
def objects():
    """One of each kind of object whose attributes are documented."""
    result, loaded, subset, permuted, with_reference = (
        load_result(SECOND / "finished" / name) for name in ("by-name", "loaded", "subset", "permuted", "reference")
    )
    comparison = compare(result, with_reference)
    parts = ("stats", "settings", "model", "data", "breakdown", "calibration", "letter_bias")
    return {name: getattr(result, name) for name in parts} | {
        "result": result,
        "question": result.questions[0],
        "score": result.total,
        "estimate": subset.estimate,
        "divergence": with_reference.divergence,
        "breakdown_entry": result.breakdown.total,
        "letter": result.letter_bias.letters["A"],
        "robustness": permuted.robustness,
        "comparison": comparison,
        "subject_comparison": comparison.subjects["anatomy"],
        "comparisons": compare(result, with_reference, loaded),
        "question_set": load_questions("sample"),
    }


@pytest.mark.parametrize(("release", "name"), CALLS)
def test_a_documented_call_keeps_its_arguments(release, name):
    module, attribute = name.split(":")
    found = attrgetter(attribute)(importlib.import_module(module))
    if released := INTERFACES[release]["calls"][name]:
        assert_takes(found, released)
    else:
        assert issubclass(found, Exception)


def test_documented_methods_and_data_options_keep_their_arguments(objects):
    interface = INTERFACES[SECOND.name]
    for name, released in interface["methods"].items():
        kind, method = name.split(".")
        assert_takes(getattr(objects[kind], method), released)
    assert set(interface["data_options"]) <= set(DataOptions.__annotations__)


@pytest.mark.parametrize("release", INTERFACES)
def test_objects_keep_their_attributes(release, objects):
    for kind, attributes in INTERFACES[release]["attributes"].items():
        assert set(attributes) <= set(dir(objects[kind])), kind


@pytest.mark.parametrize("release", INTERFACES)
def test_commands_keep_their_flags(release):
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in INTERFACES[release]["flags"].items():
        assert set(flags) <= {flag for action in commands.choices[command]._actions for flag in action.option_strings}
