"""What the host does before and beside the model, for the whole test."""

import numpy as np
import pytest

from bench.setting import DEVICE, DTYPE
from mmlu_fast.benchmark.shapes import random_model
from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.packs import Tree
from mmlu_fast.evaluation.task import Task, TaskOptions


@pytest.fixture(scope="module")
def new_task(data, tokenizer):
    options = TaskOptions.of(**data)
    questions, handle = options.load(), ModelHandle(random_model("tiny", DEVICE, DTYPE), tokenizer)
    return lambda: Task(options, questions, handle)


def test_reading_the_questions(benchmark, data):
    benchmark.group = "host: reading the questions"
    assert len(benchmark.pedantic(TaskOptions.of(**data).load, rounds=3).questions) == 14042


@pytest.mark.parametrize("way", ["ours", "whole prompts"])
def test_tokenising(benchmark, new_task, tokenizer, way):
    def whole_prompts():
        task = new_task()
        return tokenizer([task.prompter.text(question) for question in task.data.questions], verbose=False).input_ids

    benchmark.group = "host: tokenising"
    assert np.array_equal(new_task().whole().tokens, np.concatenate(whole_prompts()))
    benchmark.pedantic(whole_prompts if way != "ours" else lambda: new_task().whole(), rounds=3 if way == "ours" else 1)


def test_building_and_packing_the_tree(benchmark, new_task):
    requests = new_task().whole()
    benchmark.group = "host: building and packing the tree"
    packs = benchmark(lambda: list(Tree(requests, requests.sorted()[0]).packs(16384)))
    assert sum(len(pack.tokens) for pack in packs) == requests.tree_tokens()
