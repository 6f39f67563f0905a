"""The whole evaluation, alone and beside its peers. `compare_speed` fails unless they agree."""

import json
import os
import subprocess
from dataclasses import asdict
from functools import partial

import pytest
import torch
import transformers

from bench.counts.cases import CASES
from bench.setting import DEVICE, DTYPE, ON_GPU, RUN_MODULE, TINY, cpu_only, gpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import compare_speed
from mmlu_fast.benchmark.limits import matmul_limit
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.operations import operations
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.benchmark.workload import synthetic_data, trained_tokenizer
from mmlu_fast.data import load_questions
from mmlu_fast.engine.model.language_model import LanguageModel

SUBJECTS = {
    # Together these have the whole test's share of tokens saved, and its number of keys for each token.
    "mixed lengths": (["global_facts", "management", "security_studies"], 32),
    "short questions": (["world_religions"], 8),
}


# Every eighth subject: a tenth of the whole test's tokens, with nearly its share of tokens saved.
PEER_SAMPLE = [
    "astronomy",
    "college_physics",
    "high_school_biology",
    "high_school_microeconomics",
    "international_law",
    "moral_disputes",
    "professional_psychology",
]
# The models other than Llamas, and how many of their layers are run. The time is held against those layers' floor.
OTHER_KINDS = {"experts": ("Qwen3-30B-A3B", 24), "hybrid": ("Qwen3.5-9B", 8)}
TOY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_experts": 16,
    "num_attention_heads": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def model_of_kind(kind, tokenizer):
    """A description and a model with random weights."""
    if kind not in OTHER_KINDS:
        return f"Llama, {kind} shape", model_of(kind)
    name, layers = OTHER_KINDS[kind]
    case = next(case for case in CASES if case.model == name)
    sizes = case.sizes | {"num_hidden_layers": layers}
    if TINY:
        sizes = {key: TOY_SIZES.get(key, size) for key, size in sizes.items()}
        sizes |= {"num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.AutoConfig.for_model(case.model_type, **sizes)
        return f"{name}, {layers} layers", transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def record(benchmark, comparison):
    benchmark.extra_info.update(asdict(comparison), floor=comparison.floor, share_of_limit=comparison.share_of_limit)
    print(comparison)


@gpu_only
@pytest.mark.parametrize("kind", ["8b", "1b", *OTHER_KINDS])
def test_whole_test(once, save_figures, data, tokenizer, kind):
    """Ours alone, saved after each of two calls. The first also compiles the kernels, and makes the checks."""
    name, model = model_of_kind(kind, tokenizer)
    run = partial(measure, partial(evaluate, model, tokenizer, progress=False, **data), DEVICE)
    result, seconds, _ = once(run)
    save_figures(
        model=name,
        data=result.data.name,
        is_whole_test=result.data.is_whole_test,
        questions=len(result.questions),
        path=result.stats.path,
        path_reason=result.stats.path_reason,
        warnings=list(result.warnings),
        computed_tokens=result.stats.computed_tokens,
        first_call_seconds=seconds,
    )
    again, seconds, memory = run()
    save_figures(seconds=seconds, memory=memory, repeats_exactly=again.questions == result.questions)
    rate = matmul_limit(model.config.hidden_size, DEVICE, DTYPE)
    layer_operations, _ = operations(LanguageModel(model), tokenised_task(data, model, tokenizer)[2])
    save_figures(matmul_rate=rate, floor=layer_operations / rate)


@gpu_only
def test_peers_on_a_sample(benchmark, once, choose, tokenizer):
    """Few batch sizes, since each takes a peer many seconds. `mmlu-fast bench` tries more."""
    compare = partial(
        compare_speed,
        model_of("8b"),
        tokenizer,
        choose(PEER_SAMPLE),
        name="Llama, 8b shape",
        lm_eval_every=1 if TINY else 6,
        batch_sizes={"prefix cache by hand": [32], "lm-eval": [8, 16]},
    )
    record(benchmark, once(compare))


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
