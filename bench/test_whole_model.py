"""All 48 layers of Qwen3-30B-A3B's shape, random and in FP8, on the CPU in 2 GiB, with a kill and a resume.

It needs 32 GB of disk under pytest's --basetemp. Each attempt is this module, run in a process of its own.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

from bench.layer_by_layer import last_logprobs
from bench.random_checkpoint import write_checkpoint
from bench.setting import TINY, cpu_only
from mmlu_fast import evaluate
from mmlu_fast.benchmark.comparison import PeersDisagree, require_agreement
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.engine.memory import saved_wave
from mmlu_fast.engine.memory.experts import StreamedExperts
from tests.published_shapes import FP8, config_of

QWEN3_30B = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "moe_intermediate_size": 768}
TOY = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "moe_intermediate_size": 128}
TOY |= {"num_experts": 64, "vocab_size": 2048}
BUDGET = 32 * 2**20 if TINY else 2 * 2**30


@cpu_only
def test_whole_model(benchmark, once, choose, tokenizer, tmp_path):
    config = config_of("Qwen3-235B", quantization_config=FP8, **TOY if TINY else QWEN3_30B)
    folder, middle = tmp_path / "model", config.num_hidden_layers // 2
    data = choose(["world_religions", "human_aging"]) | {"shots": 0, "limit": 5}
    arguments = data | {"model": str(folder), "output": str(tmp_path / "run")}
    try:
        size = write_checkpoint(config, folder)
        tokenizer.save_pretrained(folder)
        killed, resumed = once(lambda: [attempt(arguments, killed_in_layer=middle), attempt(arguments)])

        _, prompts, _ = tokenised_task(data, folder)
        texts = [prompts[0].text, prompts[-1].text]
        letters = [tokenizer.encode(f"{texts[0]} {letter}")[-1] for letter in "ABCD"]
        expected = last_logprobs(folder, [tokenizer.encode(text) for text in texts])[:, letters]
    finally:
        shutil.rmtree(folder, ignore_errors=True)

    scores = torch.tensor(resumed.pop("logprobs"))
    difference = require_agreement("a plain forward", scores[[0, -1]], expected, torch.float32)
    with pytest.raises(PeersDisagree):  # the check can tell one question from another
        require_agreement("a plain forward", scores[[-1, 0]], expected, torch.float32)
    assert resumed["streamed"] and killed["layers"] + resumed["layers"] == config.num_hidden_layers
    assert TINY or max(killed["peak"], resumed["peak"]) <= BUDGET
    benchmark.extra_info.update(
        checkpoint=size, budget=BUDGET, questions=len(scores), attempts=[killed, resumed], difference=difference
    )


def attempt(arguments, *, killed_in_layer=None):
    sent = json.dumps({"arguments": arguments, "killed_in_layer": killed_in_layer})
    process = subprocess.run([sys.executable, "-m", __name__], input=sent, stdout=subprocess.PIPE, text=True)
    assert process.returncode == (0 if killed_in_layer is None else -signal.SIGKILL)
    return json.loads(process.stdout)


def main(arguments, killed_in_layer):
    """Prints how many layers it finished, the bytes that it read, and how far its resident set grew."""
    saved_wave.SECONDS_BETWEEN = 0  # a run of so few tokens may be over before its first save
    process, layers, add_experts = psutil.Process(), count(), StreamedExperts.add_experts
    held_before, read_before = process.memory_info().rss, process.io_counters().read_chars

    def report(**facts):
        high_water = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        facts |= {"peak": high_water - held_before, "read": process.io_counters().read_chars - read_before}
        print(json.dumps(facts), flush=True)

    def add_experts_or_die(*args, **kwargs):
        """These few tokens make one expert chunk, so it is called once a layer."""
        if next(layers) == killed_in_layer:
            report(layers=killed_in_layer)
            os.kill(process.pid, signal.SIGKILL)
        add_experts(*args, **kwargs)

    StreamedExperts.add_experts = add_experts_or_die
    result = evaluate(**arguments, device="cpu", dtype="float32", max_memory=BUDGET, progress=False)
    logprobs, stats = [question.logprobs for question in result.questions], result.stats
    report(layers=next(layers), logprobs=logprobs, streamed=stats.streamed, path=stats.path)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
