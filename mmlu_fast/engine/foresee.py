"""The paths that a run will take and the memory that each needs, found before any weight is read.

A run plans again each time that it steps down a path. A budget works only if it does for all of those plans.
"""

import copy
from typing import NamedTuple

import torch

from mmlu_fast.engine.dry_run import dry_run
from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.memory.footprint import Footprint
from mmlu_fast.engine.memory.parts import StreamedParts
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.planner import OverBudget
from mmlu_fast.engine.model.user_hooks import has_classes_of_its_own
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.fallback import FallbackOrder
from mmlu_fast.engine.plan import plan_memory
from mmlu_fast.engine.runtime.sizes import free_memory
from mmlu_fast.errors import recorded_warnings


class Attempt(NamedTuple):
    """A path that a run tries, and the longest prompt that it is tried for."""

    path: str
    longest: int


def expected_attempts(
    engine: Engine, fallback: FallbackOrder, queries: QueryStream, *, assume_the_worst: bool = False
) -> list[Attempt]:
    """In the run's order, from `fallback`'s path on. That is left at the path on which the run will end.

    A dry run says which self-checks will fail. With `assume_the_worst`, they all do.
    """
    wanted, encoder_decoder = queries.wanted, engine.handle.encoder_decoder
    new_tokens = 0 if encoder_decoder else wanted.new_tokens
    lengths = {min(q.fed_tokens(encoder_decoder), wanted.max_length) + new_tokens for group in queries for q in group}
    limit = None if wanted.new_tokens else fallback.length_limit()
    first_lengths = {length for length in lengths if limit and length <= limit} or lengths  # longer ones are put off

    attempts: list[Attempt] = []
    for longest in sorted({max(first_lengths), max(lengths)}):
        fallback.skip_unsupported(longest)
        engine.handle.check_structure(engine.structure, longest)
        if assume_the_worst:
            paths = fallback.remaining
        elif attempts and attempts[-1].path == fallback.current:
            paths = [fallback.current]
        else:
            paths = dry_run(fallback, engine, longest=longest)
        attempts += [Attempt(path, longest) for path in paths]
    return attempts


def plan_attempts(engine: Engine, attempts: list[Attempt], *, generates: bool) -> list[MemoryPlan]:
    """Each one's plan, with no weight file fetched. If any does not fit, raises for the one that needs the most."""
    plans, refusals = [], []
    for path, longest in attempts:
        try:
            plans.append(plan_memory(engine, longest=longest, path=path, generates=generates, from_config=True))
        except OverBudget as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.shortfall)
    return plans


def for_the_whole_run(refusal: OverBudget, engine: Engine, fallback: FallbackOrder, queries: QueryStream) -> OverBudget:
    """The refusal to give in place of one plan's: its least budget also does for every later prompt and path."""
    model = engine.structure
    has_user_code = engine.user_hooks or (engine.handle.loaded and has_classes_of_its_own(model))
    size = Footprint.of(model, StreamedParts(model))
    dry_run_fits = size.largest_sublayer * torch.float32.itemsize // size.itemsize < free_memory(torch.device("cpu"))
    with recorded_warnings(silent=True):
        ahead, unforeseeable = copy.copy(fallback), bool(has_user_code) or not dry_run_fits
        attempts = expected_attempts(engine, ahead, queries, assume_the_worst=unforeseeable)
    try:
        plan_attempts(engine, attempts, generates=queries.wanted.new_tokens > 0)
    except OverBudget as later:
        return later if later.shortfall > refusal.shortfall else refusal
    return refusal
