"""The text that each protocol shows a model, to the byte."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal

from mmlu_fast.data.questions import Question
from mmlu_fast.errors import UsageError


@dataclass(frozen=True)
class Protocol:
    name: str
    header: str
    answers: Literal["letters", "texts", "generated"]
    strips: bool = True  # white space at the ends of a question
    drops_shots: bool = False  # to make a long prompt fit, before any token is cut
    scheme: str = "lm-eval"  # which category each subject is in
    max_length: int | None = None

    def heading(self, subject: str) -> str:
        return self.header.format(subject=subject.replace("_", " "))

    def item(self, question: Question) -> str:
        text = question.text.strip() if self.strips else question.text
        lettered = list(zip(ascii_uppercase, question.choices, strict=False))
        if self.answers == "texts":
            return f"Question: {text}\nAnswer:"
        if self.answers == "generated":  # UnifiedQA's separator is a backslash and an n, not a new line
            return " ".join([text, "\\n", *(f"({letter}) {choice}" for letter, choice in lettered)]).lower()
        return "\n".join([text, *(f"{letter}. {choice}" for letter, choice in lettered), "Answer:"])

    def labels(self, question: Question) -> Sequence[str]:
        """What stands for each choice in an answer."""
        return ascii_uppercase[: len(question.choices)] if self.answers == "letters" else question.choices

    def turn(self, shot: Question) -> tuple[str, str]:
        return self.item(shot), self.labels(shot)[shot.answer]

    def prompt(self, question: Question, turns: Sequence[tuple[str, str]]) -> str:
        shots = (f"{asked} {answered}\n\n" for asked, answered in turns)
        return "".join([self.heading(question.subject), *shots, self.item(question)])


_LETTERS = "The following are multiple choice questions (with answers) about"
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("lm-eval", _LETTERS + " {subject}.\n\n", "letters"),
        Protocol(
            "original",
            _LETTERS + "  {subject}.\n\n",
            "letters",
            strips=False,
            drops_shots=True,
            scheme="original",
            max_length=2048,
        ),
        Protocol("continuation", "The following are questions (with answers) about {subject}.\n\n", "texts"),
        Protocol("unifiedqa", "", "generated", scheme="original"),
    )
}


def find_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UsageError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
