"""Where a CPU run's time goes, and what a first call costs beyond a later one."""

import cProfile
import json
import pstats
import subprocess
import sys
import time
from unittest.mock import patch

import pytest
import torch

from bench.setting import CPU_DTYPES, DEVICE, ON_GPU, TINY, cpu_only, model_of
from bench.turns import in_turns
from mmlu_fast import evaluate
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.operations import operations
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.tree_attention import tree_attention

SUBJECT = "high_school_computer_science"
MATMULS, ATTENTION = "matmuls, with the activation and residuals", "tree attention"
PARTS = {MATMULS: [linear], ATTENTION: [tree_attention], "norms and rotary": [rms_norm, rotary_]}


@cpu_only
@pytest.mark.parametrize("dtype", CPU_DTYPES)
def test_profile(benchmark, once, choose, tokenizer, dtype):
    """A warm run. Every operation is synchronous on a CPU, so Python's profiler sees it all."""
    model, data = model_of("SmolLM2", dtype=getattr(torch, dtype)), choose([SUBJECT])
    evaluate(model, tokenizer, progress=False, **data)
    profile = cProfile.Profile()
    result = once(lambda: profile.runcall(evaluate, model, tokenizer, progress=False, **data))
    assert result.stats.path == "fused"

    cumulative = {place: timing[3] for place, timing in pstats.Stats(profile).stats.items()}

    def seconds_in(function):
        return cumulative[function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__]

    in_matmuls, in_attention = operations(LanguageModel(model), tokenised_task(data, model, tokenizer)[2])
    benchmark.extra_info.update(
        seconds=result.stats.seconds,
        parts={part: sum(map(seconds_in, functions)) for part, functions in PARTS.items()},
        operations={MATMULS: in_matmuls, ATTENTION: in_attention},
    )


@cpu_only
def test_a_first_call(benchmark, once, choose, tokenizer, tmp_path):
    """One process's first call and another's second, in turns, since the machine drifts by more than they differ."""
    tokenizer.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "bench.nth_call", tmp_path, json.dumps(choose([SUBJECT]))]
    # The second goes first, so that the matmul libraries have been chosen, as on any machine that has run before.
    calls = once(lambda: in_turns({"second": [*command, "1"], "first": [*command, "0"]}, {}, lambda: None))
    assert calls["first"]["path"] == "fused"
    logprobs = calls["first"].pop("logprobs")
    assert logprobs == calls["second"].pop("logprobs")
    benchmark.extra_info.update(calls=calls, questions=len(logprobs))


@cpu_only
def test_the_first_line(benchmark, once):
    """From the start of `mmlu-fast run` to its first line of output, at the worst of several starts."""

    def seconds_to_a_line():
        start = time.perf_counter()
        command = [sys.executable, "-m", "mmlu_fast", "run", "./absent", "--data", "sample"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            line = process.stderr.readline()
            seconds = time.perf_counter() - start
            process.kill()
        assert line == "mmlu-fast: importing torch\n"
        return seconds

    benchmark.extra_info["seconds"] = once(lambda: max(seconds_to_a_line() for _ in range(1 if TINY else 5)))


@cpu_only
def test_the_fixed_cost(benchmark, once, tokenizer):
    """A call on one short question: with the checks, and then without them at the best of five."""
    settings = {"data": "sample", "subjects": ["anatomy"], "limit": 1, "shots": 0, "progress": False}
    evaluate(model_of("SmolLM2"), tokenizer, **settings)
    model = model_of("SmolLM2")
    first, *later = once(lambda: [evaluate(model, tokenizer, **settings).stats for _ in range(6)])
    benchmark.extra_info.update(first=first.seconds, later=min(s.seconds for s in later), tokens=first.computed_tokens)


def test_the_audit_of_the_whole_test(benchmark, once, data, tokenizer):
    """The run is stopped once its audit has passed."""
    model, compare = model_of("8b" if ON_GPU else "SmolLM2"), Audit._compare
    tokens, seconds = [], []

    def timed_compare(audit, sequence):
        tokens.append(int(audit._requests.lengths[sequence]))
        seconds.append(measure(lambda: compare(audit, sequence), DEVICE).seconds)
        if len(tokens) == len(audit.sequences):
            raise KeyboardInterrupt

    def run():
        with patch.object(Audit, "_compare", timed_compare), pytest.raises(KeyboardInterrupt):
            evaluate(model, tokenizer, progress=False, **data)

    once(run)
    benchmark.extra_info.update(tokens=tokens, seconds=sum(seconds))
