"""The peak memory of large models' first layers, at their real width and in their own formats, on the longest prompts.

The weights are random. On the simulated GPU this gives the peak as torch's allocator would reserve it, and no time.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.random_checkpoint import hollow_checkpoint
from bench.setting import TINY, gpu_only
from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from tests.conftest import never_resident  # noqa: F401
from tests.published_shapes import SHAPES, config_of
from tests.simulated_gpu import RUNNING

TOY = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 2048, "pad_token_id": 0}
TOY |= dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "q_lora_rank"], 128)
TOY |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"], 16)


KEPT_COLUMNS = 64
_LEFT_OPERAND = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1}  # its place among the arguments


class ShortMatmuls(TorchDispatchMode):
    """A matmul with a large weight sums only its first columns. Its result has the right size and spread."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        at = _LEFT_OPERAND.get(operation.overloadpacket.__name__)
        if at is not None and min(args[at + 1].shape[-2:]) >= 512:
            left, right = args[at : at + 2]
            left = left[..., :KEPT_COLUMNS] * (left.shape[-1] / KEPT_COLUMNS) ** 0.5
            args = (*args[:at], left, right[..., :KEPT_COLUMNS, :], *args[at + 2 :])
        return operation(*args, **kwargs or {})


@pytest.fixture
def short_matmuls(monkeypatch):
    """On the simulated device, where the CPU would take minutes over arithmetic that changes no allocation."""
    for gpu in RUNNING:
        monkeypatch.setattr(gpu, "arithmetic", ShortMatmuls)
    with ShortMatmuls() if RUNNING else nullcontext():
        yield


@gpu_only
@pytest.mark.usefixtures("short_matmuls")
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
    with hollow_checkpoint(config_of(name, **changes), tmp_path) as size:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        stats = once(lambda: evaluate(tmp_path, tokenizer, max_memory=budget, progress=False, **data)).stats
    peak = torch.cuda.max_memory_reserved() - before
    assert stats.streamed and peak <= budget
    benchmark.extra_info.update(
        layers=layers, checkpoint=size, budget=budget, peak=peak, allocated=stats.peak_memory, path=stats.path,
        tokens=stats.computed_tokens,
    )  # fmt: skip
