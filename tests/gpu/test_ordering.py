"""What only the simulated device shows: races, mixed devices and waits. Each check is also seen to fail."""

import gc

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.memory.activations import HostOffload
from mmlu_fast.engine.packing import packs
from mmlu_fast.kernels import backends
from tests.simulated_gpu.streams import Stream
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs

STREAMED = QUICK | {"device": "cuda", "max_memory": "200MiB", "pack_tokens": 64}


def found_races(gpu):
    gc.collect()
    races = gpu.races
    gpu.timeline.races.clear()
    return races


def added_waits(gpu, model, tokenizer, **settings):
    """How many more times the host waits when the same run is cut into some 20 more packs."""
    counts = []
    for pack_tokens in (96, 96, 24):  # the first also checks the kernels
        gpu.waits.clear()
        evaluate(model, tokenizer, pack_tokens=pack_tokens, **QUICK | {"limit": None} | settings)
        counts.append(gpu.waits.total())
    return counts[2] - counts[1]


@pytest.mark.parametrize("path", ["fused", "tree"])
def test_the_host_does_not_wait_for_a_resident_pack(llama, tokenizer, simulate, path):
    assert added_waits(simulate(), llama.cuda(), tokenizer, path=path) <= 2


@pytest.mark.filterwarnings("ignore:.*doctor")
@pytest.mark.parametrize("capped", [False, True], ids=["sdpa", "the reference"])
def test_nor_does_it_without_triton(llama, tokenizer, simulate, monkeypatch, capped):
    monkeypatch.setattr(backends, "_import_failure", OSError("libcuda.so cannot be found"))
    if capped:
        llama = make_model("gemma2", attn_implementation="eager")
    assert added_waits(simulate(), llama.cuda(), tokenizer) <= 2


def test_a_wait_for_each_pack_is_seen(llama, tokenizer, simulate, monkeypatch):
    own = packs.upload
    monkeypatch.setattr(packs, "upload", lambda array, device: own(array, device).cpu().to(device))
    assert added_waits(simulate(), llama.cuda(), tokenizer) > 20


def test_mixed_devices_are_seen(llama, tokenizer, simulate, monkeypatch):
    simulate()
    own = Sublayer.__call__
    monkeypatch.setattr(Sublayer, "__call__", lambda *args, **how: own(*args, **how) + torch.zeros(32))
    with pytest.warns(UserWarning, match="same device.*please report"):
        evaluate(llama.cuda(), tokenizer, **QUICK)
    with pytest.raises(TypeError, match="to numpy"):
        torch.ones(2, device="cuda").numpy()


@pytest.mark.parametrize("missing", [None, "wait_event"])
def test_a_missing_wait_is_seen_as_a_race(llama, tokenizer, simulate, monkeypatch, missing):
    gpu = simulate()
    if missing:
        monkeypatch.setattr(Stream, missing, lambda *_: None)
    result = evaluate(llama, tokenizer, **STREAMED)
    assert result.stats.streamed and bool(found_races(gpu)) == bool(missing)
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("waits", [True, False])
def test_an_aborted_wave_frees_nothing_that_a_side_stream_still_uses(llama, tokenizer, simulate, monkeypatch, waits):
    gpu, own, calls = simulate(), Sublayer.__call__, []

    def interrupted(*args, **how):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return own(*args, **how)

    monkeypatch.setattr(Sublayer, "__call__", interrupted)
    if not waits:
        monkeypatch.setattr(HostOffload, "close", lambda self: self._coming.clear())
    with pytest.raises(KeyboardInterrupt):
        evaluate(llama, tokenizer, **STREAMED)
    assert bool(found_races(gpu)) != waits
