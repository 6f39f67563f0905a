"""Reading a completion, in each of the shapes that servers give it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ABSENT = -100.0  # the paper's log-probability for a letter that is not among the top tokens


class TopToken(NamedTuple):
    text: str
    logprob: float


class Reply(NamedTuple):
    text: str = ""
    cut_off: bool = False
    filtered: bool = False  # a content filter withheld it
    has_reasoning: bool = False  # the server took some of it for thinking
    top: tuple[TopToken, ...] = ()  # the first token's likeliest values, in the server's order
    top_is_keyed_by_text: bool = False  # so two tokens with one text have only one entry
    chosen: TopToken | None = None  # the first token, where it is given apart from those
    model: str | None = None
    from_ollama: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0


def read_reply(document: Any) -> Reply:
    (choice,), usage = document["choices"], document.get("usage") or {}
    finish_reason, message = choice.get("finish_reason"), choice.get("message") or {}
    if finish_reason in ("abort", "error"):
        raise ValueError("the server gave up")
    filtered = finish_reason == "content_filter" or bool(message.get("refusal"))
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if filtered:
        text = ""
    elif message:
        text = message.get("content") or ""
        text = f"<think>{reasoning}</think>{text}" if reasoning else text
    else:
        text = choice["text"]
    if not isinstance(text, str):
        raise TypeError("the text is not a string")
    logprobs = choice.get("logprobs") or {}
    entries = _first(logprobs, "content", default={}).get("top_logprobs") or _first(
        logprobs, "top_logprobs", default=()
    )
    pairs = entries.items() if isinstance(entries, dict) else [(x["token"], x["logprob"]) for x in entries]
    return Reply(
        text=text,
        cut_off=finish_reason == "length",
        filtered=filtered,
        has_reasoning=bool(reasoning),
        top=tuple(token for pair in pairs if (token := _top_token(*pair))),
        top_is_keyed_by_text=isinstance(entries, dict),
        chosen=_top_token(_first(logprobs, "tokens", default=""), _first(logprobs, "token_logprobs", default=None)),
        model=document.get("model") or None,
        from_ollama=document.get("system_fingerprint") == "fp_ollama",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        new_tokens=int(usage.get("completion_tokens") or 0),
    )


def _first(logprobs: Mapping[str, Any], key: str, *, default: Any) -> Any:
    """The entry for the first token."""
    values = logprobs.get(key)
    return values[0] if values and values[0] is not None else default


def _top_token(token: str, logprob: float | None) -> TopToken | None:
    if logprob is not None and not logprob < 0.01:
        raise ValueError("it is not a log-probability")
    if logprob is None or logprob <= ABSENT:  # minus infinity comes as null or as -9999
        return None
    text = " " + token[1:] if token.startswith(("Ġ", "▁")) else token  # as a vocabulary spells it
    return TopToken(text, min(float(logprob), 0.0))
