"""The limits that a run is held against: the best rates that anything is seen to reach on this hardware."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.benchmark.measure import seconds_a_call
from mmlu_fast.kernels.backends import NATIVE_DTYPES
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.matmul_library import has_onednn

# Rows, outputs and depth. Which is fastest on a CPU depends on the library, and on what fits in the caches.
_CPU_MATMULS = [(1024, 1536, 576), (1024, 2048, 2048)]
_GPU_MATMULS = [(8192, 8192, 8192)]
_TOY_MATMULS = [(128, 128, 128)]


def is_toy(hidden_size: int) -> bool:
    """A model this small only shows that a benchmark works, so its timings are kept short."""
    return hidden_size < 256


def matmul_rates(hidden_size: int, device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> dict[str, float]:
    """Each library's matmul rate, in floating-point operations a second.

    A GPU's rate is sustained, since a card is faster for its first moments. A CPU's is each library's best of many
    short turns, since other work on the machine only ever slows it.
    """
    shapes = _GPU_MATMULS if device.type == "cuda" else _CPU_MATMULS
    if is_toy(hidden_size):
        shapes, seconds = _TOY_MATMULS, 0.02
    calls = []
    for rows, outputs, depth in shapes:
        inputs, weight = (torch.randn(n, depth, device=device, dtype=dtype) for n in (rows, outputs))
        calls += [(library, 2 * rows * outputs * depth, call) for library, call in _matmul_by_library(inputs, weight)]
    turns = 1 if device.type == "cuda" else 4
    rates: dict[str, float] = {}
    for library, operations, call in calls * turns:
        taken = seconds_a_call(call, device, seconds / (2 * turns * len(calls)))
        rates[library] = max(rates.get(library, 0), operations / taken)
    return rates


def matmul_limit(hidden_size: int, device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> float:
    return max(matmul_rates(hidden_size, device, dtype, seconds).values())


def bandwidth_limit(device: torch.device, size: int, seconds: float) -> float:
    """The bytes read and written a second by the fastest simple pass over `size` bytes, which meets the same caches.

    A copy is not the limit: it reads its target before writing it, which a pass in place need not.
    """
    whole = torch.ones(size // 4, dtype=torch.float32, device=device)
    source, target = whole[: len(whole) // 2], whole[len(whole) - len(whole) // 2 :]
    passes: list[Callable[[], Any]] = [partial(target.copy_, source), source.neg_, whole.sum] * 3
    return whole.nbytes / min(seconds_a_call(work, device, seconds / len(passes)) for work in passes)


def _matmul_by_library(inputs: Tensor, weight: Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "torch", partial(torch.mm, inputs, weight.T, out=inputs.new_empty(len(inputs), len(weight)))
    if inputs.is_cpu and inputs.dtype in NATIVE_DTYPES:
        yield "native", partial(linear, inputs, weight, backend="native")
        if has_onednn(inputs.dtype):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(inputs))
            for library, operand in (("onednn", weight), ("onednn, packed", packed)):
                yield library, partial(torch.ops.mkldnn._linear_pointwise, inputs, operand, None, "none", [], "")
