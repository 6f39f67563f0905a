"""Entropy, and the KL divergence between two heads, over the whole vocabulary and without its logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, check_device, jit, launch, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import Head, checked_head, empty_rows, example_head
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.scan import MOST_SPLITS, TILE_ROWS, Sums, scan_backends, scan_tiles, scan_with_triton, tile_for

_Value = TypeVar("_Value")
_FIELDS = len(Head._fields)


def token_entropy(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The entropy of each row's softmax in nats: float32 [...] for hidden [..., width]."""
    return _ENTROPY(hidden, weight, bias, scale, softcap, backend)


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
    """KL(p ‖ q) in nats: float32 [...] for states [..., width], whose widths and dtypes may differ.

    bias, scale and softcap are each one value for both heads, or a pair: p's, then q's.
    """
    (bias_p, bias_q), (scale_p, scale_q) = _pair("bias", bias), _pair("scale", scale)
    softcap_p, softcap_q = _pair("softcap", softcap)
    return _KL(hidden_p, weight_p, bias_p, scale_p, softcap_p, hidden_q, weight_q, bias_q, scale_q, softcap_q, backend)


def scan_divergence(*heads: Head, argmax: bool = False, backend: str = "auto") -> tuple[Tensor, Sums]:
    """One checked head's entropy or two's KL, with the sums by which slices of a vocabulary are joined."""
    shape = (len(heads[0].hidden) <= tuning.FEW_ROWS, argmax, *(head.kind for head in heads))
    fields = (field for head in heads for field in head)
    value, *sums = _KERNELS[len(heads)](scan_backends(backend, *heads), shape, *fields, argmax, None)
    return value, Sums(*sums)


def value_of(sums: Sums) -> Tensor:
    """The entropy or the KL, from joined sums."""
    assert sums.moment is not None
    totals, mean = sums.sum_exp[..., 0], (sums.moment[0] / sums.sum_exp[0])[:, 0]
    return (totals[0].log() - mean if len(totals) == 1 else mean + (totals[1] / totals[0]).log()).clamp(min=0)


def _pair(name: str, value: _Value | tuple[_Value, _Value]) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value for both heads or a pair, not {len(value)} values")
    return value[0], value[1]


def _entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None, backend: str
) -> Tensor:
    head = checked_head(hidden, weight, bias, scale, softcap)
    return scan_divergence(head, backend=backend)[0].view(hidden.shape[:-1])


def _kl(
    hidden_p: Tensor, weight_p: Tensor, bias_p: Tensor | None, scale_p: float, softcap_p: float | None,
    hidden_q: Tensor, weight_q: Tensor, bias_q: Tensor | None, scale_q: float, softcap_q: float | None, backend: str,
) -> Tensor:  # fmt: skip
    p = checked_head(hidden_p, weight_p, bias_p, scale_p, softcap_p, "_p")
    q = checked_head(hidden_q, weight_q, bias_q, scale_q, softcap_q, "_q")
    check_device("hidden_q", hidden_q, hidden_p)
    if hidden_p.shape[:-1] != hidden_q.shape[:-1]:
        raise ValueError(f"hidden_p has rows {list(hidden_p.shape[:-1])}, but hidden_q has {list(hidden_q.shape[:-1])}")
    if len(weight_p) != len(weight_q):
        raise ValueError(f"weight_p has a vocabulary of {len(weight_p)}, but weight_q has one of {len(weight_q)}")
    return scan_divergence(p, q, backend=backend)[0].view(hidden_p.shape[:-1])


def _run(backend: str, *args: Any) -> tuple[Any, ...]:
    *fields, argmax, splits = args
    heads = [Head(*fields[start : start + _FIELDS]) for start in range(0, len(fields), _FIELDS)]
    if not (rows := len(heads[0].hidden)) or backend != "triton":
        blocks = [slice(start, start + TILE_ROWS) for start in range(0, max(rows, 1), TILE_ROWS)]
        sums = Sums.cat([scan_tiles(backend, [h.rows(own) for h in heads], argmax, True, splits) for own in blocks], 1)
        return value_of(sums), *sums
    parts, sums = scan_with_triton(heads, argmax, True, splits), Sums.empty(heads, 1, argmax, True)
    value = sums.row_max.new_empty(rows)
    launch(
        _join_kernel, (rows,), *parts, *sums, value, rows, parts.row_max.shape[2], HEADS=len(heads), SPLITS=MOST_SPLITS
    )
    return value, *sums


def _examples(noise: Noise, few_rows: bool, argmax: bool, *kinds: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Two splits of several tiles each, ragged in rows and in tokens."""
    rows = 41 if few_rows else 137
    columns = tile_for([example_head(noise, rows, 1, kind) for kind in kinds]).columns
    yield *(field for kind in kinds for field in example_head(noise, rows, 3 * columns + 5, kind)), argmax, 2


_KERNELS = {1: Kernel("token_entropy", _run, _examples), 2: Kernel("kl_divergence", _run, _examples)}
_ENTROPY = Operator("token_entropy", _entropy, lambda hidden, *_: empty_rows(hidden))
_KL = Operator("kl_divergence", _kl, lambda hidden, *_: empty_rows(hidden))


@jit()
def _join_head(
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor,
    joined_maxes: tl.tensor, joined_sums: tl.tensor, joined_ids: tl.tensor,
    row: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """By split: how far its top logit is below the row's, and its share of the row's sum."""
    split = tl.arange(0, SPLITS)
    split_maxes = tl.load(row_maxes + row * splits + split, split < splits, other=-3e38)
    row_max, best_split = tl.max(split_maxes, 0, return_indices=True)
    shifts = split_maxes - row_max
    weights = tl.load(sum_exps + row * splits + split, split < splits, other=0.0) * tl.exp(shifts)
    tl.store(joined_maxes + row, row_max)
    tl.store(joined_sums + row, tl.sum(weights, 0))
    if top_ids is not None:
        tl.store(joined_ids + row, tl.load(top_ids + row * splits + tl.minimum(best_split, splits - 1)))
    return shifts, weights


@jit("rows", "splits")
def _join_kernel(
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor, moments: tl.tensor,
    joined_maxes: tl.tensor, joined_sums: tl.tensor, joined_ids: tl.tensor, joined_moments: tl.tensor,
    values: tl.tensor, rows: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """`Sums.joined` and `value_of`, for one row."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    shifts, weights = _join_head(
        row_maxes, sum_exps, top_ids, joined_maxes, joined_sums, joined_ids, row, splits, SPLITS
    )
    terms, sum_exp = (
        tl.exp(shifts) * tl.load(moments + row * splits + split, split < splits, other=0.0),
        tl.sum(weights, 0),
    )
    if HEADS == 2:
        shifts_q, weights_q = _join_head(
            row_maxes, sum_exps, top_ids, joined_maxes, joined_sums, joined_ids, rows + row, splits, SPLITS
        )
        shifts -= shifts_q
    moment = tl.sum(tl.where(weights > 0, terms + weights * shifts, 0.0), 0)
    if HEADS == 2:
        value = moment / sum_exp + tl.log(tl.sum(weights_q, 0) / sum_exp)
    else:
        value = tl.log(sum_exp) - moment / sum_exp
    tl.store(joined_moments + row, moment)
    tl.store(values + row, tl.where(value < 0, 0.0, value))
