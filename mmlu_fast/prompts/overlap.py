"""Which choice a generated answer means."""

import re
from collections import Counter
from collections.abc import Sequence


def nearest_choice(answer: str, choices: Sequence[str]) -> int:
    """The choice whose tokens have the highest F1 with the answer's; the first of equals.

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

    return max(range(len(choices)), key=lambda i: f1(choices[i]))


def _tokens(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+|\S", text.lower()))
