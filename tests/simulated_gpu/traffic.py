"""Memory traffic outside matmuls: the bytes that a launch reads and writes on the device, with no cache hits.

A matmul's own operands and result are not counted, because its time is that of its arithmetic. Attention is a matmul
in this sense. A batched matmul is counted, because its matrices are too small to hide their traffic.
"""

import math

import torch


def _combine_routes(a):
    """Only the routes in its window of rows are read, and only their tokens' sums are added to."""
    tokens = min(len(a["outputs"]), a["tokens"]) if a["ADDS"] else a["tokens"]
    return sum(map(size_of, (a["outputs"], a["weights"], a["route_rows"], *[a["result"][:tokens]] * (1 + a["ADDS"]))))


def _delta_convolution(a):
    """Of the states, it reads only the remembered inputs that some token's window holds."""
    remembered = a["windows"][a["windows"] < a["slots"] * (a["TAPS"] - 1)].unique()
    once = (a[name] for name in ("inputs", "filters", "windows", "qkv"))
    return sum(map(size_of, once)) + len(remembered) * a["inputs"].shape[1] * 4


def _delta_chunk(a):
    """It reads the queries and keys, and not the values."""
    once = (a[name] for name in ("log_decay", "beta", "chunks", "inverses", "scores", "summed_decay"))
    return sum(map(size_of, once)) + size_of(a["qkv"][:, : 2 * a["KEY_HEADS"] * a["KEY_SIZE"]])


def _delta_history(a):
    """Each remembered input that changes is read, from the pack or the float32 states, and written."""
    sources = a["remembered"][a["remembered"] != torch.arange(len(a["remembered"]))]
    item_sizes = torch.where(sources < len(a["remembered"]), 4, a["inputs"].element_size()) + 4
    return int(item_sizes.sum()) * a["HEADS"] * (2 * a["KEY_SIZE"] + a["VALUE_SIZE"])


def _delta_recurrence(a):
    """Its tensors once, all the heads' matrices at each load or store of a slot, and the convolution's last inputs."""
    segments, lane_starts = a["segments"], a["lane_starts"]
    continued = (segments[lane_starts[:-1], 2] == 0).sum()
    moves = int(continued + segments[:, 2:].count_nonzero()) + len(lane_starts) - 1
    once = (a[name] for name in ("qkv", "inverses", "scores", "summed_decay", "output"))
    return sum(map(size_of, once)) + moves * a["HEADS"] * a["KEY_SIZE"] * a["VALUE_SIZE"] * 4 + _delta_history(a)


# For each Triton kernel, the arguments that it moves outside its matmuls, once for each read and once for each write.
# An entry may instead be a function that takes the arguments by name and returns bytes.
# A kernel that is not listed moves each of its tensor arguments once.
KERNEL_TRAFFIC = {
    "_rotary_kernel": ["states", "states", "cos", "sin"],
    "_gated_activation_kernel": ["gate", "gate", "up"],
    "_tree_attention_kernel": [],
    "_grouped_matmul_kernel": [],
    "_logit_gradients_kernel": [],
    "_combine_routes_kernel": _combine_routes,
    "_delta_convolution_kernel": _delta_convolution,
    "_delta_chunk_kernel": _delta_chunk,
    "_delta_recurrence_kernel": _delta_recurrence,
}

_MATMULS = {"mm", "addmm", "addmm_", "_grouped_mm", "grouped_mm_fallback"}
_GATHERS = {"index", "index_select", "embedding", "gather"}
_SCATTERS = {"index_put_": 2, "_index_put_impl_": 2, "index_copy_": 2, "index_add_": 3}  # passes over their values
_OVERWRITES = {"copy_", "zero_", "fill_"}


def size_of(tensor):
    """Its bytes, where a dimension that is broadcast counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return math.prod(sizes) * tensor.element_size()


def kernel_traffic(name, arguments):
    moved = KERNEL_TRAFFIC.get(name, arguments)
    if callable(moved):
        return moved(arguments)
    return sum(size_of(arguments[argument]) for argument in moved if isinstance(arguments[argument], torch.Tensor))


def operation_traffic(name, inputs, outputs, out):
    """Of one of torch's operations. `out` is its argument of that name, if any, which is last among the inputs."""
    if name in _MATMULS or "scaled_dot_product" in name:
        return 0
    if name in _GATHERS:  # only the chosen rows are read
        return 2 * size_of(outputs[0])
    if name in _SCATTERS:
        return _SCATTERS[name] * size_of(inputs[-1])
    if out is not None:
        inputs = inputs[:-1]
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):  # the first argument is not read
        inputs = inputs[1:]
    return sum(map(size_of, [*inputs, *outputs]))
