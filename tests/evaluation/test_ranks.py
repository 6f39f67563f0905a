"""Two real processes, on gloo over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mmlu_fast import evaluate, load_result
from tests.tiny import QUICK, assert_scores, own_logprobs

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("simulated GPU", marks=pytest.mark.slow)])
def test_torchrun_shares_the_work_and_rank_0_reports(llama, llama_folder, tokenizer, tmp_path, device):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [
        "-m",
        *([] if device == "cpu" else ["tests.simulated_gpu"]),
        "mmlu_fast",
        "run",
        llama_folder,
        "--data=sample",
        "--shots=2",
        "--json",
        "--output",
        tmp_path,
    ]
    run = subprocess.run(
        [sys.executable, "-m", *launcher, *command],
        env=os.environ | LOOPBACK,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr.decode()
    everything = {"subjects": None, "limit": None}
    result, alone = load_result(tmp_path), evaluate(llama, tokenizer, **QUICK | everything)
    assert json.loads(run.stdout)["summary"]["count"] == len(alone.questions) and result.stats.device == device
    assert_scores(result, own_logprobs(llama, tokenizer, **everything))
    assert alone.stats.computed_tokens < result.stats.computed_tokens < 1.15 * alone.stats.computed_tokens


SCRIPT = """
import os, signal, sys, torch, torch.distributed as dist, transformers
from mmlu_fast import evaluate
from mmlu_fast.engine import Run
from mmlu_fast.errors import RankError, ResultError

dist.init_process_group("gloo")
rank = dist.get_rank()

def attempt(model=sys.argv[1], **settings):
    try:
        print(len(evaluate(model, data="sample", progress=False, **settings).questions), flush=True)
    except (RankError, ResultError, ZeroDivisionError) as error:
        print(error, flush=True)

for _ in range(2):  # the second finds the run finished
    attempt(output=sys.argv[2])
compared = evaluate(sys.argv[1], data="sample", shots=1, dtype="bfloat16", reference=sys.argv[1], progress=False)
print(sum(q.kl for q in compared.questions), flush=True)
attempt(shots=rank)
loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
attempt(loaded, shots=0, output=None if rank else sys.argv[2] + "/loaded")
if rank:
    loaded.model.layers[0].mlp.act_fn = torch.nn.ReLU()
attempt(loaded, shots=0, output=sys.argv[2] + "/loaded")
if rank:
    Run.score = lambda *_: 1 / 0
attempt()
if rank:
    Run.score = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
attempt()
"""


def test_a_rank_that_differs_fails_or_dies_is_an_error_and_not_a_hang(llama_folder, tmp_path):
    job = os.environ | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", SCRIPT, llama_folder, tmp_path]
    ranks = [subprocess.Popen(command, env=job | {"RANK": str(i)}, stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        first, second = (
            [line for line in rank.communicate(timeout=110)[0].splitlines() if "[Gloo]" not in line and line]
            for rank in ranks
        )
    finally:
        for rank in ranks:
            rank.kill()
    assert first[:2] == second[:2] == ["36", "36"]
    alone = evaluate(llama_folder, data="sample", shots=1, dtype="bfloat16", reference=llama_folder, progress=False)
    assert first[2] == second[2] and float(first[2]) == pytest.approx(36 * alone.divergence.mean, rel=0.2)
    assert "differ in shots" in first[3]
    assert first[4] == "36" and "rank 1 failed" in first[5] and "differs in behaviour" in first[5]
    assert "rank 1 failed: ZeroDivisionError" in first[6] and "died" in first[7]
