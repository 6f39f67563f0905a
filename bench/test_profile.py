"""Where a CPU run's time goes. Every operation is synchronous there, so Python's profiler sees it all."""

import cProfile
import pstats
from unittest.mock import patch

import pytest

from bench.setting import DEVICE, ON_GPU, cpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.engine.layers import fused
from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.layers.linear import DenseLinear, OneDnnLinear
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.engine.paths.tree import TreePath
from mmlu_fast.kernels.tree_attention import tree_attention

PARTS = {
    "matrix products": [DenseLinear.__call__, OneDnnLinear.__call__, DenseLinear.add_into],
    "tree attention": [tree_attention],
    "norms, rotary and activation": [fused.rms_norm, fused.rotary_, fused.gated_activation_],
    "the head": [FusedHead.score],
    "the self-check": [TreePath.__init__],
    "the audit": [Audit.passes],
}


@cpu_only
def test_profile(benchmark, once, choose, tokenizer):
    model = model_of("SmolLM2")
    settings = choose(["management", "security_studies"]) | {"limit": 100, "progress": False}
    evaluate(model, tokenizer, **settings | {"limit": 1, "shots": 0})
    profile = cProfile.Profile()
    result = once(lambda: profile.runcall(evaluate, model, tokenizer, **settings))
    assert result.stats.path == "fused"
    seconds = {place: timing[3] for place, timing in pstats.Stats(profile).stats.items()}
    for part, functions in PARTS.items():
        places = [(f.__code__.co_filename, f.__code__.co_firstlineno, f.__name__) for f in functions]
        benchmark.extra_info[part] = sum(seconds[place] for place in places) / result.stats.seconds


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
