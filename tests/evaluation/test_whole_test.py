"""All 14,042 real questions, through SmolLM2's tokenizer and a tiny model."""

import pytest
import transformers

from mmlu_fast import evaluate
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine import ModelHandle
from tests.tiny import make_model

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"vocab_size": 49152, "max_position_embeddings": 8192, "num_hidden_layers": 1, "hidden_size": 8}
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 8}


@pytest.mark.parametrize(
    ("name", "every"),
    [(SMOLLM2, 1), ("openai-community/gpt2", 10), ("google/flan-t5-small", 10)],
)
def test_tokens_are_those_of_whole_prompts(shared, pretrained, name, every):
    _, asked, requests = tokenised_task({"data": shared / "mmlu"}, pretrained(name))
    tokenizer, queries = ModelHandle(name).tokenizer, requests.queries[::every]
    cut = sum(tokenizer.model_max_length for q in requests.queries if len(q.context) > tokenizer.model_max_length)
    # A beginning is held once, but a prompt that has lost its first tokens shares none.
    assert len(requests.tokens) - cut < (requests.input_lengths.sum() - cut) / 5 or requests.encoder_decoder
    for start in range(0, len(queries), 500):
        prompts = [prompt.text for prompt in asked[::every][start : start + 500]]
        letters = [f" {'ABCD'[i % 4]}" for i in range(len(prompts))]
        contexts = tokenizer(prompts, verbose=False).input_ids
        assert [query.context.tolist() for query in queries[start : start + 500]] == contexts
        if not requests.encoder_decoder:
            wholes = tokenizer([a + b for a, b in zip(prompts, letters, strict=True)], verbose=False).input_ids
            found = [list(query.continuations[i % 4]) for i, query in enumerate(queries[start : start + 500])]
            assert found == [whole[len(context) :] for whole, context in zip(wholes, contexts, strict=True)]


@pytest.mark.parametrize(("path", "most"), [("fused", 1.01 * 1_376_284), ("cached", 10_146_758 / 5)])
def test_computed_tokens(shared, pretrained, path, most):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained(SMOLLM2))
    model = make_model("llama", **TINY, **ONE_HEAD)
    result = evaluate(model, tokenizer, data=shared / "mmlu", path=path, logprobs=False, progress=False)
    assert (len(result.questions), result.stats.prompt_tokens, result.stats.path) == (
        14_042,
        10_146_758,
        path,
    )
    assert 0.99 * 1_376_284 <= result.stats.computed_tokens <= most
    assert result.data.is_whole_test and result.stats.shortened_prompts == 0
