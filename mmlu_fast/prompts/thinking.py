"""Getting a chat template's generation prompt past its thinking block, to where the answer is written."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

# The arguments by which templates turn thinking off. The first that changes a template's output is used.
SWITCHES: dict[str, Any] = {"enable_thinking": False, "thinking": False, "reasoning": False, "thinking_budget": 0}

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")
_CLOSES = re.compile(r"^.\|?/|(?<![a-z])end(?![a-z])|endof|^<\w+\|>$", re.I)
_NAMES_THINKING = re.compile(r"think|thought|reason|analysis", re.I)
_NAMES_THE_ANSWER = re.compile(r"assistant|model|bot|answer|response", re.I)


class Openings(NamedTuple):
    """What a template writes between a user's message and the text of the assistant's reply."""

    generation: str  # with add_generation_prompt
    last_reply: str  # where a reply with no reasoning ends the conversation
    earlier_reply: str  # where another turn follows that reply


def asks_for_thinking(arguments: dict[str, Any]) -> bool:
    """Whether the caller's template arguments turn thinking on."""
    return any(arguments.get(name) for name in SWITCHES)


def opens_thinking(token: str) -> bool:
    """Whether a token that a model wrote is the tag of a thinking block."""
    tag = _TAG.fullmatch(token.strip())
    return bool(tag and not _CLOSES.search(tag[0]) and (_NAMES_THINKING.search(tag[0]) or "channel" in tag[0]))


def closes_thinking(text: str) -> bool:
    """Whether a text that a model wrote has the tag that ends a thinking block."""
    return any(_CLOSES.search(tag) and _NAMES_THINKING.search(tag) for tag in _TAG.findall(text))


def open_block(openings: Openings) -> str | None:
    """The tag, or else the words, with which the generation prompt opens a block that it does not close.

    A tag of any name counts if it comes after all that an earlier reply has before its text.
    """
    generation, earlier = openings.generation, openings.earlier_reply.rstrip()
    added = generation[len(earlier) :] if earlier and generation.startswith(earlier) else ""
    for tag in _TAG.finditer(generation):
        is_added = tag[0] in added and tag[0] not in earlier and not _NAMES_THE_ANSWER.search(tag[0])
        is_closed = any(closing in generation[tag.end() :] for closing in _closing_tags(tag[0]))
        if (is_added or _NAMES_THINKING.search(tag[0])) and not _CLOSES.search(tag[0]) and not is_closed:
            return tag[0]
    if _NAMES_THINKING.search(added) and not _TAG.search(added):
        return added.strip()
    return None


def text_before_answer(openings: Openings, is_known: Callable[[str], bool]) -> str | None:
    """What must follow the generation prompt for the answer to come next, or None if a block cannot be closed.

    No tag is made up: `is_known` says whether the template or the vocabulary has one.
    """
    closed = openings
    if open_block(closed) and openings.last_reply.startswith(openings.generation):
        closed = openings._replace(generation=openings.last_reply)  # the template's own empty block
    if tag := open_block(closed):
        closing = next(filter(is_known, _closing_tags(tag)), None)
        if closing is None:
            return None
        empty_line = "\n" if closed.generation.endswith("\n") else ""
        closed = closed._replace(generation=closed.generation + empty_line + closing)
        closed = closed._replace(generation=closed.generation + (_answer_marker(closed) or "\n\n"))
    else:
        closed = closed._replace(generation=closed.generation + _answer_marker(closed))
    return None if open_block(closed) else closed.generation[len(openings.generation) :]


def _answer_marker(openings: Openings) -> str:
    """Tags that the template puts before every reply but leaves to the model, such as gpt-oss's final channel."""
    generation, earlier = openings.generation, openings.earlier_reply
    shared = len(os.path.commonprefix([generation, earlier]))
    shared = min([shared, *(tag.start() for tag in _TAG.finditer(earlier) if tag.start() < shared < tag.end())])
    rest, marker = generation[shared:], earlier[shared:]
    rest_tags = _TAG.findall(rest)
    ends_a_block = bool(rest_tags and _CLOSES.search(rest_tags[-1]))
    has_new_tag = any(tag not in generation for tag in _TAG.findall(marker))
    return marker if has_new_tag and (ends_a_block or not rest.strip()) else ""


def _closing_tags(tag: str) -> list[str]:
    """The ways in which a tag is closed: </think>, <|/think|>, <|END_THINKING|>, and Gemma's <channel|>."""
    forms = [
        tag[0] + "/" + tag[1:],
        tag.replace("<|", "<|/", 1),
        re.sub("START|BEGIN", "END", tag),
        re.sub("start|begin", "end", tag),
        re.sub(r"^<\|(\w+)>$", r"<\1|>", tag),
    ]
    return [form for form in forms if form != tag]
