"""A question with its header and shots, as text."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from numbers import Integral
from typing import Any

from mmlu_fast.data.questions import Question, QuestionSet
from mmlu_fast.errors import DataError, UsageError
from mmlu_fast.prompts.chat import ChatTemplate
from mmlu_fast.prompts.protocols import PromptProtocol
from mmlu_fast.queries import Prompt

MAX_SHOTS = 5


def settle_shots(shots: int | None, protocol: PromptProtocol, data: QuestionSet) -> int:
    """The number of shots to show, once it is known that every subject has that many."""
    if shots is None:
        shots = MAX_SHOTS if data.examples and not protocol.generates else 0
        if shots and any(
            len(examples_for(q, data)) < shots == len(data.examples.get(q.subject, ())) for q in data.questions
        ):
            shots -= 1  # the dev split itself: a question is never among its own shots
    if isinstance(shots, bool) or not isinstance(shots, Integral) or not 0 <= shots <= MAX_SHOTS:
        raise UsageError(f"shots must be 0 to {MAX_SHOTS}, not {shots!r}")
    if shots and protocol.generates:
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
    return int(shots)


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
        self, data: QuestionSet, protocol: PromptProtocol, shots: int, chat: ChatTemplate | None, *, bare: bool = False
    ) -> None:
        """A `bare` label has no space before it, and neither has one in a chat."""
        self.data, self.protocol, self.shots, self.chat = data, protocol, shots, chat
        space = "" if chat or bare else " "
        self._spaced = lru_cache(64)(lambda labels: tuple(space + label for label in labels))
        self._turn = cache(protocol.turn)
        self._beginnings: dict[tuple[Any, ...], str] = {}

    def prompt(self, number: int, question: Question, turn: int = 0, shots: int | None = None) -> Prompt:
        """The question under a rotation of its choices."""
        shots = self.shots if shots is None else shots
        examples, item = examples_for(question, self.data)[:shots], self.protocol.item(rotated(question, turn))
        if (key := (question.subject, *(example.index for example in examples))) not in self._beginnings:
            self._beginnings[key] = self._beginning(question.subject, examples)
        beginning, ending = self._beginnings[key], item
        if self.chat:
            text = self._conversation(question.subject, examples, item)
            beginning, ending = (beginning, text[len(beginning) :]) if text.startswith(beginning) else ("", text)
        shorter = (
            partial(self.prompt, number, question, turn, shots - 1) if shots and self.protocol.drops_shots else None
        )
        label, labels = f"{question.subject} row {question.index}", self._spaced(self.protocol.labels(question))
        return Prompt(number, label, beginning, ending, labels, shorter)

    def _beginning(self, subject: str, examples: Sequence[Question]) -> str:
        if self.chat:
            return os.path.commonprefix([self._conversation(subject, examples, item) for item in "12"])
        return self.protocol.beginning(subject, list(map(self._turn, examples)))

    def _conversation(self, subject: str, examples: Sequence[Question], item: str) -> str:
        assert self.chat
        return self.chat.render(self.protocol.heading(subject), list(map(self._turn, examples)), item)
