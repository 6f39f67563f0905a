"""Whether a generation has come to one of the texts that end it."""

from collections.abc import Sequence
from typing import Any


def has_ended(tokenizer: Any, stops: Sequence[str], tokens: list[int]) -> bool:
    """It is asked after every token, so only the last few are decoded: one for each byte, and two to spare."""
    text = tokenizer.decode(tokens[-max(len(stop.encode()) for stop in stops) - 2 :], skip_special_tokens=False)
    return any(stop in text for stop in stops if stop)
