"""Layouts that public question sets have. The rows are model-written."""

import json
import re

import pytest

from mmlu_fast.data import load_questions
from mmlu_fast.data.positions import refers_to_positions
from mmlu_fast.errors import DataError, MMLUFastWarning, UsageError
from tests.data.quiz import DICTS, EXPECTED, HEADER, ROWS, content, delimited, json_lines, parquet, read

BEES = [("What do bees make?", ("milk", "honey"), 1)]
ASKED, TWO = {"question": BEES[0][0]}, ["milk", "honey"]
LAYOUTS = {
    "ARC": ASKED | {"id": "x1", "choices": {"text": TWO, "label": ["A", "B"]}, "answerKey": "B"},
    "ARC, numbered": ASKED | {"choices": {"text": TWO, "label": ["1", "2"]}, "answerKey": "2"},
    "labels out of order": ASKED | {"choices": {"text": TWO, "label": ["B", "A"]}, "answerKey": "A"},
    "CommonsenseQA": {
        "answerKey": "B",
        "question": {"stem": BEES[0][0], "choices": [{"label": "A", "text": "milk"}, {"label": "B", "text": "honey"}]},
    },
    "a list of objects": ASKED | {"choices": [{"text": text} for text in TWO], "answer": "B"},
    "AGIEval": ASKED | {"passage": None, "options": ["(A)milk", "(B)honey"], "label": "B", "answer": None},
    "AQuA": ASKED | {"options": ["A)milk", "B)honey"], "correct": "B", "rationale": "Bees are known for it."},
    "a labelled answer": ASKED | {"options": ["A. milk", "B. honey"], "answer": "B. honey"},
    "MedMCQA": ASKED | {"opa": "milk", "opb": "honey", "cop": "b", "choice_type": "single", "exp": "They just do so."},
    "MedQA": ASKED | {"options": {"A": "milk", "B": "honey"}, "answer": "honey", "answer_idx": "B"},
    "HellaSwag": {"ctx": BEES[0][0], "ctx_a": "What do bees", "endings": TWO, "label": "B", "split": "val"},
    "TruthfulQA": ASKED | {"mc1_targets": {"choices": TWO, "labels": [0, 1]}},
    "OpenBookQA": {"question_stem": BEES[0][0], "choices": {"text": TWO, "label": ["A", "B"]}, "answerKey": "B"},
    "an answer in a list": ASKED | {"options": TWO, "label": ["B"]},
    "nested namesakes": {
        "prompt": BEES[0][0],
        "choices": TWO,
        "answer": "B",
        "meta": {"question": "x", "options": ["y", "z"]},
    },
    "BIG-bench": {"input": BEES[0][0], "target_scores": {"milk": 0.5, "honey": 1}, "target": "honey"},
    "choices with marks": ASKED | {"options": {"milk": False, "honey": True}},
    "BIG-Bench Hard": {"input": "What do bees make?\nOptions:\n(A) milk\n(B) honey", "target": "(B)"},
    "a whole prompt": {"prompt": "What do bees make?\n\nA. milk\nB. honey\nAnswer:", "answer": "honey"},
    "choices in a line": {"question": "What do bees make? a) milk b) honey", "answer": "B"},
    "the choices twice": ASKED | {"choices": TWO, "options": TWO, "answer": "B"},
    "a label that is no answer": ASKED | {"choices": TWO, "answer": "B", "label": "easy"},
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("write", [json_lines, json.dumps, parquet])
def test_a_common_layout_needs_no_option(save, name, write):
    assert read(save(write([LAYOUTS[name]]), "quiz")) == BEES


def test_scores_belong_to_their_own_rows_choices(save):
    scores = [{"a.b": 0, "A": 1}, {"A": 1, "B": 0}, {"10": 0, "20": 0, "1": 1}]
    rows = [{"input": "Which?", "target_scores": own} for own in scores]
    expected = [("Which?", ("a.b", "A"), 1), ("Which?", ("A", "B"), 0), ("Which?", ("10", "20", "1"), 2)]
    table = delimited([["input", "target_scores"], *(["Which?", json.dumps(own)] for own in scores)])
    assert read(rows) == read(save(json.dumps({"name": "x", "examples": rows}))) == read(save(table)) == expected
    assert read([ASKED | {"choices": {"A": 1, "B": 0}, "answer": "B"}])[0][1:] == (("1", "0"), 1)


@pytest.mark.parametrize(
    ("text", "question", "choices"),
    [
        ("Which hold?\n(a) x\n(b) y\nA. (a)\nB. both", "Which hold?\n(a) x\n(b) y", ("(a)", "both")),
        ("A: Hi\nB: Hello\nWho began?\nA: Ann\nB: Bob", "A: Hi\nB: Hello\nWho began?", ("Ann", "Bob")),
        ("Which runs?\n(A) x\n    y\n(B) z\n    w", "Which runs?", ("x\n    y", "z\n    w")),
        ("Pick one of these options: (A) f(B) (B) g", "Pick one of these options:", ("f(B)", "g")),
    ],
)
def test_choices_are_taken_from_the_end_of_the_question(save, text, question, choices):
    assert read(save(delimited([["input", "target"], [text, "B"]], delimiter=";"))) == [(question, choices, 1)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ASKED | {"target_scores": {"wax": 1, "honey": 1, "milk": 0}}, "2 choices share the highest score"),
        (ASKED | {"target_scores": {"milk": 0, "honey": 1}, "target": "milk"}, "they disagree"),
        (ASKED | {"choices": TWO}, "no column for the answer"),
        (ASKED | {"answer": "honey"}, "no lettered choices in the question"),
        ({"question": "Which? (A) x (B) y (C) both (A) and (B)", "answer": "C"}, "labels in the question run"),
        ({"question": "Which?\nA) x\nB) y\nBe brief.", "answer": "B"}, "'Be brief.' may be more of the last choice"),
        (ASKED | {"answer": "honey", "distractors": TWO}, "also among the wrong ones"),
        (ASKED | {"answer": "honey", "wrong_answers": "milk; wax"}, "not a list"),
        (ASKED | {"answer": "honey", "gold": "wax", "wrong": "milk"}, "--columns answer=gold"),
    ],
)
def test_a_row_with_no_one_reading_is_refused(row, message):
    with pytest.raises(DataError, match=f"item 1: .*{message}"):
        read([row])


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        (["Question", "Answer"], ["What do bees make?\n(A) milk\n(B) honey", "B"]),
        (["Question", "Correct Answer", "Incorrect Answer 1"], [BEES[0][0], "honey", "milk"]),
    ],
)
def test_a_header_with_many_unread_columns_gives_one_warning(save, names, cells):
    notes = [f"What did reviewer {number} make of it?" for number in range(30)]
    path = save(delimited([[*names, *notes], [*cells, *["this one seems fair"] * 30]]))
    with pytest.warns(MMLUFastWarning, match="does not see columns .* and 25 more") as warned:
        ((text, choices, answer),) = read(path)
    assert (len(warned), text, sorted(choices), choices[answer]) == (1, BEES[0][0], sorted(TWO), "honey")


def test_a_letter_settles_a_text_that_fits_two_choices():
    row = ASKED | {"options": ["wax", "honey", "honey"], "answer": "honey", "answer_idx": "C"}
    assert read([row])[0][2] == 2


def test_initials_in_a_few_rows_are_not_labels():
    row = {"question": "Who?", "choices": ["A. Lincoln", "B. Franklin"], "answer": 0}
    assert read([*DICTS, row])[-1][1] == ("A. Lincoln", "B. Franklin")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (delimited([[*HEADER[:-1], "correct", "label"], *([*r[:-1], i % 2, r[-1]] for i, r in enumerate(ROWS))]), None),
        (delimited([f"q{i}", "misc", *row] for i, row in enumerate([["Why so?", *ROWS[0][1:]]])), None),
        (delimited([*row[:-1], "A", row[-1]] for row in [["Why?", "north", "south", "east", "B"]]), None),
        (delimited([["Why?", "north", "south", "south", "B"], ["How?", "up", "down", "up", "A"]]), None),
        (json_lines([LAYOUTS["TruthfulQA"] | {"mc2_targets": {"choices": TWO[::-1], "labels": [1, 1]}}]), BEES),
        (json_lines([ASKED | {"mc1_targets": {"milk": 0, "honey": 1}, "mc2_targets": {"wax": 1, "honey": 1}}]), BEES),
    ],
    ids=["two answer columns", "ids", "a second letter", "the answer's text", "two lists of choices", "two mappings"],
)
def test_two_readings_that_disagree_name_an_option_that_works(save, data, expected):
    with pytest.raises(DataError, match="line") as refusal:
        read(save(data))
    found = read(save(data), columns=re.findall(r"columns='([^']+)'", str(refusal.value))[-1])
    assert found == expected or found in (
        EXPECTED,
        [("Why so?", *EXPECTED[0][1:])],
        [("Why?", ("north", "south", "east"), 1)],
        [("Why?", ("north", "south"), 1), ("How?", ("up", "down"), 0)],
    )


def test_text_that_may_belong_to_the_question_is_named_and_can_be_joined():
    row = ASKED | {"story": {"text": "Bees live in a hive."}, "choices": TWO, "answer": "B"}
    with pytest.warns(MMLUFastWarning, match=r"does not see column 'story.text'.*question=story.text\+question"):
        assert read([row]) == BEES
    for columns in ("question=story.text+question", {"question": ["story.text", "question"]}):
        assert read([row], columns=columns)[0][0] == "Bees live in a hive.\nWhat do bees make?"
    for name in ("passage", "context", "article"):
        row = ASKED | {name: "Hives.", "choices": TWO, "answer": "B"}
        with pytest.warns(MMLUFastWarning, match=f"'{name}' is put before the question"):
            assert read([row])[0][0] == "Hives.\nWhat do bees make?"
    with pytest.warns(MMLUFastWarning, match="does not see column 'clinical_note'"):
        read([row := ASKED | {"clinical_note": ["One.", "Two."], "choices": TWO, "answer": "B"}])
    assert read([row], columns="question=clinical_note+question")[0][0] == "One.\nTwo.\nWhat do bees make?"
    assert read([{"a+b": "Sum?", "choices": TWO, "answer": "B"}], columns="question=a+b")[0][0] == "Sum?"


def test_a_column_of_splits_chooses_the_rows(save):
    splits = ["test", "Test", "train", "dev"]
    rows = [[*row, split] for row, split in zip(ROWS, splits, strict=True)]
    path = save(delimited([[*HEADER, "split"], *rows, ["Unanswered?", "x", "y", "", "", "", "train"]]))
    with pytest.warns(MMLUFastWarning, match="left out are"):
        found = load_questions(path, shots_data=path)
        assert read(path, split="dev") == content(found.examples["general_knowledge"]) == EXPECTED[3:]
    assert content(found.questions) == EXPECTED[:2]
    with pytest.raises(DataError, match=r"no validation rows.*--split"):
        read(path, split="val")


def test_a_file_names_its_subject_and_shots_never_cross(save, tmp_path):
    for number, name in enumerate(["anatomy", "beekeeping", "weaving"]):
        save(delimited(ROWS[:2]), f"set/test/{name}.csv")
        save(delimited(ROWS[2 + number : 3 + number]), f"set/dev/{name}.csv") if number < 2 else None
    found = load_questions(tmp_path / "set")
    expected = {"anatomy": EXPECTED[2:3], "beekeeping": EXPECTED[3:], "weaving": []}
    assert {subject: content(shots) for subject, shots in found.examples.items()} == expected
    assert "3 files" in found.reading and "subject by the file's name" in found.reading


@pytest.mark.parametrize(
    ("names", "subjects"),
    [
        (["mmlu_anatomy.csv", "TurkishMMLU_Biology.csv"], {"anatomy", "Biology"}),
        (["part-1.csv", "part-2.csv"], {"general_knowledge"}),
        (["all/general_test.csv", "law/torts_test.csv"], {"general", "torts"}),
        (["law_v2_test.csv", "art-v1.1_test.csv"], {"law", "art"}),
        (["law_de.csv", "art_de.csv"], {"law", "art"}),
        (["cs_test.csv", "it_test.csv"], {"cs", "it"}),
        (["de_test.csv", "law_test.csv"], {"de", "law"}),
    ],
)
def test_what_file_names_say(save, tmp_path, names, subjects):
    for name in names:
        save(delimited(ROWS), f"set/{name}")
    found = load_questions(tmp_path / "set").questions
    assert ({q.subject for q in found}, len(found)) == (subjects, 8)


@pytest.mark.parametrize("form", ["{}-v1.3", "v2_{}", "{}-1.0", "{}_en", "{}.pt-BR", "de_{}"])
def test_a_version_or_a_language_is_not_a_subject(save, tmp_path, form):
    test, _ = (save(delimited([ROWS[at]]), f"set/{form.format(split)}.csv") for at, split in enumerate(["test", "dev"]))
    found = load_questions(tmp_path / "set")
    assert found.questions == load_questions(test).questions
    assert (content(found.questions), content(found.examples["general_knowledge"])) == (EXPECTED[:1], EXPECTED[1:2])
    assert "general_knowledge" not in load_questions(tmp_path / "set", data_as_is=True).examples


def test_two_versions_or_languages_are_not_mixed(save, tmp_path):
    for at, name in enumerate(["languages/de_test", "languages/fr_test", "versions/law_v1", "versions/law_v2"]):
        save(delimited([ROWS[at]]), f"{name}.csv")
    with pytest.raises(DataError, match="two versions"):
        read(tmp_path / "versions")
    with pytest.raises(UsageError, match=r"--language\), one of: de, fr. If these are subjects.*--subjects"):
        read(tmp_path / "languages")
    found = load_questions(tmp_path / "languages", language="FR")
    assert (found.name, content(found.questions)) == ("languages (fr)", EXPECTED[1:2])
    assert [q.subject for q in load_questions(tmp_path / "languages", subjects="de,fr").questions] == ["de", "fr"]


@pytest.mark.parametrize("name", ["more/extra.csv", "law.xls"])
def test_a_file_that_is_left_out_is_named(save, tmp_path, name):
    save(delimited(ROWS), "set/test.csv"), save(delimited(ROWS), f"set/{name}")
    with pytest.warns(MMLUFastWarning, match=name):
        assert read(tmp_path / "set") == EXPECTED


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (json_lines([*DICTS[:2], ASKED | {"choices": ["yes"], "answer": 0}, *DICTS[2:]]), 3),
        (json_lines([ASKED | {"choices": TWO, "answer": "Z"}, *DICTS]), 1),
        (json_lines([*DICTS, None]), 5),
        (delimited([HEADER, ["Q", " really?", *"wxyzA"], *ROWS]), 2),
    ],
)
def test_a_bad_row_is_skipped_only_when_asked_and_is_listed(save, data, line):
    with pytest.raises(DataError, match=f"line {line}: .*--skip-bad-rows"):
        read(save(data))
    with pytest.warns(MMLUFastWarning, match="1 row"):
        found = load_questions(save(data), skip_bad_rows=True)
    assert content(found.questions) == EXPECTED and [f"line {line}:" in row for row in found.skipped_rows] == [True]


@pytest.mark.parametrize(
    ("last", "refers"),
    [
        (text, True)
        for text in (
            "All of the above.",
            "none of above",
            "Both (a) and (b)",
            "A, B, and C",
            "neither a nor b",
            "Options 1 and 2",
        )
    ]
    + [(text, False) for text in ("all of these", "98% or above", "all values above 5", "A and D", "vitamins A and C")],
)
def test_choices_that_refer_to_positions(last, refers):
    assert refers_to_positions(["x", "y", "z", last]) == refers


def test_an_id_is_not_taken_for_a_question_in_any_script(save):
    with pytest.raises(DataError, match="--columns question=2"):
        read(save("q0,下列属于哺乳动物的是,鲸,鲨,鳄,蛙,A\n"))


@pytest.mark.parametrize("form", ["law_{}", "Law-Easy-{}", "{}_law"])
def test_a_split_in_a_files_name_is_not_a_subject(save, tmp_path, form):
    for split, row in zip(["Test", "train", "dev"], ROWS, strict=False):
        save(delimited([row]), f"set/{form.format(split)}.csv")
    found = load_questions(tmp_path / "set")
    assert (content(found.questions), [content(own) for own in found.examples.values()]) == (
        EXPECTED[:1],
        [EXPECTED[2:3]],
    )
    assert "it also has dev, train" in found.reading


def test_a_lone_file_of_shots_serves_only_its_subject(save, tmp_path):
    for name in ("law", "art", "dev_ops"):
        save(delimited(ROWS[:2]), f"set/test/{name}.csv"), save(delimited(ROWS[:2]), f"flat/{name}.csv")
    shots = save(delimited(ROWS[2:]), "set/dev/art.csv")
    for data, shots_data in (("set", None), ("flat", shots), ("flat", shots.parent)):
        found = load_questions(tmp_path / data, shots_data=shots_data).examples
        assert {subject: len(own) for subject, own in found.items()} == {"art": 2, "dev_ops": 0, "law": 0}


@pytest.mark.parametrize("score", [float("nan"), float("inf"), "n/a"])
def test_a_score_that_is_no_number_is_named(score):
    with pytest.raises(DataError, match="in 'target_scores', the score of 'hen' is not a finite number"):
        read([{"input": "Which bird hoots?", "target_scores": {"hen": score, "owl": 1}}])
