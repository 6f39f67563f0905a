"""Log-probabilities over the whole vocabulary, without a rows by vocabulary tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, ceil_div, jit, launch, power_of_two, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import (
    WITH_ASSERTIONS,
    Head,
    HeadKind,
    TokenIds,
    TritonHead,
    as_ids,
    blocks,
    checked_head,
    checked_ids,
    chosen_logits_reference,
    empty_rows,
    example_ids,
    ids_of_rows,
    load_ids,
    row_logits,
)
from mmlu_fast.kernels.head_backward import empty_statistics, head_backward, saved_statistics
from mmlu_fast.kernels.no_gradient import tracked, without_gradient
from mmlu_fast.kernels.operators import ForwardCall, Operator
from mmlu_fast.kernels.scan import (
    MOST_SPLITS,
    TILE_ROWS,
    example_heads,
    join_moments,
    join_splits,
    scan_backends,
    scan_tiles,
    scan_with_triton,
    value_of,
)


class VocabularyScan(NamedTuple):
    logprobs: Tensor  # float32 [..., choices]
    lse: Tensor  # float32 [...]: the log-sum-exp of all logits
    top_logit: Tensor  # float32 [...]. Unlike those two, it has no gradient
    top_id: Tensor | None  # int64 [...]: the first token with the top logit, if asked for


class RowScores(NamedTuple):
    """What a back end returns."""

    logprobs: Tensor  # float32 [rows, choices]
    row_max: Tensor  # float32 [rows]: the top logit
    log_sum: Tensor  # float32 [rows]: the lse, less `row_max`
    top_id: Tensor | None  # int64 [rows]
    entropy: Tensor | None  # float32 [rows]

    @classmethod
    def empty(cls, hidden: Tensor, choices: int, argmax: bool, entropy: bool) -> RowScores:
        return cls(
            logprobs=empty_rows(hidden, choices),
            row_max=empty_rows(hidden),
            log_sum=empty_rows(hidden),
            top_id=empty_rows(hidden, dtype=torch.int64) if argmax else None,
            entropy=empty_rows(hidden) if entropy else None,
        )


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: TokenIds,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The log-softmax over the vocabulary at the given tokens. It is differentiable in `hidden`, `weight` and `bias`.

    A logit is (hidden @ weight.T + bias) * scale, then softcap * tanh(logit / softcap).

    Args:
        hidden: [..., hidden size].
        weight: [vocabulary, hidden size].
        token_ids: [choices] or [..., choices]. An id of -1 gives -inf. A vector is scored for every row; for one label
            a row, use `label_logprobs`.
        bias: [vocabulary].

    Returns:
        float32 [..., choices].
    """
    ids = as_ids(token_ids, hidden)
    logprobs, *_ = _OPERATOR(
        hidden, weight, ids, bias=bias, scale=scale, softcap=softcap, argmax=False, backend=backend
    )
    return logprobs


def scan_vocabulary(
    hidden: Tensor,
    weight: Tensor,
    token_ids: TokenIds,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    argmax: bool = False,
    backend: Backend = "auto",
) -> VocabularyScan:
    """`token_logprobs`, with the arg max and with what it takes to join scans of a head's slices."""
    ids = as_ids(token_ids, hidden)
    logprobs, lse, top_id, statistics = _OPERATOR(
        hidden, weight, ids, bias=bias, scale=scale, softcap=softcap, argmax=argmax, backend=backend
    )
    top_logit = without_gradient(statistics[0].view(lse.shape), "top_logit", tracked([hidden, weight, bias]))
    return VocabularyScan(logprobs, lse, top_logit, top_id if argmax else None)


def _scan_vocabulary(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    argmax: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The log-probabilities, the lse, the top tokens (empty unless asked for) and what the backward pass needs."""
    head = checked_head(hidden, weight, bias, scale, softcap)
    ids, batch = checked_ids(ids, hidden, len(weight)), hidden.shape[:-1]
    shape = (head.kind, len(head.hidden) <= tuning.FEW_ROWS, ids.shape[-1], ids.ndim == 1, argmax)
    scores = _KERNEL(scan_backends(backend, [head]), shape, head, ids, argmax, None)
    return (
        scores.logprobs.view(*batch, ids.shape[-1]),
        (scores.row_max + scores.log_sum).view(batch),
        ids.new_empty(0) if scores.top_id is None else scores.top_id.view(batch),
        saved_statistics(scores.row_max[None], scores.log_sum[None]),
    )


def _fake(hidden: Tensor, weight: Tensor, ids: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, argmax, _ = options
    top_id = hidden.new_empty(hidden.shape[:-1] if argmax else 0, dtype=torch.int64)
    return empty_rows(hidden, ids.shape[-1]), empty_rows(hidden), top_id, empty_statistics(hidden, 1, has_value=False)


def _backward(call: ForwardCall, grad_logprobs: Tensor | None, grad_lse: Tensor | None, _: Any) -> dict[str, Tensor]:
    return head_backward(call, ids=call.args.ids, grad_logprobs=grad_logprobs, grad_lse=grad_lse)


def _run(backend: str, head: Head, ids: Tensor, argmax: bool, splits: int | None) -> RowScores:
    if backend == "triton" and len(head.hidden):
        return scores_with_triton(head, ids, argmax=argmax, splits=splits)
    return scores_by_tiles(backend, head, ids, argmax=argmax, splits=splits)


def scores_with_triton(
    head: Head,
    ids: Tensor,
    *,
    argmax: bool = False,
    entropy: bool = False,
    splits: int | None = None,
    wanted: Tensor | None = None,
) -> RowScores:
    """The scores of rows that are not `wanted` mean nothing."""
    choices = ids.shape[-1]
    sums = scan_with_triton([head], argmax=argmax, moment=entropy, splits=splits, wanted=wanted)
    scores = RowScores.empty(head.hidden, choices, argmax, entropy)
    columns = min(power_of_two(choices), 32)
    launch(
        _finish_kernel,
        (len(head.hidden) * ceil_div(choices, columns),),
        head=head.for_triton(),
        row_maxes=sums.row_max,
        sum_exps=sums.sum_exp,
        top_ids=sums.top_id,
        moments=sums.moment,
        logprobs=scores.logprobs,
        top_logits=scores.row_max,
        log_sums=scores.log_sum,
        best_ids=scores.top_id,
        entropies=scores.entropy,
        token_ids=ids,
        ids_stride=choices if ids.ndim == 2 else 0,
        choices=choices,
        vocabulary=len(head.weight),
        splits=sums.row_max.shape[2],
        HIDDEN_SIZE=head.hidden_size,
        COLUMNS=columns,
        BLOCK_K=min(1024, 4096 // columns),
        SPLITS=MOST_SPLITS,
        num_warps=4,
        **WITH_ASSERTIONS,
    )
    return scores


@torch.no_grad()
def scores_by_tiles(
    backend: str, head: Head, ids: Tensor, *, argmax: bool = False, entropy: bool = False, splits: int | None = None
) -> RowScores:
    """With the "torch" back end, this is the reference."""
    scores = RowScores.empty(head.hidden, ids.shape[-1], argmax, entropy)
    for rows in blocks(len(head.hidden), TILE_ROWS):
        sums = scan_tiles(backend, [head.rows(rows)], argmax=argmax, moment=entropy, splits=splits)
        chosen = chosen_logits_reference(head.rows(rows), ids_of_rows(ids, rows))
        row_max, log_sum = sums.row_max[0], sums.sum_exp[0].log()
        scores.logprobs[rows] = (chosen - row_max - log_sum).clamp(max=0)
        scores.row_max[rows], scores.log_sum[rows] = row_max[:, 0], log_sum[:, 0]
        if scores.top_id is not None and sums.top_id is not None:
            scores.top_id[rows] = sums.top_id[0, :, 0]
        if scores.entropy is not None:
            scores.entropy[rows] = value_of(sums)
    return scores


def _examples(
    noise: Noise, kind: HeadKind, few_rows: bool, choices: int, shared: bool, argmax: bool
) -> Iterator[tuple[Any, ...]]:
    (head,) = example_heads(noise, [kind], few_rows)
    yield head, example_ids(head, choices, shared), argmax, 2


_KERNEL = Kernel("token_logprobs", _run, _examples)
_OPERATOR = Operator("scan_vocabulary", _scan_vocabulary, _fake, backward=_backward)


@jit("vocabulary", "ids_stride", "choices", "splits")
def _finish_kernel(
    head: TritonHead,
    row_maxes: tl.tensor,
    sum_exps: tl.tensor,
    top_ids: tl.tensor,
    moments: tl.tensor,
    logprobs: tl.tensor,
    top_logits: tl.tensor,
    log_sums: tl.tensor,
    best_ids: tl.tensor,
    entropies: tl.tensor,
    token_ids: tl.tensor,
    ids_stride: tl.tensor,
    choices: tl.tensor,
    vocabulary: tl.tensor,
    splits: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Joins one row's splits, and scores some of its tokens."""
    column_blocks = tl.cdiv(choices, COLUMNS)
    row = (tl.program_id(0) // column_blocks).to(tl.int64)
    row_max, best_split, shifts, weights = join_splits(row_maxes, sum_exps, row, splits, SPLITS)
    sum_exp = tl.sum(weights, 0)
    log_sum = tl.log(sum_exp)
    tl.store(top_logits + row, row_max)
    tl.store(log_sums + row, log_sum)
    if top_ids is not None:
        tl.store(best_ids + row, tl.load(top_ids + row * splits + best_split))
    if moments is not None:
        entropy = log_sum - join_moments(moments, row, splits, shifts, 0.0, weights) / sum_exp
        tl.store(entropies + row, tl.where(entropy < 0, 0.0, entropy))

    column = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)
    ids = load_ids(token_ids + row * ids_stride + column, column < choices, vocabulary)
    scores = row_logits(head, row, ids, HIDDEN_SIZE, BLOCK_K) - row_max - log_sum
    # A near-certain token's logit here and in the scan differ in their last bits.
    scores = tl.where(scores > 0, 0.0, scores)
    tl.store(logprobs + row * choices + column[None, :], scores, (column < choices)[None, :])
