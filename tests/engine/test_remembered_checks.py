"""A model's checks are made once, and again whenever more than its weights' values has changed."""

import warnings

import pytest
import torch
from transformers.models.llama import modeling_llama as llama_code

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.engine.paths.audit import Audit
from tests.engine.test_streaming import BY_NAME
from tests.engine.test_wrapped_models import lora
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved


@pytest.fixture
def audits(monkeypatch):
    """One for each run that made its checks."""
    made, own = set(), Audit.passes
    monkeypatch.setattr(Audit, "passes", lambda self, *args: made.add(self) or own(self, *args))
    return made


@pytest.mark.parametrize("name", ["Llama, SmolLM2", "Gemma 2", "Mixtral", "Qwen3.5", "GPT-2", "BLOOM", "Flan-T5"])
def test_training_does_not_bring_them_back(name, tokenizer, audits):
    model, settings = BY_NAME[name].model(), QUICK | {"max_length": 2048}
    first = evaluate(model, tokenizer, **settings)
    assert evaluate(model, tokenizer, **settings).questions == first.questions
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.9)
    second = evaluate(model, tokenizer, **settings)
    assert len(audits) == 1 and second.stats.path == first.stats.path
    assert_scores(second, own_logprobs(model, tokenizer))


CHANGES = {
    "an attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.1),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "the config": lambda model: setattr(model.config, "sliding_window", 20),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_does(change, tokenizer, audits):
    model = make_model("mistral")
    before = evaluate(model, tokenizer, trust_hooks=True, **QUICK)
    CHANGES[change](model)
    after = evaluate(model, tokenizer, trust_hooks=True, **QUICK)
    assert len(audits) == 2 and after.questions != before.questions
    assert_scores(after, own_logprobs(model, tokenizer))


@pytest.mark.parametrize(
    ("owner", "name", "patched"),
    [
        (llama_code, "rotate_half", lambda original: lambda x: -original(x)),
        (llama_code, "apply_rotary_pos_emb", lambda _: lambda query, key, *_, **__: (query, key)),
        (torch, "rsqrt", lambda original: lambda x: original(x + 1)),
    ],
)
def test_so_does_a_patch_between_two_calls(llama, tokenizer, monkeypatch, owner, name, patched):
    before = evaluate(llama, tokenizer, **QUICK)
    monkeypatch.setattr(owner, name, patched(getattr(owner, name)))
    with warnings.catch_warnings(action="ignore"):
        after = evaluate(llama, tokenizer, **QUICK)
    assert after.questions != before.questions
    assert_scores(after, own_logprobs(llama, tokenizer))


def test_so_does_a_longer_prompt(llama, tokenizer, audits):
    for shots, expected in [(1, 1), (0, 1), (5, 2), (2, 2)]:
        evaluate(llama, tokenizer, **QUICK | {"shots": shots})
        assert len(audits) == expected


def test_an_adapter_that_is_still_zero_is_not_vouched_for(llama, tokenizer, audits):
    model = lora(llama, "v_proj")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    for _ in range(2):
        evaluate(model, tokenizer, **QUICK)
    assert len(audits) == 2


def test_a_sweep_checks_each_structure_once(tokenizer, tmp_path, audits):
    models = [make_model("llama"), make_model("llama", seed=1), make_model("llama", num_hidden_layers=3)]
    folders = [str(saved(model, tokenizer, tmp_path / str(i))) for i, model in enumerate(models)]
    assert main(["sweep", *folders, "--data", "sample", "--limit", "1", "--shots", "1", "--device", "cpu"]) == 0
    assert len(audits) == 2
