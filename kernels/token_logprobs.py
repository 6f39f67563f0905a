"""Log-probabilities over the whole vocabulary, without a rows by vocabulary tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, ceil_div, jit, launch, power_of_two, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import (
    WITH_ASSERTIONS,
    Head,
    TokenIds,
    as_ids,
    checked_head,
    checked_ids,
    chosen_logits_reference,
    empty_rows,
    example_head,
    example_ids,
    finish_logits,
    load_ids,
    row_products,
)
from mmlu_fast.kernels.operators import Operator
from mmlu_fast.kernels.scan import MOST_SPLITS, TILE_ROWS, scan_backends, scan_tiles, scan_with_triton, tile_for


class VocabularyScan(NamedTuple):
    logprobs: Tensor  # float32 [..., choices]
    lse: Tensor  # float32 [...]: the log-sum-exp of all logits
    top_logit: Tensor  # float32 [...]
    top_id: Tensor | None  # int64 [...]: the first token with the top logit, if asked for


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
    """The log-softmax over the vocabulary at the given tokens, as float32 [..., choices].

    The arguments are those of `choice_softmax`, with any number of tokens. An id of -1 gives -inf. A vector of
    ids is scored for every row; for one label a row, use `label_logprobs`.
    """
    return scan_vocabulary(hidden, weight, token_ids, bias=bias, scale=scale, softcap=softcap, backend=backend).logprobs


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
    found = _OPERATOR(hidden, weight, as_ids(token_ids, hidden), bias, scale, softcap, argmax, backend)
    return VocabularyScan(found[0], found[1], found[2], found[3] if argmax else None)


def _scan_vocabulary(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None,
    scale: float, softcap: float | None, argmax: bool, backend: str,
) -> list[Tensor]:  # fmt: skip
    head = checked_head(hidden, weight, bias, scale, softcap)
    ids = checked_ids(ids, hidden, len(weight))
    shape = (argmax, len(head.hidden) <= tuning.FEW_ROWS, head.kind, ids.shape[-1], ids.ndim == 1)
    found = [x for x in _KERNEL(scan_backends(backend, head), shape, *head, ids, argmax, None) if x is not None]
    return found if hidden.ndim == 2 else [x.unflatten(0, hidden.shape[:-1]) for x in found]


def _empty_scan(hidden: Tensor, ids: Tensor, argmax: bool) -> VocabularyScan:
    top_id = empty_rows(hidden, dtype=torch.int64) if argmax else None
    return VocabularyScan(empty_rows(hidden, ids.shape[-1]), empty_rows(hidden), empty_rows(hidden), top_id)


def _fake(hidden: Tensor, weight: Tensor, ids: Tensor, *rest: Any) -> list[Tensor]:
    return [x for x in _empty_scan(hidden, ids, argmax=rest[-2]) if x is not None]


def _run(backend: str, *args: Any) -> VocabularyScan:
    *fields, ids, argmax, splits = args
    if backend == "triton" and len(fields[0]):
        return logprobs_with_triton(Head(*fields), ids, argmax, splits)
    return logprobs_by_tiles(backend, Head(*fields), ids, argmax, splits)


def logprobs_with_triton(
    head: Head, ids: Tensor, argmax: bool, splits: int | None, wanted: Tensor | None = None
) -> VocabularyScan:
    (rows, width), choices = head.hidden.shape, ids.shape[-1]
    sums, scan = scan_with_triton([head], argmax, False, splits, wanted), _empty_scan(head.hidden, ids, argmax)
    columns = min(power_of_two(choices), 32)
    launch(
        _finish_kernel, (rows * ceil_div(choices, columns),), *head.for_triton(), *sums[:3], *scan,
        ids, choices if ids.ndim == 2 else 0, choices, len(head.weight), sums.row_max.shape[2],
        WIDTH=width, COLUMNS=columns, BLOCK_K=min(1024, 4096 // columns), SPLITS=MOST_SPLITS,
        num_warps=4, **WITH_ASSERTIONS,
    )  # fmt: skip
    return scan


@torch.no_grad()
def logprobs_by_tiles(backend: str, head: Head, ids: Tensor, argmax: bool, splits: int | None = None) -> VocabularyScan:
    """With the "torch" back end, this is the reference."""
    scan = _empty_scan(head.hidden, ids, argmax)
    for start in range(0, len(head.hidden), TILE_ROWS):
        rows = slice(start, start + TILE_ROWS)
        sums = scan_tiles(backend, [head.rows(rows)], argmax, False, splits)
        chosen = chosen_logits_reference(head.rows(rows), ids if ids.ndim == 1 else ids[rows])
        row_max, log_sum = sums.row_max[0], sums.sum_exp[0].log()
        scan.logprobs[rows] = (chosen - row_max - log_sum).clamp(max=0)
        scan.lse[rows], scan.top_logit[rows] = (row_max + log_sum)[:, 0], row_max[:, 0]
        if scan.top_id is not None and sums.top_id is not None:
            scan.top_id[rows] = sums.top_id[0, :, 0]
    return scan


def scan_example(noise: Noise, few_rows: bool, kind: Sequence[Any], choices: int, shared: bool) -> tuple[Head, Tensor]:
    """Enough for two splits of several tiles each, ragged in rows and in tokens."""
    rows = 41 if few_rows else 137
    head = example_head(noise, rows, 3 * tile_for([example_head(noise, rows, 1, kind)]).columns + 5, kind)
    return head, example_ids(head, choices, shared)


def _examples(noise: Noise, argmax: bool, *shape: Any) -> Iterator[tuple[Any, ...]]:
    head, ids = scan_example(noise, *shape)
    yield *head, ids, argmax, 2


_KERNEL = Kernel("token_logprobs", _run, _examples)
_OPERATOR = Operator("scan_vocabulary", _scan_vocabulary, _fake)


@jit("vocabulary", "ids_stride", "choices", "splits")
def _finish_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor,
    logprobs: tl.tensor, normalisers: tl.tensor, top_logits: tl.tensor, best_ids: tl.tensor,
    token_ids: tl.tensor, ids_stride: tl.tensor, choices: tl.tensor, vocabulary: tl.tensor, splits: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Joins one row's splits, and scores some of its tokens."""
    blocks = tl.cdiv(choices, COLUMNS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    split = tl.arange(0, SPLITS)
    split_maxes = tl.load(row_maxes + row * splits + split, split < splits, other=-3e38)
    split_sums = tl.load(sum_exps + row * splits + split, split < splits, other=0.0)
    row_max, best_split = tl.max(split_maxes, 0, return_indices=True)
    sum_exp = tl.sum(split_sums * tl.exp(split_maxes - row_max), 0)
    tl.store(normalisers + row, row_max + tl.log(sum_exp))
    tl.store(top_logits + row, row_max)
    if top_ids is not None:
        tl.store(best_ids + row, tl.load(top_ids + row * splits + tl.minimum(best_split, splits - 1)))

    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    ids = load_ids(token_ids + row * ids_stride + column, column < choices, vocabulary)
    hidden_row, weight_rows = hidden + row * hidden_stride, weight + ids * weight_stride
    products = row_products(hidden_row, weight_rows, ids >= 0, hidden_step, weight_step, WIDTH, BLOCK_K)
    scores = (
        finish_logits(products[None, :], ids, ids >= 0, bias, bias_step, scale, softcap) - row_max - tl.log(sum_exp)
    )
    # The two products of a near-certain token differ in their last bits.
    scores = tl.where(scores > 0, 0.0, scores)
    tl.store(logprobs + row * choices + column[None, :], scores, (column < choices)[None, :])
