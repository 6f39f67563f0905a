"""The label that a written answer ends by naming."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from mmlu_fast.errors import UsageError

MAX_PATTERN_SECONDS = 1.0  # for a protocol's own pattern, on one answer
MAX_PATTERN_REPEATS = 100_000  # its least counts multiplied together, since `regex` writes each repeat out

_THINK = r"(?:seed:)?think(?:ing)?"
_THINKING_STARTS = re.compile(
    rf"<{_THINK}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel\|>analysis|<\|channel>thought"
)
_THINKING_ENDS = re.compile(
    rf"</{_THINK}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|channel\|>final(?:<\|message\|>)?|<channel\|>"
)
_FONT = r"(?:text|textbf|textit|mathrm|mathbf)\b"
_MARKUP = rf"""(?:\s++|[*_`"'$(\[<{{]|\\[(\[]|\\boxed\b|\\{_FONT}){{0,32}}+"""
_CLOSING = r"""[*_`"'$)\]>}\\]*+"""
_ANNOUNCED = r"(?i:\banswer\b[*_]*+\s*+(?:(?:is|would be|must be)\b[*_]*+\s*+[:：]?|[:：=]))|(?=\\boxed)"
# "A" and "I" are also words. Before these, they are not.
_AS_A_WORD = r" +(?!(?:because|since|as|is|and|or|which|given|so|for|due|but|here)\b)[^\W_]|['’]"
# What shows that a letter is a variable in a formula: anywhere, and inside a box, where all is mathematics.
_OPERATOR = r"[=≈≠≤≥×÷^+]|\\(?:times|cdot|div|approx|neq?|leq?|geq?|equiv|propto|sim|pm|cup|cap)(?![a-zA-Z])"
_IN_A_FORMULA = re.compile(rf"\}}*+ *+(?:{_OPERATOR})|_[{{\d]")
_IN_A_BOXED_FORMULA = re.compile(
    rf"[(\['!]|(?: |\\[ ,;!])*+(?:[<>_/*|·]|-(?! *(?:[^\W\d_]{{3}}|\\{_FONT}))|\\(?!{_FONT}|q?quad|right)[a-zA-Z])"
)


class _Patterns(NamedTuple):
    announced: re.Pattern[str]  # "Answer: B"
    alone: re.Pattern[str]  # a reply that is only a label, or a labelled choice
    several: re.Pattern[str]  # what follows a label that is not the only one named


def named_label(text: str, labels: Sequence[str], pattern: str | None = None, start: str = "") -> int | None:
    """The last one after any thinking block. None if there is none, or if the answer names several.

    The text goes on from the `start` that the model was given.
    """
    answer = _THINKING_ENDS.split(start + text)[-1]
    if _THINKING_STARTS.search(answer):
        return None
    if pattern:
        found = find_all(pattern, answer)
        return labels.index(found[-1]) if found and found[-1] in labels else None
    patterns = _patterns(tuple(labels))
    matches = [patterns.alone.match(text), patterns.alone.match(answer), *patterns.announced.finditer(answer)]
    last = next((match for match in reversed(matches) if match and not _is_in_a_formula(match)), None)
    if last is None or patterns.several.match(last.string, last.end("label")):
        return None
    return labels.index(last["label"])


def is_pattern(pattern: object) -> bool:
    """Whether a protocol may use it: a regular expression with one group, and no huge repeats."""
    try:
        if not isinstance(pattern, str) or re.compile(pattern).groups != 1:
            return False
        repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
        return repeats <= MAX_PATTERN_REPEATS and bool(regex.compile(pattern))
    except (re.error, regex.error, OverflowError, RecursionError, ValueError):
        return False


def find_all(pattern: str, text: str) -> list[str]:
    """The group of each match. Unlike `re`, `regex` can give up on a pattern that backtracks without end."""
    try:
        return [group.strip() for group in regex.findall(pattern, text, timeout=MAX_PATTERN_SECONDS)]
    except TimeoutError:
        raise UsageError(
            f"the pattern {pattern!r} takes more than {MAX_PATTERN_SECONDS:g} s on an answer of {len(text):,} "
            "characters. Avoid a repeat within a repeat"
        ) from None


def _is_in_a_formula(match: re.Match[str]) -> bool:
    text, end = match.string, match.end("label")
    _, box, before = text[match.start() : end].rpartition("\\boxed")
    if not box:
        return bool(_IN_A_FORMULA.match(text, end))
    depth = before.count("{")
    while depth and text[end : end + 1] == "}":
        depth, end = depth - 1, end + 1
    return bool(depth and (_IN_A_FORMULA.match(text, end) or _IN_A_BOXED_FORMULA.match(text, end)))


@lru_cache(32)
def _patterns(labels: tuple[str, ...]) -> _Patterns:
    forms = [re.escape(label) + (f"(?!{_AS_A_WORD})" if label in ("A", "I", "a", "i") else "") for label in labels]
    label = rf"(?:{'|'.join(sorted(forms, key=len, reverse=True))})(?![^\W_]|[.\-/]\w)"
    announced = rf"(?:{_ANNOUNCED}){_MARKUP}(?:(?i:option|choice|letter)\b:?{_MARKUP})?(?P<label>{label})"
    choice_text = rf"(?:[.:]|(?<=\)))[*_]* (?!.*\b{label} is\b)[^\n]*+"
    alone = rf"{_MARKUP}(?P<label>{label}){_CLOSING}(?:[.:]?[*_]*|{choice_text})\s*+\Z"
    several = (
        rf"{_CLOSING}(?: *+, *+| ++\(?)(?:(?:or|and|&) +{_MARKUP}{label}|{label}{_CLOSING} *(?:[,.\n]|\Z|or\b|and\b))"
    )
    return _Patterns(announced=re.compile(announced), alone=re.compile(alone), several=re.compile(several))
