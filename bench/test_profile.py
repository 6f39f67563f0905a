"""Where a CPU run's time goes. Every operation is synchronous there, so Python's profiler sees it all."""

import cProfile
import pstats
from unittest.mock import patch

import pytest
import torch

from bench.setting import CPU_DTYPES, DEVICE, ON_GPU, cpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.tree_attention import tree_attention

PARTS = {
    "matrix products, with the activation and residuals": [linear],
    "tree attention": [tree_attention],
    "norms and rotary": [rms_norm, rotary_],
    "the head, whose products are also in the first row": [FusedHead.score],
}


@cpu_only
@pytest.mark.parametrize("dtype", CPU_DTYPES)
def test_profile(benchmark, once, choose, tokenizer, dtype):
    model = model_of("SmolLM2", dtype=getattr(torch, dtype))
    settings = choose(["high_school_computer_science"]) | {"progress": False}
    evaluate(model, tokenizer, **settings)
    profile = cProfile.Profile()
    result = once(lambda: profile.runcall(evaluate, model, tokenizer, **settings))
    assert result.stats.path == "fused"
    seconds = {place: timing[3] for place, timing in pstats.Stats(profile).stats.items()}
    for part, functions in PARTS.items():
        places = [(f.__code__.co_filename, f.__code__.co_firstlineno, f.__name__) for f in functions]
        benchmark.extra_info[part] = sum(seconds[place] for place in places) / result.stats.seconds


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
    model, own, found = model_of("8b" if ON_GPU else "SmolLM2"), Audit._compare, []

    def timed(self, sequence):
        found.append((int(self._requests.lengths[sequence]), measure(lambda: own(self, sequence), DEVICE).seconds))
        if len(found) == len(self.sequences):
            raise KeyboardInterrupt

    def run():
        with patch.object(Audit, "_compare", timed), pytest.raises(KeyboardInterrupt):
            evaluate(model, tokenizer, progress=False, **data)

    once(run)
    benchmark.extra_info.update(tokens=[tokens for tokens, _ in found], seconds=sum(seconds for _, seconds in found))
