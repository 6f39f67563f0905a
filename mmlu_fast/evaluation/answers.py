"""From the engine's outcomes to each question's result, and what about them deserves a warning."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from mmlu_fast.evaluation.task import Task
from mmlu_fast.prompts.overlap import nearest_choice
from mmlu_fast.results.record import QuestionResult

_LITTLE_MASS = 0.02


class Answer(NamedTuple):
    """What a model made of one item. As a JSON list, it is an entry of the journal."""

    number: int
    probs: Sequence[float] | None
    logprobs: Sequence[float] | None
    generation: str | None = None


def question_results(task: Task, answers: Mapping[int, Answer]) -> tuple[QuestionResult, ...]:
    results = []
    for question, numbers in groupby(range(len(task.items)), key=lambda number: task.items[number][0]):
        turns = [answers[number] for number in numbers]
        _, probs, logprobs, generation = turns[0]
        picks = [
            (_best(answer.probs) + turn) % len(question.choices) for turn, answer in enumerate(turns) if answer.probs
        ]
        by_length = None
        if task.protocol.answers == "texts" and logprobs:
            pairs = zip(logprobs, question.choices, strict=True)
            by_length = _best([logprob / len(choice) if choice else -math.inf for logprob, choice in pairs])
        results.append(
            QuestionResult(
                **vars(question),
                prediction=picks[0] if generation is None else nearest_choice(generation, question.choices),
                probs=None if probs is None else tuple(probs),
                logprobs=tuple(logprobs) if logprobs and task.settings.logprobs else None,
                prediction_norm=by_length,
                rotations=tuple(picks) if task.settings.permute else None,
                generation=generation,
            )
        )
    return tuple(results)


def cautions_about(task: Task, results: Sequence[QuestionResult]) -> list[str]:
    found = []
    tied = sum(q.probs is not None and max(q.probs) - min(q.probs) < 1e-6 for q in results)
    if tied > len(results) / 2:
        found.append(
            f"all choices tie on {tied:,} of {len(results):,} questions, where the first then wins: the score "
            "says nothing of the model. Its head may be zeroed, or its tokenizer may lack the letters"
        )
    if task.protocol.answers == "letters" and task.settings.logprobs:
        mass = sum(math.exp(logprob) for q in results for logprob in q.logprobs or ()) / len(results)
        if mass < _LITTLE_MASS:
            found.append(
                f"the letters hold almost none of the probability ({mass:.2%} on average), so the model is "
                'not answering in this format. More shots, chat=True or protocol="continuation" may suit it'
            )
    if shortened := task.shortened():
        how = "losing shots first" if task.protocol.drops_shots else "losing their first tokens"
        found.append(
            f"{shortened:,} of {len(results):,} prompts were shortened to {task.settings.max_length:,} tokens, {how}"
        )
    return found


def _best(scores: Sequence[float]) -> int:
    return scores.index(max(scores))
