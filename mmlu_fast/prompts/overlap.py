"""Which choice a generated answer means."""

import re
from collections import Counter
from collections.abc import Sequence


def nearest_choice(answer: str, choices: Sequence[str]) -> int | None:
    """The choice whose tokens have the highest F1 with the answer's; the first of equals.

    None if the answer favours no choice: it is empty, is as near to all, or shares only articles and punctuation.

    A token is a run of letters and digits, or any other single character but a space, in lower case.
    An answer that starts with a choice's label, as Flan-T5's "(b)" does, means that choice.
    """
    label = re.match(r"\s*\(([a-z])\)", answer.lower())
    if label and ord(label[1]) - ord("a") < len(choices) and _tokens(answer) not in map(_tokens, choices):
        return ord(label[1]) - ord("a")
    said = _tokens(answer)

    def f1(choice: str) -> float:
        tokens = _tokens(choice)
        return 2 * (said & tokens).total() / max(said.total() + tokens.total(), 1)

    scores = list(map(f1, choices))
    best = scores.index(max(scores))
    shared = said & _tokens(choices[best])
    telling = said == _tokens(choices[best]) or any(map(_is_telling, shared))
    return best if telling and scores[best] > min(scores) else None


def _is_telling(token: str) -> bool:
    return token not in ("a", "an", "the", *".,;:!?'\"()")


def _tokens(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+|\S", text.lower()))
