"""The whole evaluation beside its peers. `compare_speed` fails unless they agree."""

import json
import os
import subprocess
from dataclasses import asdict

import pytest

from bench.setting import DEVICE, ON_GPU, RUN_MODULE, TINY, cpu_only, gpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import compare_speed
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.workload import synthetic_data, trained_tokenizer
from mmlu_fast.data import load_questions

SUBJECTS = {
    # Together these have the whole test's share of tokens saved, and its number of keys for each token.
    "mixed lengths": (["global_facts", "management", "security_studies"], 32),
    "short questions": (["world_religions"], 8),
}


# Few batch sizes, since each takes a peer minutes on the whole test. `mmlu-fast bench` tries more.
PEERS = {"lm_eval_every": 1 if TINY else 32, "batch_sizes": {"prefix cache by hand": [32], "lm-eval": [8, 16]}}


def record(benchmark, comparison):
    benchmark.extra_info.update(asdict(comparison), floor=comparison.floor, share_of_limit=comparison.share_of_limit)
    print(comparison)


@gpu_only
@pytest.mark.parametrize("shape", ["8b", "1b"])
def test_whole_test(benchmark, once, data, tokenizer, shape):
    model = model_of(shape)
    record(
        benchmark,
        once(lambda: compare_speed(model, tokenizer, data, name=f"{shape} shape", **PEERS)),
    )


@cpu_only
@pytest.mark.parametrize("mix", SUBJECTS)
def test_whole_subjects(benchmark, once, choose, tokenizer, mix):
    model = model_of("SmolLM2")
    subjects, every = SUBJECTS[mix]
    selection = choose(subjects)
    record(
        benchmark,
        once(
            lambda: compare_speed(model, tokenizer, selection, name="SmolLM2-135M", lm_eval_every=1 if TINY else every)
        ),
    )


def test_ten_times_the_questions(benchmark, once):
    """On a CPU the model is tiny, so that what is not the model's own work shows."""
    model = model_of("1b" if ON_GPU else "tiny")
    small, large = synthetic_data(), synthetic_data(copies=10)
    if TINY:
        small, large = (own | {"data": own["data"][: 3 * n], "shots": 1} for own, n in ((small, 1), (large, 10)))
    tokenizer = trained_tokenizer(load_questions(small["data"]), min(model.config.vocab_size, 49152))

    def timed(data, **more):
        return measure(lambda: evaluate(model, tokenizer, progress=False, logprobs=ON_GPU, **data, **more), DEVICE)

    timed(small, limit=20)
    runs = once(lambda: [timed(small), timed(large)])
    assert len(runs[1].value.questions) == 10 * len(runs[0].value.questions)
    benchmark.extra_info.update(seconds=[run.seconds for run in runs], memory=[run.memory for run in runs])


@gpu_only
def test_first_call_with_an_empty_triton_cache(benchmark, once, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    first, second = json.loads(
        once(lambda: subprocess.check_output([*RUN_MODULE, "bench.first_call", tmp_path], env=environment))
    )
    benchmark.extra_info["extra_seconds"] = first - second
