"""Batches that go on from a shared prefix write what each prompt does by itself."""

import copy

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from mmlu_fast.engine.paths.generation import Generator
from mmlu_fast.errors import ModelError, UsageError
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.engine.families import FAMILIES
from tests.tiny import QUICK

pytestmark = pytest.mark.filterwarnings("ignore:.*count as wrong", "error:self-check", "error:.*please report")

COT = QUICK | {"protocol": "cot", "subjects": ["anatomy"], "max_new_tokens": 5, "max_length": 2048}
QUICKLY = ("Llama, SmolLM2", "GPT-2", "Gemma 3", "Qwen3.5", "Mamba", "GPT-Neo")


@torch.no_grad()
def own_texts(model, tokenizer, new=5, cached=False):
    """Greedy decoding written out. Under dynamic RoPE, `cached` keys are not those of a whole text."""
    data, protocol, texts = load_questions("sample", subjects=["anatomy"], limit=4), PROTOCOLS["cot"], []
    for question in data.questions:
        ids = tokenizer.encode(protocol.prompt(question, list(map(protocol.turn, data.examples["anatomy"][:2]))))
        written = []
        if cached:
            written = copy.deepcopy(model).generate(torch.tensor([ids]), max_new_tokens=new)[0, len(ids) :].tolist()
        while len(written) < new and tokenizer.eos_token_id not in written:
            tokens = torch.tensor([ids + written], device=model.device)
            written.append(int(model(input_ids=tokens, use_cache=False).logits[0, -1].argmax()))
        texts.append(tokenizer.decode([token for token in written if token != tokenizer.eos_token_id]))
    return texts


def texts_of(result):
    return [question.generation for question in result.questions]


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, id=f.name, marks=[pytest.mark.slow] * (f.name not in QUICKLY)) for f in FAMILIES],
)
def test_every_decoder_writes_its_own_text(family, tokenizer):
    if (model := family.model()).config.is_encoder_decoder:
        pytest.skip("unifiedqa's test covers encoder-decoders")
    found = texts_of(evaluate(model, tokenizer, **COT))
    assert found == own_texts(model, tokenizer, cached="dynamic RoPE" in family.name)


def test_the_prefix_is_computed_once_and_the_rest_in_batches(llama, tokenizer, monkeypatch):
    rows, own = [], llama.generate
    monkeypatch.setattr(type(llama), "generate", lambda _, **how: rows.append(len(how["input_ids"])) or own(**how))
    llama.generation_config.update(repetition_penalty=5.0, do_sample=True, max_new_tokens=9)
    result = evaluate(llama, tokenizer, **COT)
    assert texts_of(result) == own_texts(llama, tokenizer) and max(rows) > 1
    assert result.stats.computed_tokens < 0.55 * result.stats.prompt_tokens
    assert (result.cut_off, result.stats.generated_tokens, result.accuracy) == (4, 20, 0)


def test_a_row_that_ends_is_not_cut_off(llama, tokenizer):
    first = texts_of(evaluate(llama, tokenizer, **COT | {"max_new_tokens": 2}))[0]
    stop = PROTOCOLS["cot"].definition.__dict__ | {"stop": [first[-1]]}
    question = evaluate(llama, tokenizer, **COT | {"protocol": stop}).questions[0]
    assert (question.generation, question.cut_off) == (first.partition(first[-1])[0], False)


def test_a_window_that_the_cache_does_not_show_is_noticed(tokenizer, monkeypatch):
    tried, own = {}, Generator._tried
    monkeypatch.setattr(
        Generator, "_tried", lambda self, **how: tried.setdefault(tuple(how.values()), own(self, **how))
    )
    evaluate(next(family for family in FAMILIES if family.name == "GPT-Neo").model(), tokenizer, **COT)
    assert tried[True, True] is False and tried[True, False]


def test_on_a_gpu(llama, tokenizer, gpu):
    expected = own_texts(llama, tokenizer)
    assert texts_of(evaluate(llama.to(gpu), tokenizer, **COT)) == expected


def test_a_hooked_model_writes_a_prompt_at_a_time(llama, tokenizer):
    shapes = set()
    llama.model.norm.register_forward_hook(lambda _, __, output: shapes.add(len(output)))
    with pytest.warns(UserWarning, match="trust_hooks"):
        assert texts_of(evaluate(llama, tokenizer, **COT)) == own_texts(llama, tokenizer)
    assert shapes == {1}


def test_what_cannot_work_is_refused(llama, llama_folder, tokenizer, never_resident):
    with pytest.raises(UsageError, match="no room for a prompt in 2,048"):
        evaluate(llama, tokenizer, **COT | {"max_new_tokens": 2048})
    with pytest.raises(UsageError, match="for a protocol that generates"):
        evaluate(llama, tokenizer, max_new_tokens=5, **QUICK)
    with pytest.raises((ModelError, ValueError), match="would read every weight for each token"):
        evaluate(llama_folder, max_memory="1GiB", **COT)
