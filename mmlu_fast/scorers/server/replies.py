"""Reading a completion, in each of the shapes that servers give it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmlu_fast.queries import Answer

ABSENT = -100.0  # the paper's log-probability for a letter that is not among the top tokens


class Reply(NamedTuple):
    text: str
    cut_off: bool
    top: dict[str, float] | None  # the first token's likeliest values
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


def read_reply(document: Any) -> Reply:
    (choice,), usage = document["choices"], document.get("usage") or {}
    if choice.get("finish_reason") in ("abort", "error"):
        raise ValueError("the server gave up")
    if message := choice.get("message"):
        thinking, text = message.get("reasoning_content") or message.get("reasoning"), message.get("content") or ""
        text = f"<think>{thinking}</think>{text}" if thinking else text
    else:
        text = choice["text"]
    if not isinstance(text, str):
        raise TypeError("the text is not a string")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    counts = (int(count or 0) for count in (usage.get("prompt_tokens"), cached, usage.get("completion_tokens")))
    return Reply(text, choice.get("finish_reason") == "length", _top(choice.get("logprobs") or {}), *counts)


def letters_answer(number: int, top: Mapping[str, float], continuations: Sequence[str]) -> Answer:
    """Servers differ on the space before a letter, so the other spacing serves if no letter has the right one."""
    respaced = [text.lstrip(" ") if text.startswith(" ") else " " + text for text in continuations]
    tokens = continuations if any(text in top for text in continuations) else respaced
    logprobs = [top.get(text, ABSENT) for text in tokens]
    weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    missing = tuple(position for position, text in enumerate(tokens) if text not in top)
    return Answer(number, [weight / sum(weights) for weight in weights], logprobs, missing=missing)


def _top(logprobs: Mapping[str, Any]) -> dict[str, float] | None:
    first = logprobs["content"][0].get("top_logprobs") if logprobs.get("content") else None
    first = first or next(iter(logprobs.get("top_logprobs") or ()), None)
    if not first:
        return None
    top: dict[str, float] = {}
    for token, value in first.items() if isinstance(first, dict) else ((x["token"], x["logprob"]) for x in first):
        if value is not None and not value < 0.01:
            raise ValueError("it is not a log-probability")
        if value is not None and value > ABSENT:  # minus infinity comes as null or as -9999
            text = " " + token[1:] if token.startswith(("Ġ", "▁")) else token  # as a vocabulary spells it
            top[text] = max(top.get(text, ABSENT), min(float(value), 0.0))
    return top
