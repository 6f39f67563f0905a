"""A sample of the questions, drawn from each subject in proportion."""

import hashlib
from collections.abc import Sequence
from itertools import groupby
from numbers import Integral, Real

from mmlu_fast.data.options import named
from mmlu_fast.data.questions import Question
from mmlu_fast.errors import UsageError, check_count


def check_subset(subset: object, seed: object, limit: object) -> None:
    check_count(named("seed"), -1 if seed is None else seed, least=0)
    if subset is None:
        return
    counted = isinstance(subset, Integral) and not isinstance(subset, bool) and int(subset) > 0
    if not counted and not (isinstance(subset, Real) and not isinstance(subset, Integral) and 0 < float(subset) <= 1):
        raise UsageError(f"{named('subset')} must be a number of questions, or a fraction up to 1.0, not {subset!r}")
    if limit is not None:
        raise UsageError(f"{named('subset')} draws from all the questions, so it does not go with {named('limit')}")


def uniform(seed: int, *key: object) -> float:
    """A number from 0 to 1 for a key. It is a hash, since no library promises to keep its generator's sequence."""
    return int.from_bytes(hashlib.sha256(repr((int(seed), *key)).encode()).digest()[:6]) / 2**48


def draw(questions: Sequence[Question], subset: float, seed: int) -> tuple[Question, ...]:
    """Each subject's questions are shuffled and spread evenly from 0 to 1, and the lowest of all are taken.

    So a smaller subset lies within a larger.
    """
    places: dict[Question, float] = {}
    for subject, members in groupby(questions, key=lambda question: question.subject):
        shuffled, offset = sorted(members, key=lambda q: uniform(seed, q.subject, q.index)), uniform(seed, subject)
        places |= {question: (rank + offset) / len(shuffled) for rank, question in enumerate(shuffled)}
    count = int(subset) if isinstance(subset, Integral) else max(1, round(subset * len(questions)))
    taken = set(sorted(places, key=places.__getitem__)[:count])
    return tuple(question for question in questions if question in taken)
