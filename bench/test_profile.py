"""Where a CPU run's time goes. Every operation is synchronous there, so Python's profiler sees it all."""

import cProfile
import pstats

import transformers

from bench.setting import DTYPE, SMOLLM2, cpu_only
from mmlu_fast import evaluate
from mmlu_fast.engine import fused
from mmlu_fast.engine.head import FusedHead
from mmlu_fast.engine.tree_path import TreePath
from mmlu_fast.evaluation.task import Task
from mmlu_fast.kernels.tree_attention import tree_attention

PARTS = {
    "matrix products": [fused.Projection.__call__, fused._add],
    "tree attention": [tree_attention],
    "norms, rotary and activation": [fused.rms_norm, fused.rotary_, fused.gated_activation_],
    "the head": [FusedHead.score],
    "tokenising": [Task.stages],
    "the self-check": [TreePath.__init__],
}


@cpu_only
def test_profile(benchmark, once, data, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=DTYPE)
    settings = data | {"subjects": ["management", "security_studies"], "limit": 100, "progress": False}
    evaluate(model, tokenizer, **settings | {"limit": 1, "shots": 0})
    profile = cProfile.Profile()
    result = once(lambda: profile.runcall(evaluate, model, tokenizer, **settings))
    assert result.stats.path == "fused"
    seconds = {place: timing[3] for place, timing in pstats.Stats(profile).stats.items()}
    for part, functions in PARTS.items():
        places = [(f.__code__.co_filename, f.__code__.co_firstlineno, f.__name__) for f in functions]
        benchmark.extra_info[part] = sum(seconds[place] for place in places) / result.stats.seconds
