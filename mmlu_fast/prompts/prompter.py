"""A question with its header and shots, as text."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice
from numbers import Integral
from typing import Any

from mmlu_fast.data.questions import Question, QuestionSet
from mmlu_fast.errors import DataError, UsageError
from mmlu_fast.prompts.chat import Chat, ChatTemplate
from mmlu_fast.prompts.protocols import PromptProtocol
from mmlu_fast.queries import Prompt


def settle_shots(shots: int | None, protocol: PromptProtocol, data: QuestionSet) -> int:
    """The number of shots to show, once it is known that every subject has that many."""
    if shots is None:
        shots = protocol.definition.shots if data.examples else 0
        if shots and any(
            len(examples_for(q, data)) < shots == len(data.examples.get(q.subject, ())) for q in data.questions
        ):
            shots -= 1  # the dev split itself: a question is never among its own shots
    if isinstance(shots, bool) or not isinstance(shots, Integral) or shots < 0:
        raise UsageError(f"shots must be a whole number, 0 or more, not {shots!r}")
    if shots and protocol.definition.answer == "overlap":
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


def shots_for(question: Question, data: QuestionSet, count: int) -> Sequence[Question]:
    """The shots in a question's prompt. One that would give it away makes room for the next, if there is another."""
    examples = examples_for(question, data)
    if withheld := data.withheld_shots and data.withheld_shots.get(question):
        return list(islice((shot for shot in examples if shot.index not in withheld), count))
    return examples[:count]


def rotated(question: Question, turn: int) -> Question:
    """The question with choice (i + turn) % n under letter i."""
    choices = question.choices[turn:] + question.choices[:turn]
    return replace(question, choices=choices, answer=(question.answer - turn) % len(choices)) if turn else question


class Prompter:
    def __init__(
        self,
        data: QuestionSet,
        protocol: PromptProtocol,
        shots: int,
        chat: Chat | None,
        system_prompt: str | None = None,
        *,
        bare: bool = False,
    ) -> None:
        """A `bare` label has no delimiter before it."""
        self.data, self.protocol, self.shots, self.chat, self._bare = data, protocol, shots, chat, bare
        self._spaced = lru_cache(64)(lambda space, labels: tuple(space + label for label in labels))
        self._turn = cache(protocol.turn)
        self._heading = partial(protocol.heading, system_prompt=system_prompt)
        self._beginnings: dict[tuple[Any, ...], str] = {}

    def prompt(self, number: int, question: Question, turn: int = 0, shots: int | None = None) -> Prompt:
        """The question under a rotation of its choices."""
        shots, protocol, subject = self.shots if shots is None else shots, self.protocol, question.subject
        examples, asked = shots_for(question, self.data, shots), rotated(question, turn)
        if (key := (subject, *(example.index for example in examples))) not in self._beginnings:
            self._beginnings[key] = self._beginning(subject, examples)
        beginning = self._beginnings[key]
        if self.chat:
            text, before = self._conversation(subject, examples, protocol.asked(asked)), protocol.start(subject)
            beginning, ending = (beginning, text[len(beginning) :]) if text.startswith(beginning) else ("", text)
        else:
            before = ending = protocol.item(asked)
        space = "" if self._bare else protocol.delimiter(before)
        labels = () if protocol.reader.generates else self._spaced(space, protocol.labels(question))
        drops = shots and protocol.definition.drop_shots
        shorter = partial(self.prompt, number, question, turn, shots - 1) if drops else None
        as_messages = self.chat is not None and not isinstance(self.chat, ChatTemplate)
        return Prompt(number, f"{subject} row {question.index}", beginning, ending, labels, shorter, as_messages)

    def _beginning(self, subject: str, examples: Sequence[Question]) -> str:
        if self.chat:
            return os.path.commonprefix([self._conversation(subject, examples, item) for item in "12"])
        return self._heading(subject) + "".join(self._turn(example).text for example in examples)

    def _conversation(self, subject: str, examples: Sequence[Question], asked: str) -> str:
        assert self.chat
        turns = [self._turn(example)[:2] for example in examples]
        return self.chat.render(self._heading(subject), turns, asked, self.protocol.start(subject))
