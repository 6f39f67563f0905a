"""A warm `evaluate` on a CPU, in turns with llama.cpp and with the libraries' matmul rates. The best of two."""

from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import transformers

from bench.setting import CPU_DTYPES, DEVICE, TINY, cpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import require_agreement
from mmlu_fast.benchmark.limits import matmul_rates
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.operations import operations
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine.model.language_model import LanguageModel

pytestmark = cpu_only
DTYPES = {name: getattr(torch, name) for name in CPU_DTYPES}
ROUNDS = 1 if TINY else 2


def logprobs(model, tokenizer, data):
    return torch.tensor([q.logprobs for q in evaluate(model, tokenizer, progress=False, **data).questions])


def llama_cpp_ways(stack, model, requests, folder):
    from bench.llama_cpp_peer import FORMATS, loaded, write_gguf

    prompts, letters = [query.context.tolist() for query in requests.queries], requests.targets[0].tolist()
    for kind in FORMATS:
        peer = stack.enter_context(loaded(write_gguf(model, folder / f"{kind}.gguf", kind), requests.longest))
        peer.logprobs(prompts[:2], letters)
        yield f"llama.cpp, {kind}", partial(peer.logprobs, prompts, letters)


@pytest.mark.parametrize("subject", ["high_school_computer_science"])
def test_beside_llama_cpp(benchmark, once, choose, tokenizer, tmp_path, subject):
    """Without llama-cpp-python and gguf, only our own rows are measured."""
    data, models = choose([subject]), {name: model_of("SmolLM2", dtype=dtype) for name, dtype in DTYPES.items()}
    requests = tokenised_task(data, models["float32"], tokenizer)[2]
    ways = {name: partial(logprobs, model, tokenizer, data) for name, model in models.items()}
    exact, *_ = (way() for way in ways.values())
    runs, rates = {}, {name: {} for name in DTYPES}

    def turns():
        for name, way in [*ways.items()] * ROUNDS:
            runs.setdefault(name, []).append(measure(way, DEVICE))
            if name in DTYPES:
                found = matmul_rates(models[name].config.hidden_size, DEVICE, DTYPES[name])
                rates[name] = {library: max(rate, rates[name].get(library, 0)) for library, rate in found.items()}

    with ExitStack() as stack:
        if find_spec("llama_cpp") and find_spec("gguf"):
            ways |= llama_cpp_ways(stack, models["float32"], requests, tmp_path)
        once(turns)

    facts = {}
    for name, rounds in runs.items():
        found = rounds[0].value
        if "Q" not in name:  # its keys and values are in float16 whatever the format, and quantising moves more
            require_agreement(name, exact, found, torch.bfloat16)
        facts[name] = {
            "seconds": min(run.seconds for run in rounds),
            "mean_difference": float((found - exact).abs().mean()),
            "changed_answers": int((found.argmax(1) != exact.argmax(1)).sum()),
        }
    work = sum(operations(LanguageModel(models["float32"]), requests))
    benchmark.extra_info.update(ways=facts, rates=rates, operations=work, questions=len(exact))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hybrid_beside_a_dense_model(benchmark, once, choose, tokenizer, dtype):
    """Four layers each of Qwen3-0.6B and Qwen3.5-0.8B, whose every fourth has attention."""
    width, vocabulary = 64 if TINY else 1024, max(len(tokenizer), 2048)
    common = {"hidden_size": width, "num_hidden_layers": 4, "vocab_size": vocabulary, "tie_word_embeddings": True}
    shapes = {
        "qwen3": {"intermediate_size": 3 * width, "num_attention_heads": 16, "num_key_value_heads": 8},
        "qwen3_5_text": {"intermediate_size": 7 * width // 2, "num_attention_heads": 8, "num_key_value_heads": 2},
    }
    shapes["qwen3"] |= {"head_dim": width // 8}
    shapes["qwen3_5_text"] |= {"head_dim": width // 4, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    shapes["qwen3_5_text"] |= {"linear_key_head_dim": width // 8, "linear_value_head_dim": width // 8}
    ways, weights = {}, {}
    for name, sizes in shapes.items():
        config = transformers.AutoConfig.for_model(name, **common, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).eval()
        ways[name] = partial(evaluate, model, tokenizer, progress=False, **choose(["world_religions"]))
        weights[name] = sum(p.numel() for p in model.model.layers.parameters())
        assert ways[name]().stats.path == "fused"
    rounds = once(lambda: [{name: way().stats.seconds for name, way in ways.items()} for _ in range(ROUNDS)])
    benchmark.extra_info.update(weights=weights, seconds={name: min(times[name] for times in rounds) for name in ways})
