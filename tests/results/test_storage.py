import copy
import json
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmlu_fast import load_result
from mmlu_fast.errors import ResultError
from mmlu_fast.results.storage import record_to_json, write_atomically
from tests.analysis.synthetic import hostile, question, result_of, varied, without

VERSION_1 = Path(__file__).with_name("version_1.json")


@pytest.fixture
def document():
    return json.loads(VERSION_1.read_text())


def reopened(document, folder):
    (folder / "result.json").write_text(json.dumps(document))
    return load_result(folder)


def places(value, place=()):
    """The key path of everything in a JSON document."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*place, key)
        yield from places(member, (*place, key))


def parent_of(document, place):
    for key in place[:-1]:
        document = document[key]
    return document


@pytest.mark.parametrize("result", [varied(), without(varied(), "probs", "logprobs"), hostile()], ids=range(3))
def test_a_result_survives_the_round_trip(result, tmp_path):
    path = result.save(tmp_path / "new" / "folder")
    assert load_result(path.parent) == load_result(str(path)) == result
    assert os.listdir(path.parent) == ["result.json"]


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_any_text_survives_and_is_safe_to_print(tmp_path, text):
    result = result_of([question(subject=text, text=text + "\udc80")], name=text)
    assert load_result(result.save(tmp_path, overwrite=True)) == result
    assert record_to_json(result).isascii() and record_to_json(result).replace("\n", "").isprintable()


def test_the_file_is_strict_json_with_minus_infinity_and_an_undefined_error(tmp_path):
    path = result_of([question(probs=(1.0, 0.0))]).save(tmp_path)
    summary = json.loads(path.read_text(), parse_constant=pytest.fail)["summary"]
    assert summary["subjects"] == {"sums": {"accuracy": 1.0, "stderr": None, "count": 1}}
    assert load_result(path).questions[0].logprobs[1] == -math.inf


def test_numpy_numbers_are_saved_as_numbers(tmp_path):
    result = result_of([question(np.int64(3), answer=np.int32(1), probs=[np.float32(0.75), np.float32(0.25)])])
    assert load_result(result.save(tmp_path)) == result


def test_version_1_stays_readable():
    result = load_result(VERSION_1)
    assert (result.accuracy, result.categories["stem"].accuracy) == (2 / 3, 0.5)
    assert result.questions[1].rotations == (1, 1, 0)
    assert result.questions[1].logprobs[2] == -math.inf
    assert result.settings.chat_template_args == {"enable_thinking": False}


def test_every_missing_field_is_refused(document, tmp_path):
    free_keys = {("versions",), ("warnings",), ("data", "subcategories"), ("settings", "chat_template_args")}
    for place in places(document):
        if place[:-1] in free_keys:
            continue
        damaged = copy.deepcopy(document)
        del parent_of(damaged, place)[place[-1]]
        with pytest.raises(ResultError, match="damaged"):
            reopened(damaged, tmp_path)


def test_every_mistyped_field_is_refused(document, tmp_path):
    for place in places(document):
        if place[:-1] == ("settings", "chat_template_args"):
            continue
        for wrong in ([[]], {"x": []}, True, "text", math.nan):
            damaged = copy.deepcopy(document)
            original = parent_of(damaged, place)[place[-1]]
            if type(original) is type(wrong) is not float or (original is None and wrong == "text"):
                continue
            parent_of(damaged, place)[place[-1]] = wrong
            with pytest.raises(ResultError, match="damaged"):
                reopened(damaged, tmp_path)


@pytest.mark.parametrize(
    ("place", "value", "complaint"),
    [
        (("questions", 1, "answer"), 3, r"questions\[1\].answer is 3"),
        (("questions", 1, "prediction"), -1, "prediction is -1: .* greater than or equal to 0"),
        (("questions", 1, "prediction"), 0, "not the most probable"),
        (("questions", 1, "prediction"), None, "not the most probable"),
        (("questions", 1, "probs"), [1.5, -0.5, 0], "probs is out of range"),
        (("questions", 1, "probs"), [0.1, 0.2, 0], "adds up to 0.3"),
        (("questions", 1, "probs"), None, "some questions only"),
        (("questions", 1, "logprobs", 0), 2.0, "logprobs is out of range"),
        (("questions", 1, "logprobs", 0), -(10**400), r"logprobs\[0\] is -1000"),
        (("questions", 1, "rotations", 0), 2, "does not begin with the prediction"),
        (("questions", 1, "index"), 0, "repeats row 0 of sums"),
        (("questions", 1, "answer"), 1, "summary.accuracy is 0.66.* questions give 1.0"),
        (("questions",), [], "questions is empty"),
        (("stats", "seconds"), -1, "not a duration"),
        (("format_version",), 0, "below 1"),
        (("format_version",), 3, "format version 3, newer .* Upgrade"),
    ],
)
def test_a_bad_value_is_named(document, tmp_path, place, value, complaint):
    parent_of(document, place)[place[-1]] = value
    with pytest.raises(ResultError, match=complaint):
        reopened(document, tmp_path)


def test_truncated_and_foreign_files_are_refused(tmp_path):
    whole = VERSION_1.read_bytes().rstrip()
    for content in [*(whole[:end] for end in range(0, len(whole), 97)), b"[]", b"\xff\x00\x80", b"[" * 10**5]:
        (tmp_path / "result.json").write_bytes(content)
        with pytest.raises(ResultError, match=r"result\.json is damaged"):
            load_result(tmp_path)


def test_an_absent_run_and_an_unfinished_one_are_told_apart(tmp_path):
    with pytest.raises(ResultError, match="no result at"):
        load_result(tmp_path)
    (tmp_path / "journal.jsonl").touch()
    with pytest.raises(ResultError, match=r"unfinished\. Run the same command again"):
        load_result(tmp_path)


def test_a_result_that_could_not_be_read_back_is_not_written(tmp_path):
    sound = result_of([question()])
    sound.save(tmp_path)
    for unsound in (
        result_of([replace(question(), probs=(math.nan,) * 4)]),
        result_of([question()], chat_template_args={"tools": object()}),
    ):
        with pytest.raises(ResultError, match="cannot be saved"):
            unsound.save(tmp_path, overwrite=True)
    assert load_result(tmp_path) == sound


def test_saving_under_a_file_says_where(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ResultError, match=r"cannot save the result as .*file"):
        varied().save(tmp_path / "file")


@pytest.mark.parametrize(("step", "failure"), [("fsync", OSError), ("replace", KeyboardInterrupt)])
def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch, step, failure):
    def fail(*_):
        raise failure

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(failure):
        write_atomically(tmp_path / "file", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "text"

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(tmp_path / "pipe", "text")
        assert reader.read() == "text"
