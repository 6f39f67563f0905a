"""The peak memory of large models' first layers, at their real width and in their own formats, on the longest prompts.

The weights are random. On the simulated GPU this gives the peak as torch's allocator would reserve it, and no time.
"""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import save_file

from bench.setting import TINY, gpu_only
from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from tests.conftest import never_resident  # noqa: F401
from tests.published_shapes import SHAPES, config_of

TOY = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 2048, "pad_token_id": 0}
TOY |= dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "q_lora_rank"], 128)
TOY |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"], 16)


@cache
def pool(dtype, spread):
    values = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)) * spread
    return values.to(dtype) if dtype.is_floating_point else values.view(dtype)


def noise(shape, dtype, spread=1.0):
    """A pool of random values over and over, which is as quick as a copy."""
    made, values = torch.empty(shape, dtype=dtype), pool(dtype, spread)
    start = int(torch.randint(2**20, ()))
    for part in made.view(-1).split(len(values) - start):
        part.copy_(values[start : start + len(part)])
    return made


def stored(name, shape, config):
    """The tensors that a published checkpoint has for this parameter."""
    method, stem = getattr(config, "quantization_config", {}).get("quant_method"), name.removesuffix("weight")
    if len(shape) == 3 and "experts" in name and config.model_type in ("qwen3_moe", "deepseek_v3"):
        block, _, parts = name.removesuffix("_proj").rpartition(".")
        for expert in range(shape[0]):
            for part in parts.split("_"):
                own = (shape[1] // len(parts.split("_")), shape[2])
                yield from stored(f"{block}.{expert}.{part}_proj.weight", own, config)
    elif method == "mxfp4" and len(shape) == 3:
        groups = (shape[0], shape[2], shape[1] // 32)
        yield f"{name}_blocks", noise((*groups, 16), torch.uint8)
        yield f"{name}_scales", torch.full(groups, 119, dtype=torch.uint8)
    elif method == "fp8" and "_proj" in name:
        yield name, noise(shape, torch.float8_e4m3fn)
        yield f"{name}_scale_inv", torch.full([-(-size // 128) for size in shape], shape[1] ** -0.5)
    elif method == "awq" and "_proj" in name:
        yield f"{stem}qweight", noise((shape[1], shape[0] // 8), torch.int32)
        yield f"{stem}qzeros", torch.full((shape[1] // 128, shape[0] // 8), 0x77777777, dtype=torch.int32)
        yield f"{stem}scales", torch.full((shape[1] // 128, shape[0]), shape[1] ** -0.5 / 8, dtype=torch.float16)
    else:
        yield (
            name,
            noise(shape, torch.bfloat16, 0.01) + ("norm" in name)
            if len(shape) == 1
            else noise(shape, torch.bfloat16, 0.01),
        )


def write(config, folder):
    with torch.device("meta"):
        shapes = {
            name: tuple(x.shape)
            for name, x in transformers.AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    config.save_pretrained(folder)
    places = {}
    for number, (name, shape) in enumerate(shapes.items()):
        tensors = dict(stored(name, shape, config))
        save_file(tensors, folder / f"model-{number}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@gpu_only
@pytest.mark.filterwarnings("error:self-check", "error:.*(please report|ran out of memory)")
@pytest.mark.parametrize("name", SHAPES)
def test_published_shape(benchmark, once, choose, tokenizer, tmp_path, request, name):
    """A hybrid has four layers, so that one has attention. DeepSeek-V3 has a dense one and one with experts."""
    budget, layers = SHAPES[name][0] * 2**30, 4 if "3.5" in name else 2
    changes = {"num_hidden_layers": layers} | ({"first_k_dense_replace": 1} if "DeepSeek" in name else {})
    if TINY:
        changes |= {key: value for key, value in TOY.items() if hasattr(config_of(name), key)}
        request.getfixturevalue("never_resident")
    source = {key: value for key, value in choose(["high_school_european_history"]).items() if key != "shots"}
    loaded = load_questions(**source)

    def rows(questions):
        return [
            {"subject": q.subject, "question": q.text, "choices": q.choices, "answer": "ABCD"[q.answer]}
            for q in questions
        ]

    longest = sorted(loaded.questions, key=lambda q: -len(q.text + "".join(q.choices)))[: 2 if "405B" in name else 8]
    data = {"data": rows(longest), "shots_data": rows(loaded.examples[longest[0].subject]), "shots": 1 if TINY else 5}
    try:
        size = write(config_of(name, **changes), tmp_path / "model")
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        stats = once(lambda: evaluate(tmp_path / "model", tokenizer, max_memory=budget, progress=False, **data)).stats
    finally:
        shutil.rmtree(tmp_path / "model")
    peak = torch.cuda.max_memory_reserved() - before
    assert stats.streamed and peak <= budget
    benchmark.extra_info.update(
        layers=layers, checkpoint=size, budget=budget, peak=peak, allocated=stats.peak_memory, path=stats.path,
        tokens=stats.computed_tokens,
    )  # fmt: skip
