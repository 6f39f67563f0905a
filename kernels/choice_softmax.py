"""Probabilities among a few tokens, from only those tokens' rows of the head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    DTYPES,
    Backend,
    ceil_div,
    jit,
    launch,
    native,
    power_of_two,
    tl,
)
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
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
from mmlu_fast.kernels.primitives import dot

MAX_CHOICES = 26


def choice_softmax(
    hidden: Tensor,
    weight: Tensor,
    choice_ids: TokenIds,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The softmax among each row's choices, as float32 [..., choices].

    hidden is [..., width], weight [vocabulary, width] and choice_ids [choices] or [..., choices]. An id
    of -1 is an absent choice, with probability 0. A logit is (hidden @ weight.T + bias) * scale, then
    softcap * tanh(logit / softcap). No gradient is recorded.
    """
    return _OPERATOR(hidden, weight, as_ids(choice_ids, hidden), bias, scale, softcap, backend)


def _choice_softmax(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, scale: float, softcap: float | None, backend: str
) -> Tensor:
    head = checked_head(hidden, weight, bias, scale, softcap)
    ids = checked_ids(ids, hidden, weight.shape[0])
    if not 2 <= (choices := ids.shape[-1]) <= MAX_CHOICES:
        raise ValueError(f"there must be 2 to {MAX_CHOICES} choices, not {choices}")
    shape = (head.kind, choices, ids.ndim == 1)
    probs = _KERNEL(backend_order(backend, hidden), shape, head.hidden, weight, ids, bias, scale, softcap)
    return probs if hidden.ndim == 2 else probs.unflatten(0, hidden.shape[:-1])


def _run(
    backend: str, hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    if backend == "torch":
        return choice_softmax_reference(hidden, weight, ids, bias, scale, softcap)
    (rows, width), choices, shared = hidden.shape, ids.shape[-1], ids.ndim == 1
    probs = torch.empty((rows, choices), dtype=torch.float32, device=hidden.device)
    if backend == "native":
        biases = (0, 0, 0, 0) if bias is None else _native_matrix(bias[:, None])
        native.choice_softmax(
            _native_matrix(hidden), _native_matrix(weight), biases, ids.data_ptr(), shared,
            rows, width, choices, scale, softcap or 0.0, probs.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
    elif rows:
        tile = tuning.tile("choice_softmax", hidden if hidden.dtype == weight.dtype else probs)
        block_rows = 16 if shared else 1  # the least that tl.dot takes, for the most blocks in flight
        launch(
            _choice_softmax_kernel, (ceil_div(rows, block_rows),),
            hidden, weight, ids, bias, probs, rows, len(weight),
            *hidden.stride(), *weight.stride(), 0 if bias is None else bias.stride(0),
            float(scale), softcap and float(softcap),
            WIDTH=width, CHOICES=choices, ROWS=block_rows, COLUMNS=power_of_two(choices, block_rows),
            BLOCK_K=tile.block_k, num_warps=tile.warps, num_stages=tile.stages, **WITH_ASSERTIONS,
        )  # fmt: skip
    return probs


def _examples(noise: Noise, kind: tuple[Any, ...], choices: int, shared: bool) -> Iterator[tuple[Any, ...]]:
    head = example_head(noise, 19, 101, kind)  # a whole block of rows, and a ragged one
    yield *head[:2], example_ids(head, choices, shared), *head[2:]


_KERNEL = Kernel("choice_softmax", _run, _examples)
_OPERATOR = Operator("choice_softmax", _choice_softmax, lambda hidden, _, ids, *__: empty_rows(hidden, ids.shape[-1]))


@torch.no_grad()
def choice_softmax_reference(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    logits = chosen_logits_reference(Head(hidden, weight, bias, scale, softcap), ids)
    return logits.softmax(-1).masked_fill(ids < 0, 0)


def _native_matrix(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), DTYPES.index(matrix.dtype), *matrix.stride()


@jit("rows", "vocabulary")
def _choice_softmax_kernel(
    hidden: tl.tensor, weight: tl.tensor, choice_ids: tl.tensor, bias: tl.tensor, probs: tl.tensor,
    rows: tl.tensor, vocabulary: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = first + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    if ROWS == 1:  # each row has its own choices
        choice_ids += first * CHOICES
    ids = load_ids(choice_ids + column, column < CHOICES, vocabulary)
    present = ids >= 0
    weight_rows = weight + ids * weight_stride

    if ROWS == 1:
        hidden_row = hidden + first * hidden_stride
        products = row_products(hidden_row, weight_rows, present, hidden_step, weight_step, WIDTH, BLOCK_K)[None, :]
    else:
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, BLOCK_K):
            k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
            x_mask = (row < rows)[:, None] & (k < WIDTH)[None, :]
            x = tl.load(hidden + row[:, None] * hidden_stride + k[None, :] * hidden_step, x_mask, other=0.0)
            w_mask = (k < WIDTH)[:, None] & present[None, :]
            w = tl.load(weight_rows[None, :] + k[:, None] * weight_step, w_mask, other=0.0)
            products = dot(x, w, products)

    logits = finish_logits(products, ids, present, bias, bias_step, scale, softcap)
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    shares = tl.where(present[None, :], weights / tl.sum(weights, 1)[:, None], 0.0)
    mask = (row < rows)[:, None] & (column < CHOICES)[None, :]
    tl.store(probs + row[:, None] * CHOICES + column[None, :], shares, mask)
