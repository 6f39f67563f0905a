import pytest

from mmlu_fast import evaluate
from mmlu_fast.benchmark.operations import operations
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine.layers import linear
from mmlu_fast.engine.loop import run_job
from mmlu_fast.engine.model.language_model import LanguageModel
from tests.tiny import make_model

DATA = {"data": "sample", "subjects": ["anatomy"], "shots": 2}


@pytest.mark.parametrize("layers", [1, 3])
def test_the_floor_counts_what_a_run_computes(tokenizer, monkeypatch, layers):
    model, done, own = make_model("llama", num_hidden_layers=layers), [], linear.linear

    def counted(states, weight, *rest, gate=None, **how):
        done.append(2 * len(states) * weight.numel() * (2 if gate else 1))
        return own(states, weight, *rest, gate=gate, **how)

    def after_the_checks(*args):
        monkeypatch.setattr(linear, "linear", counted)
        return run_job(*args)

    monkeypatch.setattr("mmlu_fast.engine.run.run_job", after_the_checks)
    evaluate(model, tokenizer, progress=False, **DATA)
    requests = tokenised_task(DATA, model, tokenizer)[2]
    matmuls, attention = operations(LanguageModel(model), requests)
    assert matmuls == sum(done)

    prompts = {tuple(query.context) for query in requests.queries}
    tree = {prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)}
    pairs = (layers - 1) * sum(map(len, tree)) + sum(map(len, prompts))
    assert attention == 4 * model.config.hidden_size * pairs
