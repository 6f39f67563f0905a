"""A protocol: the text that it shows a model, to the byte, and how it reads the answer."""

import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from mmlu_fast.data.questions import Question
from mmlu_fast.errors import UsageError
from mmlu_fast.prompts.definition import Place, checked, place_in_mapping, read_file
from mmlu_fast.prompts.readers import READERS, Form
from mmlu_fast.prompts.templates import Template
from mmlu_fast.queries import Answer

ProtocolSource = str | os.PathLike[str] | Mapping[str, Any]

_OF_A_QUESTION = ("subject", "question", "choices", "labels", "options")
_VARIABLES = {
    **dict.fromkeys(("system", "header", "assistant_start"), ("subject",)),
    "labels": ("letter", "number"),
    "question": _OF_A_QUESTION,
    "reply": (*_OF_A_QUESTION, "label", "choice"),
    "shot": (*_OF_A_QUESTION, "label", "choice", "item", "delimiter", "reply"),
}


class Turn(NamedTuple):
    """A shot: in a chat, and as plain text."""

    asked: str
    answered: str
    text: str


class PromptProtocol:
    """A plain prompt is the heading, each shot, and the question's item."""

    def __init__(self, name: str, given: Mapping[str, Any], place: Place) -> None:
        self.name, self.definition, self._place = name, checked(given, place), place
        self.reader = READERS[self.definition.answer]
        self._templates = {
            key: Template(source, variables, partial(place, key))
            for key, variables in _VARIABLES.items()
            if isinstance(source := getattr(self.definition, key), str)
        }
        if not self._templates["question"].used_variables & {"question", "choices", "options"}:
            raise UsageError(
                f"{place('question', 0)}: it uses none of question, choices and options, so every prompt would be alike"
            )
        self._labels, self._of_subject = cache(self._make_labels), cache(self._render_for_subject)

    def heading(self, subject: str, system_prompt: str | None = None) -> str:
        """In a chat it is the system message."""
        return _joined(self.system(subject, system_prompt), "\n\n", self._of_subject("header", subject))

    def system(self, subject: str, system_prompt: str | None = None) -> str:
        """The caller's system prompt, or else the protocol's own."""
        return self._of_subject("system", subject) if system_prompt is None else system_prompt

    def asked(self, question: Question) -> str:
        return self._render("question", question)

    def start(self, subject: str) -> str:
        """Of the answer, which the model goes on from."""
        return self._of_subject("assistant_start", subject)

    def item(self, question: Question) -> str:
        return _joined(self.asked(question), " ", self.start(question.subject))

    def delimiter(self, before: str) -> str:
        """What stands between that text and an answer."""
        return self.definition.delimiter if before[-1:].strip() else ""

    def labels(self, question: Question) -> tuple[str, ...]:
        """What stands for each choice in an answer."""
        return question.choices if self.reader.scores_choices else self._labels(len(question.choices))

    def turn(self, shot: Question) -> Turn:
        right = {"label": self.labels(shot)[shot.answer], "choice": shot.choices[shot.answer]}
        item, start, reply = self.item(shot), self.start(shot.subject), self._render("reply", shot, **right)
        text = self._render("shot", shot, **right, item=item, delimiter=self.delimiter(item), reply=reply)
        return Turn(self.asked(shot), start + self.delimiter(start) + reply, text)

    def prompt(self, question: Question, turns: Sequence[Turn]) -> str:
        return self.heading(question.subject) + "".join(turn.text for turn in turns) + self.item(question)

    def read(self, question: Question, answer: Answer) -> dict[str, Any]:
        start = self.start(question.subject)
        start += "" if (answer.generation or "")[:1].isspace() else self.delimiter(start)  # a server may strip it
        return self.reader.read(question, answer, Form(self.labels(question), self.definition.pattern, start))

    def _render(self, key: str, question: Question, **values: str) -> str:
        choices, labels = question.choices, self._labels(len(question.choices))
        variables: dict[str, Any] = {
            "subject": question.subject.replace("_", " "),
            "question": question.text,
            "choices": choices,
        }
        variables |= {"labels": labels, "options": tuple(zip(labels, choices, strict=True))}
        return self._templates[key].render(variables | values, f"row {question.index} of {question.subject}")

    def _render_for_subject(self, key: str, subject: str) -> str:
        return self._templates[key].render({"subject": subject.replace("_", " ")}, subject)

    def _make_labels(self, count: int) -> tuple[str, ...]:
        labels = self.definition.labels
        if isinstance(labels, str):
            numbered = enumerate(ascii_uppercase[:count], 1)
            labels = [self._templates["labels"].render({"letter": x, "number": n}, f"choice {x}") for n, x in numbered]
        if len({label.strip() for label in labels[:count]} - {""}) < count:
            raise UsageError(
                f"{self._place('labels', 0)}: a question has {count} choices, so it needs as many different labels, "
                f"not {list(labels)}"
            )
        return tuple(labels[:count])


def _joined(first: str, between: str, second: str) -> str:
    """lm-eval's rule: nothing comes between them if either has white space there, or is empty."""
    return first + (between if first[-1:].strip() and second[:1].strip() else "") + second


PROTOCOLS = {
    name: PromptProtocol(name, *read_file(Path(__file__).with_name("built_in") / f"{name}.toml"))
    for name in ("lm-eval", "original", "continuation", "unifiedqa", "cot")
}


def find_protocol(source: ProtocolSource) -> PromptProtocol:
    if isinstance(source, Mapping):
        return PromptProtocol("custom", source, place_in_mapping)
    if isinstance(source, str) and source in PROTOCOLS:
        return PROTOCOLS[source]
    if not isinstance(source, str | os.PathLike) or not (path := Path(source).expanduser()).is_file():
        raise UsageError(f"unknown protocol {str(source)!r}; choose from {', '.join(PROTOCOLS)}, or give a file's path")
    return PromptProtocol(f"./{path.name}" if path.name in PROTOCOLS else path.name, *read_file(path))
