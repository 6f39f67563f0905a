"""Results made up for tests, with no model."""

import math
import random
from dataclasses import replace

from mmlu_fast import Result
from mmlu_fast.results.record import DataInfo, ModelInfo, QuestionResult, Settings, Stats

HOSTILE = "=cmd()|<script>alert(1)</script> \x1b[31m $\\frac{a$ *b* [c](d)"


def question(index=0, *, subject="sums", answer=0, probs=(0.7, 0.1, 0.1, 0.1), mass=0.5, **changes):
    """A question on which the model picks its most probable choice, with `mass` on the letters."""
    made = QuestionResult(
        subject=subject,
        index=index,
        text=f"Made-up question {index} about {subject}?",
        choices=tuple(f"choice {i}" for i in range(len(probs))),
        answer=answer,
        prediction=probs.index(max(probs)),
        probs=tuple(probs),
        logprobs=tuple(math.log(p * mass) if p else -math.inf for p in probs),
    )
    return replace(made, **changes)


def result_of(questions, *, name="tiny", parameters=1000, categories=None, whole=False, **settings):
    categories = categories or {}
    return Result(
        questions=tuple(questions),
        model=ModelInfo(name, parameters, "float32"),
        data=DataInfo(
            name="made-up",
            source="tests",
            split="test",
            fingerprint="0" * 64,
            is_mmlu=whole,
            is_whole_test=whole,
            categories=categories,
            subcategories={subject: f"part of {category}" for subject, category in categories.items()},
        ),
        settings=Settings(**{"protocol": "lm-eval", "shots": 5} | settings),
        stats=Stats(prompt_tokens=900, computed_tokens=300, seconds=1.5, peak_memory=2**20, path="tree"),
        versions={"mmlu_fast": "0.1.0"},
        created="2026-01-02T03:04:05+00:00",
    )


def outcomes(marks, subject="sums"):
    """One four-choice question for each character of `marks`: right for "1", wrong for "0"."""
    return [question(i, subject=subject, answer=0 if mark == "1" else 1) for i, mark in enumerate(marks)]


def answering(picks, subject="sums"):
    """One question for each letter of `picks`, which the model gives 0.7. The right answer is always A."""
    return [
        question(i, subject=subject, probs=[0.7 if letter == pick else 0.1 for letter in "ABCD"])
        for i, pick in enumerate(picks)
    ]


def varied(seed=0, **options):
    """2 to 26 choices by row, a subject with no category and a subject with one question."""
    layout, model = random.Random(0), random.Random(seed)
    questions = []
    for subject, count in (("sums", 30), ("birds", 20), ("loose", 9), ("single", 1)):
        for index in range(count):
            weights = [model.random() ** 4 for _ in range(layout.choice([2, 4, 4, 10, 26]))]
            probs = [weight / sum(weights) for weight in weights]
            questions.append(question(index, subject=subject, answer=layout.randrange(len(probs)), probs=probs))
    return result_of(questions, categories={"sums": "stem", "birds": "other", "single": "other"}, **options)


def without(result, *outputs):
    """`result` with the named fields of every question set to None."""
    return replace(result, questions=tuple(replace(q, **dict.fromkeys(outputs)) for q in result.questions))


def hostile():
    """Markup and formulas in every string that a user controls."""
    questions = [question(i, subject=HOSTILE, answer=i % 2, text=HOSTILE, choices=(HOSTILE,) * 4) for i in range(4)]
    result = result_of(questions, name=HOSTILE, categories={HOSTILE: HOSTILE})
    return replace(result, warnings=(HOSTILE,), data=replace(result.data, name=HOSTILE, source=HOSTILE))
