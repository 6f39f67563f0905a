"""The log-probability of one label a row, with no work for the rows that are ignored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import Head, as_ids, checked_head, empty_rows, integer_ids, placed_ids
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.scan import TILE_ROWS, scan_backends
from mmlu_fast.kernels.token_logprobs import logprobs_by_tiles, logprobs_with_triton, scan_example


def label_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | Sequence[int] | Sequence[Sequence[int]],
    *,
    ignore_index: int = -100,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """float32 [...] for hidden [..., width] and labels [...], which are not shifted. It is 0 where one is ignored."""
    return _OPERATOR(hidden, weight, as_ids(labels, hidden), ignore_index, bias, scale, softcap, backend)


def _label_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int,
    bias: Tensor | None, scale: float, softcap: float | None, backend: str,
) -> Tensor:  # fmt: skip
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
    shape = (len(head.hidden) <= tuning.FEW_ROWS, head.kind)
    return _KERNEL(scan_backends(backend, head), shape, *head, ids.reshape(-1, 1), None).view(labels.shape)


def _run(backend: str, *args: Any) -> Tensor:
    *fields, ids, splits = args
    head, wanted = Head(*fields), ids[:, 0] != -1
    if backend == "triton" and len(ids):
        return torch.where(wanted, logprobs_with_triton(head, ids, False, splits, wanted).logprobs[:, 0], 0)
    logprobs = empty_rows(head.hidden).zero_()
    for rows in wanted.nonzero()[:, 0].split(TILE_ROWS):
        logprobs[rows] = logprobs_by_tiles(backend, head.rows(rows), ids[rows], False, splits).logprobs[:, 0]
    return logprobs


def _examples(noise: Noise, few_rows: bool, kind: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """With every row wanted, and then with so few that a block has none."""
    head, ids = scan_example(noise, few_rows, kind, 1, False)
    yield *head, ids, 2
    yield *head, ids.masked_fill(ids % 3 > 0, -1), 2


_KERNEL = Kernel("label_logprobs", _run, _examples)
_OPERATOR = Operator("label_logprobs", _label_logprobs, lambda hidden, *_: empty_rows(hidden))
