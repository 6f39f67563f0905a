import pytest

from mmlu_fast.errors import DataError
from tests.data.quiz import read

WORDS = ["north", "south", "east", "west"]


def positions(answers, choices=WORDS, **options):
    items = [{"question": "Which?", "choices": choices, "answer": answer} for answer in answers]
    return [answer for _, _, answer in read(items, **options)]


@pytest.mark.parametrize(
    "written", ["B", " b ", "(B)", "b)", "B.", "[b]", "Option B", "south", "South ", "B. south", "(b) South"]
)
def test_ways_of_writing_an_answer(written):
    assert positions([written]) == [1]
    assert positions(["A", written, "west"]) == [0, 1, 3]


@pytest.mark.parametrize(
    ("answers", "options", "expected"),
    [
        ([0, 2], {}, [0, 2]),
        ([4, 2], {}, [3, 1]),
        (["0.0", 2.0], {}, [0, 2]),
        ([1, 3], {"answer_base": 0}, [1, 3]),
        ([1, 3, "B"], {"answer_base": 1}, [0, 2, 1]),
    ],
)
def test_numbers(answers, options, expected):
    assert positions(answers, **options) == expected


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([1, 3], {}, r"item 1.*ambiguous.*answer_base=0 \(--answer-base 0\).*answer_base=1"),
        ([0, 2, 4], {}, "item 1.*counts from 0, but 4 at data, item 3 counts from 1"),
        ([0, 4], {"answer_base": 0}, "item 2.*names none.*answer_base=0"),
        (["A", "B", 4], {}, "item 3.*names none.*--answer-base"),
        ([0, -1], {}, "item 2.*names none"),
        ([0, 1.5], {}, "item 2.*names none"),
        ([True], {}, "names none"),
        (["A, C"], {}, "names none"),
        (["B. north"], {}, "names none"),
        ([[0, 2]], {}, "must be text"),
    ],
)
def test_unclear_answers_are_refused(answers, options, message):
    with pytest.raises(DataError, match=message):
        positions(answers, **options)


def test_choices_that_look_like_answers():
    blood, numbers = ["O", "A", "B", "AB"], ["4", "3", "2", "1"]
    assert positions(["A", "D"], blood) == [0, 3]
    assert positions(["A", "AB"], blood) == [1, 3]
    assert positions(["A"], blood, answer_format="letter") == [0]
    assert positions([4], numbers, answer_format="text") == [0]
    assert positions([4], numbers, answer_base=1) == [3]
    for answers, choices in ((["A"], blood), ([4], numbers)):
        with pytest.raises(DataError, match=r"ambiguous.*--answer-format text"):
            positions(answers, choices)


def test_text_that_fits_two_choices():
    assert positions(["Co"], ["CO", "Co"]) == [1]
    with pytest.raises(DataError, match="more than one choice"):
        positions(["same"], ["same", "same", "other"])
