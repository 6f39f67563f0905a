"""Probabilities among a few tokens, from only those tokens' rows of the head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import (
    Backend,
    ceil_div,
    jit,
    launch,
    native,
    native_dtype,
    power_of_two,
    tl,
)
from mmlu_fast.kernels.choice_backward import choice_gradients
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order, without_autocast
from mmlu_fast.kernels.head import (
    WITH_ASSERTIONS,
    Head,
    HeadKind,
    TokenIds,
    TritonHead,
    as_ids,
    checked_head,
    checked_ids,
    chosen_logits_reference,
    empty_rows,
    example_head,
    example_ids,
    finish_logits,
    load_ids,
    row_logits,
)
from mmlu_fast.kernels.head_backward import Gradients
from mmlu_fast.kernels.operators import ForwardCall, Operator
from mmlu_fast.kernels.primitives import dot

MAX_CHOICES = 256  # as max_choices in csrc/cpu_ops.h
# Triton's tile is sized for so many. On a CPU, more that all rows share go faster as one matmul.
_FEW_CHOICES = 32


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
    """The softmax among each row's choices. It is differentiable in `hidden`, `weight` and `bias`.

    A logit is (hidden @ weight.T + bias) * scale, then softcap * tanh(logit / softcap).

    Args:
        hidden: [..., hidden size].
        weight: [vocabulary, hidden size].
        choice_ids: 2 to 256 token ids, as [choices] or [..., choices]. -1 is an absent choice, with probability 0.
        bias: [vocabulary].

    Returns:
        float32 [..., choices].
    """
    ids = as_ids(choice_ids, hidden)
    return _OPERATOR(hidden, weight, ids, bias=bias, scale=scale, softcap=softcap, backend=backend)


def _choice_softmax(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, scale: float, softcap: float | None, backend: str
) -> Tensor:
    head = checked_head(hidden, weight, bias, scale, softcap)
    probs = _probabilities(backend, head, checked_ids(ids, hidden, len(weight)))
    return probs if hidden.ndim == 2 else probs.unflatten(0, hidden.shape[:-1])


def _probabilities(backend: str, head: Head, ids: Tensor) -> Tensor:
    choices, shared = ids.shape[-1], ids.ndim == 1
    if not 2 <= choices <= MAX_CHOICES:
        raise ValueError(f"there must be 2 to {MAX_CHOICES} choices, not {choices}")
    if backend == "auto" and head.hidden.is_cpu and shared and choices > _FEW_CHOICES:
        backend = "torch"
    return _KERNEL(backend_order(backend, head.hidden), (head.kind, choices, shared), head, ids)


def _fake(hidden: Tensor, weight: Tensor, ids: Tensor, *options: Any) -> Tensor:
    return empty_rows(hidden, ids.shape[-1])


def _backward(call: ForwardCall, grad_probs: Tensor) -> dict[str, Tensor]:
    needed = [name in call.needs_grad for name in Gradients._fields]
    grads = _BACKWARD_OPERATOR(grad_probs, needed=needed, **vars(call.args))
    return dict(zip((name for name in Gradients._fields if name in call.needs_grad), grads, strict=True))


def _choice_softmax_backward(
    grad_probs: Tensor,
    needed: list[bool],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    scale: float,
    softcap: float | None,
    backend: str,
) -> list[Tensor]:
    head, ids = checked_head(hidden, weight, bias, scale, softcap), checked_ids(ids, hidden, len(weight))
    probs = _probabilities(backend, head, ids)
    with without_autocast(hidden):
        grads = choice_gradients(head, ids, probs, grad_probs.reshape(probs.shape), needed)
    if grads.hidden is not None:
        grads = grads._replace(hidden=grads.hidden.view(hidden.shape))
    return [grad for grad in grads if grad is not None]


def _fake_backward(grad_probs: Tensor, needed: list[bool], *args: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_needed in zip(args, needed, strict=False) if is_needed]


def _run(backend: str, head: Head, ids: Tensor) -> Tensor:
    if backend == "torch":
        return choice_softmax_reference(head, ids)
    rows, choices, shared = len(head.hidden), ids.shape[-1], ids.ndim == 1
    probs = empty_rows(head.hidden, choices)
    if backend == "native":
        native.choice_softmax(
            hidden=_native_matrix(head.hidden),
            weight=_native_matrix(head.weight),
            bias=(0, 0, 0, 0) if head.bias is None else _native_matrix(head.bias[:, None]),
            ids=ids.data_ptr(),
            shared=shared,
            rows=rows,
            hidden_size=head.hidden_size,
            choices=choices,
            scale=head.scale,
            softcap=head.softcap or 0.0,
            probs=probs.data_ptr(),
            threads=torch.get_num_threads(),
        )
    elif rows:
        tile = tuning.tile("choice_softmax", head.hidden if head.hidden.dtype == head.weight.dtype else probs)
        block_rows = 16 if shared else 1  # the least that tl.dot takes, for the most blocks in flight
        columns = power_of_two(choices, block_rows)
        launch(
            _choice_softmax_kernel,
            (ceil_div(rows, block_rows),),
            head=head.for_triton(),
            choice_ids=ids,
            probs=probs,
            rows=rows,
            vocabulary=len(head.weight),
            HIDDEN_SIZE=head.hidden_size,
            CHOICES=choices,
            ROWS=block_rows,
            COLUMNS=columns,
            BLOCK_K=max(tile.block_k * _FEW_CHOICES // max(columns, _FEW_CHOICES), 16),
            num_warps=tile.warps * (2 if columns > _FEW_CHOICES else 1),
            num_stages=tile.stages,
            **WITH_ASSERTIONS,
        )
    return probs


def _examples(noise: Noise, kind: HeadKind, choices: int, shared: bool) -> Iterator[tuple[Any, ...]]:
    head = example_head(noise, rows=19, vocabulary=101, kind=kind)  # a whole block of rows, and a ragged one
    yield head, example_ids(head, choices, shared)


_KERNEL = Kernel("choice_softmax", _run, _examples)
_OPERATOR = Operator("choice_softmax", _choice_softmax, _fake, backward=_backward)
_BACKWARD_OPERATOR = Operator("choice_softmax_backward", _choice_softmax_backward, _fake_backward)


@torch.no_grad()
def choice_softmax_reference(head: Head, ids: Tensor) -> Tensor:
    return chosen_logits_reference(head, ids).softmax(-1).masked_fill(ids < 0, 0)


def _native_matrix(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), native_dtype(matrix), *matrix.stride()


@jit("rows", "vocabulary")
def _choice_softmax_kernel(
    head: TritonHead,
    choice_ids: tl.tensor,
    probs: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = first + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    if ROWS == 1:  # each row has its own choices
        choice_ids += first * CHOICES
    ids = load_ids(choice_ids + column, column < CHOICES, vocabulary)
    present = ids >= 0

    if ROWS == 1:
        logits = row_logits(head, first, ids, HIDDEN_SIZE, BLOCK_K)
    else:
        hidden_rows, weight_rows = head.hidden + row * head.hidden_stride, head.weight + ids * head.weight_stride
        matmul = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, HIDDEN_SIZE, BLOCK_K):
            k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
            x_mask = (row < rows)[:, None] & (k < HIDDEN_SIZE)[None, :]
            x = tl.load(hidden_rows[:, None] + k[None, :] * head.hidden_step, x_mask, other=0.0)
            w_mask = (k < HIDDEN_SIZE)[:, None] & present[None, :]
            w = tl.load(weight_rows[None, :] + k[:, None] * head.weight_step, w_mask, other=0.0)
            matmul = dot(x, w, matmul)
        logits = finish_logits(head, matmul, ids, present)

    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    shares = tl.where(present[None, :], weights / tl.sum(weights, 1)[:, None], 0.0)
    mask = (row < rows)[:, None] & (column < CHOICES)[None, :]
    tl.store(probs + row[:, None] * CHOICES + column[None, :], shares, mask)
