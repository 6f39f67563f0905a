"""Lettered choices that are written inside a question's text."""

import re
from string import ascii_uppercase

from mmlu_fast.data.records import quoted
from mmlu_fast.errors import DataError

# The ways of writing a label: (A), A), A. and A:, with capitals and then with small letters.
_LABELS = [
    form.format(letter)
    for letter in ("([A-Z])", "([a-z])")
    for form in (r"[(（\[]{}[)）\]][.:]?", r"{}[)）．、]", r"{}\.(?=\s)", r"{}:(?=\s)")
]
_ON_OWN_LINES = [re.compile(rf"^[ \t]*{label}", re.M) for label in _LABELS]
_WITHIN_A_LINE = [re.compile(rf"(?<!\S){label}") for label in _LABELS]
# A protocol writes these itself.
_HEADING = re.compile(r"(?<!\S)(?:(?:Answer|ANSWER) )?(?i:options|choices):\Z")
_CUE = re.compile(r"(?<!\S)answer:\Z", re.I)


def split_question(text: str, place: str) -> tuple[str, list[str]] | None:
    """The question and its choices, or None if the text has no labels that run A, B and so on."""
    text = _CUE.sub("", text.rstrip())
    labels = _last_list(text) or _list_within_a_line(text, place)
    if not labels:
        return None
    ends = [*(label.start() for label in labels[1:]), len(text)]
    choices = [text[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)]
    if "\n" in choices[-1] and not any("\n" in choice for choice in choices[:-1]):
        following = quoted(choices[-1].partition("\n")[2].strip())
        raise DataError(
            f"{place}: {following} may be more of the last choice, or more of the question. "
            "Move it above the choices, or give the choices a column of their own"
        )
    return _without_heading(text[: labels[0].start()].rstrip()), choices


def _last_list(text: str) -> list[re.Match[str]]:
    """The labels of the last list with an item on each line. An earlier list, of statements say, is the question's."""
    lists = []
    for pattern in _ON_OWN_LINES:
        labels = list(pattern.finditer(text))
        start = _letters(labels).rfind("A")
        if start >= 0 and _run_in_order(labels[start:]):
            lists.append(labels[start:])
    return max(lists, key=lambda labels: labels[-1].start(), default=[])


def _list_within_a_line(text: str, place: str) -> list[re.Match[str]]:
    lists = [list(pattern.finditer(text)) for pattern in _WITHIN_A_LINE]
    lists = [labels for labels in lists if "AB" in _letters(labels)]
    labels = max(lists, key=lambda labels: labels[-1].start(), default=[])
    if labels and not _run_in_order(labels):
        raise DataError(
            f"{place}: the labels in the question run {', '.join(_letters(labels)[:30])}, so it is not clear where "
            "each choice begins. Put each choice on a line of its own, or give the choices a column of their own"
        )
    return labels


def _without_heading(question: str) -> str:
    """A heading stands by itself. In "Pick one of these options:" the word belongs to the sentence."""
    rest = _HEADING.sub("", question)
    stands_alone = rest.rstrip(" \t").endswith(("\n", "?", ".", ":"))
    return rest.rstrip() if stands_alone else question


def _letters(labels: list[re.Match[str]]) -> str:
    return "".join(label[1] for label in labels).upper()


def _run_in_order(labels: list[re.Match[str]]) -> bool:
    return len(labels) >= 2 and ascii_uppercase.startswith(_letters(labels))
