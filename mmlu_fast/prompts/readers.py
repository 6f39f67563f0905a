"""The ways in which a protocol reads what a model picked, and what each warns of."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmlu_fast.data.questions import Question
from mmlu_fast.errors import warn
from mmlu_fast.prompts.named_label import named_label
from mmlu_fast.prompts.overlap import nearest_choice
from mmlu_fast.queries import Answer
from mmlu_fast.results.record import QuestionResult

_LITTLE_MASS = 0.02


class Form(NamedTuple):
    """What an answer looks like."""

    labels: Sequence[str]
    pattern: str | None
    start: str  # given to the model, with its delimiter


class Reader:
    generates = False
    permutes = False  # whether moving the choices changes what is scored
    scores_choices = False  # their whole texts, which takes log-probabilities

    def read(self, question: Question, answer: Answer, form: Form) -> dict[str, Any]:
        """The fields of a QuestionResult that say what the model picked."""
        assert answer.probs
        return {"prediction": _best(answer.probs)}

    def review(self, results: Sequence[QuestionResult]) -> None:
        """Warn if the score may not mean what it seems to."""
        answered = [q for q in results if not q.filtered]
        if filtered := len(results) - len(answered):
            warn(
                f"the server's content filter refused {filtered:,} of {len(results):,} questions, which count as wrong"
            )
        if answered:
            self._review(answered)

    def _review(self, results: Sequence[QuestionResult]) -> None:
        tied = sum(q.prediction is not None and max(q.probs or ()) - min(q.probs or ()) < 1e-6 for q in results)
        if tied > len(results) / 2:
            warn(
                f"all choices tie on {tied:,} of {len(results):,} questions, where the first then wins: the score "
                "says nothing of the model. Its head may be zeroed, or its tokenizer may lack the letters"
            )


class LikeliestLabel(Reader):
    permutes = True

    def read(self, question: Question, answer: Answer, form: Form) -> dict[str, Any]:
        missing = tuple(answer.missing) if answer.missing else None
        picked = (
            {"prediction": None} if len(missing or ()) == len(form.labels) else super().read(question, answer, form)
        )
        return picked | {"missing": missing}

    def _review(self, results: Sequence[QuestionResult]) -> None:
        super()._review(results)
        if lacking := [q for q in results if q.missing]:
            blank = sum(q.prediction is None for q in lacking)
            warn(
                f"{sum(len(q.missing or ()) for q in lacking):,} letters, in {len(lacking):,} of {len(results):,} "
                "questions, were not among the server's top tokens and got a log-probability of -100"
                + (f". {blank:,} questions had no letter there at all, and count as wrong" if blank else "")
            )
        mass = sum(math.exp(logprob) for q in results for logprob in q.logprobs or ()) / len(results)
        if results[0].logprobs and mass < _LITTLE_MASS:
            warn(
                f"the letters hold almost none of the probability ({mass:.2%} on average), so the model is "
                'not answering in this format. More shots, chat=True or protocol="continuation" may suit it, '
                'or protocol="cot" if it reasons first'
            )


class LikeliestChoice(Reader):
    scores_choices = True

    def read(self, question: Question, answer: Answer, form: Form) -> dict[str, Any]:
        pairs = zip(answer.logprobs or (), question.choices, strict=True)
        by_length = [logprob / len(choice) if choice else -math.inf for logprob, choice in pairs]
        return super().read(question, answer, form) | {"prediction_norm": _best(by_length)}


class NamedLabel(Reader):
    generates = True

    def read(self, question: Question, answer: Answer, form: Form) -> dict[str, Any]:
        prediction = None if answer.cut_off else named_label(answer.generation or "", *form)
        return {"prediction": prediction, "generation": answer.generation, "cut_off": answer.cut_off}

    def _review(self, results: Sequence[QuestionResult]) -> None:
        if cut := sum(bool(q.cut_off) for q in results):
            warn(f"{cut:,} of {len(results):,} answers were cut off, and count as wrong. Raise max_new_tokens")
        if blank := sum(q.prediction is None and not q.cut_off for q in results):
            warn(f"{blank:,} of {len(results):,} generated answers name no choice, and count as wrong")


class NearestChoice(Reader):
    generates = True

    def read(self, question: Question, answer: Answer, form: Form) -> dict[str, Any]:
        prediction = nearest_choice(answer.generation or "", question.choices)
        return {"prediction": prediction, "generation": answer.generation}

    def _review(self, results: Sequence[QuestionResult]) -> None:
        if blank := sum(q.prediction is None for q in results):
            warn(f"{blank:,} of {len(results):,} generated answers are empty or name no choice, and count as wrong")


# By a protocol's `answer`.
READERS = {
    "label": LikeliestLabel(),
    "choice": LikeliestChoice(),
    "generated": NamedLabel(),
    "overlap": NearestChoice(),
}


def _best(scores: Sequence[float]) -> int:
    return scores.index(max(scores))
