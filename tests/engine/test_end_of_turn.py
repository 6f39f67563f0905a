"""Generation stops at a checkpoint's end-of-turn tokens, however its weights are loaded."""

import pytest
import torch
import transformers

from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.engine.test_checkpoints import edit_json, in_fp8, lora_on
from tests.engine.test_hub_ranges import NAME, allowed_addresses, hub, publish  # noqa: F401
from tests.tiny import edit_config, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*count as wrong", "ignore:these weights are")

COT = {"data": "sample", "subjects": ["anatomy"], "limit": 1, "shots": 0, "protocol": "cot", "max_new_tokens": 6}


@torch.no_grad()
def third_token(model, tokenizer):
    """The third token of the model's greedy answer, and the text before it."""
    (question,) = load_questions("sample", subjects=["anatomy"], limit=1).questions
    ids = tokenizer.encode(PROTOCOLS["cot"].prompt(question, []))
    for _ in range(3):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    assert not {ids[-1], tokenizer.eos_token_id} & set(ids[-3:-1])
    return ids[-1], tokenizer.decode(ids[-3:-1])


def written(model, **options):
    return evaluate(model, device="cpu", progress=False, **COT, **options).questions[0].generation


@pytest.mark.parametrize("stated_in", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("quantised", [False, True])
def test_in_a_folder(llama, tokenizer, tmp_path, quantised, stated_in):
    in_fp8(llama, tokenizer, tmp_path, "blocks") if quantised else saved(llama, tokenizer, tmp_path)
    end, text = third_token(llama, tokenizer)
    if stated_in == "config.json":
        edit_json(tmp_path / "generation_config.json", eos_token_id=None)
        edit_config(tmp_path, eos_token_id=[2, end])
    else:
        edit_json(tmp_path / stated_in, eos_token_id=[2, end])
    assert written(tmp_path) == text


def test_on_the_hub_with_no_download(llama, tokenizer, publish):  # noqa: F811
    llama.generation_config.eos_token_id, text = third_token(llama, tokenizer)
    publish(llama)
    assert written(NAME, download=False) == text


def test_beside_an_adapter(llama_folder, tokenizer, tmp_path):
    model = lora_on(transformers.AutoModelForCausalLM.from_pretrained(llama_folder))
    end, text = third_token(model, tokenizer)
    transformers.GenerationConfig(eos_token_id=end).save_pretrained(saved(model, tokenizer, tmp_path))
    assert written(tmp_path) == text


def test_in_a_gguf_file(llama, tokenizer, tmp_path):
    pytest.importorskip("gguf")
    from tests.gguf_files import write_gguf

    end, text = third_token(llama, tokenizer)
    assert (
        written(write_gguf(llama, tokenizer, tmp_path / "model.gguf", **{"tokenizer.ggml.eot_token_id": end})) == text
    )
