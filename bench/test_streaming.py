"""A checkpoint on disk under a memory cap, beside the resident run, accelerate's offloading and AirLLM."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
import torch
import transformers

from bench.random_checkpoint import write_checkpoint
from bench.setting import DEVICE, DTYPE, ON_GPU, RUN_MODULE, SHAPE, TINY, cpu_only, gpu_only
from bench.turns import in_turns
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import require_agreement
from mmlu_fast.benchmark.shapes import SHAPES, random_model
from mmlu_fast.errors import BudgetError

RELIGIONS = ["world_religions"]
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
    """Returns the checkpoint's size."""
    if shape in OTHER_KINDS:
        config = transformers.AutoConfig.for_model(OTHER_KINDS[shape][0], dtype="bfloat16", **OTHER_KINDS[shape][1])
    else:
        toy = SHAPE._replace(intermediate_size=4096, layers=4)  # large enough to be streamed
        sizes = toy if TINY else SHAPES[shape]
        config = random_model(sizes, "meta", torch.bfloat16, None if TINY else layers).config
    tokenizer.save_pretrained(folder)
    return write_checkpoint(config, folder)


@pytest.fixture(scope="module")
def base_memory(data, tokenizer, tmp_path_factory):
    """What the interpreter and the libraries take on a CPU, whatever the model."""
    if ON_GPU or TINY:
        return 0
    write("tiny", None, tokenizer, folder := tmp_path_factory.mktemp("tiny"))
    return run("streamed", folder, "400MiB", data | {"subjects": RELIGIONS, "limit": 4})["peak"]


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
    ("shape", "layers", "cap", "subjects", "limit"),
    [
        pytest.param("1.5b", None, "400MiB", RELIGIONS, 100, marks=cpu_only, id="1.5b"),
        pytest.param("hybrid", None, "400MiB", RELIGIONS, 100, marks=cpu_only, id="hybrid"),
        pytest.param(
            "experts", None, "400MiB", ["management", "marketing", *RELIGIONS], 50, marks=cpu_only, id="experts"
        ),
        pytest.param("8b", None, "2GiB", None, None, marks=gpu_only, id="8b"),
        pytest.param("70b", 8, "8GiB", None, None, marks=gpu_only, id="70b"),
        pytest.param("405b", 3, "16GiB", None, None, marks=gpu_only, id="405b"),
    ],
)
def test_streaming(benchmark, once, choose, tokenizer, tmp_path, base_memory, shape, layers, cap, subjects, limit):
    """The file cache is emptied before the streamed run; later waves may find it warm."""
    if TINY and shape in OTHER_KINDS:
        pytest.skip("at a toy size it is the dense case")
    data, folder = {"limit": limit} | choose(subjects), tmp_path / "model"
    size = write(shape, layers, tokenizer, folder)
    if TINY:
        with pytest.raises(BudgetError) as refusal:
            evaluate(folder, device=DEVICE, dtype=DTYPE, max_memory=1, **data)
        cap = str(refusal.value).split()[-1]  # the least that works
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

    assert streamed.pop("streamed") and not resident.pop("streamed")
    expected = torch.tensor(resident.pop("logprobs"))
    for name, facts in ways.items():
        if "logprobs" in facts:
            rows = expected[facts.pop("rows", slice(None))]
            facts["difference"] = require_agreement(name, rows, torch.tensor(facts.pop("logprobs")), DTYPE)
        facts["peak"] -= base_memory
    depth = {"layers": layers, "full_depth": SHAPES[shape].layers} if layers else {}
    benchmark.extra_info.update(checkpoint=size, shape=shape, cap=cap, ways=ways, **depth)
