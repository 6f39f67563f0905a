"""A question with its header and shots, as text and as tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from mmlu_fast.data.questions import Question, QuestionSet
from mmlu_fast.errors import DataError, UsageError
from mmlu_fast.prompts.chat import ChatTemplate
from mmlu_fast.prompts.protocols import Protocol
from mmlu_fast.prompts.queries import Query, QueryEncoder

MAX_SHOTS = 5


def settle_shots(shots: int | None, protocol: Protocol, data: QuestionSet) -> int:
    """The number of shots to show, once it is known that every subject has that many."""
    if shots is None:
        shots = MAX_SHOTS if data.examples and protocol.answers != "generated" else 0
        if shots and any(
            len(examples_for(q, data)) < shots == len(data.examples.get(q.subject, ())) for q in data.questions
        ):
            shots -= 1  # the dev split itself: a question is never among its own shots
    if isinstance(shots, bool) or not isinstance(shots, int) or not 0 <= shots <= MAX_SHOTS:
        raise UsageError(f"shots must be 0 to {MAX_SHOTS}, not {shots!r}")
    if shots and protocol.answers == "generated":
        raise UsageError(f"the {protocol.name} protocol has no shots; leave shots out, or pass 0")
    if shots and not data.examples:
        raise DataError(
            f"{data.name} has no dev rows to take {shots} shots from. Pass shots=0 (--shots 0), or say where "
            "they come from with shots_data (--shots-data)"
        )
    for question in data.questions if shots else ():
        if len(found := examples_for(question, data)) < shots:
            apart = (
                " apart from the question itself" if len(found) < len(data.examples.get(question.subject, ())) else ""
            )
            raise DataError(
                f"{question.subject} has {len(found)} dev rows{apart}, too few for {shots} shots. "
                f"Pass shots={len(found)} (--shots {len(found)}) or fewer"
            )
    return shots


def examples_for(question: Question, data: QuestionSet) -> Sequence[Question]:
    examples = data.examples.get(question.subject, ())
    if data.split != "dev":
        return examples
    return [shot for shot in examples if (shot.text, shot.choices) != (question.text, question.choices)]


def rotated(question: Question, turn: int) -> Question:
    """The question with choice (i + turn) % n under letter i."""
    choices = question.choices[turn:] + question.choices[:turn]
    return replace(question, choices=choices, answer=(question.answer - turn) % len(choices)) if turn else question


class Prompter:
    def __init__(
        self,
        data: QuestionSet,
        protocol: Protocol,
        shots: int,
        encoder: QueryEncoder,
        max_length: int,
        chat_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.data, self.protocol, self.shots = data, protocol, shots
        self.encoder, self.max_length = encoder, max_length
        self.chat = None if chat_arguments is None else ChatTemplate(encoder.tokens.tokenizer, chat_arguments)
        self._turn = cache(protocol.turn)

    def cautions(self) -> list[str]:
        return self.encoder.cautions() + (self.chat.cautions() if self.chat else [])

    def text(self, question: Question, turn: int = 0, shots: int | None = None) -> str:
        turns = [self._turn(shot) for shot in examples_for(question, self.data)[: self.shots][:shots]]
        asked = rotated(question, turn)
        if self.chat:
            return self.chat.render(self.protocol.heading(asked.subject), turns, self.protocol.item(asked))
        return self.protocol.prompt(asked, turns)

    def queries(self, asked: Sequence[tuple[Question, int]]) -> list[Query]:
        """One for each (question, rotation)."""
        queries = self._encode(asked, self.shots)
        for shots in reversed(range(self.shots if self.protocol.drops_shots else 0)):
            long = [i for i, query in enumerate(queries) if self.is_cut(query)]
            for i, query in zip(long, self._encode([asked[i] for i in long], shots), strict=True):
                queries[i] = query._replace(lost_shots=True)
        return queries

    def fitted_text(self, question: Question) -> str:
        """The prompt as it is once shots have been dropped to make it fit."""
        shots = self.shots
        while shots and self.protocol.drops_shots and self.is_cut(self._encode([(question, 0)], shots)[0]):
            shots -= 1
        return self.text(question, shots=shots)

    def is_cut(self, query: Query) -> bool:
        return query.fed_tokens(self.encoder.encoder_decoder) > self.max_length

    def _encode(self, asked: Sequence[tuple[Question, int]], shots: int) -> list[Query]:
        labels = [f"{question.subject} row {question.index}" for question, _ in asked]
        if self.protocol.answers == "generated":  # nothing is scored, so any token will do as the continuation
            contexts = self.encoder.tokens.contexts([self.text(question) for question, _ in asked])
            return [Query(label, ids, [ids[:1].tolist()]) for label, ids in zip(labels, contexts, strict=True)]
        space = "" if self.chat else " "
        # The authors' script reads an encoder-decoder's first step, at the first token of each bare letter.
        first_only = self.protocol.name == "original" and self.encoder.encoder_decoder
        queries = self.encoder.encode(
            labels,
            [self.text(question, turn, shots) for question, turn in asked],
            [[("" if first_only else space) + label for label in self.protocol.labels(q)] for q, _ in asked],
        )
        if first_only:
            return [query._replace(continuations=[ids[:1] for ids in query.continuations]) for query in queries]
        return queries
