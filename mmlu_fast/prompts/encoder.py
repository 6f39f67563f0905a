"""Text to the tokens that are scored, by lm-eval's rules."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from mmlu_fast.errors import ModelError, warn
from mmlu_fast.prompts.prefix_tokenizer import Context, Continuations, Endings, Ids, PrefixTokenizer, Text
from mmlu_fast.queries import Prompt, Query


class QueryEncoder:
    def __init__(self, tokenizer: Any, *, encoder_decoder: bool) -> None:
        self.encoder_decoder = encoder_decoder
        self.tokens = PrefixTokenizer(tokenizer, keep_closing_tokens=encoder_decoder)
        self._replies = cache(self._tokens_of_replies)

    def announce(self) -> None:
        if self.tokens.closing_ids and not self.encoder_decoder:
            closing = self.tokens.tokenizer.decode(self.tokens.closing_ids)
            warn(f"the tokenizer ends every text with {closing!r}; it is left off, since the answer follows the prompt")

    def fitted(self, prompts: Sequence[Prompt], max_length: int) -> list[tuple[Prompt, Query]]:
        """Each prompt in its longest form that fits, or else in its shortest."""
        found = list(zip(prompts, self.encode(prompts), strict=True))
        shorter = {
            i: prompt.shorter()
            for i, (prompt, query) in enumerate(found)
            if prompt.shorter and query.fed_tokens(self.encoder_decoder) > max_length
        }
        refitted = self.fitted(list(shorter.values()), max_length) if shorter else ()
        for i, (prompt, query) in zip(shorter, refitted, strict=True):
            found[i] = prompt, query._replace(shortened=True)
        return found

    def cuts_question(self, prompt: Prompt, query: Query, max_length: int) -> bool:
        """Whether the cut to `max_length` goes past the header and the shots, into the question itself."""
        cut = query.fed_tokens(self.encoder_decoder) - max_length
        if cut <= len(query.beginning):
            return False
        if prompt.is_messages:
            call = json.loads(prompt.text)
            last_question = max(i for i, message in enumerate(call["conversation"]) if message["role"] == "user")
            call["conversation"] = call["conversation"][last_question:]
            question_tokens = len(self._conversation(**call)) - 2  # less the BOS and the mark of the user's turn
        else:
            # After a new line, since some tokenizers mark the start of a text.
            question_tokens = len(self._alone("\n" + prompt.ending.rstrip())) - len(self._alone("\n"))
            question_tokens += len(self.tokens.closing_ids) if self.encoder_decoder else 0
        return len(query.context) - cut < question_tokens

    def encode(self, prompts: Sequence[Prompt]) -> list[Query]:
        if prompts[0].is_messages:
            return list(map(self._from_messages, prompts))
        if not prompts[0].continuations:  # nothing is scored, so any token will do as the continuation
            contexts = self._contexts([(prompt.beginning, prompt.ending) for prompt in prompts])
            firsts = [tuple(np.concatenate(context)[:1].tolist()) for context in contexts]
            return [Query(p.number, p.label, *c, (ids,)) for p, c, ids in zip(prompts, contexts, firsts, strict=True)]
        stripped: dict[str, str] = {}
        texts, endings = zip(*(_moving_white_space(prompt, stripped) for prompt in prompts), strict=True)
        contexts = self._contexts(texts)
        if self.encoder_decoder:
            alone = {ending: self._alone(ending) for ending in set().union(*endings)}
            continuations = [
                Continuations(tuple(alone[ending] for ending in prompt_endings)) for prompt_endings in endings
            ]
        else:
            continuations = self.tokens.continuations(texts, contexts, endings)
        queries = []
        for prompt, context, prompt_endings, (ids, spans) in zip(
            prompts, contexts, endings, continuations, strict=True
        ):
            if not (prompt.beginning or prompt.ending) or not any(map(len, context)):
                (context, ids), spans = self._unprompted(prompt.label, prompt_endings), False
            elif spans:  # lm-eval has no value for a continuation that the context's last token swallows
                ids = tuple(beyond or self._alone(ending) for beyond, ending in zip(ids, prompt_endings, strict=True))
            queries.append(Query(prompt.number, prompt.label, *context, ids, spans_join=spans))
        return queries

    def _from_messages(self, prompt: Prompt) -> Query:
        call = json.loads(prompt.text)
        context, last = np.array(self._conversation(**call), np.int32), call["conversation"][-1]
        start = last["content"] if last["role"] == "assistant" else ""
        ids = self._replies(start, prompt.continuations) or ((int(context[0]),),)
        return Query(prompt.number, prompt.label, context[:0], context, ids)

    def _tokens_of_replies(self, start: str, endings: Endings) -> Ids:
        """What each adds to an assistant's turn that has that start."""

        def tokens(reply: str) -> list[int]:
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
            return self._conversation(messages[: 1 + bool(reply)], continue_final_message=bool(reply))

        return tuple(tuple(tokens(start + ending)[len(tokens(start)) :]) for ending in endings)

    def _conversation(self, conversation: list[dict[str, str]], **how: Any) -> list[int]:
        try:
            return self.tokens.tokenizer.apply_chat_template(conversation, return_dict=False, **how)
        except Exception as error:  # mistral-common's own have no common base with Python's
            raise ModelError(f"the tokenizer refuses the conversation: {error}") from error

    def _contexts(self, texts: Sequence[Text]) -> list[Context]:
        """Each distinct text is tokenised once, and with the others that begin like it."""
        found: dict[str, dict[str, Any]] = {}
        for beginning, ending in texts:
            found.setdefault(beginning, {})[ending] = None
        for beginning, by_ending in found.items():
            by_ending.update(zip(list(by_ending), self.tokens.contexts(beginning, list(by_ending)), strict=True))
        return [found[beginning][ending] for beginning, ending in texts]

    def _alone(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokens.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _unprompted(self, label: str, endings: Endings) -> tuple[Context, Ids]:
        """With no context, the BOS (or else the EOS) stands in, unless the continuation starts with it."""
        if (start := self.tokens.start_id) is None:
            raise ModelError(f"{label} has an empty context, and the tokenizer has no BOS or EOS to stand in")
        context = np.array([start], np.int32)
        return (context, context[:0]), tuple(ids[ids[:1] == (start,) :] for ids in map(self._alone, endings))


def spanning_warnings(queries: Sequence[Query]) -> list[str]:
    labels = [query.label for query in queries if query.spans_join]
    return [spanning_warning(labels, len(queries))] if labels else []


def spanning_warning(labels: Sequence[str], count: int) -> str:
    return (
        f"in {len(labels):,} of {count:,} prompts, such as {labels[0]}, one token spans the end of the context and the "
        "start of a continuation. As in lm-eval, only the tokens beyond it are scored; where none is left, the "
        "continuation is tokenised by itself. Divide the text before a space"
    )


def _moving_white_space(prompt: Prompt, stripped: dict[str, str]) -> tuple[Text, Endings]:
    """What ends a context goes to its continuations. `stripped` keeps one copy of each beginning that loses some."""
    beginning, ending = prompt.beginning, prompt.ending.rstrip()
    moved = prompt.ending[len(ending) :]
    if not ending:
        beginning = stripped.setdefault(beginning, beginning.rstrip())
        moved = prompt.beginning[len(beginning) :] + moved
    if not moved:
        return (beginning, ending), prompt.continuations
    return (beginning, ending), tuple(moved + continuation for continuation in prompt.continuations)
