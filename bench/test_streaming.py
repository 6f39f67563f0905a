"""A checkpoint on disk under a memory cap, beside the resident run and accelerate's offloading."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from bench.setting import DEVICE, DTYPE, ON_GPU, RUN_MODULE, TINY, cpu_only, gpu_only, model_of
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import require_agreement
from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.errors import BudgetError


def write(shape, layers, tokenizer, folder):
    model_of(shape, layers, torch.bfloat16, streamed=shape != "tiny").save_pretrained(folder, max_shard_size="2GB")
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def drop_from_file_cache(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(way, folder, cap, data):
    command = [*RUN_MODULE, "bench.one_run", way, folder, cap]
    return json.loads(subprocess.check_output(command, input=json.dumps(data).encode()).splitlines()[-1])


@pytest.mark.parametrize(
    ("shape", "layers", "cap", "subjects"),
    [
        pytest.param("1.5b", None, "400MiB", ["management", "world_religions"], marks=cpu_only),
        pytest.param("8b", None, "2GiB", None, marks=gpu_only),
        pytest.param("70b", 8, "8GiB", None, marks=gpu_only),
        pytest.param("405b", 3, "16GiB", None, marks=gpu_only),
    ],
)
def test_streaming(benchmark, once, choose, tokenizer, tmp_path, shape, layers, cap, subjects):
    """The file cache is emptied before the streamed run; later waves may find it warm."""
    data, folder = choose(subjects), write(shape, layers, tokenizer, tmp_path / "model")
    if TINY:
        with pytest.raises(BudgetError) as refusal:
            evaluate(folder, device=DEVICE, dtype=DTYPE, max_memory=1, **data)
        cap = str(refusal.value).split()[-1]  # the least that works
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    try:
        resident = run("resident", folder, cap, data)
        drop_from_file_cache(folder)
        streamed = once(lambda: run("streamed", folder, cap, data))
        offloaded = run("offloaded", folder, cap, data)
    finally:
        shutil.rmtree(folder)
    # What the interpreter and the libraries take, whatever the model.
    base = 0 if ON_GPU else run("streamed", write("tiny", None, tokenizer, tmp_path / "tiny"), cap, data)["peak"]

    assert streamed.pop("streamed") and not resident.pop("streamed")
    expected = torch.tensor(resident.pop("logprobs"))
    for name, facts in (("streamed", streamed), ("offloaded", offloaded)):
        rows = expected[facts.pop("rows", slice(None))]
        facts["difference"] = require_agreement(name, rows, torch.tensor(facts.pop("logprobs")), DTYPE)
    for facts in (resident, streamed, offloaded):
        facts["peak"] -= base
    depth = {"layers": layers or SHAPES[shape].layers, "full_depth": SHAPES[shape].layers}
    benchmark.extra_info.update(
        checkpoint=size, cap=cap, resident=resident, streamed=streamed, offloaded=offloaded, **depth
    )
