"""Step 2 of a run: build a path and check that it reproduces the model's own `forward`.

The self-check compares each step on a short probe, here and now. The audit compares the final scores of the
longest prompt, so it is only set up here, and ends when the run has computed those scores.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.memory.plan import TREE_PATHS, UNBATCHED
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.user_hooks import has_classes_of_its_own
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.stream import QueryStream
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.engine.paths.fallback import FallbackOrder
from mmlu_fast.engine.paths.findings import StaleFindings
from mmlu_fast.engine.paths.generation import Generator
from mmlu_fast.engine.runtime.sizes import reuse_freed_memory
from mmlu_fast.engine.waves import ExecutionPath
from mmlu_fast.errors import recorded_warnings, warn
from mmlu_fast.queries import Stopping

# The checks may take a share of the run's tokens, or as many tokens as cost two GFLOP if that is more.
_PROBE_SHARE = 1 / 1000
_AUDIT_SHARE = 1 / 150
_FREE_PARAMETER_TOKENS = 10**9
_SHORTEST_PROBE, _LONGEST_PROBE = 24, 1024
_STREAMED_BATCH_PROBE = 64  # it rides along in every wave, so its length must not depend on the run's


class Verified(NamedTuple):
    path: ExecutionPath
    audit: Audit | None = None  # scores are held back until it has passed
    first_sequences: Sequence[int] = ()  # the audit's; they go first even without it, so that scores repeat exactly


def verify(
    engine: Engine,
    weights: Weights,
    fallback: FallbackOrder,
    *,
    queries: QueryStream,
    requests: Requests,
    sequences: np.ndarray,
    longest: int,
    pack_tokens: int,
) -> Verified:
    """The current path of `fallback`, checked for prompts of up to `longest` tokens.

    The probe and the audit are taken from `sequences` of `requests`. Raises Unsupported if the path is not right for
    the model.
    """
    model, prompt = weights.model, requests.source(int(requests.input_lengths.argmax()))
    if fallback.current == UNBATCHED:  # it is the model's own forward, so there is nothing to compare it with
        return Verified(fallback.build(weights, probe=prompt, longest=longest))

    run_tokens = requests.tree_tokens() * queries.count // len(requests.queries)
    free_tokens = _FREE_PARAMETER_TOKENS // max(weights.plan.layer_parameters, 1)
    has_user_code = bool(engine.user_hooks) or has_classes_of_its_own(model)
    if weights.streamed and fallback.current not in TREE_PATHS:
        probe_tokens = _STREAMED_BATCH_PROBE
    else:
        affordable = max(int(run_tokens * _PROBE_SHARE), free_tokens)
        probe_tokens = max(_SHORTEST_PROBE, min(affordable, _LONGEST_PROBE, pack_tokens // 4))
    if has_user_code:  # it may act only on late rows
        probe_tokens = max(probe_tokens, pack_tokens, weights.plan.audit_length)
    probe = np.resize(prompt, min(probe_tokens, longest))

    def check_in_full() -> ExecutionPath:
        # On a CPU the check's many small matmuls would each wait for a core that the tokeniser has.
        with queries.held_back() if model.device.type == "cpu" else nullcontext():
            return fallback.build(weights, probe=probe, longest=longest)

    if weights.streamed:  # there is no audit, since the model's own forward would read every weight again
        return Verified(check_in_full())

    model.wake(probe)
    if model.device.type == "cpu" and engine.budget.max_memory is None:
        reuse_freed_memory()
    audit_tokens = max(int(run_tokens * _AUDIT_SHARE), free_tokens)
    kind_of_run = (fallback.current, replace(requests.wanted, max_length=0))
    findings = None if has_user_code else engine.passed_checks.recall(model, kind_of_run, longest=longest)
    if findings:
        try:
            path = fallback.build(weights, probe=probe[:_SHORTEST_PROBE], longest=longest, findings=findings)
            return Verified(path, first_sequences=Audit(path, requests, sequences, audit_tokens).sequences)
        except StaleFindings:
            engine.passed_checks.forget()

    with recorded_warnings() as doubts:
        path = check_in_full()
    audit = Audit(path, requests, sequences, audit_tokens)
    if not audit.sequences:
        warn("the scores were not audited, since no whole prompt fits in the memory beside the weights")
        return Verified(path)
    if not (has_user_code or doubts):
        audit.when_passed = partial(
            engine.passed_checks.keep, model, kind_of_run, longest=audit.longest, findings=path.findings()
        )
    return Verified(path, audit=audit, first_sequences=audit.sequences)


def verify_generation(
    weights: Weights, fallback: FallbackOrder, *, requests: Requests, longest: int, stopping: Stopping
) -> Generator:
    """A generator on the current path of `fallback`. Raises Unsupported if the model's KV cache cannot be shared."""
    probe = np.resize(requests.source(0), min(_SHORTEST_PROBE, longest))
    if fallback.current == "cached":
        weights.model.wake(probe)
        fallback.build(weights, probe=probe, longest=longest)
    return Generator(weights.model, stopping, path=fallback.current, probe=probe, longest=longest)
