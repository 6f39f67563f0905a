"""The log-probability of one label a row, with no work for the rows that are ignored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, overload

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import (
    Head,
    HeadKind,
    TokenIds,
    as_ids,
    checked_head,
    empty_rows,
    example_ids,
    integer_ids,
    placed_ids,
)
from mmlu_fast.kernels.head_backward import empty_statistics, head_backward, saved_statistics
from mmlu_fast.kernels.operators import ForwardCall, Operator
from mmlu_fast.kernels.scan import TILE_ROWS, example_heads, scan_backends
from mmlu_fast.kernels.token_logprobs import RowScores, scores_by_tiles, scores_with_triton


@overload
def label_logprobs(
    hidden: Tensor, weight: Tensor, labels: TokenIds, *, return_entropy: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


@overload
def label_logprobs(
    hidden: Tensor, weight: Tensor, labels: TokenIds, *, return_entropy: Literal[False] = False, **options: Any
) -> Tensor: ...


def label_logprobs(  # type: ignore[misc]
    hidden: Tensor,
    weight: Tensor,
    labels: TokenIds,
    *,
    ignore_index: int = -100,
    return_entropy: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Minus the cross-entropy of each row. It is differentiable in `hidden`, `weight` and `bias`.

    A logit is (hidden @ weight.T + bias) * scale, then softcap * tanh(logit / softcap).

    Args:
        hidden: [..., hidden size].
        weight: [vocabulary, hidden size].
        labels: [...], one token id a row. They are not shifted.
        ignore_index: A row with this label gives 0, has no gradient, and is not multiplied.
        return_entropy: Also return each row's entropy in nats, from the same pass over the vocabulary.
        bias: [vocabulary].

    Returns:
        The log-probabilities, float32 [...]; with `return_entropy`, those and the entropies.
    """
    logprobs, entropy, _ = _OPERATOR(
        hidden,
        weight,
        as_ids(labels, hidden),
        ignore_index=ignore_index,
        return_entropy=return_entropy,
        bias=bias,
        scale=scale,
        softcap=softcap,
        backend=backend,
    )
    return (logprobs, entropy) if return_entropy else logprobs


def _label_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    return_entropy: bool,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, the entropies (empty unless asked for) and what the backward pass needs."""
    head, labels = checked_head(hidden, weight, bias, scale, softcap), integer_ids("labels", labels)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels must have shape {list(hidden.shape[:-1])}, one for each row, not {list(labels.shape)}"
        )
    ignored = labels == ignore_index
    if labels.is_cpu and len(bad := labels[~ignored & ((labels < 0) | (labels >= len(weight)))]):
        raise ValueError(f"label {bad[0]} is outside the vocabulary of {len(weight)}, and is not {ignore_index=}")
    # On a GPU a label of -1 has to trip the kernel's assertion, not pass for an absent choice.
    ids = placed_ids("labels", labels.masked_fill(labels < 0, len(weight)).masked_fill(ignored, -1), hidden)
    shape = (head.kind, len(head.hidden) <= tuning.FEW_ROWS, return_entropy)
    scores = _KERNEL(scan_backends(backend, [head]), shape, head, ids.reshape(-1, 1), return_entropy, None)
    return (
        scores.logprobs.view(labels.shape),
        scores.logprobs.new_empty(0) if scores.entropy is None else scores.entropy.view(labels.shape),
        saved_statistics(scores.row_max[None], scores.log_sum[None], scores.entropy),
    )


def _fake(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, return_entropy: bool, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    entropy = hidden.new_empty(hidden.shape[:-1] if return_entropy else 0, dtype=torch.float32)
    return empty_rows(hidden), entropy, empty_statistics(hidden, 1, has_value=return_entropy)


def _backward(call: ForwardCall, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> dict[str, Tensor]:
    labels = call.args.labels.long()
    return head_backward(
        call,
        ids=labels.masked_fill(labels == call.args.ignore_index, -1)[..., None],
        grad_logprobs=grad_logprobs,
        grad_value=grad_entropy if call.args.return_entropy else None,
        skip_absent=True,
    )


def _run(backend: str, head: Head, ids: Tensor, entropy: bool, splits: int | None) -> RowScores:
    """`ids` is [rows, 1]. Every score of a row whose id is -1 is 0."""
    wanted = ids[:, 0] != -1
    if backend == "triton" and len(ids):
        found = scores_with_triton(head, ids, entropy=entropy, splits=splits, wanted=wanted)
        masked: Any = (x if x is None else torch.where(wanted, x.view(-1), 0).view(x.shape) for x in found)
        return RowScores(*masked)
    scores = RowScores.empty(head.hidden, choices=1, argmax=False, entropy=entropy)
    tables = [table.zero_() for table in scores if table is not None]
    for rows in wanted.nonzero()[:, 0].split(TILE_ROWS):
        found = scores_by_tiles(backend, head.rows(rows), ids[rows], entropy=entropy, splits=splits)
        for table, part in zip(tables, (part for part in found if part is not None), strict=True):
            table[rows] = part
    return scores


def _examples(noise: Noise, kind: HeadKind, few_rows: bool, entropy: bool) -> Iterator[tuple[Any, ...]]:
    """With every row wanted, and then with so few that a block has none."""
    (head,) = example_heads(noise, [kind], few_rows)
    ids = example_ids(head, choices=1, shared=False)
    yield head, ids, entropy, 2
    yield head, ids.masked_fill(ids % 3 > 0, -1), entropy, 2


_KERNEL = Kernel("label_logprobs", _run, _examples)
_OPERATOR = Operator("label_logprobs", _label_logprobs, _fake, backward=_backward)
