"""Whether answers follow the letters and their order, and not the choices' text."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from string import ascii_uppercase

from mmlu_fast.data.positions import refers_to_positions
from mmlu_fast.results.record import QuestionResult, Record, remembered


@dataclass(frozen=True)
class Letter:
    picked: float  # share of the model's answers
    expected: float  # share of the right answers
    accuracy: float | None  # on the questions whose right answer has this letter
    probability: float | None  # mean over all questions, as 0 where a question lacks this letter

    @property
    def bias(self) -> float:
        return self.picked - self.expected


@dataclass(frozen=True)
class LetterBias:
    letters: dict[str, Letter]
    outside: float | None  # the mean probability of anything but a letter


@dataclass(frozen=True)
class Robustness:
    """What rotating the choices does to the answers. Every question weighs the same."""

    survival: float  # share of the other rotations under which the model keeps its choice
    consistent: float  # share of questions with one choice under every rotation
    accuracy: float  # mean over rotations
    always_correct: float
    picked: dict[str, float]  # by letter, over all rotations: here each letter is right equally often
    left_out: int = 0  # questions whose choices refer to each other's positions


@remembered
def letter_bias_of(result: Record) -> LetterBias:
    questions, count = result.questions, len(result.questions)
    picked = Counter(question.prediction for question in questions)
    expected = Counter(question.answer for question in questions)
    correct = Counter(question.answer for question in questions if question.correct)
    probs = [question.probs for question in questions if question.probs is not None]
    letters = {
        letter: Letter(
            picked=picked[i] / count,
            expected=expected[i] / count,
            accuracy=correct[i] / expected[i] if expected[i] else None,
            probability=fmean(row[i] if i < len(row) else 0 for row in probs) if probs else None,
        )
        for i, letter in enumerate(choice_letters(questions))
    }
    logprobs = [question.logprobs for question in questions if question.logprobs is not None]
    if (
        not logprobs or result.settings.protocol == "continuation" or result.accuracy_norm is not None
    ):  # texts, not letters
        return LetterBias(letters, None)
    return LetterBias(letters, fmean(max(0.0, 1 - sum(map(math.exp, row))) for row in logprobs))


@remembered
def robustness_of(result: Record) -> Robustness | None:
    """None unless the run had permute=True."""
    questions = result.questions
    rows = [
        (question.answer, question.rotations)
        for question in questions
        if question.rotations and not refers_to_positions(question.choices)
    ]
    if not rows:
        return None
    picked = dict.fromkeys(choice_letters(questions), 0.0)
    for _, picks in rows:
        for rotation, choice in enumerate(picks):
            if choice is not None:
                picked[ascii_uppercase[(choice - rotation) % len(picks)]] += 1 / len(picks) / len(rows)
    return Robustness(
        survival=fmean(picks[1:].count(picks[0]) / (len(picks) - 1) for _, picks in rows),
        consistent=fmean(len(set(picks)) == 1 for _, picks in rows),
        accuracy=fmean(picks.count(answer) / len(picks) for answer, picks in rows),
        always_correct=fmean(set(picks) == {answer} for answer, picks in rows),
        picked=picked,
        left_out=len(questions) - len(rows),
    )


def choice_letters(questions: Sequence[QuestionResult]) -> str:
    """The letters of the question with the most choices."""
    return ascii_uppercase[: max(len(question.choices) for question in questions)]
