"""Entropy, and the KL divergence between two heads, over the whole vocabulary and without its logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, check_device, jit, launch, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import Head, HeadKind, blocks, checked_head, empty_rows
from mmlu_fast.kernels.head_backward import empty_statistics, head_backward, saved_statistics
from mmlu_fast.kernels.operators import ForwardCall, Operator
from mmlu_fast.kernels.scan import (
    MOST_SPLITS,
    TILE_ROWS,
    Sums,
    example_heads,
    join_moments,
    join_splits,
    scan_backends,
    scan_tiles,
    scan_with_triton,
    value_of,
)

_Value = TypeVar("_Value")


def token_entropy(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The entropy of each row's softmax, in nats. It is differentiable in `hidden`, `weight` and `bias`.

    A logit is (hidden @ weight.T + bias) * scale, then softcap * tanh(logit / softcap).

    Args:
        hidden: [..., hidden size].
        weight: [vocabulary, hidden size].
        bias: [vocabulary].

    Returns:
        float32 [...].
    """
    entropy, _ = _ENTROPY(hidden, weight, bias=bias, scale=scale, softcap=softcap, backend=backend)
    return entropy


def kl_divergence(
    hidden_p: Tensor,
    weight_p: Tensor,
    hidden_q: Tensor,
    weight_q: Tensor,
    *,
    bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    scale: float | tuple[float, float] = 1.0,
    softcap: float | tuple[float | None, float | None] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """KL(p ‖ q) of each row, in nats. It is differentiable in both heads' hidden states, weights and biases.

    The heads' hidden sizes and dtypes may differ. `bias`, `scale` and `softcap` are each one value for both heads, or a
    pair: p's, then q's.

    Args:
        hidden_p: [..., p's hidden size]. In distillation, p is the teacher.
        weight_p: [vocabulary, p's hidden size].
        hidden_q: [..., q's hidden size].
        weight_q: [vocabulary, q's hidden size].
        bias: [vocabulary].

    Returns:
        float32 [...].
    """
    (bias_p, bias_q), (scale_p, scale_q) = _pair("bias", bias), _pair("scale", scale)
    softcap_p, softcap_q = _pair("softcap", softcap)
    kl, _ = _KL(
        hidden_p,
        weight_p=weight_p,
        bias_p=bias_p,
        scale_p=scale_p,
        softcap_p=softcap_p,
        hidden_q=hidden_q,
        weight_q=weight_q,
        bias_q=bias_q,
        scale_q=scale_q,
        softcap_q=softcap_q,
        backend=backend,
    )
    return kl


def scan_divergence(*heads: Head, argmax: bool = False, backend: str = "auto") -> tuple[Tensor, Sums]:
    """One checked head's entropy or two's KL [rows], with the sums by which slices of a vocabulary are joined."""
    shape = (tuple(head.kind for head in heads), len(heads[0].hidden) <= tuning.FEW_ROWS, argmax)
    return _KERNELS[len(heads)](scan_backends(backend, heads), shape, heads, argmax, None)


def _pair(name: str, value: _Value | tuple[_Value, _Value]) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value for both heads or a pair, not {len(value)} values")
    return value[0], value[1]


def _entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    head = checked_head(hidden, weight, bias, scale, softcap)
    return _value_and_statistics([head], hidden, backend)


def _kl(
    hidden_p: Tensor,
    weight_p: Tensor,
    bias_p: Tensor | None,
    scale_p: float,
    softcap_p: float | None,
    hidden_q: Tensor,
    weight_q: Tensor,
    bias_q: Tensor | None,
    scale_q: float,
    softcap_q: float | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    p = checked_head(hidden_p, weight_p, bias_p, scale_p, softcap_p, suffix="_p")
    q = checked_head(hidden_q, weight_q, bias_q, scale_q, softcap_q, suffix="_q")
    check_device("hidden_q", hidden_q, hidden_p)
    if hidden_p.shape[:-1] != hidden_q.shape[:-1]:
        raise ValueError(f"hidden_p has rows {list(hidden_p.shape[:-1])}, but hidden_q has {list(hidden_q.shape[:-1])}")
    if len(weight_p) != len(weight_q):
        raise ValueError(f"weight_p has a vocabulary of {len(weight_p)}, but weight_q has one of {len(weight_q)}")
    return _value_and_statistics([p, q], hidden_p, backend)


def _value_and_statistics(heads: Sequence[Head], hidden: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    value, sums = scan_divergence(*heads, backend=backend)
    return value.view(hidden.shape[:-1]), saved_statistics(sums.row_max[..., 0], sums.sum_exp[..., 0].log(), value)


def _fake_entropy(hidden: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return empty_rows(hidden), empty_statistics(hidden, 1, has_value=True)


def _fake_kl(hidden_p: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return empty_rows(hidden_p), empty_statistics(hidden_p, 2, has_value=True)


def _entropy_backward(call: ForwardCall, grad_entropy: Tensor) -> dict[str, Tensor]:
    return head_backward(call, grad_value=grad_entropy)


def _kl_backward(call: ForwardCall, grad_kl: Tensor) -> dict[str, Tensor]:
    return head_backward(call, suffixes=("_p", "_q"), grad_value=grad_kl)


def _run(backend: str, heads: Sequence[Head], argmax: bool, splits: int | None) -> tuple[Tensor, Sums]:
    rows = len(heads[0].hidden)
    if backend != "triton" or rows == 0:
        pieces = [
            scan_tiles(backend, [head.rows(block) for head in heads], argmax=argmax, moment=True, splits=splits)
            for block in blocks(max(rows, 1), TILE_ROWS)
        ]
        sums = Sums.cat(pieces, dim=1)
        return value_of(sums), sums
    parts = scan_with_triton(heads, argmax=argmax, moment=True, splits=splits)
    sums, values = Sums.empty(heads, parts=1, argmax=argmax, moment=True), empty_rows(heads[0].hidden)
    launch(
        _join_kernel,
        (rows,),
        row_maxes=parts.row_max,
        sum_exps=parts.sum_exp,
        top_ids=parts.top_id,
        moments=parts.moment,
        joined_maxes=sums.row_max,
        joined_sums=sums.sum_exp,
        joined_ids=sums.top_id,
        joined_moments=sums.moment,
        values=values,
        rows=rows,
        splits=parts.row_max.shape[2],
        HEADS=len(heads),
        SPLITS=MOST_SPLITS,
    )
    return values, sums


def _examples(noise: Noise, kinds: Sequence[HeadKind], few_rows: bool, argmax: bool) -> Iterator[tuple[Any, ...]]:
    yield example_heads(noise, kinds, few_rows), argmax, 2


_KERNELS = {1: Kernel("token_entropy", _run, _examples), 2: Kernel("kl_divergence", _run, _examples)}
_ENTROPY = Operator("token_entropy", _entropy, _fake_entropy, backward=_entropy_backward)
_KL = Operator("kl_divergence", _kl, _fake_kl, backward=_kl_backward)


@jit("rows", "splits")
def _join_kernel(
    row_maxes: tl.tensor,
    sum_exps: tl.tensor,
    top_ids: tl.tensor,
    moments: tl.tensor,
    joined_maxes: tl.tensor,
    joined_sums: tl.tensor,
    joined_ids: tl.tensor,
    joined_moments: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`Sums.joined` and `value_of`, for one row."""
    row = tl.program_id(0).to(tl.int64)
    row_max, best_split, shifts, weights = join_splits(row_maxes, sum_exps, row, splits, SPLITS)
    sum_exp = tl.sum(weights, 0)
    tl.store(joined_maxes + row, row_max)
    tl.store(joined_sums + row, sum_exp)
    if top_ids is not None:
        tl.store(joined_ids + row, tl.load(top_ids + row * splits + best_split))

    if HEADS == 1:
        moment = join_moments(moments, row, splits, shifts, 0.0, weights)
        value = tl.log(sum_exp) - moment / sum_exp
    else:
        row_q = rows + row
        row_max_q, best_split_q, shifts_q, weights_q = join_splits(row_maxes, sum_exps, row_q, splits, SPLITS)
        sum_exp_q = tl.sum(weights_q, 0)
        tl.store(joined_maxes + row_q, row_max_q)
        tl.store(joined_sums + row_q, sum_exp_q)
        if top_ids is not None:
            tl.store(joined_ids + row_q, tl.load(top_ids + row_q * splits + best_split_q))
        moment = join_moments(moments, row, splits, shifts, shifts_q, weights)
        value = moment / sum_exp + tl.log(sum_exp_q / sum_exp)
    tl.store(joined_moments + row, moment)
    tl.store(values + row, tl.where(value < 0, 0.0, value))
