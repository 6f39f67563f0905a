"""Nothing in a prompt gives its answer away. The rows are model-written."""

from collections import Counter

import pytest

from mmlu_fast.data import load_questions
from mmlu_fast.data.sources.family import MMLU
from mmlu_fast.prompts.prompter import Prompter
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.data.quiz import content, delimited, parquet, read

WRONG = ["hen", "gull", "crow"]
BIRD_AND_TREE = [["Which bird hoots?", "owl", "hen", "gull"], ["Which tree bears acorns?", "oak", "elm", "ash"]]


def quiz(count, answer=lambda number: 0, spell=lambda text, is_right: text, **more):
    """Rows whose right choice is "owl", at the position that `answer` gives."""
    rows = []
    for number in range(count):
        choices = [*WRONG[: answer(number)], "owl", *WRONG[answer(number) :]]
        choices = [spell(text, text == "owl") for text in choices]
        rows.append({"question": f"Who hoots, {number}?", "choices": choices, "answer": "ABCD"[answer(number)], **more})
    return rows


def in_turn(number):
    return number % 4


def assert_shuffled(questions):
    assert all(q.choices[q.answer] == "owl" and sorted(q.choices) == sorted(["owl", *WRONG]) for q in questions)
    counts = Counter(question.answer for question in questions)
    assert all(0.15 < counts[position] / len(questions) < 0.35 for position in range(4))


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"correct_answer": "owl\n", "incorrect_answers": WRONG}, {}),
        ({"answer": "owl", "distractor3": "hen", "distractor1": "gull", "distractor2": "crow"}, {}),
        ({"Correct Answer": "owl", "Wrong": str(WRONG)}, {}),
        ({"x": "hen", "right": "owl", "y": "gull", "z": "crow"}, {"columns": "choices=x+right+y+z,answer=right"}),
        ({"choices": [*WRONG, "owl"], "answer": "D"}, {}),
    ],
)
def test_a_right_answer_in_a_fixed_place_is_shuffled_by_seed(cells, options):
    rows = [{"question": f"Who hoots, {number}?", **cells} for number in range(200)]
    found = load_questions(rows, **options)
    assert_shuffled(found.questions)
    assert "shuffled by seed 0" in found.reading
    assert content(found.questions) == read(rows[::-1], **options)[::-1] != read(rows, seed=1, **options)
    as_is = read(rows, data_as_is=True, **options)
    assert {(choices[answer].strip(), answer) for _, choices, answer in as_is} == {("owl", as_is[0][2])}


def test_the_shuffle_is_the_same_in_every_release(save):
    """Saved runs hold these orders."""
    table = delimited([["Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2"], *BIRD_AND_TREE])
    assert [found[1:] for found in read(save(table))] == [(("gull", "hen", "owl"), 2), (("ash", "oak", "elm"), 1)]


def test_a_right_answer_is_its_text_whatever_it_looks_like():
    for right, wrong in (("B", ["A", "C"]), ("2", ["1", "3"])):
        ((_, choices, answer),) = read([{"question": "Which?", "answer": right, "wrong_answers": wrong}])
        assert choices[answer] == right


def test_a_choice_about_the_others_keeps_its_meaning():
    apart = [{"question": f"Q{number}", "answer": "None of the above", "distractors": WRONG} for number in range(8)]
    assert {answer for _, _, answer in read(apart)} == {3}
    fixed = {"question": "Which?", "choices": ["owl", "hen", "A and B", "crow"], "answer": "A"}
    assert read([*quiz(8), fixed])[-1] == ("Which?", tuple(fixed["choices"]), 0)


def test_one_subject_is_shuffled_with_its_shots_whichever_are_run():
    data = {"test": quiz(200, subject="law") + quiz(8, in_turn, subject="art"), "dev": quiz(300)[200:]}
    found = load_questions(data)
    assert found.questions[:8] == load_questions(data, data_as_is=True).questions[:8]
    assert found.questions[8:] == load_questions(data, subjects="law").questions
    assert_shuffled(found.questions[8:])
    assert_shuffled(found.examples["law"])


@pytest.mark.parametrize("padded", [True, False], ids=["the right one", "the wrong ones"])
def test_white_space_that_marks_the_right_choice_is_stripped(padded):
    rows = quiz(4, in_turn, lambda text, is_right: f" {text}" if is_right == padded else text)
    output = {"question": "What is printed?", "choices": ["5", " 5"], "answer": "B" if padded else "A"}
    found = load_questions([*rows, output])
    assert content(found.questions)[:4] == read(quiz(4, in_turn)) != read(rows, data_as_is=True)
    assert found.questions[4].choices == ("5", " 5") and "stripped" in found.reading


def test_what_chance_may_give_is_left_alone():
    for rows in (quiz(3), quiz(8, in_turn, lambda text, _: f" {text}" if text == "hen" else text)):
        assert read(rows) == read(rows, data_as_is=True)


def shots_in_prompts(data, shots):
    prompter = Prompter(data, PROTOCOLS["lm-eval"], shots, None)
    texts = [prompter.prompt(0, question).beginning for question in data.questions]
    return [[number for number in range(9) if f"hoots, {number}?".lower() in text.lower()] for text in texts]


def test_a_question_is_never_its_own_shot():
    respelled = [row | {"question": row["question"].upper()} for row in quiz(3, lambda number: 3 - number)]
    for data in (
        load_questions({"test": quiz(4, in_turn), "dev": respelled}),
        load_questions(quiz(4, in_turn), shots_data=respelled),
    ):
        assert shots_in_prompts(data, 2) == [[1, 2], [0, 2], [0, 1], [0, 1]]
        assert shots_in_prompts(data, 3) == [[1, 2], [0, 2], [0, 1], [0, 1, 2]]


def test_a_published_set_is_scored_as_published(hub):
    rows = quiz(6, spell=lambda text, is_right: " " * is_right + text, subject="anatomy")
    hub.publish("cais/mmlu", MMLU.pinned, {f"all/{split}.parquet": parquet(rows) for split in ("test", "dev")})
    found = load_questions()
    assert content(found.questions) == read(rows, data_as_is=True)
    assert shots_in_prompts(found, 1) == [[0]] * 6
    assert shots_in_prompts(load_questions(rows, shots_data="cais/mmlu"), 1) == [[1], *[[0]] * 5]
