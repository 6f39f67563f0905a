"""Each protocol: the text that it shows a model, to the byte, and how it reads the answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, ClassVar

from mmlu_fast.data.questions import Question
from mmlu_fast.errors import UsageError, warn
from mmlu_fast.prompts.overlap import nearest_choice
from mmlu_fast.queries import Answer
from mmlu_fast.results.record import QuestionResult

_LITTLE_MASS = 0.02


@dataclass(frozen=True, kw_only=True)
class PromptProtocol:
    """A prompt is the header, then each shot, then the question's item. The templates are `str.format`'s."""

    name: str
    header: str  # of {subject}
    item_template: str  # of {question} and {choices}
    choice_template: str = ""  # of {letter} and {choice}
    shot_template: str = "{item} {label}\n\n"
    strips: bool = True  # white space at the ends of a question
    drops_shots: bool = False  # to make a long prompt fit, before any token is cut
    first_decoder_step: bool = False  # an encoder-decoder is read at the first token of each bare label
    scheme: str = "lm-eval"  # which category each subject is in
    max_length: int | None = None

    generates: ClassVar[bool] = False
    permutes: ClassVar[bool] = False  # whether moving the choices changes what is scored
    needs_logprobs: ClassVar[bool] = False

    def heading(self, subject: str) -> str:
        return self.header.format(subject=subject.replace("_", " "))

    def item(self, question: Question) -> str:
        lettered = zip(ascii_uppercase, question.choices, strict=False)
        choices = "".join([self.choice_template.format(letter=letter, choice=choice) for letter, choice in lettered])
        return self.item_template.format(
            question=question.text.strip() if self.strips else question.text, choices=choices
        )

    def turn(self, shot: Question) -> tuple[str, str]:
        return self.item(shot), self.labels(shot)[shot.answer]

    def beginning(self, subject: str, turns: Sequence[tuple[str, str]]) -> str:
        shots = (self.shot_template.format(item=item, label=label) for item, label in turns)
        return self.heading(subject) + "".join(shots)

    def prompt(self, question: Question, turns: Sequence[tuple[str, str]]) -> str:
        return self.beginning(question.subject, turns) + self.item(question)

    def labels(self, question: Question) -> Sequence[str]:
        """What stands for each choice in an answer, and is scored."""
        raise NotImplementedError

    def read(self, question: Question, answer: Answer) -> dict[str, Any]:
        """The fields of a QuestionResult that say what the model picked."""
        assert answer.probs
        return {"prediction": _best(answer.probs)}

    def review(self, results: Sequence[QuestionResult]) -> None:
        """Warn if the score may not mean what it seems to."""
        tied = sum(q.probs is not None and max(q.probs) - min(q.probs) < 1e-6 for q in results)
        if tied > len(results) / 2:
            warn(
                f"all choices tie on {tied:,} of {len(results):,} questions, where the first then wins: the score "
                "says nothing of the model. Its head may be zeroed, or its tokenizer may lack the letters"
            )


class LetterProtocol(PromptProtocol):
    permutes = True

    def labels(self, question: Question) -> Sequence[str]:
        return ascii_uppercase[: len(question.choices)]

    def review(self, results: Sequence[QuestionResult]) -> None:
        super().review(results)
        mass = sum(math.exp(logprob) for q in results for logprob in q.logprobs or ()) / len(results)
        if results[0].logprobs and mass < _LITTLE_MASS:
            warn(
                f"the letters hold almost none of the probability ({mass:.2%} on average), so the model is "
                'not answering in this format. More shots, chat=True or protocol="continuation" may suit it'
            )


class WholeChoiceProtocol(PromptProtocol):
    needs_logprobs = True

    def labels(self, question: Question) -> Sequence[str]:
        return question.choices

    def read(self, question: Question, answer: Answer) -> dict[str, Any]:
        pairs = zip(answer.logprobs or (), question.choices, strict=True)
        by_length = [logprob / len(choice) if choice else -math.inf for logprob, choice in pairs]
        return super().read(question, answer) | {"prediction_norm": _best(by_length)}


class OverlapProtocol(PromptProtocol):
    """The model writes an answer, to a question in lower case."""

    generates = True

    def item(self, question: Question) -> str:
        return super().item(question).lower()

    def labels(self, question: Question) -> Sequence[str]:
        return ()

    def read(self, question: Question, answer: Answer) -> dict[str, Any]:
        return {
            "prediction": nearest_choice(answer.generation or "", question.choices),
            "generation": answer.generation,
        }

    def review(self, results: Sequence[QuestionResult]) -> None:
        if unanswered := sum(q.prediction is None for q in results):
            warn(
                f"{unanswered:,} of {len(results):,} generated answers are empty or name no choice, and count as wrong"
            )


_ABOUT = "The following are multiple choice questions (with answers) about"
_LETTERED: dict[str, Any] = {"item_template": "{question}{choices}\nAnswer:", "choice_template": "\n{letter}. {choice}"}
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        LetterProtocol(name="lm-eval", header=_ABOUT + " {subject}.\n\n", **_LETTERED),
        LetterProtocol(
            name="original",
            header=_ABOUT + "  {subject}.\n\n",
            **_LETTERED,
            strips=False,
            drops_shots=True,
            first_decoder_step=True,
            scheme="original",
            max_length=2048,
        ),
        WholeChoiceProtocol(
            name="continuation",
            header="The following are questions (with answers) about {subject}.\n\n",
            item_template="Question: {question}\nAnswer:",
        ),
        OverlapProtocol(
            name="unifiedqa",
            header="",
            item_template="{question} \\n{choices}",  # its separator is a backslash and an n, not a new line
            choice_template=" ({letter}) {choice}",
            scheme="original",
        ),
    )
}


def find_protocol(name: str) -> PromptProtocol:
    if name not in PROTOCOLS:
        raise UsageError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]


def _best(scores: Sequence[float]) -> int:
    return scores.index(max(scores))
