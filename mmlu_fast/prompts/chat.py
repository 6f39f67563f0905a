"""Prompts as conversations: through the tokenizer's own template, or as messages for whatever has none here."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any

from jinja2 import TemplateError

from mmlu_fast.errors import ModelError, UsageError, warn
from mmlu_fast.prompts.thinking import SWITCHES, Openings, asks_for_thinking, open_block, text_before_answer

# What a template is told when it asks for today, so that a score does not depend on the day of the run.
FIXED_DATE = datetime(2024, 7, 26)
_OWN_ARGUMENTS = {
    "conversation",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "strftime_now",
}
# A conversation by which a template's behaviour is found out.
_HEADER, _QUESTION, _REPLY, _LAST_QUESTION = "Some header", "One question", "Its reply", "Another question"


@dataclass(frozen=True, kw_only=True)
class ChatUse:
    """What a run asks of a chat template."""

    answers_at_once: bool = False  # the answer is scored where the reply starts, so the model cannot think first
    needs_system_message: bool = False  # it says more than a built-in header, which only names the subject
    has_start: bool = False  # the model goes on from the start of its reply
    as_is: bool = False  # the template's output is left alone, as in lm-eval


class Chat:
    """Its text is `apply_chat_template`'s arguments as JSON, for a server or a tokenizer that formats them itself."""

    date: str | None = None

    def __init__(self, arguments: Mapping[str, Any], use: ChatUse | None = None) -> None:
        self.arguments, self._use = dict(arguments), use or ChatUse()
        try:
            json.dumps(self.arguments, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"chat_template_args is saved with the result, so it must be JSON: {error}") from None
        if taken := _OWN_ARGUMENTS & self.arguments.keys():
            raise UsageError(f"chat_template_args cannot set {', '.join(sorted(taken))}")
        self.thinking_off = self._use.answers_at_once and not self._use.as_is and not asks_for_thinking(self.arguments)
        self.keeps_system_message = self._use.needs_system_message and not self._use.as_is

    def render(self, header: str, turns: Sequence[tuple[str, str]], question: str, start: str = "") -> str:
        """The model goes on from the `start` of its answer."""
        call = {"conversation": _messages(header, turns, question, start)} | _ending(start) | self.arguments
        return json.dumps(call, ensure_ascii=False)

    def announce(self, *, has_header: bool = True) -> None:
        """Warn of what spoils the score."""


def chat_for(tokenizer: Any, arguments: Mapping[str, Any], use: ChatUse) -> Chat:
    """With no tokenizer, a server applies the template."""
    try:
        return Chat(arguments, use) if tokenizer is None else ChatTemplate(tokenizer, arguments, use)
    except NotImplementedError:  # mistral-common has no template, and would take its own control tokens for text
        return Chat(arguments, use)


class ChatTemplate(Chat):
    """A tokenizer's own template. Its `arguments` gain the switch that turns thinking off, if one is needed."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], use: ChatUse | None = None) -> None:
        super().__init__(arguments, use)
        self._tokenizer = tokenizer
        try:
            self._source = tokenizer.get_chat_template(self.arguments.get("chat_template"))
        except (ValueError, AttributeError):
            raise ModelError(
                f"chat=True needs a chat template, and the tokenizer of {tokenizer.name_or_path or 'this model'} "
                "has none. A base model is scored without chat"
            ) from None
        self.date = FIXED_DATE.date().isoformat() if "strftime_now" in self._source else None
        self._with_fixed_clock = {"chat_template": _fixed_clock() + self._source} if self.date else {}
        self._before_answer = ""
        self._find_form()
        if self.thinking_off:
            self._turn_thinking_off()

    def render(self, header: str, turns: Sequence[tuple[str, str]], question: str, start: str = "") -> str:
        messages = _messages(header if self._takes_system else "", turns, question, start)
        if header and not self._takes_system and self.keeps_system_message:
            messages[0]["content"] = header.rstrip() + "\n\n" + messages[0]["content"]
        return self._apply(messages, **_ending(start)) + ("" if start else self._before_answer)

    def announce(self, *, has_header: bool = True) -> None:
        if has_header and not self._takes_system and not self.keeps_system_message:
            lost = "system message" if self._use.needs_system_message else "header"
            warn(f"the chat template has no system role, so the {lost} is left out, as lm-eval does")
        left_on = self._use.answers_at_once and not self.thinking_off
        if left_on and (self._switch_that_works() or self._text_before_answer() != ""):
            warn(
                "thinking was left on, as asked: the model expects to reason first, but its answer is read at once, "
                'so the score may be far too low. protocol="cot" lets it reason'
            )

    def _apply(self, messages: Sequence[Mapping[str, str]], **arguments: Any) -> str:
        conversation = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self._in_parts
            else message
            for message in messages
        ]
        arguments = self.arguments | self._with_fixed_clock | arguments
        try:
            return self._tokenizer.apply_chat_template(conversation, tokenize=False, **arguments)
        except (TemplateError, TypeError, ValueError) as error:
            raise ModelError(f"the chat template refuses the prompt: {error}") from error

    def _sample(self, **arguments: Any) -> str:
        """A conversation that ends as the run's do: some templates keep the system message only for one ending."""
        start = "It is" if self._use.has_start else ""
        messages = _messages(_HEADER if self._takes_system else "", [(_QUESTION, _REPLY)], _LAST_QUESTION, start)
        return self._apply(messages, **_ending(start), **arguments)

    def _find_form(self) -> None:
        """The first form of messages that loses no text. A multimodal template may read only lists of parts."""
        problem = "the chat template leaves out the messages' text, whether it is given as a string or in parts"
        forms = [(), ("user",), ("user", "assistant"), ("system", "user", "assistant")]
        for takes_system, in_parts in product((True, False), forms):
            self._takes_system, self._in_parts = takes_system, in_parts
            try:
                sample = self._sample()
            except ModelError as refusal:
                problem = problem if in_parts else str(refusal)
                continue
            printed = "'type': 'text'" in sample  # a list that the template took for text
            has_turns = all(text in sample for text in (_QUESTION, _REPLY, _LAST_QUESTION))
            if not printed and has_turns and (_HEADER in sample or not takes_system):
                return
        raise ModelError(problem)

    def _turn_thinking_off(self) -> None:
        """Use the template's own switch, and then close any block that is still open."""
        if not self.arguments.keys() & SWITCHES:
            self.arguments |= self._switch_that_works()
        before_answer = self._text_before_answer()
        if before_answer is None:
            raise ModelError(
                f"the chat template opens a thinking block with {open_block(self._openings())!r}, and shows no way to "
                'close it, so the answer would be read inside it. Let the model reason, with protocol="cot" '
                '(--protocol cot). Or score without chat, or read the answer there with chat="as-is" (--chat-as-is)'
            )
        self._before_answer = before_answer

    def _switch_that_works(self) -> dict[str, Any]:
        """The argument that turns this template's thinking off, if it is on and there is one."""
        sample = self._sample()
        for name, value in SWITCHES.items():
            if self._sample(**{name: value}) != sample:
                return {name: value}
        return {}

    def _text_before_answer(self) -> str | None:
        if self._use.has_start:  # the template then writes the reply's opening itself
            return ""
        special_tokens = self._tokenizer.get_added_vocab()
        return text_before_answer(self._openings(), is_known=lambda tag: tag in self._source or tag in special_tokens)

    def _openings(self) -> Openings:
        def opening(messages: Sequence[Mapping[str, str]], **arguments: Any) -> str:
            return self._apply(messages, **arguments).rpartition(_QUESTION)[2].partition(_REPLY)[0]

        messages = _messages("", [(_QUESTION, _REPLY)], _LAST_QUESTION, "")
        generation = opening(messages[:1], add_generation_prompt=True)
        try:
            last_reply = opening(messages[:2])
        except ModelError:  # it insists that the user speaks last
            last_reply = ""
        return Openings(generation, last_reply, earlier_reply=opening(messages, add_generation_prompt=True))


def _messages(header: str, turns: Sequence[tuple[str, str]], question: str, start: str) -> list[dict[str, str]]:
    messages = [("system", header)] if header else []
    for asked, answered in turns:
        messages += [("user", asked), ("assistant", answered)]
    messages += [("user", question), *([("assistant", start)] if start else [])]
    return [{"role": role, "content": text} for role, text in messages]


def _ending(start: str) -> dict[str, Any]:
    return {"continue_final_message" if start else "add_generation_prompt": True}


def _fixed_clock() -> str:
    """A macro that hides transformers' strftime_now, since a template cannot be passed a function."""
    fields = {f"%{letter}": FIXED_DATE.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSwxXyY"}
    fields |= {f"%-{letter}": str(int(fields[f"%{letter}"])) for letter in "dHIm"}
    fields |= {"%e": fields["%d"], "%F": FIXED_DATE.date().isoformat()}
    filters = "".join(f"|replace({field!r}, {value!r})" for field, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
