"""Checking that a case's peers agree with us, and then timing them all in turns."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.benchmark.comparison import PeersDisagree
from mmlu_fast.benchmark.limits import bandwidth_limit, is_toy, matmul_limit
from mmlu_fast.benchmark.measure import finish, measure, seconds_a_call
from mmlu_fast.benchmark.speed_ups.attention import attention_bytes, attention_case
from mmlu_fast.benchmark.speed_ups.case import Call, Case, Peer, Setting
from mmlu_fast.benchmark.speed_ups.heads import HEADS, head_bytes, head_case
from mmlu_fast.benchmark.speed_ups.report import CaseTimes, Timing
from mmlu_fast.engine.runtime.devices import without_cudnn_attention
from mmlu_fast.engine.runtime.failures import is_out_of_memory
from mmlu_fast.engine.runtime.sizes import MIB, format_size, free_memory, require_free
from mmlu_fast.tolerances import SAME_AS_PEER, rounding

KERNELS = (*HEADS, "tree_attention")
_OUR_WORK_BYTES = 64 * MIB
_TURNS = 2  # beside the call that is checked
_COMPARED_ELEMENTS = 2**22  # at a time, so that a weight's gradient is never upcast whole


class _Checked(NamedTuple):
    call: Call
    difference: float
    seconds: float  # of that first call


class _LeftOut(Exception):
    """Why a peer cannot be timed."""


def compare_kernels(setting: Setting, *, kernels: Sequence[str], rows: Sequence[int]) -> Iterator[CaseTimes]:
    """Each kernel's forward pass, and each head's forward and backward passes together, at each number of rows."""
    needed = max((head_bytes if kernel in HEADS else attention_bytes)(setting, max(rows)) for kernel in kernels)
    what = f"timing the kernels on {max(rows):,} rows at these sizes"
    require_free(needed + _OUR_WORK_BYTES, setting.device, what, "Take fewer --rows, or smaller sizes")
    matmul_rate = matmul_limit(setting.sizes.hidden_size, setting.device, setting.dtype)
    for kernel in kernels:
        for backward in (False, True) if kernel in HEADS else (False,):
            for count in rows:
                yield time_case(make_case(kernel, setting, rows=count, backward=backward), setting, matmul_rate)


def make_case(kernel: str, setting: Setting, *, rows: int, backward: bool) -> Case:
    if kernel in HEADS:
        return head_case(kernel, setting, rows=rows, backward=backward)
    return attention_case(setting, rows=rows)


@without_cudnn_attention()
def time_case(case: Case, setting: Setting, matmul_rate: float) -> CaseTimes:
    """Each time is the best of three turns, since other work on the machine only ever slows a call."""
    device = setting.device
    least_seconds = 0 if is_toy(setting.sizes.hidden_size) else 0.1
    expected, seconds = _timed(case.ours, device)
    checked, left_out = {"mmlu_fast": _Checked(case.ours, difference=0.0, seconds=seconds)}, {}
    for peer in case.peers:
        try:
            checked[peer.name] = _check(peer, expected, setting, kernel=case.kernel)
        except _LeftOut as reason:
            left_out[peer.name] = str(reason)
    result_bytes = sum(tensor.nbytes for tensor in expected)
    del expected

    def best_of(work: Callable[[], Any], so_far: float) -> float:
        if so_far < least_seconds:
            return min(so_far, seconds_a_call(work, device, least_seconds))
        return min(so_far, _timed(work, device)[1])

    best, memory = {name: method.seconds for name, method in checked.items()}, {}
    bare_seconds = _timed(case.bare_matmuls, device)[1] if case.bare_matmuls else math.inf
    for turn in range(_TURNS):
        for name, method in checked.items():
            if turn == 0:
                seconds, peak = measure(method.call, device)[1:]
                best[name], memory[name] = min(best[name], seconds), max(peak - result_bytes, 0)
            if turn > 0 or best[name] < least_seconds:
                best[name] = best_of(method.call, best[name])
        if case.bare_matmuls:
            bare_seconds = best_of(case.bare_matmuls, bare_seconds)

    bandwidth = bandwidth_limit(device, case.moved_bytes, least_seconds)
    return CaseTimes(
        kernel=case.kernel,
        rows=case.rows,
        backward=case.backward,
        timings=[
            Timing(name, seconds=best[name], memory=memory[name], difference=method.difference)
            for name, method in checked.items()
        ],
        left_out=left_out,
        limit_seconds=max(case.operations / matmul_rate, case.moved_bytes / bandwidth),
        bare_matmul_seconds=bare_seconds if case.bare_matmuls else None,
    )


def _timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    finish(device)
    start = time.perf_counter()
    value = work()
    finish(device)
    return value, time.perf_counter() - start


def _check(peer: Peer, expected: Sequence[Tensor], setting: Setting, *, kernel: str) -> _Checked:
    needed = peer.work_bytes + sum(tensor.nbytes for tensor in expected)
    if needed > (free := free_memory(setting.device)):
        raise _LeftOut(f"it needs about {format_size(needed)}, and {format_size(free)} is free")
    try:
        call = peer.prepare()
        found, seconds = _timed(call, setting.device)
    except Exception as error:
        if is_out_of_memory(error):
            raise _LeftOut("it runs out of memory") from None
        if not peer.may_fail:
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise _LeftOut(f"it fails ({type(error).__name__}: {first_line:.160})") from None

    differences = [_relative_difference(theirs, ours) for theirs, ours in zip(found, expected, strict=True)]
    for part, difference in zip(("result", "gradient of hidden", "gradient of weight"), differences, strict=False):
        if not difference <= SAME_AS_PEER * rounding(setting.dtype):
            finding = f"its {part} differs from ours by {difference:.2g} of its norm"
            raise _LeftOut(finding) if peer.may_fail else PeersDisagree(f"{kernel} by {peer.name}: {finding}")
    return _Checked(call, difference=max(differences), seconds=seconds)


def _relative_difference(found: Tensor, expected: Tensor) -> float:
    errors, norms = [], []
    for theirs, ours in zip(*(x.flatten().split(_COMPARED_ELEMENTS) for x in (found, expected)), strict=True):
        errors.append(float((theirs.float() - ours.float()).norm()))
        norms.append(float(ours.float().norm()))
    return math.hypot(*errors) / (math.hypot(*norms) or 1)
