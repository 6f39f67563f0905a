"""Each kernel at the sizes of a model's pack, with the work that it has to do."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.benchmark.shapes import Shape
from mmlu_fast.engine.packing.packs import Tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.sizes import require_free
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.divergence import kl_divergence
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.rms_norm import rms_norm
from mmlu_fast.kernels.rotary import rotary_
from mmlu_fast.kernels.token_logprobs import token_logprobs
from mmlu_fast.kernels.tree_attention import tree_attention
from mmlu_fast.kernels.tree_layout import TreeLayout
from mmlu_fast.queries import Query, Wanted

_MOST_VOCABULARY = 32768  # so that a small card holds it


class KernelCase(NamedTuple):
    name: str  # of its tile
    work: Callable[[], Any]
    operations: int = 0  # where arithmetic bounds it
    moved: int = 0  # bytes, where memory does


def typical_layout(tokens: int, device: torch.device) -> TreeLayout:
    """A pack of questions of about 100 tokens after a cached prefix of 900, which is the whole test's average."""
    rng, prefix = np.random.default_rng(0), np.arange(900, dtype=np.int32)
    endings = [np.r_[i, : rng.integers(30, 170)].astype(np.int32) for i in range(tokens // 30 + 1)]
    requests = Requests.build([Query(0, "", prefix, ending, ((0,),)) for ending in endings], Wanted(8192))
    return list(Tree(requests, requests.sorted()[0]).packs(tokens, len(prefix)))[-2].on(device).layout


def kernel_cases(shape: Shape, device: torch.device, dtype: torch.dtype) -> Iterator[KernelCase]:
    tokens, own_size = min(2 * shape.width, 8192), shape.width // shape.heads
    vocabulary = min(shape.vocabulary, _MOST_VOCABULARY, 64 * shape.width)
    # The last case's two inputs, and the plain pass over three times as much that it is held against.
    least = (vocabulary * shape.width + 5 * tokens * shape.inner) * dtype.itemsize
    require_free(least, device, "timing the kernels at this shape", "Take a smaller --shape")

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=dtype)

    layout = typical_layout(tokens, device)
    pairs = int((layout.positions[layout.query_rows] + 1).sum())
    for size in (64, 128, 256):
        query, key = noise(tokens, shape.heads, size), noise(len(layout.positions), shape.kv_heads, size)
        work = partial(tree_attention, query, key, noise(*key.shape), layout)
        yield KernelCase(f"attention, {size}", work, operations=4 * pairs * shape.heads * size)
    weight = noise(vocabulary, shape.width) * shape.width**-0.5
    states, ids = noise(tokens, shape.width), torch.tensor([330, 389, 340, 422], device=device)
    many, few = states[: max(tokens // 8, 128)], states[:16]
    yield KernelCase("vocabulary", partial(token_logprobs, many, weight, ids), 2 * len(many) * weight.numel())
    yield KernelCase("vocabulary, few rows", partial(token_logprobs, few, weight, ids), moved=weight.nbytes)
    diverge = partial(kl_divergence, many, weight, noise(*many.shape), weight)
    yield KernelCase("vocabulary, two heads", diverge, 4 * len(many) * weight.numel())
    yield KernelCase("choice_softmax", partial(choice_softmax, states, weight, ids), moved=states.nbytes)
    yield KernelCase("rms_norm", partial(rms_norm, states, noise(shape.width), 1e-5), moved=2 * states.nbytes)
    angles = noise(tokens, own_size // 2).repeat(1, 2)
    turn = partial(rotary_, noise(tokens, shape.heads, own_size), angles.cos(), angles.sin())
    yield KernelCase("rotary", turn, moved=2 * states.nbytes)
    gate = noise(tokens, shape.inner).abs() + 20  # which the activation leaves as it is, however often it is repeated
    yield KernelCase(
        "gated_activation", partial(gated_activation_, gate, torch.ones_like(gate), "silu"), moved=3 * gate.nbytes
    )
