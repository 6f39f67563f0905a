"""CPU code for the kernels of the experts and of the gated delta rule. Each returns what its kernel writes."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def grouped_matmul(a):
    from mmlu_fast.kernels.grouped_experts import Gating, gating_reference

    gating = Gating("gelu_tanh" if a["GELU"] else "silu", a["INTERLEAVED"], a["SLOPE"], a["LIMIT"], a["UP_OFFSET"])
    output, first = torch.full_like(a["output"], torch.nan), a["first_row"]
    for expert, (start, end) in enumerate(pairwise(a["starts"].clamp(first, a["end_row"]).tolist())):
        if start < end:
            rows = slice(start - first, end - first)
            inputs = a["inputs"][a["order"][start:end] // a["TOP_K"] if a["GATED"] else rows]
            bias = None if a["bias"] is None else a["bias"][expert]
            made = F.linear(inputs, a["weight"][expert], bias).float()
            output[rows] = gating_reference(made, gating) if a["GATED"] else made
    return [output]


def combine_routes(a):
    rows = a["route_rows"].view(a["weights"].shape)
    computed = (rows >= a["starts"][0].clamp(min=a["first_row"])) & (rows < a["starts"][-1].clamp(max=a["end_row"]))
    terms = a["outputs"][rows[computed] - a["first_row"]].float() * a["weights"][computed][:, None]
    total = a["result"].clone() if a["ADDS"] else torch.zeros(a["result"].shape)
    return [total.index_add_(0, computed.nonzero()[:, 0], terms)]


def delta_convolution(a):
    inputs = _convolution_inputs(a["states"], a)
    mixed = F.silu(sum(inputs[rows] * weights for rows, weights in zip(a["windows"].T, a["filters"], strict=True)))
    heads = mixed[:, : 2 * a["KEY_HEADS"] * a["KEY_SIZE"]].unflatten(1, (-1, a["KEY_SIZE"]))
    heads *= torch.rsqrt(heads.square().sum(2, keepdim=True) + 1e-6)
    return [mixed]


def delta_chunk(a):
    query, key, _ = _by_head(a["qkv"], a)
    inverses, scores = torch.zeros(2, *a["scores"].transpose(0, 1).shape)
    summed = a["log_decay"].T.clamp(min=-60)
    for start, end in a["chunks"].tolist():
        rows, length = slice(start, end), end - start
        own, beta, k = summed[:, rows].cumsum_(1), a["beta"].T[:, rows], key[:, rows]
        decay = (own[:, :, None] - own[:, None]).exp()
        scores[:, rows, :length] = (query[:, rows] @ k.mT * decay).tril()
        lower = (k @ k.mT * decay * beta[:, :, None]).tril(-1)
        solved = torch.linalg.solve_triangular(lower, beta.diag_embed(), upper=False, unitriangular=True)
        inverses[:, rows, :length] = solved
    return [inverses.transpose(0, 1), scores.transpose(0, 1), summed.T]


def delta_recurrence(a):
    query, key, value = _by_head(a["qkv"], a)
    inverses, scores = (a[name].float().transpose(0, 1) for name in ("inverses", "scores"))
    output, lane_states = torch.empty_like(value), a["lane_states"].clone()
    lanes = a["segments"].tensor_split(a["lane_starts"][1:-1].tolist())
    matrices = lane_states[:, :, : a["KEY_SIZE"] * a["VALUE_SIZE"]].unflatten(2, (a["KEY_SIZE"], -1))
    for segments, slots in zip(lanes, matrices.split(a["slots"]), strict=True):
        for start, end, load, store in segments.tolist():
            state = slots[load]
            for first in range(start, end, a["CHUNK"]):
                length = min(a["CHUNK"], end - first)
                rows = slice(first, first + length)
                summed = a["summed_decay"].T[:, rows, None]
                correction = inverses[:, rows, :length] @ (value[:, rows] - summed.exp() * key[:, rows] @ state)
                output[:, rows] = summed.exp() * query[:, rows] @ state + scores[:, rows, :length] @ correction
                state = state * summed[:, -1:].exp() + key[:, rows].mT @ (correction * (summed[:, -1:] - summed).exp())
            slots[0] = slots[store] = state
    kept = lane_states[-a["slots"] :]
    history = torch.cat(_by_head(_convolution_inputs(kept, a)[a["remembered"]], a), 2)
    kept[:, :, a["KEY_SIZE"] * a["VALUE_SIZE"] :] = history.unflatten(1, (a["slots"], -1)).transpose(0, 1).flatten(2)
    return [output.transpose(0, 1) * a["KEY_SIZE"] ** -0.5, lane_states]


def _convolution_inputs(states, a):
    """The rows that the slots remember, and then the pack's."""
    key_size, value_size, group = a["KEY_SIZE"], a["VALUE_SIZE"], a["HEADS"] // a["KEY_HEADS"]
    history = states[:, :, key_size * value_size :].unflatten(2, (a["TAPS"] - 1, 2 * key_size + value_size))
    query, key, value = history.transpose(1, 2).flatten(0, 1).tensor_split([key_size, 2 * key_size], 2)
    remembered = torch.cat([part.flatten(1) for part in (query[:, ::group], key[:, ::group], value)], 1)
    return torch.cat([remembered, a["inputs"]])


def _by_head(qkv, a):
    """Queries, keys and values, each [heads, tokens, size]."""
    key_channels, group = a["KEY_HEADS"] * a["KEY_SIZE"], a["HEADS"] // a["KEY_HEADS"]
    query, key, value = qkv.float().tensor_split([key_channels, 2 * key_channels], 1)
    query, key = (x.unflatten(1, (a["KEY_HEADS"], -1)).repeat_interleave(group, 1) for x in (query, key))
    return [x.transpose(0, 1) for x in (query, key, value.unflatten(1, (a["HEADS"], -1)))]


STAND_INS = {
    "_grouped_matmul_kernel": grouped_matmul,
    "_combine_routes_kernel": combine_routes,
    "_delta_convolution_kernel": delta_convolution,
    "_delta_chunk_kernel": delta_chunk,
    "_delta_recurrence_kernel": delta_recurrence,
}
