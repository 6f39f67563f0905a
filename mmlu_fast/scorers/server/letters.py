"""The letters' probabilities, from a server's top tokens."""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence

from mmlu_fast.queries import Answer
from mmlu_fast.scorers.server.replies import ABSENT, Reply, TopToken

_SAME_LOGPROB = 1e-3  # one token may be given twice, rounded in two ways


def is_letter(token: TopToken, labels: Sequence[str]) -> bool:
    return token.text.removeprefix(" ") in (label.lstrip(" ") for label in labels)


def letters_answer(number: int, top: Iterable[TopToken], labels: Sequence[str]) -> Answer:
    """Servers differ on the space before a letter, so a letter has the probability of "B" and " B" together."""
    distinct = dict.fromkeys(top)  # a server may list the chosen token twice
    by_letter = [[token.logprob for token in distinct if is_letter(token, [label])] for label in labels]
    logprobs = [min(_logsumexp(spellings), 0.0) if spellings else ABSENT for spellings in by_letter]
    weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    missing = tuple(position for position, spellings in enumerate(by_letter) if not spellings)
    return Answer(number, [weight / sum(weights) for weight in weights], logprobs, missing=missing)


async def overwritten_letters(
    reply: Reply, labels: Sequence[str], ask_for_top: Callable[[int], Awaitable[Reply]]
) -> list[TopToken]:
    """The letters whose entry in the reply holds another token's log-probability, with their own.

    Some versions of vLLM drop a SentencePiece token's space, so that "▁B" and "B" share a key. The key keeps the
    likelier one's place but takes the other's value. Asking for only as many tokens as that place leaves the other out.
    """
    if not reply.top_is_keyed_by_text:
        return []
    keeps_spaces = any(token.text.startswith(" ") and token.text.strip() for token in reply.top)
    found = []
    for place, token in enumerate(reply.top):
        if not is_letter(token, labels):
            continue
        likelier = None
        if reply.chosen and reply.chosen.text == token.text:
            likelier = reply.chosen
        elif not keeps_spaces and any(later.logprob > token.logprob for later in reply.top[place + 1 :]):
            likelier = await _token_at(place, token.text, ask_for_top)
        if likelier and likelier.logprob > token.logprob + _SAME_LOGPROB:
            found.append(likelier)
    return found


async def _token_at(place: int, text: str, ask_for_top: Callable[[int], Awaitable[Reply]]) -> TopToken | None:
    """Each key before that place may stand for two tokens."""
    count = place + 1
    while count <= 2 * place + 1:
        top = (await ask_for_top(count)).top
        if len(top) > place:
            return next((token for token in top if token.text == text), None)
        count += place + 1 - len(top)
    return None


def _logsumexp(logprobs: Sequence[float]) -> float:
    return max(logprobs) + math.log(sum(math.exp(logprob - max(logprobs)) for logprob in logprobs))
