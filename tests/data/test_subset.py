from collections import Counter

import numpy as np
import pytest

from mmlu_fast.data import Question, load_questions
from mmlu_fast.data.subjects import mmlu_subjects
from mmlu_fast.data.subset import draw
from mmlu_fast.errors import UsageError
from mmlu_fast.results.record import whole_estimate

SIZES = {name: subject.test_questions for name, subject in mmlu_subjects().items()}


def questions_of(sizes):
    return [Question(subject, index, "", ("x", "y"), 0) for subject, size in sizes.items() for index in range(size)]


def test_subsets_are_proportional_nested_and_seeded():
    questions = questions_of(SIZES)
    small, large, other = draw(questions, 300, 0), draw(questions, 0.1, 0), draw(questions, 300, 1)
    assert (len(small), len(large)) == (300, 1404) and set(small) < set(large) and len({*small} & {*other}) < 30
    counts = Counter(question.subject for question in large)
    assert all(abs(counts[subject] - size / 10) < 1.7 for subject, size in SIZES.items())
    assert [(q.subject, q.index) for q in load_questions("sample", subset=2, seed=3).questions] == [
        ("anatomy", 5),
        ("world_religions", 1),
    ]  # in every release


@pytest.mark.parametrize(("skill", "spread"), [(0.26, 0.0), (0.6, 0.2), (0.93, 0.04)])
def test_the_interval_covers_the_whole_tests_accuracy(skill, spread):
    """A tenth of MMLU's sizes, from a thirtieth of the questions to most of them. Hard ones come last in a subject."""
    random, sizes = np.random.default_rng(0), {name: size // 10 for name, size in SIZES.items()}
    levels = dict(zip(sizes, skill + spread * random.uniform(-1, 1, len(sizes)), strict=True))
    right = {q: q.index + random.random() < levels[q.subject] * sizes[q.subject] for q in questions_of(sizes)}
    truth = np.mean(list(right.values()))
    covered = []
    for count in (45, 300, 1100):
        found = [np.mean([right[q] for q in draw(list(right), count, seed)]) for seed in range(300)]
        intervals = np.array([whole_estimate(accuracy, count, len(right)).interval for accuracy in found])
        covered += list((intervals[:, 0] <= truth) & (truth <= intervals[:, 1]))
        assert abs(np.mean(found) - truth) < 3 * np.std(found) / 300**0.5
        assert np.diff(intervals).mean() < 1.6 * 2 * 1.96 * np.std(found)
    assert np.mean(covered) >= 0.94


@pytest.mark.parametrize(
    "arguments", [{"subset": x} for x in (0, -1, 1.5, True, "9")] + [{"subset": 5, "limit": 5}, {"seed": -1}]
)
def test_bad_arguments(arguments):
    with pytest.raises(UsageError, match=r"--subset|--seed"):
        load_questions("sample", **arguments)
