"""The label that a written answer ends by naming."""

import re
from collections.abc import Sequence
from functools import lru_cache

_THINKING_STARTS = re.compile(r"<think(?:ing)?>|\[THINK\]|<\|channel\|>analysis|<\|channel>thought")
_THINKING_ENDS = re.compile(r"</think(?:ing)?>|\[/THINK\]|<\|channel\|>final(?:<\|message\|>)?|<channel\|>")
_MARKUP = r"""(?:[\s*_`"'$(\[<{]|\\[(\[]|\\(?:boxed|text|textbf|mathrm|mathbf)\b)*+"""
_CLOSING = r"""[*_`"'$)\]>}\\]*+"""
_ANNOUNCED = r"(?i:\banswer\b[*_]*\s*+(?:(?:is|would be|must be)\b[*_]*\s*+[:：]?|[:：=]))|(?=\\boxed)"
# "A" and "I" are also words. Before these, they are not.
_AS_A_WORD = r" +(?!(?:because|since|as|is|and|or|which|given|so|for|due|but|here)\b)[^\W_]|['’]"


def named_label(text: str, labels: Sequence[str], pattern: str | None = None, start: str = "") -> int | None:
    """The last one after any thinking block. None if there is none, or if the answer names several.

    The text goes on from the `start` that the model was given.
    """
    own, text = text, _THINKING_ENDS.split(start + text)[-1]
    if _THINKING_STARTS.search(text):
        return None
    if pattern:
        found = [own.strip() for own in re.findall(pattern, text)]
        return labels.index(found[-1]) if found and found[-1] in labels else None
    announced, alone, several = _patterns(tuple(labels))
    last = [*alone.finditer(own), *alone.finditer(text), *announced.finditer(text)][-1:]
    return labels.index(last[0]["label"]) if last and not several.match(last[0].string, last[0].end("label")) else None


@lru_cache(32)
def _patterns(labels: tuple[str, ...]) -> tuple[re.Pattern[str], ...]:
    forms = [re.escape(label) + (f"(?!{_AS_A_WORD})" if label in ("A", "I", "a", "i") else "") for label in labels]
    label = rf"(?:{'|'.join(sorted(forms, key=len, reverse=True))})(?![^\W_]|[.\-/]\w)"
    announced = rf"(?:{_ANNOUNCED}){_MARKUP}(?:(?i:option|choice|letter)\b:?{_MARKUP})?(?P<label>{label})"
    alone = (
        rf"\A{_MARKUP}(?P<label>{label}){_CLOSING}(?:[.:]?[*_]*|(?:[.:]|(?<=\)))[*_]* (?!.*\b{label} is\b)[^\n]*)\s*\Z"
    )
    several = (
        rf"{_CLOSING}(?: *, *| +\(?)(?:(?:or|and|&) +{_MARKUP}{label}|{label}{_CLOSING} *(?:[,.\n]|\Z|or\b|and\b))"
    )
    return tuple(map(re.compile, (announced, alone, several)))
