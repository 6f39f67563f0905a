import csv
import io
import json
import math
from dataclasses import replace

import pytest

from tests.analysis.synthetic import HOSTILE, hostile, question, result_of, varied, without


def read_csv(result):
    return list(csv.DictReader(io.StringIO(result.to_csv(), newline="")))


def test_the_dataframe_has_a_row_a_question_and_a_column_a_letter():
    result = varied()
    frame = result.to_dataframe()
    assert frame.groupby("subject")["correct"].mean().to_dict() == {
        name: score.accuracy for name, score in result.subjects.items()
    }
    assert frame.filter(regex="^prob_").count(axis=1).tolist() == [len(q.choices) for q in result.questions]
    assert frame["logprob_B"].tolist() == [q.logprobs[1] for q in result.questions]
    assert frame["category"].isna().sum() == 9
    assert hostile().to_dataframe()["text"][0] == HOSTILE


def test_csv_keeps_awkward_text_and_every_digit(tmp_path):
    text = 'a, "b"\nc\rd é'
    result = result_of([question(text=text, probs=(2 / 3, 1 / 3, 0), rotations=(0, 2, 1))])
    (row,) = read_csv(result)
    assert (row["text"], float(row["prob_B"]), float(row["logprob_C"])) == (text, 1 / 3, -math.inf)
    assert (row["correct"], row["rotation_1"], row["category"]) == ("True", "2", "")
    assert result.to_csv(tmp_path / "rows.csv").encode() == (tmp_path / "rows.csv").read_bytes()


def test_csv_has_no_columns_for_what_the_run_lacks():
    result = without(result_of([question(generation="")]), "probs", "logprobs")
    assert [name for name in read_csv(result)[0] if "prob" in name or name == "generation"] == ["generation"]


@pytest.mark.parametrize("formula", ["=cmd()", "+1+1", "-2+3", "@SUM(A1)", "\t=1", "  =1", "\r1", "＝1"])
def test_a_formula_stays_text_in_a_spreadsheet(formula):
    (row,) = read_csv(result_of([question(subject=formula, text=formula, probs=(1, 0), choices=(formula, "-2.5"))]))
    assert row["subject"] == row["text"] == row["choice_A"] == "'" + formula
    assert row["choice_B"] == "-2.5"


def test_json_lines_are_strict_and_one_a_question():
    result = result_of([question(0, text="a\u2028b\n"), question(1, probs=(0, 1))], categories={"sums": "stem"})
    first, second = (json.loads(line, parse_constant=pytest.fail) for line in result.to_jsonl().splitlines())
    assert (first["text"], first["category"], first["confidence"]) == ("a\u2028b\n", "stem", 0.7)
    assert (second["correct"], second["logprobs"][0]) == (False, "-inf")


@pytest.mark.parametrize("name", [HOSTILE.replace("\x1b", ""), "_a_ `b` ~~c~~ &amp; \\|", "http://a.b www.a.b x_y"])
def test_markdown_renders_users_text_as_itself(name):
    markdown_it = pytest.importorskip("markdown_it")
    result = result_of([question(0, subject=name), question(1, subject=name, answer=1)], name=name)
    tokens = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(result.to_markdown())
    title, *cells = [token.children for token in tokens if token.type == "inline"]
    assert "".join(part.content for part in title) == result.title
    assert [[(part.type, part.content) for part in cell] for cell in cells[-4:]] == [
        [("text", content)] for content in (name, "2", "50.00", "50.00")
    ]


def test_markdown_leaves_ordinary_names_alone():
    result = result_of([replace(question(), subject="high_school_physics")])
    assert "| high_school_physics | 1 | 100.00 | - |" in result.to_markdown()
