"""Warnings of what gives an answer away."""

import math
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from mmlu_fast.data.rows import Row
from mmlu_fast.errors import warn

_CHANCE = 0.05


def warn_of_marks(rows: Sequence[Row]) -> None:
    """Each needs more evidence than chance would give one time in twenty."""
    if len({row.answer for row in rows}) == 1 and math.prod(1 / len(row.choices) for row in rows[1:]) < _CHANCE:
        warn(
            f"every answer is {ascii_uppercase[rows[0].answer]}, so a model that favours that letter scores well. "
            "Shuffle the choices, or pass permute=True and read the mean over rotations"
        )
    marked = [(row, spaced[0]) for row in rows if len(spaced := _spaced(row)) == 1]
    right = [row for row, position in marked if position == row.answer]
    if len(right) > 1 and _at_least(len(right), len(marked), max(1 / len(row.choices) for row, _ in marked)) < _CHANCE:
        warn(
            f"{right[0].place}: stray white space marks the right choice, as in {len(right):,} of the {len(marked):,} "
            "questions where just one choice has any. The model sees it; strip the choices"
        )


def warn_of_shots(by_subject: Mapping[str, Sequence[Row]], shots: Mapping[str, Sequence[Row]]) -> None:
    for subject, group in by_subject.items():
        given_away = set(map(_content, shots.get(subject, ())))
        if leaked := [row for row in group if given_away and _content(row) in given_away]:
            warn(f"{leaked[0].place}: this question is also a shot, in some order of its choices, which gives it away")
            break


def _spaced(row: Row) -> list[int]:
    return [position for position, choice in enumerate(row.choices) if choice != choice.strip()]


def _content(row: Row) -> tuple[str, ...]:
    text, *choices = (" ".join(text.casefold().split()) for text in (row.text, *row.choices))
    return text, *sorted(choices)


def _at_least(hits: int, tries: int, chance: float) -> float:
    """The binomial tail."""
    ways = (math.lgamma(tries + 1) - math.lgamma(n + 1) - math.lgamma(tries - n + 1) for n in range(hits, tries + 1))
    odds = math.log(chance / (1 - chance))
    return sum(math.exp(own + n * odds + tries * math.log(1 - chance)) for n, own in enumerate(ways, hits))
