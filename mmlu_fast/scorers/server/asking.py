"""One prompt, from its request to its Answer. What a server's refusals show of its limits is kept for the next."""

import json
import re
from typing import Any

from mmlu_fast.errors import ServerError
from mmlu_fast.queries import Answer, Prompt, PromptSet
from mmlu_fast.scorers.server.connection import Connection, Refusal
from mmlu_fast.scorers.server.replies import Reply, letters_answer, read_reply

_TOPS = (100, 20, 5)  # the paper's; the most that vLLM and OpenAI's chat give; that of OpenAI's completions
_TOO_LONG = re.compile(r"context.(length|size|window)|max\w*.(model|allowed|input).len|too long|too large", re.I)
_TO_COT = 'Have it write its answers instead, with protocol="cot" and chat=True (--protocol cot --chat)'


class Asker:
    def __init__(self, connection: Connection, model: str, prompts: PromptSet) -> None:
        self._connection, self._model, self._prompts = connection, model, prompts
        self._top, self._limit_name = _TOPS[0], "max_tokens"
        self.greedy = True
        self.gave_logprobs = False
        self.computed_tokens = 0

    async def ask(self, prompt: Prompt) -> Answer:
        shortened, longest = False, self._prompts.wanted.max_length
        while True:
            try:
                reply = await self._reply(prompt)
                if reply.prompt_tokens <= longest or not prompt.shorter:
                    break
            except Refusal as refusal:
                if not (too_long := bool(_TOO_LONG.search(refusal.reason))) or not prompt.shorter:
                    raise ServerError(self._explained(prompt, refusal, too_long)) from None
            except ServerError as error:
                raise ServerError(f"{prompt.label}: {error}") from None
            prompt, shortened = prompt.shorter(), True
        if reply.prompt_tokens > longest:
            raise ServerError(
                f"{prompt.label} has {reply.prompt_tokens:,} tokens, over the protocol's {longest:,}, and cannot be "
                "cut without a tokenizer. Use a protocol with no limit of its own, or run the model locally"
            )
        return self._answer(prompt, reply)._replace(tokens=(reply.prompt_tokens, reply.new_tokens), shortened=shortened)

    def _answer(self, prompt: Prompt, reply: Reply) -> Answer:
        if not prompt.continuations:
            return Answer(prompt.number, None, None, reply.text, cut_off=reply.cut_off)
        # A first token that ends the text, or is part of a character, may come with none.
        if len(reply.top or ()) < 2 and not (self.gave_logprobs and (reply.top or not reply.text.strip("\ufffd"))):
            raise ServerError(f"the server gives no top log-probabilities for {prompt.label}. {_TO_COT}")
        self.gave_logprobs, space = True, "" if prompt.is_messages else _last_spaces(prompt.text)
        return letters_answer(prompt.number, reply.top or {}, [space + text for text in prompt.continuations])

    async def _reply(self, prompt: Prompt) -> Reply:
        while True:
            body = self._body(prompt)
            try:
                path = "/chat/completions" if prompt.is_messages else "/completions"
                reply = await self._connection.request(path, body, read_reply)
            except Refusal as refusal:
                if refusal.status not in (400, 403, 422) or not self._adapt(body, refusal.reason):
                    raise
            else:
                self.computed_tokens += max(0, reply.prompt_tokens - reply.cached_tokens)
                return reply

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._model, self._limit_name: self._prompts.wanted.new_tokens or 1}
        body |= {"temperature": 0} if self.greedy else {}
        body |= {"stop": list(self._prompts.stop)} if self._prompts.stop else {}
        if not prompt.is_messages:
            scored = {"prompt": prompt.text.rstrip(" "), "logprobs": self._top}  # a token takes the space before it
            return body | (scored if prompt.continuations else {"prompt": prompt.text})
        switches = json.loads(prompt.text)
        body["messages"] = switches.pop("conversation")
        if not switches.pop("add_generation_prompt", False):
            body |= {"add_generation_prompt": False, "continue_final_message": switches.pop("continue_final_message")}
        body |= {"chat_template_kwargs": switches} if switches else {}
        return body | ({"logprobs": True, "top_logprobs": self._top} if prompt.continuations else {})

    def _adapt(self, body: dict[str, Any], reason: str) -> bool:
        """Whether the refusal shows how to ask otherwise."""
        asked = body.get("top_logprobs") or body.get("logprobs")
        if asked and "logprob" in reason.lower():
            stated = [n for n in map(int, re.findall(r"\b\d{1,3}\b", reason)) if 2 <= n < asked]
            if fewer := stated or [n for n in _TOPS if n < asked]:
                self._top = min(self._top, max(fewer))
            return bool(fewer)
        if "max_tokens" in body and "max_completion_tokens" in reason and not _TOO_LONG.search(reason):
            self._limit_name = "max_completion_tokens"
        elif "temperature" in body and "temperature" in reason:
            self.greedy = False
        else:
            return False
        return True

    def _explained(self, prompt: Prompt, refusal: Refusal, too_long: bool) -> str:
        if too_long:
            fewer = (
                "a lower max_new_tokens" if self._prompts.wanted.new_tokens else 'protocol="original", which drops some'
            )
            return (
                f"{prompt.label} is too long for the server, and cannot be cut without a tokenizer: {refusal}. "
                f"Give the server a longer context, or use fewer shots, or {fewer}"
            )
        if prompt.continuations and "logprob" in refusal.reason.lower():
            return f"the server gives no log-probabilities: {refusal}. {_TO_COT}"
        if refusal.status in (404, 405, 501):
            other = "chat=False" if prompt.is_messages else "chat=True (--chat)"
            return f"{refusal}. Check that the URL ends in /v1, and the model's name; or try {other}"
        return f"{prompt.label}: {refusal}"


def _last_spaces(text: str) -> str:
    return text[len(text.rstrip(" ")) :]
