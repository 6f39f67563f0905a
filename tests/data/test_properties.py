"""Seeded properties of the readers; tests/conftest.py fixes the seed."""

import json
from contextlib import suppress
from functools import partial
from string import ascii_uppercase

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mmlu_fast.errors import MMLUFastError, MMLUFastWarning
from tests.data import quiz as files
from tests.data.quiz import DICTS, HEADER, ROWS, delimited, json_lines, parquet, workbook

read = partial(files.read, data_as_is=True)  # drawn answers are often all A, or the one choice with a space


cells = st.one_of(
    st.sampled_from(["None", "NA", "007", "1/2", "1.50", "true", "A", "0", "question", "[1, 2]"]),
    st.text("ab1 ,;|\t\n\"'\\é中", min_size=1, max_size=8).filter(str.strip),
)


@st.composite
def quizzes(draw, widths=(2, 3, 4, 10, 26)):
    quiz = []
    for text in draw(st.lists(cells, min_size=1, max_size=4)):
        # Letters are the answers here, so a choice must not be one as well.
        count = draw(st.sampled_from(widths))
        choices = draw(st.lists(cells.filter(lambda c: c.strip().lower() not in "ab"), min_size=count, max_size=count))
        quiz.append((f"{text}?", tuple(choices), draw(st.integers(0, count - 1))))
    return quiz


@settings(max_examples=120)
@given(quiz=quizzes(), data=st.data())
def test_a_table_with_a_header_reads_back_however_it_is_saved(save, quiz, data):
    width = max(len(choices) for _, choices, _ in quiz)
    spell = data.draw(st.sampled_from([str, str.lower, "({})".format]))
    names = data.draw(st.sampled_from([str, str.upper, str.title]))
    rows = [[names(name) for name in ("question", "answer", *ascii_uppercase[:width])]]
    rows += [[text, spell(ascii_uppercase[at]), *choices] + [""] * (width - len(choices)) for text, choices, at in quiz]
    order, padding = data.draw(st.permutations(range(width + 2))), [""] * data.draw(st.integers(0, 2))
    rows = [[row[i] for i in order] + padding for row in rows]
    rows.insert(data.draw(st.integers(0, len(rows))), padding)
    title = data.draw(st.sampled_from([[], [["A quiz; of sorts, really"]]]))
    text = delimited(title + rows, delimiter=data.draw(st.sampled_from(",;\t|")))
    text = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n"])))
    assert read(save(text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig"]))))) == quiz


@settings(max_examples=120)
@given(quiz=quizzes(widths=(4,)), delimiter=st.sampled_from(",;\t"))
def test_a_table_without_a_header_reads_back(save, quiz, delimiter):
    assume(any(choices[-1].strip() != choices[answer].strip() or answer == 3 for _, choices, answer in quiz))
    rows = [[f"Which {text}", *choices, ascii_uppercase[answer]] for text, choices, answer in quiz]
    assert read(save(delimited(rows, delimiter=delimiter))) == [(f"Which {q[0]}", *q[1:]) for q in quiz]


@settings(max_examples=40)
@given(quiz=quizzes(), write=st.sampled_from([json.dumps, json_lines, parquet]), base=st.integers(0, 1))
def test_records_read_back(save, quiz, write, base):
    items = [{"Answer": answer + base, "options": choices, "question": text} for text, choices, answer in quiz]
    assert read(save(write(items), "quiz"), answer_base=base) == quiz


FILES = [
    delimited([HEADER, *ROWS]).encode(),
    json.dumps(DICTS).encode(),
    parquet(DICTS),
    workbook({"a": ROWS}),
]


@settings(max_examples=200)
@given(file=st.sampled_from(FILES), at=st.floats(0, 1), cut=st.integers(0, 4), junk=st.binary(max_size=3))
def test_damage_never_escapes_as_another_kind_of_error(save, file, at, cut, junk):
    position = int(at * len(file))
    with suppress(MMLUFastError, MMLUFastWarning):
        read(save(file[:position] + junk + file[position + cut :]))
