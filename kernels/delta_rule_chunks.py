"""The gated delta rule's Triton back end, which turns a chunk of tokens into matmuls.

Within a chunk let G be the running sum of the log decay, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state
before it. The tokens' corrections U, their outputs O and the next state are

    U = (I + beta * strictly_lower(D * K K^T))^-1 beta (V - exp(G) K S)
    O = exp(G) Q S + (D * Q K^T) U
    S = exp(G[-1]) S + (D[-1] K)^T U

Three kernels compute that. The convolution runs over all tokens in parallel, and the two chunk-sized matrices that do
not involve S over all chunks. The recurrence keeps S in registers, in parallel over heads, blocks of values and lanes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import ceil_div, jit, launch, power_of_two, tl
from mmlu_fast.kernels.delta_rule_plan import ChunkPlan, StateSlots
from mmlu_fast.kernels.gated_activation import activate
from mmlu_fast.kernels.primitives import dot, downcast

LEAST_LANE_TOKENS = 2048  # a lane may have to repeat a few-shot prefix, of about 1,000 tokens
_WANTED_PROGRAMS = 256  # of the recurrence: two for each of an H100's 132 SMs
_CONVOLUTION_VALUES = 2048  # for each program


class DeltaSizes(NamedTuple):
    key_heads: int
    heads: int  # of values; several may share a head of queries and keys
    key_size: int
    value_size: int
    taps: int  # of the convolution


def run_chunks(
    inputs: Tensor,
    filters: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    slots: StateSlots,
    states: Tensor,
    sizes: DeltaSizes,
) -> Tensor:
    """`gated_delta_rule` on contiguous tensors, with float32 `filters` ([taps, channels]), `log_decay` and `beta`."""
    tokens = len(inputs)
    tile = tuning.delta_rule_tile(inputs, sizes.key_size)
    block_values = min(power_of_two(sizes.value_size, 16), tile.columns)
    value_blocks = ceil_div(sizes.value_size, block_values)
    lanes = max(1, min(ceil_div(_WANTED_PROGRAMS, sizes.heads * value_blocks), tokens // LEAST_LANE_TOKENS))
    plan = slots.plan(chunk_tokens=tile.rows, lanes=lanes, taps=sizes.taps, device=inputs.device)
    lanes = len(plan.lane_starts) - 1
    states = states[: slots.needed]
    history = _history_in(states, sizes)
    remembered = _by_channel(history, sizes).to(inputs.dtype)
    shape = {
        "KEY_HEADS": sizes.key_heads,
        "HEADS": sizes.heads,
        "KEY_SIZE": sizes.key_size,
        "VALUE_SIZE": sizes.value_size,
        "BLOCK_KEYS": power_of_two(sizes.key_size, 16),
    }

    qkv = torch.empty_like(inputs)
    block_tokens = max(1, _CONVOLUTION_VALUES // power_of_two(max(sizes.key_size, sizes.value_size)))
    launch(
        _delta_convolution_kernel,
        (ceil_div(tokens, block_tokens), 2 * sizes.key_heads + sizes.heads),
        inputs,
        remembered=remembered,
        filters=filters,
        windows=plan.windows,
        qkv=qkv,
        tokens=tokens,
        remembered_rows=len(remembered),
        **shape,
        TAPS=sizes.taps,
        BLOCK_TOKENS=block_tokens,
        BLOCK_VALUES=power_of_two(sizes.value_size),
    )

    inverses, scores = (inputs.new_empty((tokens, sizes.heads, tile.rows)) for _ in range(2))
    summed_decay = torch.empty_like(log_decay)
    launch(
        _delta_chunk_kernel,
        (len(plan.chunks), sizes.heads),
        qkv,
        log_decay=log_decay,
        beta=beta,
        chunks=plan.chunks,
        inverses=inverses,
        scores=scores,
        summed_decay=summed_decay,
        **shape,
        CHUNK=tile.rows,
        num_warps=tile.warps,
        num_stages=1,
    )

    lane_states = states if lanes == 1 else states.repeat(lanes, 1, 1)
    output = inputs.new_empty((tokens, sizes.heads, sizes.value_size))
    launch(
        _delta_recurrence_kernel,
        (value_blocks, sizes.heads, lanes),
        qkv,
        inverses=inverses,
        scores=scores,
        summed_decay=summed_decay,
        segments=plan.segments,
        lane_starts=plan.lane_starts,
        lane_states=lane_states,
        output=output,
        slots=slots.needed,
        **shape,
        STATE_SIZE=states.shape[2],
        CHUNK=tile.rows,
        BLOCK_VALUES=block_values,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if lanes > 1:
        states.copy_(lane_states[-slots.needed :])
    _remember(history, remembered, inputs, plan, sizes)
    return output


def _history_in(states: Tensor, sizes: DeltaSizes) -> Tensor:
    """A view of the convolution's last inputs: [slots, taps - 1, heads, a query, a key and a value]."""
    history = states[:, :, sizes.key_size * sizes.value_size :]
    return history.unflatten(2, (sizes.taps - 1, 2 * sizes.key_size + sizes.value_size)).transpose(1, 2)


def _by_channel(history: Tensor, sizes: DeltaSizes) -> Tensor:
    """What the slots remember of the convolution's inputs, as rows like the pack's: [slots * (taps - 1), channels]."""
    queries, keys, values = history.tensor_split([sizes.key_size, 2 * sizes.key_size], dim=3)
    group = sizes.heads // sizes.key_heads
    parts = queries[:, :, ::group], keys[:, :, ::group], values
    return torch.cat([part.flatten(2) for part in parts], dim=2).flatten(0, 1)


def _remember(history: Tensor, remembered: Tensor, inputs: Tensor, plan: ChunkPlan, sizes: DeltaSizes) -> None:
    """Write into `history` the convolution's last inputs before each slot's next token."""
    if sizes.taps == 1:
        return
    token = plan.remembered - len(remembered)
    older = remembered.index_select(0, plan.remembered.clamp(max=len(remembered) - 1))
    rows = torch.where(token[:, None] >= 0, inputs.index_select(0, token.clamp(min=0)), older)
    key_channels = sizes.key_heads * sizes.key_size
    targets = history.tensor_split([sizes.key_size, 2 * sizes.key_size], dim=3)
    for target, part in zip(targets, rows.tensor_split([key_channels, 2 * key_channels], dim=1), strict=True):
        heads = part.view(*target.shape[:2], -1, 1, target.shape[3])
        target.unflatten(2, (heads.shape[2], -1)).copy_(heads)  # a key head goes to each value head of its group


@jit()
def _convolve_head(
    inputs: tl.tensor,
    remembered: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    qkv: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    remembered_rows: tl.tensor,
    first_channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    channel = first_channel + column
    mask = live[:, None] & (column < SIZE)
    total = tl.zeros((token.shape[0], BLOCK), tl.float32)
    for TAP in tl.static_range(TAPS):
        source = tl.load(windows + token * TAPS + TAP, live, other=0).to(tl.int64)[:, None]
        in_pack = source - remembered_rows
        newer = tl.load(inputs + in_pack * CHANNELS + channel, mask & (in_pack >= 0), other=0.0)
        older = tl.load(remembered + source * CHANNELS + channel, mask & (in_pack < 0), other=0.0)
        weight = tl.load(filters + TAP * CHANNELS + channel, column < SIZE, other=0.0)
        total += tl.where(in_pack >= 0, newer, older).to(tl.float32) * weight
    total = activate(total, False)
    if NORMALISE:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(qkv + token[:, None] * CHANNELS + channel, downcast(total, qkv.dtype.element_ty), mask)


@jit("tokens", "remembered_rows")
def _delta_convolution_kernel(
    inputs: tl.tensor,
    remembered: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    qkv: tl.tensor,
    tokens: tl.tensor,
    remembered_rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """For one head: the convolution over each token's ancestors, SiLU, and unit length for a query or a key."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    live = token < tokens
    head = tl.program_id(1)
    if head < 2 * KEY_HEADS:
        first_channel = head * KEY_SIZE
        _convolve_head(
            inputs,
            remembered,
            filters,
            windows,
            qkv,
            token,
            live,
            remembered_rows,
            first_channel,
            CHANNELS,
            TAPS,
            SIZE=KEY_SIZE,
            BLOCK=BLOCK_KEYS,
            NORMALISE=True,
        )
    else:
        first_channel = 2 * KEY_HEADS * KEY_SIZE + (head - 2 * KEY_HEADS) * VALUE_SIZE
        _convolve_head(
            inputs,
            remembered,
            filters,
            windows,
            qkv,
            token,
            live,
            remembered_rows,
            first_channel,
            CHANNELS,
            TAPS,
            SIZE=VALUE_SIZE,
            BLOCK=BLOCK_VALUES,
            NORMALISE=False,
        )


@jit()
def _load_rows(
    first: tl.tensor, live: tl.tensor, STRIDE: tl.constexpr, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """[chunk, BLOCK], from a pointer to the first token's values, with 0 past the chunk's end or the head's."""
    column = tl.arange(0, BLOCK)[None, :]
    cells = first + (tl.arange(0, live.shape[0])[:, None] * STRIDE + column)
    return tl.load(cells, live[:, None] & (column < size), other=0.0)


@jit()
def _delta_chunk_kernel(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    summed_decay: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For one chunk and head: G, the scores D * Q K^T, and the inverse in U with beta multiplied in."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    start = tl.load(chunks + 2 * tl.program_id(0))
    length = tl.load(chunks + 2 * tl.program_id(0) + 1) - start
    head = tl.program_id(1)
    step = tl.arange(0, CHUNK)
    token = start.to(tl.int64) + step
    live = step < length
    cell = token * HEADS + head
    i, j = step[:, None], step[None, :]

    own_decay = tl.load(log_decay + cell, live, other=0.0)
    summed = tl.cumsum(tl.where(own_decay < -60.0, -60.0, own_decay), 0)  # lower is no less, and would swamp the sum
    tl.store(summed_decay + cell, summed, live)
    decay = tl.exp(tl.where(j <= i, summed[:, None] - summed[None, :], float("-inf")))
    queries = qkv + start.to(tl.int64) * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE
    q = _load_rows(queries, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
    k = _load_rows(queries + KEY_HEADS * KEY_SIZE, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    tl.store(scores + cell[:, None] * CHUNK + j, downcast(dot(q, tl.trans(k), zeros) * decay, dtype), live[:, None])

    # The inverse of a block [[A, 0], [C, B]] is [[A', 0], [-B' C A', B']], so the inverted blocks double in size.
    # Every entry is at most about 1, for which float16 has three more bits than bfloat16.
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    own_beta = tl.load(beta + cell, live, other=0.0)
    lower = tl.where(j < i, dot(k, tl.trans(k), zeros) * decay * own_beta[:, None], 0.0).to(operand)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower.to(tl.float32), 0.0))
    size = 2
    while size < length:
        joining = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), -lower, 0.0).to(operand)
        blocks = inverse.to(operand)
        inverse = dot(dot(blocks, joining, zeros).to(operand), blocks, inverse)
        size *= 2
    tl.store(inverses + cell[:, None] * CHUNK + j, downcast(inverse * own_beta[None, :], dtype), live[:, None])


@jit("slots")
def _delta_recurrence_kernel(
    qkv: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    summed_decay: tl.tensor,
    segments: tl.tensor,
    lane_starts: tl.tensor,
    lane_states: tl.tensor,
    output: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """One lane's segments in turn, for some values of one head.

    S, U and O are held transposed. Each is then the left operand of the next matmul, which stays in registers.
    Lanes that repeat a segment write the same bits to its outputs.
    """
    dtype: tl.constexpr = qkv.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    SLOT_STRIDE: tl.constexpr = HEADS * STATE_SIZE
    head = tl.program_id(1)
    lane = tl.program_id(2)
    first_value = tl.program_id(0) * BLOCK_VALUES
    values_left = BLOCK_VALUES if VALUE_SIZE % BLOCK_VALUES == 0 else VALUE_SIZE - first_value
    step = tl.arange(0, CHUNK)
    value_column = tl.arange(0, BLOCK_VALUES)[:, None]
    key_column = tl.arange(0, BLOCK_KEYS)[None, :]
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE
    keys = queries + KEY_HEADS * KEY_SIZE
    values = qkv + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + first_value
    lane_states += lane.to(tl.int64) * slots * SLOT_STRIDE + head * STATE_SIZE + first_value
    in_slot = key_column * VALUE_SIZE + value_column
    in_state = (key_column < KEY_SIZE) & (value_column < values_left)
    zeros = tl.zeros((BLOCK_VALUES, CHUNK), tl.float32)

    first_segment = tl.load(lane_starts + lane)
    state = tl.zeros((BLOCK_VALUES, BLOCK_KEYS), tl.float32)
    if tl.load(segments + 4 * first_segment + 2) == 0:
        state = tl.load(lane_states + in_slot, in_state, other=0.0)
    for segment in range(first_segment, tl.load(lane_starts + lane + 1)):
        start = tl.load(segments + 4 * segment)
        end = tl.load(segments + 4 * segment + 1)
        load = tl.load(segments + 4 * segment + 2).to(tl.int64)
        store = tl.load(segments + 4 * segment + 3).to(tl.int64)
        if load != 0:
            tl.debug_barrier()  # another thread may have stored what this one loads
            state = tl.load(lane_states + load * SLOT_STRIDE + in_slot, in_state, other=0.0)

        for first in range(start, end, CHUNK):
            length = tl.minimum(end - first, CHUNK)
            live = step < length
            row = tl.cast(first, tl.int64) * CHANNELS
            cell = tl.cast(first, tl.int64) * HEADS + head
            summed = tl.load(summed_decay + cell + step * HEADS, live, other=0.0)
            last = tl.load(summed_decay + cell + (length - 1) * HEADS)
            since_start = tl.exp(summed)[None, :]
            before = downcast(state, dtype)

            k = _load_rows(keys + row, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
            v = _load_rows(values + row, live, CHANNELS, values_left, BLOCK_VALUES)
            error = downcast(tl.trans(v).to(tl.float32) - dot(before, tl.trans(k), zeros) * since_start, dtype)
            q = _load_rows(queries + row, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
            mixed = dot(before, tl.trans(q), zeros) * since_start
            inverse = _load_rows(inverses + cell * CHUNK, live, HEADS * CHUNK, CHUNK, CHUNK)
            correction = dot(error, tl.trans(inverse), zeros)
            score = _load_rows(scores + cell * CHUNK, live, HEADS * CHUNK, CHUNK, CHUNK)
            mixed = dot(downcast(correction, dtype), tl.trans(score), mixed) * KEY_SIZE**-0.5
            cells = output + cell * VALUE_SIZE + first_value + (step[None, :] * HEADS * VALUE_SIZE + value_column)
            tl.store(cells, downcast(mixed, dtype), live[None, :] & (value_column < values_left))
            until_end = tl.exp(last - summed)[None, :]
            state = dot(downcast(correction * until_end, dtype), k, state * tl.exp(last))

        if store != 0:
            tl.debug_barrier()
            tl.store(lane_states + store * SLOT_STRIDE + in_slot, state, in_state)
    tl.debug_barrier()
    tl.store(lane_states + in_slot, state, in_state)
