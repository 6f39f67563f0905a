"""Whether a model is still the one that gave some saved answers, judged by asking it a few of the questions again.

This is for what no hash covers: a loaded model's code and config, hooks, and whatever is behind a server's URL.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from os.path import commonprefix
from statistics import fmean

import torch

from mmlu_fast.engine import ReferenceStates
from mmlu_fast.errors import warn
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.task import Task
from mmlu_fast.queries import Answer, Prompt, PromptSet, Share
from mmlu_fast.results.record import ModelInfo, Record
from mmlu_fast.scorers.local import LocalRun
from mmlu_fast.scorers.scorer import Scorer
from mmlu_fast.tolerances import (
    BFLOAT16_SCORES,
    FLOAT16_SCORES,
    FLOAT32_SCORES,
    FLOAT32_TEXTS,
    SIXTEEN_BIT_TEXTS,
    Limit,
)

StatesFor = Callable[[PromptSet], ReferenceStates]  # a reference's hidden states for some of a task's prompts
ProbeLogprobs = tuple[tuple[float, ...], ...]

_QUESTIONS = 16  # that are asked again: about 1% of the whole test's tokens
_SERVER_ATTEMPTS = 4  # a saved sample is the odd one out among so many new ones at most one time in five
_PROBE_QUESTIONS = 8
_PROBE_CONTINUATIONS = (" A", " B", " C", " D")
_LEAST_PROBABILITY = 1e-12


def answers_of(result: Record, task: Task) -> list[Answer]:
    """What a finished result keeps of its answers: those to the unrotated questions."""
    numbers = [number for number, (_, turn) in enumerate(task.items) if turn == 0]
    return [
        Answer(
            number=number,
            probs=question.probs,
            logprobs=question.logprobs,
            generation=question.generation,
            divergence=None if question.kl is None else (question.kl, bool(question.top_agrees)),
            cut_off=bool(question.cut_off),
            missing=question.missing or (),
            filtered=bool(question.filtered),
        )
        for number, question in zip(numbers, result.questions, strict=True)
    ]


class Recheck:
    """Each check returns how the model differs, in the words of an error, or None if it does not."""

    def __init__(self, task: Task, scorer: Scorer, model: ModelInfo, *, progress: bool) -> None:
        self._task, self._scorer, self._model, self._progress = task, scorer, model, progress

    def compare_answers(
        self, saved: Sequence[Answer], reference: ModelInfo | None = None, states_for: StatesFor | None = None
    ) -> str | None:
        """Given a `reference` and a way to its states, the saved KL divergences are checked too."""
        usable = {answer.number: answer for answer in saved if _says_something(answer)}
        chosen = {number: usable[number] for number in self._spread(sorted(usable), _QUESTIONS)}
        if not chosen:
            return None
        if self._progress:
            ProgressBar().note(f"Asking {len(chosen)} of the saved questions again, to see that the model is the same")
        prompts = self._task.prompts_for({number: self._task.items[number] for number in chosen})
        prompts = replace(prompts, wanted=replace(prompts.wanted, states=states_for is not None))
        states = states_for(prompts) if states_for else None
        attempts = [self._ask(prompts, states)]

        if prompts.wanted.new_tokens:
            distance, limits = _text_distance, _text_limits(self._model)
        else:
            distance, limits = _score_distance, _score_limits(self._model)
            if not prompts.wanted.logprobs:  # a journal then holds zeros
                chosen = {number: answer._replace(logprobs=None) for number, answer in chosen.items()}
        # A server may sample, and so differ from itself. Asking again shows by how much.
        most_attempts = _SERVER_ATTEMPTS if self._model.server else 1
        while (changed := _changed(chosen, attempts, distance, limits)) and len(attempts) < most_attempts:
            attempts.append(self._ask(prompts, states))
        if changed:
            return self._described(changed, len(chosen))
        if len(attempts) > 1:
            warn(
                "the server's answers vary from one request to the next, so the saved ones are kept without proof that "
                "they are this model's. Choose another output folder if the model has changed"
            )
        if states and reference:
            limits = max(limits, _score_limits(reference), key=lambda limits: limits[0].distance)
            if changed := _changed(chosen, attempts, _divergence_distance, limits):
                return f"reference (asked again, {changed} of {len(chosen)} questions get another KL from it)"
        return None

    def probe_logprobs(self) -> ProbeLogprobs:
        """The scores of four letters after a few prompts, which stand in for a run that keeps only generated texts."""
        numbers = self._spread(range(len(self._task.items)), _PROBE_QUESTIONS)
        generating = self._task.prompts_for({number: self._task.items[number] for number in numbers})

        def groups() -> Iterator[list[Prompt]]:
            for group in generating.groups():
                yield [prompt._replace(continuations=_PROBE_CONTINUATIONS, shorter=None) for prompt in group]

        wanted = replace(generating.wanted, logprobs=True, new_tokens=0)
        answers = self._ask(replace(generating, groups=groups, wanted=wanted), None)
        return tuple(tuple(answers[number].logprobs or ()) for number in numbers)

    def compare_probes(self, saved: ProbeLogprobs, now: ProbeLogprobs) -> str | None:
        before, after = (
            {number: Answer(number, probs=None, logprobs=logprobs) for number, logprobs in enumerate(probes)}
            for probes in (saved, now)
        )
        changed = _changed(before, [after], _score_distance, _score_limits(self._model))
        return self._described(changed, len(before)) if changed else None

    def _spread(self, numbers: Sequence[int], count: int) -> list[int]:
        """Evenly over the subjects, and with the longest question, which a sliding window would change first."""
        if len(numbers) <= count:
            return list(numbers)

        def characters(number: int) -> int:
            question, _ = self._task.items[number]
            return len(question.text) + sum(map(len, question.choices))

        longest = max(numbers, key=characters)
        others = [number for number in numbers if number != longest]
        return sorted([longest, *(others[place * len(others) // (count - 1)] for place in range(count - 1))])

    def _ask(self, prompts: PromptSet, states: ReferenceStates | None) -> dict[int, Answer]:
        with closing(self._scorer.submit(prompts)) as submission:
            run = self._scorer.plan(submission)
            if states:
                assert isinstance(run, LocalRun)
                run.reference = states
            with closing(run.answers(Share(), None)) as batches:
                return {answer.number: answer for batch in batches for answer in batch}

    def _described(self, changed: int, asked: int) -> str:
        suspects = "the model behind the server" if self._model.server else "weights, config, hooks or patches"
        return f"behaviour ({suspects}): asked again, {changed} of {asked} questions get another answer"


def changed_chunks(saved: Mapping[int, float], now: Mapping[int, float], *, tokens: int, model: ModelInfo) -> int:
    """The same judgement for the log-probabilities of chunks of text, each a sum over so many `tokens`.

    Divided by the root of that number, a sum's change is about as large as a single token's if it is rounding, and
    far larger if the tokens move together.
    """
    moved = [abs(now[chunk] - logprob) / math.sqrt(tokens) for chunk, logprob in saved.items()]
    return _beyond_limits(moved, _score_limits(model), asked=len(saved))


def _changed(
    saved: Mapping[int, Answer],
    attempts: Sequence[Mapping[int, Answer]],
    distance: Callable[[Answer, Answer], float],
    limits: Sequence[Limit],
) -> int:
    """How many answers have changed, or 0 if no more have than the limits allow.

    An answer has changed if it is further from each new attempt than those are from each other.
    """
    moved = []
    for number, before in saved.items():
        now = [attempt[number] for attempt in attempts]
        nearest = min(distance(before, answer) for answer in now)
        if not nearest <= max((distance(a, b) for a, b in combinations(now, 2)), default=0.0):
            moved.append(nearest)
    return _beyond_limits(moved, limits, asked=len(saved))


def _beyond_limits(distances: Sequence[float], limits: Sequence[Limit], *, asked: int) -> int:
    for limit in limits:
        if (count := sum(not by <= limit.distance for by in distances)) > limit.share * asked:
            return count
    return 0


def _score_distance(a: Answer, b: Answer) -> float:
    """The mean change of the choices' log-probabilities, or the largest change of a probability if that is more.

    Rounding mostly moves all the choices together, so the change that they have in common counts for a quarter.
    """
    if not (_says_something(a) and _says_something(b)):
        return 0.0 if _says_something(a) == _says_something(b) else 1.0
    if a.logprobs and b.logprobs:
        pairs = list(zip(a.logprobs, b.logprobs, strict=True))
    else:
        ours, theirs = ([math.log(max(p, _LEAST_PROBABILITY)) for p in answer.probs or ()] for answer in (a, b))
        pairs = list(zip(ours, theirs, strict=True))
    # The error of a sum over many tokens grows about as its root. A server's missing letters have no real value.
    changes = [
        (x - y) / max(1.0, math.sqrt(abs(x) / 8))
        for choice, (x, y) in enumerate(pairs)
        if choice not in a.missing and choice not in b.missing
    ] or [0.0]
    in_common = fmean(changes)
    relative = fmean(abs(change - in_common) for change in changes)
    shifts = [abs(p - q) for p, q in zip(a.probs or (), b.probs or (), strict=True)]
    return max(relative, abs(in_common) / 4, *shifts)


def _divergence_distance(a: Answer, b: Answer) -> float:
    """The root of twice a KL is about the spread of the two models' differences in logits, so it rounds as they do."""
    assert a.divergence and b.divergence
    (ours, _), (theirs, _) = a.divergence, b.divergence
    return 0.0 if ours == theirs else abs(math.sqrt(2 * max(ours, 0)) - math.sqrt(2 * max(theirs, 0)))


def _text_distance(a: Answer, b: Answer) -> float:
    """0 for equal texts, and the nearer to 1 the sooner they part."""
    shorter, longer = sorted((a, b), key=lambda answer: len(answer.generation or ""))
    short_text, long_text = shorter.generation or "", longer.generation or ""
    if short_text == long_text:
        return 0.0
    if long_text.startswith(short_text) and not shorter.cut_off:  # one ran on past the other's end token
        return 1.0
    return 1 / (1 + len(commonprefix([short_text, long_text])))


def _says_something(answer: Answer) -> bool:
    """Not so where a server gave none of the letters or no text, or its content filter refused."""
    if answer.filtered:
        return False
    if scores := answer.probs or answer.logprobs:
        return len(answer.missing) < len(scores)
    return bool(answer.generation)


def _score_limits(model: ModelInfo) -> Sequence[Limit]:
    """A server's dtype is not known. A loaded quantised model may round its activations as coarsely as bfloat16."""
    if model.quantisation and not model.is_fully_fingerprinted:
        return BFLOAT16_SCORES
    if model.dtype in ("float32", "float64"):
        uses_tf32 = torch.cuda.is_initialized() and "tf32" in torch.backends.cuda.matmul.fp32_precision
        return FLOAT16_SCORES if uses_tf32 else FLOAT32_SCORES
    return FLOAT16_SCORES if model.dtype == "float16" else BFLOAT16_SCORES


def _text_limits(model: ModelInfo) -> Sequence[Limit]:
    return FLOAT32_TEXTS if _score_limits(model) is FLOAT32_SCORES else SIXTEEN_BIT_TEXTS
