"""One `evaluate` in a process of its own, for bench/turns.py: python -m bench.nth_call TOKENIZER DATA EARLIER_CALLS

DATA is `evaluate`'s data arguments as JSON. The earlier calls are made before the process says that it is ready.
"""

import json
import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

import transformers

from bench.setting import model_of
from mmlu_fast import evaluate
from mmlu_fast.engine import run
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.evaluation.task import TaskOptions

PARTS = {
    "reading the questions": (TaskOptions, "load"),
    "the self-check, with the kernels' first-use checks": (run, "verify"),
    "the audit": (Audit, "passes"),
}


def timed(function, seconds, part):
    """The process is stopped between its turns, so this takes the thread's own time, and not the clock's."""

    def call(*args, **kwargs):
        start = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += time.thread_time() - start

    return call


def main(tokenizer_folder, data, earlier_calls):
    model, tokenizer = model_of("SmolLM2"), transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    settings = json.loads(data) | {"progress": False}
    for _ in range(int(earlier_calls)):
        evaluate(model, tokenizer, **settings)
    print(flush=True)
    sys.stdin.read()

    seconds = dict.fromkeys(PARTS, 0.0)
    with ExitStack() as patches:
        for part, (owner, name) in PARTS.items():
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name), seconds, part)))
        result = evaluate(model, tokenizer, **settings)
    logprobs = [question.logprobs for question in result.questions]
    print(json.dumps({"parts": seconds, "logprobs": logprobs, "path": result.stats.path}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
