"""Real models on the real questions, against answers recorded from lm-eval and the authors' script.

Those peers load their tokenizer with AutoTokenizer.
"""

import hashlib
import json

import pytest

from mmlu_fast import evaluate
from mmlu_fast.engine import Engine, ModelHandle
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.scorers.local import LocalScorer, tokenised

PROTOCOLS = {"mmlu": "lm-eval", "mmlu_continuation": "continuation", "evaluate_flan.py": "original"}
FILES = [
    "smollm2-135m.lm-eval.5shot",
    "smollm2-135m.lm-eval.0shot",
    "smollm2-135m.lm-eval.5shot.chat",
    "smollm2-135m.continuation.0shot",
    "gpt2.lm-eval.5shot",
    "flan-t5-small.lm-eval.5shot",
    "flan-t5-small.original.5shot",
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("0shot" not in name)) for name in FILES]
)
def test_matches_the_peer(shared, pretrained, name):
    reference = json.loads((shared / "reference" / f"{name}.json").read_text())
    model = pretrained(reference["model"])
    settings = {key: reference[key] for key in ("subjects", "shots", "limit", "chat")}
    settings |= {"data": shared / "mmlu", "protocol": PROTOCOLS[reference["task"]]}
    result = evaluate(model, dtype="float32", auto_tokenizer=True, progress=False, **settings)
    scorer, options = LocalScorer(Engine(ModelHandle(model, auto_tokenizer=True))), TaskOptions(**settings)
    task = Task(options, options.load(), scorer)
    prompts = tokenised(scorer.encoder, [task.prompter.prompt(0, q) for q in task.data.questions], task.prompts)

    found = {(q.subject, q.index): (q, asked) for q, (asked, _) in zip(result.questions, prompts, strict=True)}
    assert not [message for message in result.warnings if "self-check" in message or "report" in message]
    assert len(found) == len(reference["questions"])
    for expected in reference["questions"]:
        question, asked = found[expected["subject"], expected["index"]]
        field = "logprobs" if "logprobs" in expected else "probs"
        assert getattr(question, field) == pytest.approx(expected[field], abs=1e-3)
        if "prompt_sha256" in expected:
            assert hashlib.sha256(asked.text.encode()).hexdigest()[:16] == expected["prompt_sha256"]
