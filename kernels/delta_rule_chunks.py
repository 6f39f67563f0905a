"""The gated delta rule's Triton back end, which turns a chunk of tokens into matmuls.

Within a chunk let G be the running sum of the log decay, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state
before it. The tokens' corrections U, their outputs O and the next state are

    U = (I + beta * strictly_lower(D * K K^T))^-1 beta (V - exp(G) K S)
    O = exp(G) Q S + (D * Q K^T) U
    S = exp(G[-1]) S + (D[-1] K)^T U

Three kernels compute that. The convolution runs over all tokens in parallel, and the two chunk-sized matrices that do
not involve S over all chunks. The recurrence keeps S in registers, in parallel over heads, blocks of values and lanes.
Only that last kernel writes the states, so another back end can still take over if a launch fails.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import ceil_div, jit, launch, power_of_two, tl
from mmlu_fast.kernels.delta_rule_plan import StateSlots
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
    shape = {
        "KEY_HEADS": sizes.key_heads,
        "HEADS": sizes.heads,
        "KEY_SIZE": sizes.key_size,
        "VALUE_SIZE": sizes.value_size,
    }
    block_keys = power_of_two(sizes.key_size, 16)

    qkv = torch.empty_like(inputs)
    block_size = power_of_two(max(sizes.key_size, sizes.value_size))
    block_tokens = max(1, _CONVOLUTION_VALUES // block_size)
    launch(
        _delta_convolution_kernel,
        (ceil_div(tokens, block_tokens), 2 * sizes.key_heads + sizes.heads),
        inputs,
        states=states,
        filters=filters,
        windows=plan.windows,
        qkv=qkv,
        tokens=tokens,
        slots=slots.needed,
        **shape,
        TAPS=sizes.taps,
        BLOCK_TOKENS=block_tokens,
        BLOCK_SIZE=block_size,
    )

    inverses, scores = (inputs.new_empty((tokens, sizes.heads, tile.rows)) for _ in range(2))
    summed_decay = torch.empty_like(log_decay)
    launch(
        _delta_chunk_kernel,
        (len(plan.chunks), sizes.key_heads),
        qkv,
        log_decay=log_decay,
        beta=beta,
        chunks=plan.chunks,
        inverses=inverses,
        scores=scores,
        summed_decay=summed_decay,
        **shape,
        BLOCK_KEYS=block_keys,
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
        inputs=inputs,
        remembered=plan.remembered,
        slots=slots.needed,
        **shape,
        BLOCK_KEYS=block_keys,
        STATE_SIZE=states.shape[2],
        TAPS=sizes.taps,
        BLOCK_HISTORY=power_of_two(2 * sizes.key_size + sizes.value_size),
        CHUNK=tile.rows,
        BLOCK_VALUES=block_values,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if lanes > 1:
        states.copy_(lane_states[-slots.needed :])
    return output


@jit()
def _history_offset(
    row: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Where in the states a value head keeps its query, key and value of a remembered input, as the plan numbers it."""
    ROW_SIZE: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    STATE_SIZE: tl.constexpr = KEY_SIZE * VALUE_SIZE + (TAPS - 1) * ROW_SIZE
    slot, tap = row // (TAPS - 1), row % (TAPS - 1)
    return (slot * HEADS + head) * STATE_SIZE + KEY_SIZE * VALUE_SIZE + tap * ROW_SIZE


@jit("tokens", "slots")
def _delta_convolution_kernel(
    inputs: tl.tensor,
    states: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    qkv: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """For one head: the convolution over each token's ancestors, SiLU, and unit length for a query or a key."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    live = token < tokens
    head = tl.program_id(1)  # the queries' heads, then the keys', then the values'
    is_value = head >= 2 * KEY_HEADS
    key_heads_before = tl.minimum(head, 2 * KEY_HEADS)
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    channel = key_heads_before * KEY_SIZE + (head - key_heads_before) * VALUE_SIZE + column
    in_head = column < (KEY_SIZE if KEY_SIZE == VALUE_SIZE else tl.where(is_value, VALUE_SIZE, KEY_SIZE))
    value_head = tl.where(is_value, head - 2 * KEY_HEADS, head % KEY_HEADS * (HEADS // KEY_HEADS))
    history_column = key_heads_before // KEY_HEADS * KEY_SIZE + column

    total = tl.zeros((BLOCK_TOKENS, BLOCK_SIZE), tl.float32)
    for TAP in tl.static_range(TAPS):
        source = tl.load(windows + token * TAPS + TAP, live, other=0).to(tl.int64)
        in_pack = source - slots * (TAPS - 1)
        x = tl.load(inputs + in_pack * CHANNELS + channel, live & in_head & (in_pack >= 0), other=0.0).to(tl.float32)
        if TAP < TAPS - 1:  # the last is the token itself
            history = states + _history_offset(source, value_head, HEADS, KEY_SIZE, VALUE_SIZE, TAPS)
            x += tl.load(history + history_column, live & in_head & (in_pack < 0), other=0.0)
        total += x * tl.load(filters + TAP * CHANNELS + channel, in_head, other=0.0)
    total = activate(total, False)
    if not is_value:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(qkv + token * CHANNELS + channel, downcast(total, qkv.dtype.element_ty), live & in_head)


@jit()
def _save_history(
    inputs: tl.tensor,
    states: tl.tensor,
    remembered: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one value head: write the convolution's last inputs into each slot that the pack has stored.

    After a short branch some come from another slot. A token has passed since, so each of those moves to an earlier
    tap. Going through the taps in order therefore reads everything before it is overwritten.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    column = tl.arange(0, BLOCK)
    in_row = column < 2 * KEY_SIZE + VALUE_SIZE
    key_channel = (column // KEY_SIZE * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + column % KEY_SIZE
    value_channel = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column - 2 * KEY_SIZE
    channel = tl.where(column < 2 * KEY_SIZE, key_channel, value_channel)
    for TAP in tl.static_range(TAPS - 1):
        for slot in range(slots):
            row = tl.cast(slot, tl.int64) * (TAPS - 1) + TAP
            source = tl.load(remembered + row).to(tl.int64)
            if source != row:
                in_pack = source - slots * (TAPS - 1)
                if in_pack >= 0:
                    x = tl.load(inputs + in_pack * CHANNELS + channel, in_row).to(tl.float32)
                else:
                    older = states + _history_offset(source, head, HEADS, KEY_SIZE, VALUE_SIZE, TAPS)
                    x = tl.load(older + column, in_row)
                tl.store(states + _history_offset(row, head, HEADS, KEY_SIZE, VALUE_SIZE, TAPS) + column, x, in_row)
        tl.debug_barrier()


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
    """For one chunk, and the value heads of one key head: G, the scores D * Q K^T, and the inverse in U times beta."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    start = tl.load(chunks + 2 * tl.program_id(0)).to(tl.int64)
    length = tl.load(chunks + 2 * tl.program_id(0) + 1) - start
    key_head = tl.program_id(1)
    step = tl.arange(0, CHUNK)
    live = step < length
    i, j = step[:, None], step[None, :]

    queries = qkv + start * CHANNELS + key_head * KEY_SIZE
    q = _load_rows(queries, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
    k = _load_rows(queries + KEY_HEADS * KEY_SIZE, live, CHANNELS, KEY_SIZE, BLOCK_KEYS)
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    queries_by_keys, keys_by_keys = dot(q, tl.trans(k), zeros), dot(k, tl.trans(k), zeros)

    for member in range(GROUP):
        cell = (start + step) * HEADS + key_head * GROUP + member
        in_matrix = cell[:, None] * CHUNK + j
        token_decay = tl.load(log_decay + cell, live, other=0.0)
        summed = tl.cumsum(tl.where(token_decay < -60.0, -60.0, token_decay), 0)  # lower would only swamp the sum
        tl.store(summed_decay + cell, summed, live)
        decay = tl.exp(tl.where(j <= i, summed[:, None] - summed[None, :], float("-inf")))
        tl.store(scores + in_matrix, downcast(queries_by_keys * decay, dtype), live[:, None])

        token_beta = tl.load(beta + cell, live, other=0.0)
        lower = tl.where(j < i, keys_by_keys * decay * token_beta[:, None], 0.0)
        # Every entry is at most about 1, for which float16 has three more bits than bfloat16.
        inverse = _inverse_with_unit_diagonal(lower.to(tl.float32 if dtype == tl.float32 else tl.float16), length)
        tl.store(inverses + in_matrix, downcast(inverse * token_beta[None, :], dtype), live[:, None])


@jit()
def _inverse_with_unit_diagonal(lower: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Of I + `lower`, in float32, where `lower` is strictly lower triangular and 0 from row `length` on.

    The inverse of a block [[A, 0], [C, B]] is [[A', 0], [-B' C A', B']], so the inverted blocks double in size.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower.to(tl.float32), 0.0))
    size = 2
    while size < length:
        joining = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), -lower, 0.0).to(lower.dtype)
        blocks = inverse.to(lower.dtype)
        inverse = dot(dot(blocks, joining, tl.zeros_like(inverse)).to(lower.dtype), blocks, inverse)
        size *= 2
    return inverse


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
    inputs: tl.tensor,
    remembered: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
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
    lane_states += lane.to(tl.int64) * slots * SLOT_STRIDE
    if (first_value == 0) & (lane == tl.num_programs(2) - 1):  # the last lane's slots are the ones that are kept
        _save_history(
            inputs, lane_states, remembered, slots, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, BLOCK_HISTORY
        )
    lane_states += head * STATE_SIZE + first_value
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
