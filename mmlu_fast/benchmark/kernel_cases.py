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
from mmlu_fast.kernels.dispatch import Noise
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
    moved_bytes: int = 0  # where memory bandwidth does


def typical_layout(tokens: int, device: torch.device) -> TreeLayout:
    return _typical_pack(tokens).on(device).layout


def typical_slots(tokens: int) -> StateSlots:
    pack = _typical_pack(tokens)
    return StateSlots.of(pack.positions, pack.subtree_end, pack.forks, pack.prefix)


def _typical_pack(tokens: int) -> Pack:
    """A pack of questions of about 100 tokens after a KV cache of 900, which is the whole test's average."""
    rng, prefix = np.random.default_rng(0), np.arange(900, dtype=np.int32)
    endings = [np.r_[i, : rng.integers(30, 170)].astype(np.int32) for i in range(tokens // 30 + 1)]
    requests = Requests.build([Query(0, "", prefix, ending, ((0,),)) for ending in endings], Wanted(8192))
    return list(Tree(requests, requests.sorted()[0]).packs(tokens, len(prefix)))[-2]


def kernel_cases(shape: Shape, device: torch.device, dtype: torch.dtype) -> Iterator[KernelCase]:
    """A case for each tile of kernels/tuning.py. Its inputs are made only when its turn comes."""
    tokens = min(2 * shape.hidden_size, 8192)
    vocabulary = min(shape.vocabulary, _MOST_VOCABULARY, 64 * shape.hidden_size)
    # The last case's two inputs, and the plain pass over three times as much that it is held against.
    needed_bytes = (vocabulary * shape.hidden_size + 5 * tokens * shape.intermediate_size) * dtype.itemsize
    require_free(needed_bytes, device, "timing the kernels at this shape", "Take a smaller --shape")

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=dtype)

    yield from _attention_cases(typical_layout(tokens, device), shape, noise)
    yield _delta_rule_case(tokens, shape.heads, shape.head_size, noise)
    if device.type == "cuda":  # on a CPU each expert is a plain matmul
        yield _experts_case(tokens, shape.hidden_size // 2, noise)
        yield _dequantise_case(noise(shape.intermediate_size, shape.hidden_size))
    yield from _head_cases(tokens, shape.hidden_size, vocabulary, noise)
    yield from _elementwise_cases(tokens, shape, noise)


def _attention_cases(layout: TreeLayout, shape: Shape, noise: Noise) -> Iterator[KernelCase]:
    queries, keys = len(layout.query_rows), len(layout.positions)
    visible_pairs = int((layout.positions[layout.query_rows] + 1).sum())
    for head_size in (64, 128, 256, 512):
        query = noise(queries, shape.heads, head_size)
        key, value = noise(keys, shape.kv_heads, head_size), noise(keys, shape.kv_heads, head_size)
        work = partial(tree_attention, query, key, value, layout)
        yield KernelCase(f"attention, {head_size}", work, operations=4 * visible_pairs * shape.heads * head_size)


def _head_cases(tokens: int, hidden_size: int, vocabulary: int, noise: Noise) -> Iterator[KernelCase]:
    hidden, weight = noise(tokens, hidden_size), noise(vocabulary, hidden_size) * hidden_size**-0.5
    ids = torch.tensor([330, 389, 340, 422], device=hidden.device)
    many_rows, few_rows = hidden[: max(tokens // 8, 128)], hidden[:16]
    one_matmul = 2 * len(many_rows) * weight.numel()
    logprobs = partial(token_logprobs, token_ids=ids)
    kl_from_teacher = partial(kl_divergence, noise(*many_rows.shape), weight)
    yield KernelCase("vocabulary", partial(logprobs, many_rows, weight), operations=one_matmul)
    yield KernelCase("vocabulary, few rows", partial(logprobs, few_rows, weight), moved_bytes=weight.nbytes)
    yield KernelCase("vocabulary, two heads", partial(kl_from_teacher, many_rows, weight), operations=2 * one_matmul)
    yield _backward_case("backward", logprobs, many_rows, weight, matmuls=2)
    yield _backward_case("backward, two heads", kl_from_teacher, many_rows, weight, matmuls=3)
    yield KernelCase("choice_softmax", partial(choice_softmax, hidden, weight, ids), moved_bytes=hidden.nbytes)


def _elementwise_cases(tokens: int, shape: Shape, noise: Noise) -> Iterator[KernelCase]:
    hidden = noise(tokens, shape.hidden_size)
    work = partial(rms_norm, hidden, noise(shape.hidden_size), eps=1e-5)
    yield KernelCase("rms_norm", work, moved_bytes=2 * hidden.nbytes)

    query, angles = noise(tokens, shape.heads, shape.head_size), noise(tokens, shape.head_size // 2).repeat(1, 2)
    yield KernelCase("rotary", partial(rotary_, query, angles.cos(), angles.sin()), moved_bytes=2 * query.nbytes)

    # SiLU leaves values over 20 as they are, however often it is repeated in place.
    gate = noise(tokens, shape.intermediate_size).abs() + 20
    work = partial(gated_activation_, gate, torch.ones_like(gate), "silu")
    yield KernelCase("gated_activation", work, moved_bytes=3 * gate.nbytes)


def _backward_case(name: str, head: Callable[..., Tensor], hidden: Tensor, weight: Tensor, matmuls: int) -> KernelCase:
    """The backward pass alone, to the hidden states. Its `matmuls` count those that compute the logits again."""
    hidden = hidden.detach().requires_grad_()
    loss = cache(lambda: head(hidden, weight).sum())  # at the first call, which is not timed

    def work() -> Any:
        return torch.autograd.grad(loss(), hidden, retain_graph=True)

    return KernelCase(name, work, operations=2 * matmuls * len(hidden) * weight.numel())


def _delta_rule_case(tokens: int, heads: int, head_size: int, noise: Noise) -> KernelCase:
    slots, taps = typical_slots(tokens), 4
    inputs, gates = noise(tokens, 3 * heads * head_size), noise(tokens, heads).float().sigmoid()
    states = gates.new_zeros((slots.needed, heads, state_size(head_size, head_size, taps)))
    given = inputs, noise(inputs.shape[1], taps), -gates, gates, slots, states
    work = partial(gated_delta_rule, *given, key_heads=heads, key_size=head_size)
    return KernelCase("delta rule", work, moved_bytes=inputs.nbytes * 4 // 3)


def _dequantise_case(weight: Tensor) -> KernelCase:
    layout, (rows, columns) = Gptq(bits=4, group_size=128), weight.shape
    made = layout.random_parts([torch.int32, torch.float16, torch.int32], matrices=1, rows=rows, columns=columns)
    parts = [part.to(weight.device) for part in made]
    moved = weight.nbytes + sum(part.nbytes for part in parts)
    return KernelCase("dequantise", partial(dequantise_into, weight, layout, parts), moved_bytes=moved)


def _experts_case(tokens: int, hidden_size: int, noise: Noise) -> KernelCase:
    count, top_k, intermediate_size = 32, 4, hidden_size // 2
    experts = Experts(
        gate_up=noise(count, 2 * intermediate_size, hidden_size).mul_(hidden_size**-0.5),
        down=noise(count, hidden_size, intermediate_size).mul_(intermediate_size**-0.5),
    )
    top_k_weights, top_k_index = noise(tokens, count).softmax(1).topk(top_k)
    work = partial(grouped_experts, noise(tokens, hidden_size), top_k_index, top_k_weights, experts)
    return KernelCase("experts", work, operations=6 * tokens * top_k * hidden_size * intermediate_size)
