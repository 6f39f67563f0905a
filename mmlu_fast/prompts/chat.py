"""Prompts as conversations, through the tokenizer's own template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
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


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments)
        try:
            json.dumps(self._arguments, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"chat_template_args is saved with the result, so it must be JSON: {error}") from None
        if taken := _OWN_ARGUMENTS & self._arguments.keys():
            raise UsageError(f"chat_template_args cannot set {', '.join(sorted(taken))}")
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
        self._takes_system = True
        self._sample = self.render("Header", [], "Question")

    def render(self, header: str, turns: Sequence[tuple[str, str]], question: str) -> str:
        messages = [("system", header)] if self._takes_system else []
        for asked, answered in turns:
            messages += [("user", asked), ("assistant", answered)]
        try:
            return self._tokenizer.apply_chat_template(
                [{"role": role, "content": text} for role, text in [*messages, ("user", question)]],
                tokenize=False,
                add_generation_prompt=True,
                **self._arguments,
            )
        except TemplateError as error:
            if not self._takes_system:
                raise ModelError(f"the chat template refuses the prompt: {error}") from error
            self._takes_system = False
            return self.render(header, turns, question)

    def announce(self) -> None:
        if not self._takes_system:
            warn("the chat template has no system role, so the header is left out, as lm-eval does")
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
