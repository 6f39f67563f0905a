"""FastLM beside lm-eval's own back end, on its MMLU task with whole-text choices, which is shaped like ARC."""

import pytest
import torch

from bench.setting import DEVICE, DTYPE, ON_GPU, TINY, model_of
from mmlu_fast.benchmark.comparison import require_agreement
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.data import load_questions
from mmlu_fast.engine.runtime.devices import without_cudnn_attention
from mmlu_fast.prompts.protocols import PROTOCOLS

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from mmlu_fast.integrations.lm_eval import FastLM


@pytest.mark.parametrize("work", ["0-shot choices", "5-shot choices", "perplexity"])
def test_fastlm(benchmark, once, data, tokenizer, work):
    model, subject = model_of("1b" if ON_GPU else "SmolLM2"), "anatomy" if TINY else "miscellaneous"
    source = {name: data[name] for name in ("data", "shots_data") if name in data}
    loaded = load_questions(**source, subjects=[subject], limit=3 if TINY else None if ON_GPU else 24)
    protocol, kind = PROTOCOLS["continuation"], "loglikelihood"
    turns = [protocol.turn(shot) for shot in loaded.examples[subject]] if work.startswith("5") else []
    arguments = [(protocol.prompt(q, turns), f" {choice}") for q in loaded.questions for choice in q.choices]
    if work == "perplexity":
        kind, arguments = "loglikelihood_rolling", [(q.text * 4,) for q in loaded.questions]
    requests = [Instance(kind, {}, own, 0) for own in arguments]

    @without_cudnn_attention()
    def timed(backend):
        run = getattr(backend, kind)
        run(requests if isinstance(backend, FastLM) else requests[:2], disable_tqdm=True)  # ours makes its checks once
        return measure(lambda: torch.tensor(run(requests, disable_tqdm=True)).view(len(requests), -1)[:, 0], DEVICE)

    sizes = (16, 64) if ON_GPU else (1, 8)
    ours, *theirs = once(
        lambda: [
            timed(FastLM(model, tokenizer)),
            *(timed(HFLM(model, tokenizer=tokenizer, batch_size=n)) for n in sizes),
        ]
    )
    best = min(theirs, key=lambda run: run.seconds)
    expected = best.value
    if work == "perplexity":  # over hundreds of tokens, the rounding in hf's float32 softmax alone passes 1e-3
        expected = timed(HFLM(model, tokenizer=tokenizer, softmax_dtype=torch.float64)).value
    difference = require_agreement("hf", ours.value, expected, DTYPE)
    benchmark.extra_info.update(ours=ours.seconds, hf=best.seconds, requests=len(requests), difference=difference)


def test_fastlm_generating(benchmark, once, choose, tokenizer):
    """The prompts and stops of `mmlu_generative`. A random model never writes a stop, so it has a low limit."""
    model, data = model_of("1b" if ON_GPU else "SmolLM2"), choose(["management", "security_studies", "global_facts"])
    prompts = tokenised_task(data | ({} if ON_GPU or TINY else {"limit": 15}), model, tokenizer)[1]
    settings = {"until": ["</s>", "\n"], "max_gen_toks": 3 if ON_GPU or TINY else 256}
    requests = [Instance("generate_until", {}, (prompt.text, settings), 0) for prompt in prompts]

    @without_cudnn_attention()
    def timed(backend):
        backend.generate_until(requests[:2], disable_tqdm=True)
        return measure(lambda: backend.generate_until(requests, disable_tqdm=True), DEVICE)

    sizes = (16, 64) if ON_GPU else (1,)  # on a CPU a batch of 8 takes twice as long
    backends = [FastLM(model, tokenizer), *(HFLM(model, tokenizer=tokenizer, batch_size=n) for n in sizes)]
    ours, *theirs = once(lambda: list(map(timed, backends)))
    same = sum(a == b for a, b in zip(ours.value, theirs[0].value, strict=True)) / len(requests)
    assert same == 1 or torch.float32 != DTYPE  # a random model's top two tokens often tie in half precision
    best = min(run.seconds for run in theirs)
    benchmark.extra_info.update(ours=ours.seconds, hf=best, requests=len(requests), same_text=same)
