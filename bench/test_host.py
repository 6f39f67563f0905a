"""What the host does before and beside the model, for the whole test. The model is tiny, so that all of it shows."""

import time
from collections import deque
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench.setting import TINY, model_of
from mmlu_fast import evaluate, score
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine import Engine, ModelHandle
from mmlu_fast.engine.packing.packs import Tree
from mmlu_fast.engine.paths.tree import PackState
from mmlu_fast.evaluation.task import TaskOptions
from mmlu_fast.scorers.local import LocalScorer


@pytest.fixture(scope="module")
def model():
    return model_of("tiny")


@pytest.fixture(scope="module")
def tokenised(data, model, tokenizer):
    return tokenised_task(data, model, tokenizer)


def test_reading_the_questions(benchmark, data):
    benchmark.group = "host: reading the questions"
    assert len(benchmark.pedantic(TaskOptions.of(**data).load, rounds=3).questions) == (24 if TINY else 14042)


@pytest.mark.parametrize("way", ["ours", "whole prompts"])
def test_tokenising(benchmark, tokenised, model, tokenizer, way):
    task, prompts, requests = tokenised

    def ours():
        deque(LocalScorer(Engine(ModelHandle(model, tokenizer))).submit(task.prompts).queries, maxlen=0)

    def whole_prompts():
        return tokenizer([prompt.text for prompt in prompts], verbose=False).input_ids

    benchmark.group = "host: tokenising"
    if way == "ours":
        benchmark.pedantic(ours, rounds=3)
    else:
        found = benchmark.pedantic(whole_prompts, rounds=1)
        assert all(np.array_equal(query.context, ids) for query, ids in zip(requests.queries, found, strict=True))


def test_building_and_packing_the_tree(benchmark, tokenised):
    requests = tokenised[2]
    benchmark.group = "host: building and packing the tree"
    packs = benchmark.pedantic(lambda: list(Tree(requests, requests.sorted()[0]).packs(16384)), rounds=5)
    assert sum(len(pack.tokens) for pack in packs) == requests.tree_tokens()


@pytest.mark.parametrize("run", ["loaded", "with output", "capped"])
def test_the_first_pack(benchmark, once, data, model, tokenizer, tmp_path, run):
    """From the call until the first pack starts, with the self-check; the median of five."""
    settings = {"loaded": {}, "with output": {"output": tmp_path}, "capped": {"max_memory": "1GiB"}}[run]

    def stop(_):
        raise KeyboardInterrupt(time.perf_counter())

    def seconds():
        start = time.perf_counter()
        with patch.object(PackState, "begin", stop), pytest.raises(KeyboardInterrupt) as stopped:
            evaluate(model, tokenizer, progress=False, **data, **settings)
        return stopped.value.args[0] - start

    benchmark.extra_info["seconds"] = once(lambda: float(np.median([seconds() for _ in range(5)])))


def test_many_continuations_of_one_context(benchmark, once, tokenised, model, tokenizer):
    length, count = (60, 30) if TINY else (4000, 20_000)
    context = tokenizer.decode(tokenizer.encode(" ".join(q.text for q in tokenised[0].data.questions[:500]))[:length])
    pairs = [(context, f" {number}") for number in range(count)]
    score(model, tokenizer, pairs[:2])
    found, seconds, memory = once(lambda: measure(lambda: score(model, tokenizer, pairs), torch.device("cpu")))
    assert len(found) == count
    benchmark.extra_info.update(seconds=seconds, memory=memory, tokens=length, continuations=count)
