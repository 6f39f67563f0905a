"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) with its short convolution, over a pack of the token tree.

The recurrent state is kept at each fork, and each branch starts from that copy, so a shared prefix is computed once.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.backends import (
    NATIVE_DTYPES,
    Backend,
    address,
    check_device,
    check_tensor,
    native,
    native_dtype,
)
from mmlu_fast.kernels.delta_rule_chunks import DeltaSizes, run_chunks
from mmlu_fast.kernels.delta_rule_plan import ROOT_SLOT, StateSlots, slots_for
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.operators import Operator, is_traced

__all__ = ["ROOT_SLOT", "StateSlots", "gated_delta_rule", "slots_for", "state_size"]


def state_size(key_size: int, value_size: int, taps: int) -> int:
    """The values in one head's recurrent state: its matrix, then the convolution's last inputs."""
    return key_size * value_size + (taps - 1) * (2 * key_size + value_size)


def gated_delta_rule(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    *,
    key_heads: int,
    key_size: int,
    backend: Backend = "auto",
) -> Tensor:
    """Run a causal convolution, SiLU, and the gated delta rule on queries and keys of unit length.

    Args:
        inputs: [tokens, channels]: all the queries, then the keys, then the values, before the convolution.
        filters: [channels, taps]: the depthwise convolution's weight.
        log_decay: [tokens, heads], at most 0.
        beta: [tokens, heads]: the learning rate.
        slots: Where each token's state comes from and goes. Reuse it across layers, since it keeps the GPU's plan.
        states: Contiguous float32 [slots, heads, `state_size(...)`], updated in place. Before the first pack,
            slot 1 and any other slot that is loaded before it is stored must be zeros.
        key_heads, key_size: Of the queries and keys. Each of their heads serves a group of the value heads.

    Returns:
        [tokens, heads, value size].
    """
    if is_traced(inputs):
        loads, stores = torch.from_numpy(slots.loads), torch.from_numpy(slots.stores)
        return _OPERATOR(inputs, filters, log_decay, beta, loads, stores, states, key_heads, key_size, backend)
    return _gated_delta_rule(inputs, filters, log_decay, beta, slots, states, key_heads, key_size, backend)


def _from_tensors(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    loads: Tensor,
    stores: Tensor,
    states: Tensor,
    key_heads: int,
    key_size: int,
    backend: str,
) -> Tensor:
    slots = StateSlots(loads.numpy(), stores.numpy())
    return _gated_delta_rule(inputs, filters, log_decay, beta, slots, states, key_heads, key_size, backend)


def _gated_delta_rule(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    key_heads: int,
    key_size: int,
    backend: str,
) -> Tensor:
    check_tensor("inputs", inputs, (len(slots.loads), "channels"))
    tokens, channels = inputs.shape
    check_tensor("filters", filters, (channels, "taps"))
    check_tensor("log_decay", log_decay, (tokens, "heads"))
    check_tensor("beta", beta, tuple(log_decay.shape))
    heads, taps = beta.shape[1], filters.shape[1]
    value_size, spare = divmod(channels - 2 * key_heads * key_size, max(heads, 1))
    sizes = DeltaSizes(key_heads=key_heads, heads=heads, key_size=key_size, value_size=value_size, taps=taps)
    if min(sizes) < 1 or spare or heads % key_heads:
        raise ValueError(f"{channels} channels do not hold {key_heads} key heads of {key_size} and {heads} value heads")
    check_tensor("states", states, ("slots", heads, state_size(key_size, value_size, taps)))
    if states.dtype != torch.float32 or not states.is_contiguous() or len(states) < slots.needed:
        raise ValueError(f"states must be contiguous float32, with at least {slots.needed} slots")
    if slots.stores.shape != slots.loads.shape or min(slots.loads.min(initial=0), slots.stores.min(initial=0)) < 0:
        raise ValueError("slots must give each token a load and a store, of at least 0")
    for name, tensor in {"filters": filters, "log_decay": log_decay, "beta": beta, "states": states}.items():
        check_device(name, tensor, inputs)

    # The reference takes a token at a time, so Triton is the faster even on a card whose tensor cores it cannot use.
    order = backend_order(backend, inputs)
    filters, log_decay, beta = (tensor.contiguous().float() for tensor in (filters.T, log_decay, beta))
    output, *_ = _KERNEL(order, sizes, inputs.contiguous(), filters, log_decay, beta, slots, states, sizes)
    return output


def _run(
    backend: str,
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    sizes: DeltaSizes,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output. For the first-use check, also one head's final state, and the convolution's part of every slot."""
    if backend == "torch" or len(inputs) == 0:
        run = gated_delta_rule_reference
    else:
        run = _run_native if backend == "native" else run_chunks
    output = run(inputs, filters, log_decay, beta, slots, states, sizes)
    return output, states[0, -1].to(inputs.dtype), states[:, :, sizes.key_size * sizes.value_size :]


def _run_native(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    sizes: DeltaSizes,
) -> Tensor:
    taken = inputs if inputs.dtype in NATIVE_DTYPES else inputs.float()
    output = taken.new_empty((len(inputs), sizes.heads, sizes.value_size))
    loads, stores = (torch.from_numpy(np.ascontiguousarray(array, np.int32)) for array in (slots.loads, slots.stores))
    addresses = map(address, (taken, filters, log_decay, beta, loads, stores, states, output))
    native.gated_delta_rule(native_dtype(taken), *addresses, len(inputs), *sizes, torch.get_num_threads())
    return output.to(inputs.dtype)


def _examples(noise: Noise, *shape: int) -> Iterator[tuple[Any, ...]]:
    """It goes on from a running state for more than a chunk, comes back to two forks, and starts a new root."""
    sizes, tokens = DeltaSizes(*shape), 80
    loads, stores = np.zeros((2, tokens), np.int32)
    stores[69] = 3
    loads[[73, 75, 77, 79]] = 1, 3, 2, 3
    channels = 2 * sizes.key_heads * sizes.key_size + sizes.heads * sizes.value_size
    states = noise(4, sizes.heads, state_size(sizes.key_size, sizes.value_size, sizes.taps)).float()
    # The value heads of a group remember the same queries and keys.
    history = states[:, :, sizes.key_size * sizes.value_size :].unflatten(1, (sizes.key_heads, -1))
    history.copy_(history[:, :, :1].clone())
    log_decay = -noise(tokens, sizes.heads).float().sigmoid() / 8
    beta = noise(tokens, sizes.heads).float().sigmoid()
    filters = noise(sizes.taps, channels).float() / sizes.taps**0.5
    yield noise(tokens, channels), filters, log_decay, beta, StateSlots(loads, stores), states, sizes


def _fake(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    loads: Tensor,
    stores: Tensor,
    states: Tensor,
    key_heads: int,
    key_size: int,
    backend: str,
) -> Tensor:
    tokens, heads = log_decay.shape
    return inputs.new_empty((tokens, heads, (inputs.shape[1] - 2 * key_heads * key_size) // heads))


_KERNEL = Kernel("gated_delta_rule", _run, _examples, overwrites=5)
_OPERATOR = Operator("gated_delta_rule", _from_tensors, _fake, overwrites="states")


@torch.no_grad()
def gated_delta_rule_reference(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    sizes: DeltaSizes,
) -> Tensor:
    """`gated_delta_rule` in plain PyTorch, a token at a time, with `filters` as [taps, channels]."""
    key_heads, heads, key_size, value_size, taps = sizes

    def by_head(channels: Tensor) -> Tensor:
        """[rows, channels] as [rows, heads, a query, a key and a value]."""
        queries, keys, values = channels.float().tensor_split([key_heads * key_size, 2 * key_heads * key_size], 1)
        shared = torch.cat([queries.unflatten(1, (key_heads, -1)), keys.unflatten(1, (key_heads, -1))], 2)
        return torch.cat([shared.repeat_interleave(heads // key_heads, 1), values.unflatten(1, (heads, -1))], 2)

    matrix = states[0, :, : key_size * value_size].view(heads, key_size, value_size)
    history = states[0, :, key_size * value_size :].view(heads, taps - 1, 2 * key_size + value_size)
    weights = by_head(filters).transpose(0, 1)
    output = inputs.new_empty((len(inputs), heads, value_size))
    for token, (newest, load, store) in enumerate(zip(by_head(inputs), slots.loads, slots.stores, strict=True)):
        if load:
            states[0] = states[load]
        window = torch.cat([history, newest[:, None]], 1)
        history.copy_(window[:, 1:])
        query, key, value = F.silu((window * weights).sum(1, keepdim=True)).tensor_split([key_size, 2 * key_size], 2)
        query, key = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6) for x in (query, key))
        matrix *= log_decay[token, :, None, None].exp()
        matrix += key.mT * (beta[token, :, None, None] * (value - key @ matrix))
        output[token] = (query @ matrix)[:, 0] * key_size**-0.5
        if store:
            states[store] = states[0]
    return output
