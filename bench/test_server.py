"""A run on llama.cpp's server, beside lm-eval's fastest way of getting the same answers from it."""

import time
from functools import partial

import pytest

from bench.setting import TINY, cpu_only, model_of
from mmlu_fast import Server, evaluate
from mmlu_fast.benchmark.peers import tokenised_task
from tests.server.llama_server import served

pytest.importorskip("lm_eval")
pytest.importorskip("tenacity")

from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

SUBJECTS = ["management", "miscellaneous", "world_religions"]


@cpu_only
def test_server(benchmark, once, choose, tokenizer, tmp_path):
    """lm-eval's `mmlu` task needs echoed log-probabilities, which this server lacks, so it generates one token."""
    if TINY:
        pytest.skip("tests/server runs it at a toy size")
    model, data = model_of("SmolLM2"), choose(SUBJECTS) | {"limit": 20}
    prompts = tokenised_task(data, model, tokenizer)[1]
    requests = [Instance("generate_until", {}, (p.text, {"max_gen_toks": 1, "until": []}), 0) for p in prompts]

    def ours(url, concurrency):
        result = evaluate(Server(url, concurrency=concurrency), progress=False, **data)
        return [" " + "ABCD"[question.prediction] for question in result.questions]

    def theirs(url, concurrency):
        how = {"tokenizer_backend": None, "tokenized_requests": False, "num_concurrent": concurrency}
        return LocalCompletionsAPI(base_url=f"{url}/completions", model="model.gguf", **how).generate_until(requests)

    def timed(ask):
        with served(model, tokenizer, tmp_path) as url:  # each way has a new server, with an empty cache
            start = time.perf_counter()
            return ask(url), time.perf_counter() - start

    ways = {
        f"{name}, {n} at once": partial(ask, concurrency=n)
        for n in (8, 1)
        for name, ask in [("mmlu_fast", ours), ("lm-eval", theirs)]
    }
    found = once(lambda: {name: timed(ask) for name, ask in ways.items()})
    expected = found["mmlu_fast, 8 at once"][0]
    for letters, _ in found.values():  # near ties may turn with the server's batches
        assert sum(a == b for a, b in zip(letters, expected, strict=True)) >= 0.97 * len(expected)
    benchmark.extra_info.update(questions=len(prompts), seconds={name: own[1] for name, own in found.items()})
