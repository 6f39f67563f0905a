"""Removing what gives an answer away: its letter, stray white space, or a shot that is the question itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mmlu_fast.data.positions import refers_to_other_choices, refers_to_positions
from mmlu_fast.data.questions import Question
from mmlu_fast.data.rows import Row
from mmlu_fast.data.subset import uniform

BySubject = Mapping[str, Sequence[Row]]

_SIGNIFICANCE = 0.05  # a pattern that chance gives more often than this is left alone


class Repairs(NamedTuple):
    """The subjects whose choices are shuffled, and those whose choices are stripped."""

    shuffled: frozenset[str]
    stripped: frozenset[str]
    seed: int

    def apply(self, by_subject: BySubject) -> dict[str, list[Row]]:
        return {subject: [self._repaired(subject, row) for row in rows] for subject, rows in by_subject.items()}

    def described(self, by_subject: BySubject) -> list[str]:
        """What is done to these subjects, for the line that says how the data was read."""
        notes = []
        if not self.shuffled.isdisjoint(by_subject):
            notes.append(f"choices shuffled by seed {self.seed}, since the answers all had one letter")
        elif any(row.is_unordered for rows in by_subject.values() for row in rows):
            notes.append(f"choices shuffled by seed {self.seed}")
        if not self.stripped.isdisjoint(by_subject):
            notes.append("choices stripped of white space, which marked the right one")
        return notes

    def _repaired(self, subject: str, row: Row) -> Row:
        if row.is_unordered or subject in self.stripped:
            row = _stripped(row)
        if row.is_unordered or (subject in self.shuffled and not refers_to_positions(row.choices)):
            row = _shuffled(row, self.seed)
        return row


def find_repairs(by_subject: BySubject, seed: int) -> Repairs:
    """Give it every subject of the split, so that a question's prompt does not depend on which subjects are run."""
    ordered = {subject: [row for row in rows if not row.is_unordered] for subject, rows in by_subject.items()}
    return Repairs(
        shuffled=_beyond_chance(ordered, _chance_of_one_letter),
        stripped=_beyond_chance(ordered, _chance_of_white_space),
        seed=seed,
    )


def revealing_shots(
    questions: Sequence[Question], shots: Mapping[str, Sequence[Question]]
) -> dict[Question, frozenset[int]]:
    """For each question that is also a shot, in any order of its choices: the indices of those shots."""
    indices: dict[tuple[str, ...], set[int]] = {}
    for subject_shots in shots.values():
        for shot in subject_shots:
            indices.setdefault(_content(shot), set()).add(shot.index)
    found = ((question, indices.get(_content(question))) for question in (questions if indices else ()))
    return {question: frozenset(same) for question, same in found if same}


def _content(question: Question) -> tuple[str, ...]:
    text, *choices = (" ".join(text.casefold().split()) for text in (question.text, *question.choices))
    return question.subject, text, *sorted(choices)


def _stripped(row: Row) -> Row:
    """Unless white space is all that tells two choices apart, as in a question about a program's output."""
    choices = tuple(choice.strip() for choice in row.choices)
    return row._replace(choices=choices) if len(set(choices)) == len(set(row.choices)) else row


def _shuffled(row: Row, seed: int) -> Row:
    """The order depends only on the seed and the question. A choice such as "none of the above" goes last."""

    def rank(position: int) -> tuple[bool, float]:
        return refers_to_other_choices(row.choices[position]), uniform(seed, row.text, row.choices, position)

    order = sorted(range(len(row.choices)), key=rank)
    return row._replace(choices=tuple(row.choices[position] for position in order), answer=order.index(row.answer))


def _beyond_chance(by_subject: BySubject, chance_of: Callable[[Sequence[Row]], float]) -> frozenset[str]:
    """All the subjects if they show the pattern together, or else those that show it by themselves."""
    if chance_of([row for rows in by_subject.values() for row in rows]) < _SIGNIFICANCE:
        return frozenset(by_subject)
    tests = len(by_subject)  # for Bonferroni's correction
    return frozenset(subject for subject, rows in by_subject.items() if tests * chance_of(rows) < _SIGNIFICANCE)


def _chance_of_one_letter(rows: Sequence[Row]) -> float:
    if len({row.answer for row in rows}) != 1:
        return 1.0
    return math.prod(1 / len(row.choices) for row in rows[1:])


def _chance_of_white_space(rows: Sequence[Row]) -> float:
    """How likely it is that the only choice with stray white space, or the only one without, is right so often."""
    padding = [[choice != choice.strip() for choice in row.choices] for row in rows]
    chances = [1.0]
    for odd_one_is_padded in (True, False):
        marked = [
            (row, padded.index(odd_one_is_padded))
            for row, padded in zip(rows, padding, strict=True)
            if padded.count(odd_one_is_padded) == 1
        ]
        if (hits := sum(position == row.answer for row, position in marked)) > 1:
            guess = max(1 / len(row.choices) for row, _ in marked)
            chances.append(_binomial_tail(hits, tries=len(marked), chance=guess))
    return min(chances)


def _binomial_tail(hits: int, *, tries: int, chance: float) -> float:
    """The probability of at least so many hits."""

    def log_probability(count: int) -> float:
        log_ways = math.lgamma(tries + 1) - math.lgamma(count + 1) - math.lgamma(tries - count + 1)
        return log_ways + count * math.log(chance) + (tries - count) * math.log(1 - chance)

    return sum(math.exp(log_probability(count)) for count in range(hits, tries + 1))
