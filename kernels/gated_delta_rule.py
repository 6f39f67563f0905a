"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) over a pack of the token tree, on a CPU.

Tokens are taken in the tree's depth-first order. The state is kept at each fork on the way down, and a later branch
starts from that copy, so nothing is padded and nothing is computed twice.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.backends import NATIVE_DTYPES, Backend, address, check_tensor, native, native_dtype
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.operators import Operator

_FIRST_FORK = 2  # slot 0 is the running state, and slot 1 the empty one that a root starts from


class StateSlots(NamedTuple):
    """By token: the slot that it starts from, and the one that keeps its state. 0 is none."""

    loads: np.ndarray
    stores: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, subtree_end: np.ndarray, forks: np.ndarray, prefix: int) -> Self:
        """For a pack's own tokens. The arrays go by key, and `forks` marks those that several tokens follow."""
        closed = np.bincount(subtree_end[forks], minlength=len(forks) + 1).cumsum()[:-1]
        slot = _FIRST_FORK + forks.cumsum() - forks - closed  # after those of the forks above it
        branches = (np.diff(positions, prepend=0) != 1) | np.r_[False, forks[:-1]]
        return cls(*(x[prefix:].astype(np.int32) for x in (branches * (slot - 1), forks * slot)))

    @property
    def needed(self) -> int:
        return int(np.max(self, initial=1)) + 1


def slots_for(forks: int) -> int:
    return _FIRST_FORK + forks


def state_size(key_size: int, value_size: int, taps: int) -> int:
    """A head's matrix, then the convolution's last inputs."""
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
    """Returns [tokens, heads, value size], and updates the float32 `states`, [slots, heads, state size].

    `inputs` is [tokens, channels]: queries, keys and values side by side, before their causal convolution with
    `filters`, [channels, taps], and its SiLU. `log_decay` and `beta` are [tokens, heads].
    """
    loads, stores = torch.from_numpy(slots.loads), torch.from_numpy(slots.stores)
    return _OPERATOR(inputs, filters, log_decay, beta, loads, stores, states, key_heads, key_size, backend)


def _gated_delta_rule(
    inputs: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor, loads: Tensor, stores: Tensor,
    states: Tensor, key_heads: int, key_size: int, backend: str,
) -> Tensor:  # fmt: skip
    slots = StateSlots(loads.numpy(), stores.numpy())
    check_tensor("inputs", inputs, (len(slots.loads), "channels"))
    tokens, channels = inputs.shape
    check_tensor("filters", filters, (channels, "taps"))
    check_tensor("log_decay", log_decay, (tokens, "heads"))
    check_tensor("beta", beta, tuple(log_decay.shape))
    heads, taps = beta.shape[1], filters.shape[1]
    value_size, left = divmod(channels - 2 * key_heads * key_size, max(heads, 1))
    if min(key_heads, key_size, heads, value_size, taps) < 1 or left or heads % key_heads:
        raise ValueError(f"{channels} channels do not hold {key_heads} key heads of {key_size} and {heads} value heads")
    check_tensor("states", states, ("slots", heads, state_size(key_size, value_size, taps)))
    if states.dtype != torch.float32 or not states.is_contiguous() or len(states) < slots.needed:
        raise ValueError(f"states must be contiguous float32, with at least {slots.needed} slots")
    if not all(x.is_cpu for x in (inputs, filters, log_decay, beta, states)) or backend == "triton":
        raise ValueError("the gated delta rule runs only on a CPU")
    own = inputs if inputs.dtype in NATIVE_DTYPES else inputs.float()
    wide = (x.float().contiguous() for x in (filters.T, log_decay, beta))
    sizes = (key_heads, heads, key_size, value_size, taps)
    return _KERNEL(backend_order(backend, own), sizes, own.contiguous(), *wide, slots, states, sizes)[0].to(
        inputs.dtype
    )


def _run(
    backend: str, inputs: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor,
    slots: StateSlots, states: Tensor, sizes: tuple[int, ...],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if backend == "torch":
        return gated_delta_rule_reference(inputs, filters, log_decay, beta, slots, states, sizes), states
    output = inputs.new_empty((len(inputs), sizes[1], sizes[3]))
    loads, stores = (torch.from_numpy(np.ascontiguousarray(x, np.int32)) for x in slots)
    places = map(address, (inputs, filters, log_decay, beta, loads, stores, states, output))
    native.gated_delta_rule(native_dtype(inputs), *places, len(inputs), *sizes, torch.get_num_threads())
    return output, states


def _examples(noise: Noise, *sizes: int) -> Iterator[tuple[Any, ...]]:
    """It goes on from a running state, comes back to two forks, and starts a new root."""
    key_heads, heads, key_size, value_size, taps = sizes
    slots = StateSlots(np.array([0, 0, 0, 3, 2, 0, 1]), np.array([0, 3, 0, 0, 0, 0, 0]))
    channels, states = 2 * key_heads * key_size + heads * value_size, noise(4, heads, state_size(*sizes[2:])).float()
    gates = noise(2, 7, heads).float().sigmoid()
    yield noise(7, channels), noise(taps, channels).float(), -gates[0], gates[1], slots, states, sizes


def _fake(inputs: Tensor, filters: Tensor, log_decay: Tensor, *rest: Any) -> Tensor:
    (tokens, heads), (key_heads, key_size) = log_decay.shape, rest[-3:-1]
    return inputs.new_empty((tokens, heads, (inputs.shape[1] - 2 * key_heads * key_size) // heads))


_KERNEL = Kernel("gated_delta_rule", _run, _examples, overwrites=5)
_OPERATOR = Operator("gated_delta_rule", _gated_delta_rule, _fake, overwrites="states")


@torch.no_grad()
def gated_delta_rule_reference(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    sizes: tuple[int, ...],
) -> Tensor:
    key_heads, heads, key_size, value_size, taps = sizes

    def by_head(channels: Tensor) -> Tensor:
        """[rows, heads, a query, a key and a value]"""
        parts = channels.float().tensor_split([key_heads * key_size, 2 * key_heads * key_size], 1)
        counts = (key_heads, key_heads, heads)
        return torch.cat(
            [x.unflatten(1, (n, -1)).repeat_interleave(heads // n, 1) for x, n in zip(parts, counts, strict=True)], 2
        )

    matrix = states[0, :, : key_size * value_size].view(heads, key_size, value_size)
    history = states[0, :, key_size * value_size :].view(heads, taps - 1, 2 * key_size + value_size)
    output, weights = inputs.new_empty((len(inputs), heads, value_size)), by_head(filters).transpose(0, 1)
    for token, (own, load, store) in enumerate(zip(by_head(inputs), *slots, strict=True)):
        if load:
            states[0] = states[load]
        window = torch.cat([history, own[:, None]], 1)
        history.copy_(window[:, 1:])
        query, key, value = F.silu((window * weights).sum(1, keepdim=True)).tensor_split([key_size, 2 * key_size], 2)
        query, key = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6) for x in (query, key))
        matrix *= log_decay[token, :, None, None].exp()
        matrix += key.mT * (beta[token, :, None, None] * (value - key @ matrix))
        output[token] = (query @ matrix)[:, 0] * key_size**-0.5
        if store:
            states[store] = states[0]
    return output
