"""What a streamed run sends to the simulated device, and when."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.engine.memory import pinning
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.kernels.dispatch import Kernel
from tests.engine.test_streaming import BY_NAME
from tests.tiny import assert_scores, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(doctor|please report|ran out of memory)")
QUESTIONS = {"data": "sample", "subjects": "anatomy", "limit": 4, "shots": 1}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "path", "host_memory"),
    [
        ("Qwen3-MoE", "fused", "1GiB"),
        pytest.param("DeepSeek-V3", "fused", "256KiB", marks=slow, id="in several waves"),
        pytest.param("Llama 4", "fused", "1GiB", marks=slow),
        pytest.param("Qwen3-MoE", "tree", "1GiB", marks=slow),
        pytest.param("Qwen3-MoE", "cached", "1GiB", marks=slow),
        pytest.param("Llama 3", "plain", "1GiB", marks=slow),
    ],
)
def test_plan_knows_what_a_run_sends(
    name, path, host_memory, tokenizer, tmp_path, simulate, never_resident, monkeypatch, capsys
):
    """The experts pass once for every two packs. The kernels' own checks, a few MB in a process, are left out."""
    monkeypatch.setattr(Kernel, "_check", lambda *_: None)
    monkeypatch.setattr("mmlu_fast.engine.memory.planner.LARGEST_CHUNK", 128)
    gpu, model = simulate(), BY_NAME[name].model(hidden_size=128, moe_intermediate_size=48)
    folder = saved(model, tokenizer, tmp_path)
    settings = QUESTIONS | {"path": path, "pack_tokens": 64, "max_memory": "400MiB", "max_host_memory": host_memory}
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in settings.items()]
    assert main(["plan", str(folder), "--json", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)

    gpu.bus_bytes.clear()
    result = evaluate(folder, progress=False, **settings)
    assert (result.stats.path, result.stats.computed_tokens) == (planned["expected_path"], planned["computed_tokens"])
    assert planned["sent_to_device_bytes"] == pytest.approx(gpu.bus_bytes["to device"], rel=0.05)
    assert (planned["waves"] > 1) == (host_memory != "1GiB")
    assert_scores(result, own_logprobs(model, tokenizer, subjects=["anatomy"], shots=1), 5e-4)
    if path == "fused":  # events order the weights' copies, and the host waits for none of them there
        assert not [place for place in gpu.waits if "read_ahead" in place]


def test_host_memory_is_pinned_while_prompts_are_tokenised(simulate, monkeypatch):
    simulate()
    pinned, all_pinned, empty = [], threading.Event(), torch.empty

    def note(size, *, pin_memory, **options):
        pinned.append((size, pin_memory))
        if len(pinned) == 3:
            all_pinned.set()
        return empty(size, **options)

    def groups():
        yield [SimpleNamespace(ending=range(100))] * 2
        assert all_pinned.wait(60)

    monkeypatch.setattr(pinning, "torch", SimpleNamespace(**vars(torch) | {"empty": note}))
    plan = MemoryPlan(device=torch.device("cuda"), pack_tokens=64, wave_tokens=2**20, parked_pack_bytes=4096)
    queries = QueryStream(groups(), 2, None)
    pinning.Pinner(plan, queries)
    queries.close()
    assert queries.ready and pinned == [(4096, True)] * 3
