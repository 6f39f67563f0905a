"""Prompts as conversations: through the tokenizer's own template, or as messages for whatever has none here."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import product
from typing import Any

from jinja2 import TemplateError

from mmlu_fast.errors import ModelError, UsageError, warn

# What a template is told when it asks for today, so that a score does not depend on the day of the run.
FIXED_DATE = datetime(2024, 7, 26)
_OWN_ARGUMENTS = {
    "conversation",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "strftime_now",
}


class Chat:
    """Its text is `apply_chat_template`'s arguments as JSON, for a server or a tokenizer that formats them itself."""

    date: str | None = None

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = dict(arguments)
        try:
            json.dumps(self._arguments, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"chat_template_args is saved with the result, so it must be JSON: {error}") from None
        if taken := _OWN_ARGUMENTS & self._arguments.keys():
            raise UsageError(f"chat_template_args cannot set {', '.join(sorted(taken))}")

    def render(self, header: str, turns: Sequence[tuple[str, str]], question: str, start: str = "") -> str:
        """The model goes on from the `start` of its answer."""
        return json.dumps(self._call(header, turns, question, start), ensure_ascii=False)

    def announce(self, *, has_header: bool = True, reasons: bool = False) -> None:
        """Warn of what spoils the score. With `reasons`, the model may write before it answers."""

    def _call(self, header: str, turns: Sequence[tuple[str, str]], question: str, start: str) -> dict[str, Any]:
        messages = [("system", header)] if header else []
        for asked, answered in turns:
            messages += [("user", asked), ("assistant", answered)]
        messages += [("user", question), *([("assistant", start)] if start else [])]
        ending = {"continue_final_message" if start else "add_generation_prompt": True}
        return {"conversation": [{"role": role, "content": text} for role, text in messages]} | ending | self._arguments


def chat_for(tokenizer: Any, arguments: Mapping[str, Any]) -> Chat:
    """With no tokenizer, a server applies the template."""
    try:
        return Chat(arguments) if tokenizer is None else ChatTemplate(tokenizer, arguments)
    except NotImplementedError:  # mistral-common has no template, and would take its own control tokens for text
        return Chat(arguments)


class ChatTemplate(Chat):
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self._tokenizer = tokenizer
        try:
            self._source = tokenizer.get_chat_template(self._arguments.get("chat_template"))
        except (ValueError, AttributeError):
            raise ModelError(
                f"chat=True needs a chat template, and the tokenizer of {tokenizer.name_or_path or 'this model'} "
                "has none. A base model is scored without chat"
            ) from None
        self.date = FIXED_DATE.date().isoformat() if "strftime_now" in self._source else None
        if self.date:
            self._arguments["chat_template"] = _fixed_clock() + self._source
        self._find_form()

    def render(self, header: str, turns: Sequence[tuple[str, str]], question: str, start: str = "") -> str:
        call = self._call(header if self._takes_system else "", turns, question, start)
        for message in call["conversation"]:
            if message["role"] in self._in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            return self._tokenizer.apply_chat_template(call.pop("conversation"), tokenize=False, **call)
        except (TemplateError, TypeError, ValueError) as error:
            raise ModelError(f"the chat template refuses the prompt: {error}") from error

    def _find_form(self) -> None:
        """The first form of messages that loses no text. A multimodal template may read only lists of parts."""
        header, *said = "Some header", "One question", "Its reply", "Another question"
        problem = "the chat template leaves out the messages' text, whether it is given as a string or in parts"
        forms = [(), ("user",), ("user", "assistant"), ("system", "user", "assistant")]
        for takes_system, in_parts in product((True, False), forms):
            self._takes_system, self._in_parts = takes_system, in_parts
            try:
                self._sample = self.render(header, [(said[0], said[1])], said[2])
            except ModelError as refusal:
                problem = problem if self._in_parts else str(refusal)
                continue
            printed = "'type': 'text'" in self._sample  # a list that the template took for text
            if not printed and all(text in self._sample for text in [*said, *[header] * self._takes_system]):
                return
        raise ModelError(problem)

    def announce(self, *, has_header: bool = True, reasons: bool = False) -> None:
        if has_header and not self._takes_system:
            warn("the chat template has no system role, so the header or system prompt is left out, as lm-eval does")
        if reasons:
            return
        opened = self._sample.rfind("<think>") > self._sample.rfind("</think>")
        closed = self._sample.rstrip().endswith("</think>")
        switch = "enable_thinking" in self._source
        marked = any(mark in self._source for mark in ("<think>", "[THINK]", "<|channel|>"))
        switched_off = switch and self._arguments.get("enable_thinking") is False
        if opened or ((switch or marked) and not closed and not switched_off):
            remedy = 'chat_template_args={"enable_thinking": False}' if switch else "chat=False"
            warn(
                "this is a thinking template: the model expects to reason first, but its answer is read at "
                f"once, so the score may be far too low. Consider {remedy}"
            )


def _fixed_clock() -> str:
    """A macro that hides transformers' strftime_now, since a template cannot be passed a function."""
    fields = {f"%{letter}": FIXED_DATE.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSwxXyY"}
    fields |= {f"%-{letter}": str(int(fields[f"%{letter}"])) for letter in "dHIm"}
    fields |= {"%e": fields["%d"], "%F": FIXED_DATE.date().isoformat()}
    filters = "".join(f"|replace({field!r}, {value!r})" for field, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
