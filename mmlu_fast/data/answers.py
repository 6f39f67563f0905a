"""What a file's answers mean: letters, the choices' texts, or numbers from 0 or from 1."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_uppercase
from typing import Any

from mmlu_fast.data.choices import without_labels
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import cell_text, is_blank, quoted
from mmlu_fast.errors import DataError

_LETTER = re.compile(r"(?:(?:option|choice|answer)[ _:]+)?[(\[]?([a-z])[)\]]?[.:]?", re.I | re.A)
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])[).:]\s+(.+)", re.I | re.A | re.S)
_NUMBER = re.compile(r"\(?([0-9]{1,3})(?:[.,]0{1,2}|[.)])?")


@dataclass(frozen=True)
class WrittenAnswer:
    text: str
    choices: tuple[str, ...]
    place: str
    hint: str = ""

    def as_letter(self) -> int | None:
        match = _LETTER.fullmatch(self.text) or _LETTER_AND_TEXT.fullmatch(self.text)
        index = ascii_uppercase.index(match[1].upper()) if match else len(self.choices)
        if not match or index >= len(self.choices):
            return None
        return index if match.re is _LETTER or _folded(match[2]) == _folded(self.choices[index]) else None

    def as_text(self) -> int | None:
        matches = self.equal_choices()
        return matches[0] if len(matches) == 1 else None

    def as_number(self, base: int) -> int | None:
        match = _NUMBER.fullmatch(self.text)
        return int(match[1]) - base if match and 0 <= int(match[1]) - base < len(self.choices) else None

    def equal_choices(self) -> list[int]:
        exact = [i for i, choice in enumerate(self.choices) if choice.strip() == self.text]
        return exact or [i for i, choice in enumerate(self.choices) if _folded(choice) == _folded(self.text)]

    def readings(self) -> set[int]:
        """Every choice that it may mean."""
        return {*self.equal_choices(), *(own for style in _STYLES.values() if (own := style(self)) is not None)}

    def may_be_answer(self) -> bool:
        return bool(_LETTER.fullmatch(self.text) or _NUMBER.fullmatch(self.text) or self.equal_choices())


_Style = Callable[[WrittenAnswer], int | None]
# Each style under the option that selects it.
_STYLES: dict[tuple[str, object], _Style] = {
    ("answer_format", "letter"): WrittenAnswer.as_letter,
    ("answer_format", "text"): WrittenAnswer.as_text,
    ("answer_base", 0): partial(WrittenAnswer.as_number, base=0),
    ("answer_base", 1): partial(WrittenAnswer.as_number, base=1),
}


def looks_like_question(cells: Sequence[Any]) -> bool:
    """Whether a row reads as a question, its choices and an answer."""
    texts = [str(cell).strip() for cell in cells if not is_blank(cell)]
    return len(texts) >= 4 and WrittenAnswer(texts[-1], tuple(texts[1:-1]), "").may_be_answer()


def answer_text(value: Any, labels: Any, count: int, place: str) -> str:
    """A cell as text. One that marks the right choice in a list, or is among the row's `labels`, becomes a letter."""
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    if isinstance(value, list | tuple):
        marks = [str(mark).lower() in ("1", "1.0", "true") for mark in value]
        if len(marks) == count and {str(mark).lower() for mark in value} <= {"0", "1", "0.0", "1.0", "true", "false"}:
            if sum(marks) != 1:
                raise DataError(f"{place}: the answer marks {sum(marks)} choices as right, and only one can be")
            return f"({ascii_uppercase[marks.index(True)]})"
    text = cell_text(value, place, "the answer").strip()
    own = [str(label).strip() for label in labels] if isinstance(labels, list | tuple) else []
    return f"({ascii_uppercase[own.index(text)]})" if len(set(own)) == len(own) == count and text in own else text


def check_readable(answers: Collection[WrittenAnswer], choices: tuple[str, ...]) -> None:
    """One of a row's answers must name a choice, with or without the choices' own labels."""
    for answer in answers:
        if answer.as_letter() is not None or answer.readings():
            return
    if not (bare := without_labels(choices)) or not any(replace(own, choices=bare).readings() for own in answers):
        raise _unreadable(next(iter(answers)))


def reconcile_answers(rows: Sequence[Mapping[str, WrittenAnswer]], settings: ReadOptions) -> tuple[str, list[int]]:
    """Given each row's answers by column: the column that is read, and its answers. The others must agree."""
    columns: dict[str, dict[int, WrittenAnswer]] = {}
    for number, row in enumerate(rows):
        for name, answer in row.items():
            columns.setdefault(name, {})[number] = answer
    if len(columns) > 1:  # one that mostly names no choice holds something else
        naming = {
            name: own for name, own in columns.items() if 2 * sum(bool(x.readings()) for x in own.values()) > len(own)
        }
        columns = naming or columns
    found: dict[int, tuple[str, int]] = {}
    faults, read = [], {}
    for name, own in columns.items():
        try:
            read[name] = dict(zip(own, resolve_answers(list(own.values()), settings), strict=True))
            found = {number: (name, position) for number, position in read[name].items()} | found
        except DataError as error:
            faults.append(error)
    if len(found) < len(rows):
        missed = next(iter(rows[min(set(range(len(rows))) - found.keys())].values()))
        raise faults[0] if faults else _unreadable(missed)
    for name, own in columns.items():
        for number, answer in own.items():
            first, position = found[number]
            if position not in ({read[name][number]} if name in read else answer.readings()):
                raise DataError(
                    f"{answer.place}: columns {first!r} and {name!r} may each hold the answer, and they disagree. "
                    f"Choose with {named('columns', f'answer={first}', f'answer={name}')}"
                )
    return found[0][0], [found[number][1] for number in range(len(rows))]


def resolve_answers(answers: Sequence[WrittenAnswer], settings: ReadOptions) -> list[int]:
    """Each answer's position from 0. The whole file is the evidence for how one answer is meant."""
    if chosen := settings.use("answer_format"):
        return [_read(answer, [("answer_format", chosen)]) for answer in answers]
    base = settings.peek("answer_base")
    if base is not None and any(_NUMBER.fullmatch(answer.text) for answer in answers):
        numbers = [("answer_base", settings.use("answer_base"))]
        words = list(_STYLES)[:2]
        return [_read(answer, numbers if _NUMBER.fullmatch(answer.text) else words) for answer in answers]
    fitting = [key for key, style in _STYLES.items() if all(style(answer) is not None for answer in answers)]
    styles = fitting or _mixed_styles(answers)
    return [_read(answer, styles) for answer in answers]


def _mixed_styles(answers: Sequence[WrittenAnswer]) -> list[tuple[str, object]]:
    """The styles to try row by row, where no single one fits the file."""
    words, numbers = list(_STYLES)[:2], list(_STYLES)[2:]
    for answer in answers:
        if all(style(answer) is None for style in _STYLES.values()):
            raise _unreadable(answer)
    counted = [answer for answer in answers if all(_STYLES[key](answer) is None for key in words)]
    if not counted:
        return words
    misfits = [next((answer for answer in counted if _STYLES[key](answer) is None), None) for key in numbers]
    past_end, zero = misfits
    if past_end and zero:
        raise DataError(
            f"{zero.place}: the answer {zero.text} counts from 0, but {past_end.text} at {past_end.place} "
            f"counts from 1. Correct one; {named('answer_base')} says which way the file counts"
        )
    if 2 * len(counted) < len(answers):  # too few to show the base: more likely slips
        raise _unreadable(counted[0], f". If it is a position, pass {named('answer_base', 0, 1)}")
    return words + [key for key, misfit in zip(numbers, misfits, strict=True) if misfit is None]


def _read(answer: WrittenAnswer, styles: Sequence[tuple[str, object]]) -> int:
    readings = {key: index for key in styles if (index := _STYLES[key](answer)) is not None}
    if not readings:
        raise _unreadable(answer, f" when read with {named(*styles[0])}" if len(styles) == 1 else "")
    if len(set(readings.values())) > 1:
        meanings = {
            "letter": "is a letter",
            "text": "is the choice's text",
            0: "counts from 0",
            1: "counts from 1",
        }
        ways = ", or ".join(
            f"{ascii_uppercase[index]} if it {meanings[value]}: pass {named(option, value)}"  # type: ignore[index]
            for (option, value), index in readings.items()
        )
        raise DataError(f"{answer.place}: the answer {quoted(answer.text)} is ambiguous. It means {ways}")
    return next(iter(readings.values()))


def _unreadable(answer: WrittenAnswer, ending: str = "") -> DataError:
    count = len(answer.choices)
    if len(answer.equal_choices()) > 1:
        problem = "is the text of more than one choice; write its letter"
    else:
        problem = f"names none of the {count} choices (A to {ascii_uppercase[count - 1]}){ending}"
    return DataError(f"{answer.place}: the answer {quoted(answer.text)} {problem}{answer.hint}")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
