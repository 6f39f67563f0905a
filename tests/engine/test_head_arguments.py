"""With `head_arguments`, a head kernel gives the model's own log-probabilities and gradients."""

import pytest
import torch
from torch import nn

from mmlu_fast import head_arguments, label_logprobs
from mmlu_fast.errors import ModelError
from tests.engine.families import FAMILIES

TOKENS = torch.arange(20, 27)[None]


def family_model(name):
    return next(family for family in FAMILIES if family.name == name).model()


@pytest.mark.parametrize("name", ["Llama, SmolLM2", "Gemma 2", "Gemma 3n", "Cohere", "Granite", "T5, UnifiedQA"])
def test_the_models_own_loss_and_gradient(name):
    model = family_model(name)
    inputs, last = {"input_ids": TOKENS}, []
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    head = head_arguments(model)
    with model.get_decoder().register_forward_hook(lambda module, args, output: last.append(output.last_hidden_state)):
        expected = model(**inputs).logits.log_softmax(-1).gather(2, TOKENS[..., None] + 1)[..., 0]
    found = label_logprobs(last[0], labels=TOKENS + 1, **head)
    torch.testing.assert_close(found, expected)
    weight = model.get_output_embeddings().weight
    grads = [torch.autograd.grad(terms.mean(), weight, retain_graph=True) for terms in (found, expected)]
    torch.testing.assert_close(*grads)


def test_a_model_in_training_is_left_as_it_was(llama):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama.bfloat16(), peft.LoraConfig(lora_dropout=0.5)).train()
    random_state = torch.get_rng_state()
    head = head_arguments(model)
    assert head.pop("weight") is llama.lm_head.weight and head == {"bias": None, "scale": 1.0, "softcap": None}
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda head: head.register_forward_pre_hook(lambda _, args: args[0].tanh()), "changes its last hidden states"),
        (lambda head: head.register_forward_hook(lambda _, args, logits: logits.relu()), "more to its logits"),
        (lambda head: nn.utils.parametrize.register_parametrization(head, "weight", nn.Tanh()), "ParametrizedLinear"),
    ],
)
def test_a_head_that_does_more_is_refused(llama, spoil, message):
    spoil(llama.lm_head)
    with pytest.raises(ModelError, match=message):
        head_arguments(llama)
