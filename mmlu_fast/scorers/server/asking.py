"""One prompt, from its request to its Answer, with the checks that the reply is of this model and this prompt."""

import asyncio
import math
from functools import partial

from mmlu_fast.errors import ServerError
from mmlu_fast.prompts.thinking import closes_thinking, opens_thinking
from mmlu_fast.queries import Answer, Prompt, PromptSet
from mmlu_fast.scorers.server.connection import Connection, Refusal
from mmlu_fast.scorers.server.dialect import Body, Dialect, is_about_length, is_about_top_tokens
from mmlu_fast.scorers.server.letters import is_letter, letters_answer, overwritten_letters
from mmlu_fast.scorers.server.replies import Reply, read_reply
from mmlu_fast.scorers.server.truncation import TruncationCheck

_TO_COT = 'Have it write its answers instead, with protocol="cot" and chat=True (--protocol cot --chat)'
_THINKS = f"the model starts by thinking, and the server does not turn that off, so no letter can be read. {_TO_COT}"
_LITTLE_MASS = 0.02  # of the letters together, below which the model may be inside a thinking block
_THINKING_TOKENS = 1024  # enough to think through a trivial request


class Asker:
    def __init__(self, connection: Connection, model: str, prompts: PromptSet, *, other_model: str | None) -> None:
        """`other_model` is the only one that the server lists, if that is not the one asked for."""
        self._connection, self._prompts = connection, prompts
        self._model, self._other_model = model, other_model
        self._dialect = Dialect(model, prompts)
        self._truncation = TruncationCheck(self._count_tokens)
        self._answering_model: str | None = None  # as the first reply names it
        self._system_role_was_tried = False
        self._trying_system_role = asyncio.Lock()
        self._ends_thinking: dict[bool, bool] = {}  # by whether it was asked for no reasoning effort
        self._trying_a_whole_reply = asyncio.Lock()
        self._gave_logprobs = False
        self._answers_at_once = False  # a letter has been the likeliest token
        self.computed_tokens = 0

    @property
    def greedy(self) -> bool:
        return self._dialect.greedy

    async def ask(self, prompt: Prompt) -> Answer:
        try:
            asked, reply = await self._fitted_reply(prompt)
            answer = await self._answer(asked, reply)
        except Refusal as refusal:
            raise ServerError(self._explained(prompt, refusal)) from None
        except ServerError as error:
            raise ServerError(f"{prompt.label}: {error}") from None
        return answer._replace(tokens=(reply.prompt_tokens, reply.new_tokens), shortened=asked is not prompt)

    async def _fitted_reply(self, prompt: Prompt) -> tuple[Prompt, Reply]:
        """The longest form of the prompt that fits both the server and the protocol, and the reply to it."""
        max_length = self._prompts.wanted.max_length
        while True:
            try:
                reply = await self._checked_reply(prompt)
            except Refusal as refusal:
                if not (is_about_length(refusal.reason) and prompt.shorter):
                    raise
            else:
                if reply.prompt_tokens <= max_length:
                    return prompt, reply
                if not prompt.shorter:
                    raise ServerError(
                        f"it has {reply.prompt_tokens:,} tokens, over the protocol's {max_length:,}, and cannot be cut "
                        "without a tokenizer. Use a protocol with no limit of its own, or run the model locally"
                    )
            prompt = prompt.shorter()

    async def _checked_reply(self, prompt: Prompt) -> Reply:
        had_no_effort, had_system_role = self._dialect.sends_no_effort, self._dialect.has_system_role
        reply = await self._reply(prompt)
        if reply.from_ollama and not prompt.is_messages:
            raise ServerError(
                "this is Ollama, whose /v1/completions puts the prompt through the chat template, so the score would "
                "not be the plain protocol's. Pass chat=True (--chat), or give the GGUF file itself as the model"
            )
        if self._prompts.keeps_system_message and had_system_role and reply.prompt_tokens:
            await self._try_system_role(prompt)
            if not self._dialect.has_system_role:
                return await self._checked_reply(prompt)
        if self._prompts.thinking_off and await self._thinks(prompt, reply, had_no_effort=had_no_effort):
            if had_no_effort:
                raise ServerError(_THINKS)
            self._dialect.sends_no_effort = True
            return await self._checked_reply(prompt)
        if await self._truncation.was_cut(self._dialect.body(prompt), reply.prompt_tokens):
            raise ServerError(
                f"the server cut the prompt: it counts {reply.prompt_tokens:,} tokens with or without the first words. "
                "Give the server a longer context (for Ollama, OLLAMA_CONTEXT_LENGTH), or use fewer shots"
            )
        return reply

    async def _try_system_role(self, prompt: Prompt) -> None:
        """Find out, once, whether the server's template drops system messages: a longer one then adds no tokens."""
        async with self._trying_system_role:
            if self._system_role_was_tried or not self._dialect.has_system_role:
                return
            body = self._dialect.body(prompt)
            # It ends as the prompt does, since some templates keep the system message only for one ending.
            start_of_answer = [message for message in body["messages"][-1:] if message["role"] == "assistant"]
            turns = [{"role": "user", "content": "Which?"}, *start_of_answer]
            short, long = [
                await self._count_tokens(body | {"messages": [{"role": "system", "content": text}, *turns]})
                for text in ("Be brief.", "Be brief, and give nothing but the answer.")
            ]
            self._system_role_was_tried = True
            if short and short == long:
                self._dialect.has_system_role = False

    async def _thinks(self, prompt: Prompt, reply: Reply, *, had_no_effort: bool) -> bool:
        likeliest = max(reply.top, key=lambda token: token.logprob, default=None)
        if likeliest and is_letter(likeliest, prompt.continuations):
            self._answers_at_once = True
        if self._answers_at_once or reply.filtered:
            return False
        if likeliest is None:  # Ollama holds back a tag and its log-probabilities until it has seen what follows
            return reply.has_reasoning or (reply.from_ollama and not reply.text)
        if reply.has_reasoning or opens_thinking(likeliest.text):
            return True
        mass = sum(math.exp(token.logprob) for token in reply.top if is_letter(token, prompt.continuations))
        return mass < _LITTLE_MASS and await self._starts_inside_thinking(prompt, had_no_effort=had_no_effort)

    async def _starts_inside_thinking(self, prompt: Prompt, *, had_no_effort: bool) -> bool:
        """A block that the server's template opens cannot be seen, but its end shows in a whole reply."""
        async with self._trying_a_whole_reply:
            if had_no_effort not in self._ends_thinking:
                body = self._dialect.written_answer(prompt, max_tokens=_THINKING_TOKENS)
                if body["messages"][-1]["role"] == "assistant":  # the template then writes the reply's opening itself
                    return False
                trivial = body | {"messages": [{"role": "user", "content": "Reply with the letter A."}]}
                try:
                    self._ends_thinking[had_no_effort] = closes_thinking((await self._send(trivial)).text)
                except Refusal:  # as when its context is too short for thinking
                    self._ends_thinking[had_no_effort] = False
            return self._ends_thinking[had_no_effort]

    async def _answer(self, prompt: Prompt, reply: Reply) -> Answer:
        labels = prompt.continuations
        if not labels:
            return Answer(prompt.number, None, None, reply.text, cut_off=reply.cut_off, filtered=reply.filtered)
        if reply.filtered:
            return letters_answer(prompt.number, (), labels)._replace(filtered=True)
        # A first token that ends the text, or is part of a character, may come with none.
        may_lack_them = self._gave_logprobs and (reply.top or not reply.text.strip("\ufffd"))
        if len(reply.top) < 2 and not may_lack_them:
            on_chat = "" if prompt.is_messages else " Its chat endpoint may, as TGI's does: try chat=True (--chat)."
            raise ServerError(f"the server gives no top log-probabilities.{on_chat} {_TO_COT}")
        self._gave_logprobs = True
        overwritten = await overwritten_letters(reply, labels, ask_for_top=partial(self._reply, prompt))
        return letters_answer(prompt.number, [*reply.top, *overwritten], labels)

    async def _reply(self, prompt: Prompt, top_count: int | None = None) -> Reply:
        make_body = partial(self._dialect.body, prompt, top_count=top_count)
        while True:
            body = make_body()
            try:
                reply = await self._send(body)
            except Refusal as refusal:
                if "reasoning_effort" in body and "reasoning" in refusal.reason:
                    raise ServerError(_THINKS) from None
                may_adapt = refusal.status in (400, 403, 422)
                # Another request's refusal may have taught the same already.
                if not (may_adapt and (make_body() != body or self._dialect.adapt(body, refusal.reason))):
                    raise
            else:
                self._dialect.was_accepted |= not reply.filtered
                return reply

    async def _count_tokens(self, body: Body) -> int:
        return (await self._send(self._dialect.one_token(body))).prompt_tokens

    async def _send(self, body: Body) -> Reply:
        path = "/chat/completions" if "messages" in body else "/completions"
        try:
            reply = await self._connection.request(path, body, read_reply)
        except Refusal as refusal:
            if not refusal.by_content_filter:
                raise
            return Reply(filtered=True)
        self.computed_tokens += max(0, reply.prompt_tokens - reply.cached_tokens)
        self._check_model(reply)
        return reply

    def _check_model(self, reply: Reply) -> None:
        if reply.model and reply.model == self._other_model:
            raise ServerError(
                f"the server answers with {reply.model!r:.100}, not {self._model!r}. To score that model, leave the "
                "served model's name out; `name` (--name) says what the result calls it"
            )
        self._answering_model = self._answering_model or reply.model
        if reply.model and reply.model != self._answering_model:
            raise ServerError(
                f"the server's model changed during the run, from {self._answering_model!r:.100} to "
                f"{reply.model!r:.100}. Name one that stays the same, with Server(url, model) or --served-model"
            )

    def _explained(self, prompt: Prompt, refusal: Refusal) -> str:
        if is_about_length(refusal.reason):
            generates = self._prompts.wanted.new_tokens
            fewer = "a lower max_new_tokens" if generates else 'protocol="original", which drops some'
            return (
                f"{prompt.label} is too long for the server, and cannot be cut without a tokenizer: {refusal}. "
                f"Give the server a longer context, or use fewer shots, or {fewer}"
            )
        if prompt.continuations and is_about_top_tokens(refusal.reason):
            return f"the server gives no log-probabilities: {refusal}. {_TO_COT}"
        if refusal.status in (404, 405, 501):
            other = "chat=False" if prompt.is_messages else "chat=True (--chat)"
            return f"{refusal}. Check that the URL ends in /v1, and the model's name; or try {other}"
        return f"{prompt.label}: {refusal}"
