"""Each kernel at the sizes of a model's pack, with the work that it has to do."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.benchmark.shapes import Shape
from mmlu_fast.engine.packing.packs import Pack, Tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.sizes import require_free
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.dequantise import dequantise_into
from mmlu_fast.kernels.dequantise.integers import Gptq
from mmlu_fast.kernels.divergence import kl_divergence
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size
from mmlu_fast.kernels.grouped_experts import Experts, grouped_experts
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
    return _typical_pack(tokens).on(device).layout


def typical_slots(tokens: int) -> StateSlots:
    pack = _typical_pack(tokens)
    return StateSlots.of(pack.positions, pack.subtree_end, pack.forks, pack.prefix)


def _typical_pack(tokens: int) -> Pack:
    """A pack of questions of about 100 tokens after a cached prefix of 900, which is the whole test's average."""
    rng, prefix = np.random.default_rng(0), np.arange(900, dtype=np.int32)
    endings = [np.r_[i, : rng.integers(30, 170)].astype(np.int32) for i in range(tokens // 30 + 1)]
    requests = Requests.build([Query(0, "", prefix, ending, ((0,),)) for ending in endings], Wanted(8192))
    return list(Tree(requests, requests.sorted()[0]).packs(tokens, len(prefix)))[-2]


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
    for size in (64, 128, 256, 512):
        query, key = noise(tokens, shape.heads, size), noise(len(layout.positions), shape.kv_heads, size)
        work = partial(tree_attention, query, key, noise(*key.shape), layout)
        yield KernelCase(f"attention, {size}", work, operations=4 * pairs * shape.heads * size)
    yield _delta_rule_case(tokens, shape.heads, own_size, noise)
    if device.type == "cuda":  # on a CPU each expert is a plain matmul
        yield _experts_case(tokens, shape.width // 2, noise)
        yield _dequantise_case(noise(shape.inner, shape.width))
    weight = noise(vocabulary, shape.width) * shape.width**-0.5
    states, ids = noise(tokens, shape.width), torch.tensor([330, 389, 340, 422], device=device)
    many, few = states[: max(tokens // 8, 128)], states[:16]
    yield KernelCase("vocabulary", partial(token_logprobs, many, weight, ids), 2 * len(many) * weight.numel())
    yield KernelCase("vocabulary, few rows", partial(token_logprobs, few, weight, ids), moved=weight.nbytes)
    diverge = partial(kl_divergence, many, weight, noise(*many.shape), weight)
    yield KernelCase("vocabulary, two heads", diverge, 4 * len(many) * weight.numel())
    yield _backward_case("backward", partial(token_logprobs, token_ids=ids), many, weight, matmuls=2)
    yield _backward_case("backward, two heads", partial(kl_divergence, noise(*many.shape), weight), many, weight, 3)
    yield KernelCase("choice_softmax", partial(choice_softmax, states, weight, ids), moved=states.nbytes)
    yield KernelCase("rms_norm", partial(rms_norm, states, noise(shape.width), 1e-5), moved=2 * states.nbytes)
    angles = noise(tokens, own_size // 2).repeat(1, 2)
    turn = partial(rotary_, noise(tokens, shape.heads, own_size), angles.cos(), angles.sin())
    yield KernelCase("rotary", turn, moved=2 * states.nbytes)
    gate = noise(tokens, shape.inner).abs() + 20  # which the activation leaves as it is, however often it is repeated
    yield KernelCase(
        "gated_activation", partial(gated_activation_, gate, torch.ones_like(gate), "silu"), moved=3 * gate.nbytes
    )


def _backward_case(name: str, head: Callable[..., Tensor], hidden: Tensor, weight: Tensor, matmuls: int) -> KernelCase:
    """The backward pass alone, to the hidden states. Its `matmuls` count those that compute the logits again."""
    hidden = hidden.detach().requires_grad_()
    loss = cache(lambda: head(hidden, weight).sum())  # at the first call, which is not timed

    def work() -> Any:
        return torch.autograd.grad(loss(), hidden, retain_graph=True)

    return KernelCase(name, work, operations=2 * matmuls * len(hidden) * weight.numel())


def _delta_rule_case(tokens: int, heads: int, head_size: int, noise: Callable[..., Tensor]) -> KernelCase:
    slots, taps = typical_slots(tokens), 4
    inputs, gates = noise(tokens, 3 * heads * head_size), noise(tokens, heads).float().sigmoid()
    states = gates.new_zeros((slots.needed, heads, state_size(head_size, head_size, taps)))
    given = inputs, noise(inputs.shape[1], taps), -gates, gates, slots, states
    work = partial(gated_delta_rule, *given, key_heads=heads, key_size=head_size)
    return KernelCase("delta rule", work, moved=inputs.nbytes * 4 // 3)


def _dequantise_case(weight: Tensor) -> KernelCase:
    layout, (rows, columns) = Gptq(bits=4, group_size=128), weight.shape
    made = layout.random_parts([torch.int32, torch.float16, torch.int32], matrices=1, rows=rows, columns=columns)
    parts = [part.to(weight.device) for part in made]
    moved = weight.nbytes + sum(part.nbytes for part in parts)
    return KernelCase("dequantise", partial(dequantise_into, weight, layout, parts), moved=moved)


def _experts_case(tokens: int, hidden_size: int, noise: Callable[..., Tensor]) -> KernelCase:
    count, top_k, intermediate_size = 32, 4, hidden_size // 2
    experts = Experts(
        gate_up=noise(count, 2 * intermediate_size, hidden_size).mul_(hidden_size**-0.5),
        down=noise(count, hidden_size, intermediate_size).mul_(intermediate_size**-0.5),
    )
    top_k_weights, top_k_index = noise(tokens, count).softmax(1).topk(top_k)
    work = partial(grouped_experts, noise(tokens, hidden_size), top_k_index, top_k_weights, experts)
    return KernelCase("experts", work, operations=6 * tokens * top_k * hidden_size * intermediate_size)
