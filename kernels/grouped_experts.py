"""The experts of a mixture, all at once: one sort and three launches, however many experts there are.

A *route* is one token's visit to one of its top-k experts. Routes are sorted by expert, so that each expert's are a
run of rows in two grouped matmuls. The first gathers its tokens as it reads them, and applies the activation. A last
kernel adds up each token's routes in a fixed order, with no atomics, so results repeat exactly. Nothing here needs
the host to know how many routes an expert has.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, ceil_div, check_device, check_tensor, jit, launch, power_of_two, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, activate
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.primitives import dot, downcast
from mmlu_fast.kernels.storage_checks import check_storage

_TILES_TOGETHER = 8  # tiles of rows that run side by side, and so share each block of weights in the L2 cache
_LEAST_BLOCK_EXPERTS = 512  # one binary serves any number of experts up to this


class Gating(NamedTuple):
    """How an expert's gate and up projections become `activation(gate) * (up + up_offset)`."""

    activation: Activation = "silu"
    interleaved: bool = False  # gate and up alternate among the outputs; otherwise all of the gate comes first
    slope: float = 1.0  # "silu" is gate * sigmoid(slope * gate)
    limit: float | None = None  # first clamps the gate from above, and up from both sides
    up_offset: float = 0.0


class Experts(NamedTuple):
    """Stacked weights, with any strides: a model that stores them transposed passes `weight.mT`."""

    gate_up: Tensor  # [experts, 2 * intermediate size, hidden size]
    down: Tensor  # [experts, hidden size, intermediate size]
    gate_up_bias: Tensor | None = None  # [experts, 2 * intermediate size]
    down_bias: Tensor | None = None  # [experts, hidden size]
    gating: Gating = Gating()


class Routes(NamedTuple):
    """What `sort_routes` gives. A route's number is `token * top_k + its place among the token's experts`."""

    weights: Tensor  # [tokens, top_k]
    order: Tensor  # int64 [routes]: the route in each sorted row
    rows: Tensor  # int64 [routes]: each route's sorted row
    starts: Tensor  # int64 [experts + 1]: the row at which each expert's routes begin

    def of_experts(self, first: int, count: int) -> Routes:
        """For weights that hold only those experts."""
        return self._replace(starts=self.starts[first : first + count + 1])


def sort_routes(top_k_index: Tensor, top_k_weights: Tensor, experts: int) -> Routes:
    """Sort a router's choices, both [tokens, top_k], by expert. An index outside the experts is routed nowhere."""
    if (
        top_k_index.ndim != 2
        or top_k_index.shape != top_k_weights.shape
        or top_k_index.dtype not in (torch.int32, torch.int64)
    ):
        raise ValueError(
            f"top_k_index must be integers of shape {list(top_k_weights.shape)}, "
            f"not {top_k_index.dtype} {list(top_k_index.shape)}"
        )
    sorted_experts, order = top_k_index.flatten().sort(stable=True)
    counted = torch.arange(max(order.shape[0], experts + 1), device=order.device)
    rows = torch.empty_like(order).scatter_(0, order, counted[: order.shape[0]])
    starts = torch.searchsorted(sorted_experts, counted[: experts + 1])
    return Routes(weights=top_k_weights.contiguous(), order=order, rows=rows, starts=starts)


def grouped_experts(
    hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: Experts, *, backend: Backend = "auto"
) -> Tensor:
    """Each token's weighted sum over its experts, where an expert is `down(gating(gate_up(x)))`.

    Args:
        hidden_states: [tokens, hidden size].
        top_k_index: Integers, [tokens, top_k]: each token's experts.
        top_k_weights: [tokens, top_k].
        experts: In the dtype of `hidden_states`.

    Returns:
        [tokens, hidden size], summed in float32 and then rounded to the dtype of `hidden_states`.
    """
    return _OPERATOR(hidden_states, top_k_index, top_k_weights, *experts[:4], *experts.gating, backend)


def add_experts_(
    total: Tensor, hidden_states: Tensor, routes: Routes, experts: Experts, rows: range, *, backend: Backend = "auto"
) -> Tensor:
    """Add some routes' part of `grouped_experts` into a sum, for experts that are streamed a group at a time.

    Args:
        total: Contiguous float32 [tokens, hidden size]. It is returned.
        hidden_states: [tokens, hidden size].
        routes: From `sort_routes(...).of_experts(...)`, for the experts given.
        experts: The group.
        rows: The sorted rows to compute. Those of other experts are left out. The work space is
            `len(rows) * (hidden size + intermediate size)` values.
    """
    _OPERATOR_ADD(total, hidden_states, *routes, rows.start, rows.stop, *experts[:4], *experts.gating, backend)
    return total


def _grouped_experts(
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    slope: float,
    limit: float | None,
    up_offset: float,
    backend: str,
) -> Tensor:
    gating = Gating(cast(Activation, activation), interleaved, slope, limit, up_offset)
    experts = Experts(gate_up, down, gate_up_bias, down_bias, gating)
    _check_experts(hidden_states, experts)
    routes = sort_routes(top_k_index, top_k_weights, len(gate_up))
    return _dispatch(backend, hidden_states, None, routes, experts, range(len(routes.order)))


def _add_experts(
    total: Tensor,
    hidden_states: Tensor,
    weights: Tensor,
    order: Tensor,
    rows: Tensor,
    starts: Tensor,
    first_row: int,
    end_row: int,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    slope: float,
    limit: float | None,
    up_offset: float,
    backend: str,
) -> None:
    gating = Gating(cast(Activation, activation), interleaved, slope, limit, up_offset)
    experts = Experts(gate_up, down, gate_up_bias, down_bias, gating)
    _check_experts(hidden_states, experts)
    check_tensor("total", total, tuple(hidden_states.shape))
    check_device("total", total, hidden_states)
    if total.dtype != torch.float32 or not total.is_contiguous():
        raise ValueError("total must be contiguous float32")
    if len(starts) != len(gate_up) + 1:
        raise ValueError(f"the routes are for {len(starts) - 1} experts, but the weights hold {len(gate_up)}")
    if not 0 <= first_row <= end_row <= len(order):
        raise ValueError(f"rows {first_row} to {end_row} are not among the {len(order)} routes")
    _dispatch(backend, hidden_states, total, Routes(weights, order, rows, starts), experts, range(first_row, end_row))


def _check_experts(hidden_states: Tensor, experts: Experts) -> None:
    check_tensor("hidden_states", hidden_states, ("tokens", "hidden size"))
    hidden_size = hidden_states.shape[1]
    check_tensor("down", experts.down, ("experts", hidden_size, "intermediate size"), like=hidden_states)
    count, _, intermediate_size = experts.down.shape
    check_tensor("gate_up", experts.gate_up, (count, 2 * intermediate_size, hidden_size), like=hidden_states)
    if experts.gate_up_bias is not None:
        check_tensor("gate_up_bias", experts.gate_up_bias, (count, 2 * intermediate_size), like=hidden_states)
    if experts.down_bias is not None:
        check_tensor("down_bias", experts.down_bias, (count, hidden_size), like=hidden_states)
    if experts.down.numel() == 0:
        raise ValueError(f"down must hold at least one expert, with no size of 0, not {list(experts.down.shape)}")
    if experts.gating.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {experts.gating.activation!r}")
    if experts.gating.activation != "silu" and experts.gating.slope != 1:
        raise ValueError(f"only silu takes a slope, not {experts.gating.activation}")


class _Specialisation(NamedTuple):
    """All that the compiled kernels depend on, with each size made small for the first-use check."""

    hidden_size: int
    intermediate_size: int
    top_k: int
    gate_up_transposed: bool
    down_transposed: bool
    gate_up_bias: bool
    down_bias: bool
    gating: Gating
    weight_dtype: torch.dtype
    adds: bool


def _dispatch(
    backend: str, hidden_states: Tensor, total: Tensor | None, routes: Routes, experts: Experts, rows: range
) -> Tensor:
    check_tensor("top_k_weights", routes.weights, (len(hidden_states), "top_k"))
    for name, tensor in routes._asdict().items():
        check_storage(f"the routes' {name}", tensor)
        check_device(f"the routes' {name}", tensor, hidden_states)
    _, hidden_size, intermediate_size = experts.down.shape
    specialisation = _Specialisation(
        # The kernels depend only on what divides a size, which the remainder keeps.
        hidden_size=min(hidden_size, 256 + hidden_size % 256),
        intermediate_size=min(intermediate_size, 256 + intermediate_size % 256),
        top_k=routes.weights.shape[1],
        gate_up_transposed=experts.gate_up.stride(2) != 1,
        down_transposed=experts.down.stride(2) != 1,
        gate_up_bias=experts.gate_up_bias is not None,
        down_bias=experts.down_bias is not None,
        gating=experts.gating,
        weight_dtype=routes.weights.dtype,
        adds=total is not None,
    )
    order = backend_order(backend, hidden_states, native_fits=False, library="torch")
    return _KERNEL(order, (specialisation,), hidden_states.contiguous(), total, routes, experts, rows)


def _run(
    backend: str, hidden_states: Tensor, total: Tensor | None, routes: Routes, experts: Experts, rows: range
) -> Tensor:
    if backend == "torch" or not rows:
        sums = torch.zeros_like(hidden_states, dtype=torch.float32) if total is None else total
        add_experts_reference(sums, hidden_states, routes, experts, rows)
        return sums.to(hidden_states.dtype) if total is None else total

    activations = _grouped_matmul(hidden_states, experts.gate_up, experts.gate_up_bias, routes, rows, experts.gating)
    outputs = _grouped_matmul(activations, experts.down, experts.down_bias, routes, rows, gating=None)
    del activations
    tokens, hidden_size = hidden_states.shape
    result = torch.empty_like(hidden_states) if total is None else total
    block_columns = min(power_of_two(hidden_size), 256)
    block_tokens = 2048 // block_columns
    launch(
        _combine_routes_kernel,
        (ceil_div(tokens, block_tokens),),
        outputs,
        result=result,
        weights=routes.weights,
        route_rows=routes.rows,
        starts=routes.starts,
        experts=len(experts.down),
        first_row=rows.start,
        end_row=rows.stop,
        tokens=tokens,
        hidden_size=hidden_size,
        TOP_K=routes.weights.shape[1],
        ADDS=total is not None,
        BLOCK_TOKENS=block_tokens,
        BLOCK_TOP_K=power_of_two(routes.weights.shape[1]),
        BLOCK_COLUMNS=block_columns,
        num_warps=8,
    )
    return result


def _grouped_matmul(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, rows: range, gating: Gating | None
) -> Tensor:
    """[rows, outputs]. With `gating`, `inputs` goes by token and the outputs are halved; without, by sorted row."""
    experts, weight_rows, input_size = weight.shape
    output = inputs.new_empty((len(rows), weight_rows // 2 if gating else weight_rows))
    tile = tuning.experts_tile(weight)
    # Each expert's last tile may be partly empty, so this many are enough however the rows are shared out.
    tiles = len(rows) // tile.rows + experts
    form = gating or Gating()
    launch(
        _grouped_matmul_kernel,
        (tiles * ceil_div(weight_rows, tile.columns),),
        inputs,
        weight=weight,
        bias=None if bias is None else bias.contiguous(),
        output=output,
        order=routes.order if gating else None,
        starts=routes.starts,
        experts=experts,
        first_row=rows.start,
        end_row=rows.stop,
        tiles=tiles,
        input_size=input_size,
        output_size=output.shape[1],
        expert_stride=weight.stride(0),
        output_stride=weight.stride(1),
        input_stride=weight.stride(2),
        TOP_K=routes.weights.shape[1] if gating else 1,
        GATED=gating is not None,
        INTERLEAVED=form.interleaved,
        GELU=form.activation == "gelu_tanh",
        SLOPE=float(form.slope),
        LIMIT=None if form.limit is None else float(form.limit),
        UP_OFFSET=float(form.up_offset),
        WHOLE_STEPS=input_size % tile.block_k == 0,
        TILES_TOGETHER=_TILES_TOGETHER,
        BLOCK_EXPERTS=power_of_two(experts, _LEAST_BLOCK_EXPERTS),
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


def _examples(noise: Noise, like: _Specialisation) -> Iterator[tuple[Any, ...]]:
    """Of four experts, the second has no routes, and the others end in ragged tiles. A sum takes only some rows."""
    hidden_size, intermediate_size = like.hidden_size, like.intermediate_size
    tokens = 3 + 400 // like.top_k

    def weight(outputs: int, inputs: int, transposed: bool) -> Tensor:
        return (noise(4, inputs, outputs).mT if transposed else noise(4, outputs, inputs)) * inputs**-0.5

    hidden_states = noise(tokens, hidden_size)
    experts = Experts(
        gate_up=weight(2 * intermediate_size, hidden_size, like.gate_up_transposed),
        down=weight(hidden_size, intermediate_size, like.down_transposed),
        gate_up_bias=noise(4, 2 * intermediate_size) if like.gate_up_bias else None,
        down_bias=noise(4, hidden_size) if like.down_bias else None,
        gating=like.gating,
    )
    top_k_index = noise(tokens, like.top_k, 3).argmax(2)
    top_k_index += top_k_index > 0
    # Two back ends may round an expert's output to neighbouring values, which must not show in a float32 sum.
    rounded_terms = like.adds and hidden_states.dtype != torch.float32
    top_k_weights = noise(tokens, like.top_k).sigmoid() / like.top_k * (2**-7 if rounded_terms else 1)
    routes = sort_routes(top_k_index, top_k_weights.to(like.weight_dtype), experts=4)
    if like.adds:
        yield hidden_states, noise(tokens, hidden_size).float() / 64, routes, experts, range(7, len(routes.order) - 9)
    else:
        yield hidden_states, None, routes, experts, range(len(routes.order))


_KERNEL = Kernel("grouped_experts", _run, _examples, overwrites=1)
_OPERATOR = Operator("grouped_experts", _grouped_experts, lambda states, *_: states.new_empty(states.shape))
_OPERATOR_ADD = Operator("add_experts_", _add_experts, overwrites="total")


def gating_reference(gate_up: Tensor, gating: Gating) -> Tensor:
    """[..., 2 * intermediate size] to [..., intermediate size]."""
    gate, up = (gate_up[..., 0::2], gate_up[..., 1::2]) if gating.interleaved else gate_up.chunk(2, dim=-1)
    if gating.limit is not None:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    if gating.activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * (up + gating.up_offset)
    return gate * torch.sigmoid(gating.slope * gate) * (up + gating.up_offset)


@torch.no_grad()
def add_experts_reference(
    total: Tensor, hidden_states: Tensor, routes: Routes, experts: Experts, rows: range
) -> Tensor:
    """`add_experts_` in plain PyTorch, an expert at a time. On a GPU the host waits for the routes."""
    bounds = routes.starts.clamp(rows.start, rows.stop).tolist()
    for expert, (start, end) in enumerate(pairwise(bounds)):
        if start == end:
            continue
        chosen = routes.order[start:end]
        tokens = chosen // routes.weights.shape[1]
        gate_up_bias = None if experts.gate_up_bias is None else experts.gate_up_bias[expert]
        down_bias = None if experts.down_bias is None else experts.down_bias[expert]
        gate_up = F.linear(hidden_states[tokens], experts.gate_up[expert], gate_up_bias)
        activations = gating_reference(gate_up.float(), experts.gating).to(hidden_states.dtype)
        output = F.linear(activations, experts.down[expert], down_bias)
        total.index_add_(0, tokens, output.float() * routes.weights.flatten()[chosen, None])
    return total


@jit()
def _rows_of_tile(
    tile: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first row, and the end of that expert's rows. Rows are counted from `first_row`.

    Expert e's tiles are numbered from `start // BLOCK_ROWS + e`, which leaves room for them all with no running sum.
    """
    each = tl.arange(0, BLOCK_EXPERTS)
    each_start = tl.load(starts + each, each < experts, other=0).to(tl.int32)
    each_start = tl.minimum(tl.maximum(each_start, first_row), end_row) - first_row
    begun = (each < experts) & (each_start // BLOCK_ROWS + each <= tile)
    expert = tl.maximum(tl.sum(begun.to(tl.int32), 0) - 1, 0)
    start = tl.minimum(tl.maximum(tl.load(starts + expert).to(tl.int32), first_row), end_row) - first_row
    end = tl.minimum(tl.maximum(tl.load(starts + expert + 1).to(tl.int32), first_row), end_row) - first_row
    place = tile - (start // BLOCK_ROWS + expert)  # negative among the rows before the first expert's
    return expert, tl.where(place < 0, end, start + place * BLOCK_ROWS), end


@jit("starts", "experts", "first_row", "end_row", "tiles")
def _grouped_matmul_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    tiles: tl.tensor,
    input_size: tl.tensor,
    output_size: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    TILES_TOGETHER: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of one expert's rows, times a block of its weight. A gated block is half gate and half up."""
    BLOCK_OUTPUTS: tl.constexpr = BLOCK_COLUMNS // 2 if GATED else BLOCK_COLUMNS
    programs_together = TILES_TOGETHER * tl.cdiv(output_size, BLOCK_OUTPUTS)
    first_tile = tl.program_id(0) // programs_together * TILES_TOGETHER
    tiles_here = tl.minimum(tiles - first_tile, TILES_TOGETHER)
    tile = first_tile + tl.program_id(0) % programs_together % tiles_here
    block = tl.program_id(0) % programs_together // tiles_here
    expert, start, end = _rows_of_tile(tile, starts, experts, first_row, end_row, BLOCK_EXPERTS, BLOCK_ROWS)
    if start >= end:
        return

    row = start + tl.arange(0, BLOCK_ROWS)
    source = tl.minimum(row, end - 1).to(tl.int64)  # rows past the end repeat the last, so loads need no mask
    if order is not None:
        source = tl.load(order + first_row + source) // TOP_K
    lane = tl.arange(0, BLOCK_COLUMNS)
    if GATED and not INTERLEAVED:
        within_half = block * BLOCK_OUTPUTS + lane % BLOCK_OUTPUTS
        column = lane // BLOCK_OUTPUTS * output_size + within_half
        in_weight = within_half < output_size
    else:
        column = block * BLOCK_COLUMNS + lane
        in_weight = column < output_size * (2 if GATED else 1)
    k = tl.arange(0, BLOCK_K)
    inputs += source[:, None] * input_size + k[None, :]
    weight += expert.to(tl.int64) * expert_stride
    weight += column.to(tl.int64)[None, :] * output_stride + k.to(tl.int64)[:, None] * input_stride

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for step in range(0, input_size, BLOCK_K):
        if WHOLE_STEPS:
            x = tl.load(inputs)
            w = tl.load(weight, in_weight[None, :], other=0.0)
        else:
            x = tl.load(inputs, k[None, :] < input_size - step, other=0.0)
            w = tl.load(weight, in_weight[None, :] & (k[:, None] < input_size - step), other=0.0)
        total = dot(x, w, total)
        inputs += BLOCK_K
        weight += tl.cast(input_stride, tl.int64) * BLOCK_K
    if bias is not None:
        bias += expert.to(tl.int64) * output_size * (2 if GATED else 1)
        total += tl.load(bias + column, in_weight, other=0.0).to(tl.float32)[None, :]

    if GATED:
        if INTERLEAVED:
            gate, up = tl.split(tl.reshape(total, (BLOCK_ROWS, BLOCK_OUTPUTS, 2)))
        else:
            gate, up = tl.split(tl.permute(tl.reshape(total, (BLOCK_ROWS, 2, BLOCK_OUTPUTS)), (0, 2, 1)))
        if LIMIT is not None:  # by comparisons, which let a NaN through
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = activate(gate, GELU, SLOPE) * (up + UP_OFFSET)
    else:
        result = total
    output_column = (block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    cells = output + row.to(tl.int64)[:, None] * output_size + output_column
    tl.store(cells, downcast(result, output.dtype.element_ty), (row < end)[:, None] & (output_column < output_size))


@jit("starts", "experts", "first_row", "end_row", "tokens")
def _combine_routes_kernel(
    outputs: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    route_rows: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    tokens: tl.tensor,
    hidden_size: tl.tensor,
    TOP_K: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Each token's weighted sum over those of its routes that were computed. A sum that has none is not touched."""
    low = tl.maximum(tl.load(starts), first_row)
    high = tl.minimum(tl.load(starts + experts), end_row)
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    live = token < tokens
    if ADDS:
        place = tl.arange(0, BLOCK_TOP_K)[None, :]
        all_rows = tl.load(route_rows + token * TOP_K + place, live & (place < TOP_K), other=-1)
        routed = tl.max(((low <= all_rows) & (all_rows < high)).to(tl.int32), 1)
        if tl.max(routed, 0) == 0:
            return
        live = routed[:, None] > 0

    for first_column in range(0, hidden_size, BLOCK_COLUMNS):
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        cells = result + token * hidden_size + column
        mask = live & (column < hidden_size)
        if ADDS:
            total = tl.load(cells, mask, other=0.0)
        else:
            total = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
        for PLACE in tl.static_range(TOP_K):
            row = tl.load(route_rows + token * TOP_K + PLACE, live, other=-1)
            computed = (low <= row) & (row < high)
            weight = tl.load(weights + token * TOP_K + PLACE, computed, other=0.0).to(tl.float32)
            output = tl.load(outputs + (row - first_row) * hidden_size + column, computed & mask, other=0.0)
            total += weight * output.to(tl.float32)
        tl.store(cells, downcast(total, result.dtype.element_ty), mask)
