"""A checkpoint on disk under a memory cap, beside the resident run, accelerate's offloading and AirLLM."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
import torch
import transformers

from bench.setting import DEVICE, DTYPE, ON_GPU, RUN_MODULE, TINY, cpu_only, gpu_only, model_of
from bench.turns import in_turns
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import require_agreement
from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.errors import BudgetError

HEADS = {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192}
# Qwen3.5's layers at the dense model's width, and the sizes of Granite 3.0 1B-A400M.
OTHER_KINDS = {
    "hybrid": ("qwen3_5_text", HEADS | {
        "hidden_size": 1536, "intermediate_size": 5376, "num_hidden_layers": 36, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}),
    "experts": ("qwen3_moe", HEADS | {
        "hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 16,
        "num_key_value_heads": 8, "head_dim": 64, "num_experts": 32, "num_experts_per_tok": 8}),
}  # fmt: skip


def write(shape, layers, tokenizer, folder):
    if shape in OTHER_KINDS:
        config = transformers.AutoConfig.for_model(OTHER_KINDS[shape][0], **OTHER_KINDS[shape][1])
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = model_of(shape, layers, torch.bfloat16, streamed=shape != "tiny")
    model.save_pretrained(folder, max_shard_size="2GB")
    tokenizer.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


def drop_from_file_cache(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def command(way, folder, cap):
    return [*RUN_MODULE, "bench.one_run", way, folder, cap]


def run(way, folder, cap, data):
    output = subprocess.check_output(command(way, folder, cap), input=json.dumps(data).encode())
    return json.loads(output.splitlines()[-1])


def resident_and_streamed(folder, cap, data):
    """A GPU goes on working for a stopped process, so there they cannot take turns."""
    if not ON_GPU:
        commands = {way: command(way, folder, cap) for way in ("resident", "streamed")}
        return in_turns(commands, data, lambda: drop_from_file_cache(folder))
    resident = run("resident", folder, cap, data)
    drop_from_file_cache(folder)
    return {"resident": resident, "streamed": run("streamed", folder, cap, data)}


@pytest.mark.parametrize(
    ("shape", "layers", "cap", "subjects"),
    [
        pytest.param("1.5b", None, "400MiB", ["world_religions"], marks=cpu_only),
        pytest.param("hybrid", None, "400MiB", ["world_religions"], marks=cpu_only),
        pytest.param("experts", None, "400MiB", ["management", "marketing", "world_religions"], marks=cpu_only),
        pytest.param("8b", None, "2GiB", None, marks=gpu_only),
        pytest.param("70b", 8, "8GiB", None, marks=gpu_only),
        pytest.param("405b", 3, "16GiB", None, marks=gpu_only),
    ],
)
def test_streaming(benchmark, once, choose, tokenizer, tmp_path, shape, layers, cap, subjects):
    """The file cache is emptied before the streamed run; later waves may find it warm."""
    if TINY and shape in OTHER_KINDS:
        pytest.skip("at a toy size it is the dense case")
    data, folder = choose(subjects), write(shape, layers, tokenizer, tmp_path / "model")
    if TINY:
        with pytest.raises(BudgetError) as refusal:
            evaluate(folder, device=DEVICE, dtype=DTYPE, max_memory=1, **data)
        cap = str(refusal.value).split()[-1]  # the least that works
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    try:
        ways = once(lambda: resident_and_streamed(folder, cap, data))
        resident, streamed = ways.values()
        ways["offloaded"] = run("offloaded", folder, cap, data)
        if find_spec("airllm"):
            try:
                ways["AirLLM"] = run("AirLLM", folder, cap, data)
            except subprocess.CalledProcessError:
                benchmark.extra_info["failed"] = ["AirLLM"]
    finally:
        shutil.rmtree(folder)
    # What the interpreter and the libraries take, whatever the model.
    base = 0 if ON_GPU else run("streamed", write("tiny", None, tokenizer, tmp_path / "tiny"), cap, data)["peak"]

    assert streamed.pop("streamed") and not resident.pop("streamed")
    expected = torch.tensor(resident.pop("logprobs"))
    for name, facts in ways.items():
        if "logprobs" in facts:
            rows = expected[facts.pop("rows", slice(None))]
            facts["difference"] = require_agreement(name, rows, torch.tensor(facts.pop("logprobs")), DTYPE)
        facts["peak"] -= base
    depth = {"layers": layers, "full_depth": SHAPES[shape].layers} if layers else {}
    benchmark.extra_info.update(checkpoint=size, shape=shape, cap=cap, ways=ways, **depth)
