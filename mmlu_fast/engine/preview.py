"""What a run would do and cost, with no weight read."""

import math
from functools import partial
from typing import Any

import numpy as np

from mmlu_fast.engine.dry_run import dry_run
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.memory.plan import TREE_PATHS, MemoryPlan
from mmlu_fast.engine.packing.packs import split_tree
from mmlu_fast.engine.packing.stages import Stages
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.plan import plan_memory
from mmlu_fast.queries import Share


def estimate_run(engine: Engine, queries: QueryStream) -> dict[str, Any]:
    """The figures that `mmlu-fast plan` prints. Padding is not counted, so on `cached` and `plain` they are low."""
    handle, fallback = engine.handle, engine.fallback_order()
    longest = max(query.fed_tokens(handle.encoder_decoder) for group in queries for query in group)
    longest = min(longest, queries.wanted.max_length)
    if generates := queries.wanted.new_tokens > 0:
        fallback.skip_tree_paths()
    fallback.skip_unsupported(longest)
    plan_for = partial(plan_memory, engine, longest=longest, generates=generates, from_config=True)
    plan_for(path=fallback.current)  # a refusal comes before any wait
    if handle.checkpoint and engine.structure.blocks:
        dry_run(fallback, handle.checkpoint, longest=longest)
    plan = plan_for(path=fallback.current)
    size, stored = engine.source.estimated_sizes

    shares = fallback.current in (*TREE_PATHS, "cached")
    waves: list[int] = []  # each one's tokens
    pairs = 0  # of a query and a key that it sees
    for stage in Stages(queries, decoder_start=handle.decoder_start, share=Share(), wave_tokens=plan.wave_tokens):
        requests = stage.requests
        most_tokens = plan.wave_tokens or int(requests.input_lengths.sum())
        for wave in split_tree(requests, np.arange(len(requests.lengths)), most_tokens, shares=shares):
            order, shared = requests.sorted(wave) if shares else (wave, 0)
            lengths = requests.input_lengths[order]
            waves.append(int((lengths - shared).sum()))
            pairs += int((lengths * (lengths + 1) - shared * (shared + 1)).sum()) // 2

    read = sent = stored.whole
    if plan.streamed and not plan.keeps_weights:
        chunk_tokens = min(plan.chunk_tokens, plan.segment_tokens_for(longest))
        further_chunks = sum(math.ceil(tokens / chunk_tokens) - 1 for tokens in waves)
        sent = len(waves) * stored.whole + further_chunks * stored.all_experts
        read = len(waves) * stored.whole if plan.keeps_experts else sent
    if plan.streamed:
        sent += sum(waves) * size.between_blocks * (size.sublayer_visits if plan.splits_blocks else size.depth)
    peak, in_host_memory = plan.needs(max(waves))
    return {
        "parameters": engine.structure.base.num_parameters(),
        "format": engine.quantisation,
        "device": str(engine.device),
        "dtype": engine.dtype_name,
        "expected_path": fallback.name,
        "why_no_faster": fallback.reason,
        "weights": _placement(plan),
        "weight_size_bytes": size.weights,
        "stored_size_bytes": stored.whole,
        "estimated_peak_bytes": peak,
        "host_memory_bytes": in_host_memory,
        "longest_prompt": longest,
        "computed_tokens": sum(waves),
        "pack_tokens": plan.pack_tokens,
        "waves": len(waves) if plan.streamed else None,
        "read_bytes": read,
        "sent_to_device_bytes": None if engine.device.type == "cpu" else sent,
        "flop": sum(waves) * size.flop_a_token + pairs * size.flop_a_pair,
    }


def _placement(plan: MemoryPlan) -> str:
    if plan.streamed:
        return "streamed, from the device's memory" if plan.keeps_weights else "streamed"
    return "resident, quantised" if plan.stays_quantised else "resident"
