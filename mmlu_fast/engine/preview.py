"""What a run would do and cost, with no weight read."""

from typing import Any

from mmlu_fast.engine.cost import Cost
from mmlu_fast.engine.dry_run import require_streams
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.foresee import expected_attempts, plan_attempts
from mmlu_fast.engine.memory.plan import UNBATCHED, MemoryPlan
from mmlu_fast.engine.packing.stages import Stages
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.queries import Share


def estimate_run(engine: Engine, queries: QueryStream) -> dict[str, Any]:
    """The figures that `mmlu-fast plan` prints. Raises what the run would, as far as its files are at hand."""
    fallback = engine.fallback_order()
    if generates := queries.wanted.new_tokens > 0:
        fallback.skip_tree_paths()
    length_limit = None if generates else fallback.length_limit()
    attempts = expected_attempts(engine, fallback, queries)
    plans = plan_attempts(engine, attempts, generates=generates)
    size, stored = engine.source.estimated_sizes
    if plans[-1].streamed:
        engine.source.require_experts_apart()
        if fallback.current == UNBATCHED:
            require_streams(fallback, engine, longest=attempts[-1].longest)

    # By the longest prompt that each is for, the paths that pass their checks.
    scoring = {attempt.longest: (attempt.path, plan) for attempt, plan in zip(attempts, plans, strict=True)}
    cost = Cost(size, stored, rope_threshold=engine.structure.rope_threshold)
    for stage in Stages(
        queries,
        decoder_start=engine.handle.decoder_start,
        share=Share(),
        wave_tokens=plans[0].wave_tokens,
        length_limit=length_limit,
    ):
        path, plan = scoring[min(scoring) if stage.requests.longest <= min(scoring) else max(scoring)]
        cost.add_stage(stage.requests, path=path, plan=plan)

    plan = plans[-1]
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
        "estimated_peak_bytes": cost.peak,
        "host_memory_bytes": cost.host_memory,
        "longest_prompt": max(scoring),
        "computed_tokens": cost.tokens,
        "pack_tokens": plan.pack_tokens,
        "waves": cost.waves,
        "read_bytes": round(cost.read),
        "sent_to_device_bytes": None if engine.device.type == "cpu" else round(cost.sent),
        "flop": cost.flop,
    }


def _placement(plan: MemoryPlan) -> str:
    if plan.streamed:
        return "streamed, from the device's memory" if plan.keeps_weights else "streamed"
    return "resident, quantised" if plan.stays_quantised else "resident"
