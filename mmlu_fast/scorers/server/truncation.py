"""Finding out that a server cuts prompts without saying so, as Ollama does.

There is no tokenizer here, so a count of tokens proves nothing by itself. But if a prompt without its first words
has as many tokens as the whole, the server did not read those words.
"""

import math
from collections.abc import Awaitable, Callable

from mmlu_fast.scorers.server.dialect import Body

# A count below any real context length is doubted only if it is also too low for the prompt's words.
_LEAST_CONTEXT = 400
_LEAST_TOKENS_PER_WORD = 0.75
_DROPPED_CHARACTERS = 60
_LEAST_CHARACTERS = 20  # of a text that surely loses a token when it is shortened


class TruncationCheck:
    """It costs a request, so it is made only for a prompt that is more suspect than any that has passed."""

    def __init__(self, count_tokens: Callable[[Body], Awaitable[int]]) -> None:
        self._count_tokens = count_tokens
        self._most_bytes = 0
        self._least_tokens_per_byte = math.inf

    async def was_cut(self, body: Body, tokens: int) -> bool:
        """`tokens` is the server's count for that request's prompt, or 0 if it gives none."""
        text = body["prompt"] if "prompt" in body else " ".join(message["content"] for message in body["messages"])
        if not tokens or _LEAST_TOKENS_PER_WORD * len(text.split()) <= tokens < _LEAST_CONTEXT:
            return False
        size = len(text.encode(errors="replace"))
        is_suspect = size > self._most_bytes or tokens < 0.9 * self._least_tokens_per_byte * size
        if not is_suspect or (shorter := _without_first_words(body)) is None:
            return False
        if await self._count_tokens(shorter) == tokens:
            return True
        self._most_bytes = max(self._most_bytes, size)
        self._least_tokens_per_byte = min(self._least_tokens_per_byte, tokens / size)
        return False


def _without_first_words(body: Body) -> Body | None:
    """In a chat they are those of the first user turn, since a server that drops turns keeps the system message."""
    if "prompt" in body:
        text = _shortened(body["prompt"])
        return None if text is None else body | {"prompt": text}
    messages = [dict(message) for message in body["messages"]]
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = _shortened(first["content"])
    return None if first["content"] is None else body | {"messages": messages}


def _shortened(text: str) -> str | None:
    text = text.lstrip()
    return (text[_DROPPED_CHARACTERS:].lstrip() or "?") if len(text) >= _LEAST_CHARACTERS else None
