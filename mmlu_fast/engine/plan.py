"""Step 1 of a run: decide whether the weights are resident or streamed, and how many tokens fit beside them.

Planning loads nothing and changes nothing. The arithmetic is in memory/plan_cpu.py and memory/plan_gpu.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.memory.footprint import Footprint, StoredSize
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import TREE_PATHS, MemoryPlan
from mmlu_fast.engine.memory.plan_cpu import CpuPlanner
from mmlu_fast.engine.memory.plan_gpu import GpuPlanner
from mmlu_fast.engine.memory.planner import USEFUL_PACK, OverBudget, TooSmall, allowance
from mmlu_fast.engine.memory.streaming import refusal
from mmlu_fast.engine.runtime.sizes import format_size

_GENERATES = "this protocol generates text, which would read every weight for each token"


def plan_memory(
    engine: Engine, *, longest: int, path: str, generates: bool = False, from_config: bool = False
) -> MemoryPlan:
    """The plan for prompts of up to `longest` tokens on a path. With `from_config`, no weight file is fetched.

    Weights are resident in the run's dtype if that fits, else resident as they are stored, else streamed. A run that
    `generates` text cannot be streamed. Raises OverBudget, which names the least budget that works.
    """
    engine.handle.check_structure(engine.structure, longest)
    checkpoint, budget = engine.handle.checkpoint, engine.budget
    if checkpoint and checkpoint.on_hub and not from_config and (not checkpoint.format or checkpoint.format.bits):
        # A refusal comes before any download.
        plan_memory(engine, longest=longest, path=path, generates=generates, from_config=True)

    def why_not_streamed() -> str | None:
        return engine.source.why_not_streamed(engine.user_hooks, from_config=from_config)

    planner_for = partial(_planner_class(engine), budget=budget, longest=longest, path=path)
    size, loading_bytes = _resident_size(engine, from_config=from_config)
    adapter_bytes = 0
    if checkpoint and checkpoint.adapter and not engine.is_resident:
        # peft reads the adapter's file whole, and then copies it into the model.
        adapter_bytes = checkpoint.adapter.nbytes(engine.dtype)
        size, loading_bytes = replace(size, weights=size.weights + adapter_bytes), max(loading_bytes, adapter_bytes)
    allowed = allowance(budget, held=size.weights if engine.is_resident else engine.kept_quantised_bytes)
    too_small: list[int] = []  # for each placement that does not fit, the least that it needs
    if engine.is_resident or checkpoint:
        with _noting_least(too_small):
            return planner_for(size).resident(allowed, loading=loading_bytes)

    # The estimates are high. With no `max_memory` to keep to, a model that is loaded or barely fits is tried.
    def barely_resident() -> MemoryPlan:
        return planner_for(size).resident(too_small[0] + USEFUL_PACK * size.work)

    if budget.max_memory is None and engine.is_resident:
        return barely_resident()
    quantised = None
    if stored := _quantised_size(engine, from_config=from_config):
        with _noting_least(too_small):
            quantised = planner_for(size).resident_quantised(allowed, stored, loading=adapter_bytes)
    if quantised and (generates or quantised.pack_tokens >= planner_for(size).pack_tokens(fitting=USEFUL_PACK)):
        return quantised
    barely_fits = budget.max_memory is None and checkpoint and size.weights < allowed
    if barely_fits and (path not in TREE_PATHS or why_not_streamed()):
        return barely_resident()

    if reason := why_not_streamed() or (_GENERATES if generates else None):
        needs = f" It needs {format_size(min(too_small))} to be held whole" if too_small else ""
        raise OverBudget(f"{refusal(reason)}.{needs}", min(too_small, default=0))
    size, stored = engine.source.estimated_sizes if from_config else engine.source.sizes
    with _noting_least(too_small):
        return planner_for(size).streamed(allowed, stored, remote=bool(checkpoint and checkpoint.by_ranges))
    if quantised:
        return quantised
    limit = "max_memory" if budget.max_memory else f"the free memory on {engine.device}"
    raise OverBudget(
        f"{limit} is too small for this model and a prompt of {longest} tokens; the least that works "
        f"is {format_size(min(too_small))}",
        min(too_small),
    )


@contextmanager
def _noting_least(needs: list[int]) -> Iterator[None]:
    try:
        yield
    except TooSmall as too_small:
        needs.append(too_small.least)


def _quantised_size(engine: Engine, *, from_config: bool) -> StoredSize | None:
    """None unless the model is quantised, in a form that we can hold as it is stored."""
    checkpoint = engine.handle.checkpoint
    if not checkpoint or engine.source.why_not_streamed(engine.user_hooks, from_config=from_config):
        return None
    if not (checkpoint.format if from_config and not checkpoint.is_at_hand else checkpoint.found_format):
        return None
    stored = (engine.source.estimated_sizes if from_config else engine.source.sizes)[1]
    return stored if stored.largest else None


def _planner_class(engine: Engine) -> type[CpuPlanner | GpuPlanner]:
    return GpuPlanner if engine.device.type == "cuda" else CpuPlanner


def _resident_size(engine: Engine, *, from_config: bool) -> tuple[Footprint, int]:
    """The model's size when it is resident, and the bytes that loading it takes beside the weights."""
    size, checkpoint = (
        Footprint.of(engine.structure, StreamedParts(engine.structure, split=False)),
        engine.handle.checkpoint,
    )
    on_gpu, has_cap = engine.device.type == "cuda", engine.budget.max_memory is not None
    if engine.is_resident:
        return replace(size, weights=engine.resident_bytes), 0
    if checkpoint is None:
        return size, 0

    if engine.loads_through_its_library:
        in_files = 0 if from_config else sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        stored = in_files or engine.source.estimated_sizes[1].whole
        if on_gpu:
            return replace(size, weights=stored), 0
        # On a CPU such libraries dequantise, and may hold the stored weights as well.
        return replace(size, weights=size.weights + (stored if has_cap else 0)), 0

    if checkpoint.format or checkpoint.by_ranges:  # we read it ourselves, a layer at a time
        stored_layer = (size.largest_block + size.expert * size.experts) // 2
        return size, size.stacking + min(size.largest_block, _planner_class(engine).DEQUANTISE_BYTES) + stored_layer

    # transformers maps the files, and on a CPU their pages stay in RAM beside whatever it converts from them.
    stored_dtype = getattr(engine.handle.config, "dtype", None) or engine.dtype
    if has_cap and not on_gpu and (stored_dtype != engine.dtype or size.stacking):
        mapped = size.weights * stored_dtype.itemsize // engine.dtype.itemsize
        return replace(size, weights=size.weights + mapped), 0
    return size, 0
