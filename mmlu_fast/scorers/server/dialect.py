"""The request for a prompt, in the form that the server has been found to accept."""

import json
import re
from typing import Any

from mmlu_fast.queries import Prompt, PromptSet

Body = dict[str, Any]

_TOP_COUNTS = (100, 20, 5)  # the paper's; the most that vLLM and OpenAI's chat give; OpenAI's completions and TGI
_ABOUT_TOP_TOKENS = re.compile(r"logprob|top_n_tokens", re.I)
_TOO_LONG = re.compile(
    r"context.(length|size|window)|max\w*.(model|allowed|input).len|too long|too large|`inputs` (must have|tokens)",
    re.I,
)
_NO_THINKING = {"enable_thinking": False, "thinking": False}


def is_about_top_tokens(reason: str) -> bool:
    return bool(_ABOUT_TOP_TOKENS.search(reason))


def is_about_length(reason: str) -> bool:
    return bool(_TOO_LONG.search(reason))


class Dialect:
    """It starts with the paper's request, and learns from refusals."""

    def __init__(self, model: str, prompts: PromptSet) -> None:
        self._model, self._prompts = model, prompts
        self._top_count = _TOP_COUNTS[0]
        self._limit_name = "max_tokens"
        self._sends_switches = prompts.thinking_off  # which vLLM, SGLang and llama.cpp hand to the chat template
        self.has_system_role = True
        self.sends_no_effort = False  # how Ollama and OpenAI turn thinking off
        self.greedy = True
        self.was_accepted = False  # from then on, no refusal changes what the model is shown

    def body(self, prompt: Prompt, *, top_count: int | None = None) -> Body:
        top_count = min(top_count or self._top_count, self._top_count)
        body: Body = {"model": self._model, self._limit_name: self._prompts.wanted.new_tokens or 1}
        if self.greedy:
            body["temperature"] = 0
        if self._prompts.stop:
            body["stop"] = list(self._prompts.stop)
        if prompt.is_messages:
            body |= self._chat_fields(prompt)
            return body | ({"logprobs": True, "top_logprobs": top_count} if prompt.continuations else {})
        if prompt.continuations:
            return body | {
                "prompt": prompt.text.rstrip(" "),
                "logprobs": top_count,
            }  # a token takes the space before it
        return body | {"prompt": prompt.text}

    def one_token(self, body: Body) -> Body:
        """The same request, where only the count of its prompt's tokens is wanted."""
        return body | {self._limit_name: 1}

    def written_answer(self, prompt: Prompt, *, max_tokens: int) -> Body:
        """The request for that prompt, where the model writes its answer and no letter is scored."""
        return self.body(prompt._replace(continuations=())) | {self._limit_name: max_tokens}

    def adapt(self, body: Body, reason: str) -> bool:
        """Learn from the reason why that request was refused. Returns whether it can now be made in another way."""
        asked = body.get("top_logprobs") or body.get("logprobs")
        if asked and is_about_top_tokens(reason):
            stated = [count for count in map(int, re.findall(r"\b\d{1,3}\b", reason)) if 2 <= count < asked]
            if fewer := stated or [count for count in _TOP_COUNTS if count < asked]:
                self._top_count = min(self._top_count, max(fewer))
            return bool(fewer)
        if is_about_length(reason):
            return False
        has_system_message = any(message["role"] == "system" for message in body.get("messages", ()))
        if "max_tokens" in body and "max_completion_tokens" in reason:
            self._limit_name = "max_completion_tokens"
        elif "temperature" in body and "temperature" in reason:
            self.greedy = False
        elif self.was_accepted:
            return False
        elif has_system_message and re.search(r"system.{0,3}(role|message)|roles must alternate", reason, re.I):
            self.has_system_role = False
        elif self._sends_switches and "messages" in body:  # servers refuse an unknown field in too many wordings
            self._sends_switches = False
        else:
            return False
        return True

    def _chat_fields(self, prompt: Prompt) -> Body:
        switches = json.loads(prompt.text)
        messages = switches.pop("conversation")
        if messages[0]["role"] == "system" and not self.has_system_role:
            system = messages.pop(0)["content"]
            messages[0]["content"] = system.rstrip() + "\n\n" + messages[0]["content"]
        fields: Body = {"messages": messages}
        if not switches.pop("add_generation_prompt", False):
            fields |= {"add_generation_prompt": False, "continue_final_message": switches.pop("continue_final_message")}
        if self._sends_switches and not switches.keys() & _NO_THINKING:
            switches |= _NO_THINKING
        if switches:
            fields["chat_template_kwargs"] = switches
        if self.sends_no_effort:
            fields["reasoning_effort"] = "none"
        return fields
