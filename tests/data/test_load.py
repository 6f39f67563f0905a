import argparse
import subprocess
import sys
from collections import Counter

import pytest

from mmlu_fast.cli.data_flags import add_data_flags, data_arguments
from mmlu_fast.data import DataOptions, load_questions
from mmlu_fast.errors import DataError, UsageError
from tests.data.quiz import DICTS, EXPECTED, ROWS, content, delimited


def about(*subjects, text="Q"):
    return [
        {"subject": s, "question": f"{text}{i}", "choices": ["x", "y"], "answer": "A"} for i, s in enumerate(subjects)
    ]


def test_the_sample():
    found = load_questions("sample")
    assert (found.name, found.is_mmlu, found.is_whole_test) == ("sample (not MMLU)", False, False)
    assert set(found.categories.values()) == {"stem", "humanities", "social_sciences", "other"}
    assert {len(found.examples[question.subject]) for question in found.questions} == {5}
    assert Counter(question.answer for question in found.questions) == dict.fromkeys(range(4), 9)
    dev = load_questions("sample", split="dev", limit=2)
    assert dev.examples == found.examples
    assert dev.questions[:2] == found.examples["anatomy"][:2]


def test_selection():
    def chosen(subjects, **arguments):
        return [(q.subject, q.index) for q in load_questions("sample", subjects=subjects, **arguments).questions]

    assert chosen("other", limit=2) == [("nutrition", 0), ("nutrition", 1)]
    assert chosen("other", limit=1, scheme="original") == [("anatomy", 0), ("nutrition", 0)]
    assert chosen("World Religions, anatomy,") == chosen(["anatomy", "humanities", "anatomy"])
    assert chosen(None, limit=100) == chosen(None)
    found = load_questions("sample", subjects="anatomy")
    assert (list(found.examples), found.subcategories) == (["anatomy"], {"anatomy": "health"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subjects": "anatomi"}, "Did you mean 'anatomy'"),
        ({"subjects": []}, "at least one"),
        ({"subjects": 3}, "at least one"),
        *(({"limit": limit}, r"limit \(--limit\)") for limit in (0, -1, 0.5, True, "3")),
        ({"scheme": "paper"}, "scheme must be"),
        ({"split": None}, "--split"),
        ({"answer_bas": 0}, "Did you mean 'answer_base'"),
        ({"answer_base": 2}, "must be 0 or 1"),
        ({"answer_base": 0, "answer_format": "text"}, "drop answer_format"),
        ({"encoding": "rot13"}, "must be a text encoding"),
        ({"delimiter": ";;"}, "must be one character"),
        ({"columns": "title=Frage"}, "--columns"),
        ({"sound_only": "no"}, "True or False"),
        ({"data": None}, "must be a hub name"),
        ({"data": ""}, "is empty"),
        ({"data": DICTS, "split": "dev"}, "single table"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        load_questions(**{"data": "sample", **arguments})


@pytest.mark.parametrize(
    "option",
    [
        *((key, "x") for key in ("language", "data_revision", "sheet", "shots_sheet", "delimiter")),
        *((key, True) for key in ("sound_only", "header", "ragged_rows")),
        ("encoding", "utf-8"),
        ("answer_base", 1),
        ("columns", "question=Frage"),
    ],
)
@pytest.mark.parametrize("data", ["sample", about("law")], ids=["sample", "list"])
def test_an_option_that_does_not_apply_is_refused(data, option):
    key, value = option
    with pytest.raises(UsageError, match=rf"{key} \(--{key.replace('_', '-')}\) does not apply"):
        load_questions(data, **{key: value})


def test_own_subjects():
    found = load_questions(about("Tax Law", "Anatomy", "tax_law "))
    assert [(q.subject, q.index, q.text) for q in found.questions] == [
        ("Anatomy", 0, "Q1"),
        ("Tax Law", 0, "Q0"),
        ("Tax Law", 1, "Q2"),
    ]
    assert found.categories == {"Anatomy": "stem"}
    respelled = load_questions(about("CAFE\u0301", "café", "café", "café."))
    assert {question.subject for question in respelled.questions} == {"café"}


@pytest.mark.parametrize("name", ["shots.csv", "my_dev.csv"])
def test_shots_without_subjects_serve_every_subject(save, name):
    found = load_questions(about("art", "law"), shots_data=save(delimited(ROWS), name))
    assert content(found.examples["art"]) == content(found.examples["law"]) == EXPECTED
    assert [(shot.subject, shot.index) for shot in found.examples["law"]] == [("law", i) for i in range(4)]


def test_shots_with_subjects_serve_only_those(save):
    found = load_questions(about("art", "law"), shots_data=about("Law", "music", "law", text="S"))
    assert (found.examples["art"], [shot.text for shot in found.examples["law"]]) == ((), ["S0", "S2"])
    with pytest.raises(DataError, match=r"shots_data \(--shots-data\).*none of the subjects"):
        load_questions(about("art"), shots_data=save(delimited(ROWS), "anatomy_dev.csv"))


def test_flags_match_the_keywords(save):
    parser = argparse.ArgumentParser()
    add_data_flags(parser)
    unset = dict.fromkeys([*DataOptions.__annotations__, "subjects", "limit", "subset"])
    assert data_arguments(parser.parse_args([])) == {**unset, "data": "cais/mmlu", "split": "test", "seed": 0}
    path = save("7\tx\ty\tz\t2\n8\tx\ty\tz\t1\n")
    words = ["--data", str(path), "--no-header", "--answer-base", "0", "--delimiter", "tab", "--limit", "1"]
    found = load_questions(**data_arguments(parser.parse_args(words)))
    assert content(found.questions) == [("7", ("x", "y", "z"), 2)]


def test_nothing_heavy_is_imported():
    script = (
        "import sys, mmlu_fast.cli.data_flags; assert 'mmlu_fast.data' not in sys.modules;"
        "from mmlu_fast.data import load_questions; load_questions('sample'); print(*sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "numpy", "pyarrow", "openpyxl", "huggingface_hub"} & set(run.stdout.split())
