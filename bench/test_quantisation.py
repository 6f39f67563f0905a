"""The study in docs/quantisation.md: SmolLM2 in several formats, with each KL checked against plain PyTorch."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from bench.setting import TINY, cpu_only, model_of
from mmlu_fast import compare, evaluate
from mmlu_fast.analysis.report import save_plots
from mmlu_fast.benchmark.peers import tokenised_task
from tests.gguf_files import write_gguf

GGUF_TYPES = ["Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M"]
CHECKED = 16  # questions, spread over the run


def gguf_files(model, tokenizer, folder):
    """Quantised by llama.cpp itself."""
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize on the PATH")
    whole = write_gguf(model, tokenizer, folder / "F32.gguf", rule="smollm")
    for kind in GGUF_TYPES:
        subprocess.run(["llama-quantize", whole, path := folder / f"{kind}.gguf", kind], check=True)
        yield f"GGUF {kind}", path


def plain_model(source: Path, config, dtype):
    """Widened by transformers and bitsandbytes, with none of our readers."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if source.suffix == ".gguf":
        return load(source.parent, gguf_file=source.name, config=config, dtype=dtype)
    model = load(source, dtype=dtype)
    for parameter in model.parameters():
        if state := getattr(parameter, "quant_state", None):
            state.dtype = dtype  # or the widened weights would be rounded to bfloat16
    return model.dequantize(dtype).to(dtype) if getattr(model, "is_quantized", False) else model


@torch.no_grad()
def plain_logprobs(model, prompts):
    return torch.cat([model(prompt[None], logits_to_keep=1).logits[0].double().log_softmax(1) for prompt in prompts])


@cpu_only
def test_quantisation_study(benchmark, once, choose, tokenizer, tmp_path):
    """Its plot is left in pytest's temporary folder."""
    pytest.importorskip("bitsandbytes")
    model, data = model_of("SmolLM2"), choose(["management", "marketing", "world_religions"])
    model_of("SmolLM2", dtype=torch.bfloat16).save_pretrained(base := tmp_path / "base")  # as it is published
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    sources = {"float32": base, "bfloat16": base, "NF4": tmp_path / "nf4"} | dict(
        () if TINY else gguf_files(model, tokenizer, tmp_path)
    )
    dtypes = dict.fromkeys(sources, torch.float32) | {"bfloat16": torch.bfloat16}

    def run(name):
        reference = None if name == "float32" else base
        return evaluate(
            sources[name], tokenizer, reference=reference, name=name, dtype=dtypes[name], progress=False, **data
        )

    results = once(lambda: {name: run(name) for name in sources})
    queries = tokenised_task(data, model, tokenizer)[2].queries
    chosen = sorted(queries, key=lambda query: query.number)[:: max(1, len(queries) // CHECKED)][:CHECKED]
    prompts = [torch.tensor([*query.context, *query.continuations[0][:-1]]) for query in chosen]
    exact, errors = plain_logprobs(plain_model(base, model.config, torch.float32), prompts), {}
    for name in list(sources)[1:]:
        theirs = plain_logprobs(plain_model(sources[name], model.config, dtypes[name]), prompts)
        expected = (exact.exp() * (exact - theirs)).sum(1)
        found = torch.tensor([results[name].questions[query.number].kl for query in chosen])
        if name == "bfloat16":  # each way of running it rounds differently, so only the means can agree
            errors[name] = float(found.mean() / expected.mean() - 1)
        else:
            errors[name] = float((found / expected - 1).abs().max())
            assert errors[name] < 0.01
    table = compare(*results.values()).table()
    save_plots(results.values(), tmp_path / "plots")
    benchmark.extra_info.update(table=[table.header, *table.rows], errors=errors, questions=len(queries))
