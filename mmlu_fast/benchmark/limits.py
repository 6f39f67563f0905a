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

# Rows, outputs and width. Which is fastest depends on the library, and on what fits in the caches.
_CPU_PRODUCTS = ((1024, 1536, 576), (1024, 2048, 2048))


def matmul_rates(width: int, device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> dict[str, float]:
    """Operations a second, by library. A toy so narrow is not worth seconds of large products.

    A GPU's rate is sustained, since a card is faster for its first moments. A CPU's is each library's best of many
    short turns, since other work on the machine only ever slows it.
    """
    shapes: Any = ((8192,) * 3,) if device.type == "cuda" else _CPU_PRODUCTS
    if width < 256:
        shapes, seconds = ((128,) * 3,), 0.02
    calls = []
    for rows, outputs, depth in shapes:
        states, weight = (torch.randn(n, depth, device=device, dtype=dtype) for n in (rows, outputs))
        calls += [(library, 2 * rows * outputs * depth, call) for library, call in _products(states, weight)]
    turns, rates = 1 if device.type == "cuda" else 4, dict[str, float]()
    for library, operations, call in calls * turns:
        taken = seconds_a_call(call, device, seconds / (2 * turns * len(calls)))
        rates[library] = max(rates.get(library, 0), operations / taken)
    return rates


def matmul_limit(width: int, device: torch.device, dtype: torch.dtype, seconds: float = 3.0) -> float:
    return max(matmul_rates(width, device, dtype, seconds).values())


def bandwidth_limit(device: torch.device, size: int, seconds: float) -> float:
    """Bytes a second, read and written, in the fastest plain pass that moves `size` and so meets the same caches.

    A copy is not the limit: it reads its target before writing it, which a pass in place need not.
    """
    whole = torch.ones(size // 4, dtype=torch.float32, device=device)
    source, target = whole[: len(whole) // 2], whole[len(whole) - len(whole) // 2 :]
    passes: list[Callable[[], Any]] = [partial(target.copy_, source), source.neg_, whole.sum] * 3
    return whole.nbytes / min(seconds_a_call(work, device, seconds / len(passes)) for work in passes)


def _products(states: Tensor, weight: Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "torch", partial(torch.mm, states, weight.T, out=states.new_empty(len(states), len(weight)))
    if states.is_cpu and states.dtype in NATIVE_DTYPES:
        yield "native", partial(linear, states, weight, backend="native")
        if has_onednn(states.dtype):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(states))
            for library, own in (("onednn", weight), ("onednn, packed", packed)):
                yield library, partial(torch.ops.mkldnn._linear_pointwise, states, own, None, "none", [], "")
