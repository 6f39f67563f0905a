"""One tile of the backward pass: the logits are computed again, and turned into the gradient of the head's matmul."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import address, ceil_div, jit, launch, native, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise
from mmlu_fast.kernels.head import Head, HeadKind, TritonHead, blocks, example_ids
from mmlu_fast.kernels.primitives import downcast
from mmlu_fast.kernels.scan import (
    example_heads,
    grouped_block,
    scan_backends,
    scan_tiles,
    tile_for,
    tile_logits,
    tile_matmuls,
    tile_tokens,
)

_PITCH = 16  # a tile's rows begin at multiples of so many values, for vector stores and cuBLAS's fastest kernels


class RowTerms(NamedTuple):
    """What a row's logit gradients depend on. All are contiguous, and float32 [rows] unless they say otherwise.

    With log p = logit - row_max - log_sum, and log q = 0 where there is one head, the gradient of

        p's logits is  p * (constant + factor * (log p - log q)),
        q's logits is  factor * (q - p).

    These go through the cap and the scale to the matmul's output, and there `id_grads` are added at `ids`.
    """

    row_max: Any
    log_sum: Any
    row_max_q: Any  # None with one head
    log_sum_q: Any
    constant: Any
    factor: Any  # None unless an entropy or a KL has a gradient
    ids: Any  # int64 [rows, choices], or None
    id_grads: Any  # [rows, choices], or None

    def rows(self, rows: slice | Tensor) -> RowTerms:
        return RowTerms(*(None if field is None else field[rows] for field in self))


def logit_gradients(
    backend: str, heads: Sequence[Head], terms: RowTerms, first_token: int, dtypes: Sequence[torch.dtype | None]
) -> list[Tensor | None]:
    """The gradient of each head's matmul output, as [rows, tokens].

    Args:
        heads: One or two, cut to the tile's rows and tokens.
        first_token: The id of the tile's first token.
        dtypes: Of each head's result, or None where it is not needed.
    """
    kinds = tuple(head.kind for head in heads)
    shape = (kinds, tuple(dtypes), terms.factor is not None, terms.ids is not None)
    return _KERNEL(scan_backends(backend, heads), shape, heads, terms, first_token, dtypes)


def _run(
    backend: str, heads: Sequence[Head], terms: RowTerms, first_token: int, dtypes: Sequence[torch.dtype | None]
) -> list[Tensor | None]:
    if backend == "native":
        return _run_natively(heads, terms, first_token, dtypes)
    rows, tokens = len(heads[0].hidden), len(heads[0].weight)
    pitch = ceil_div(tokens, _PITCH) * _PITCH
    grads = [
        None if dtype is None else heads[0].hidden.new_empty((rows, pitch), dtype=dtype)[:, :tokens] for dtype in dtypes
    ]
    if backend != "triton":
        for part in blocks(tokens, tile_tokens("torch", heads)):
            found = logit_gradients_reference(backend, [h.tokens(part) for h in heads], terms, first_token + part.start)
            for grad, values in zip(grads, found, strict=True):
                if grad is not None:
                    grad[:, part] = values
        return grads

    tile = tile_for(heads, backward=True)
    if heads[0].softcap is not None or terms.factor is not None:  # these keep more in registers than a wide tile leaves
        tile = tile._replace(columns=min(tile.columns, 128))
    launch(
        _logit_gradients_kernel,
        (ceil_div(rows, tile.rows) * ceil_div(tokens, tile.columns),),
        grads=grads[0],
        grads_q=grads[1] if len(heads) == 2 else None,
        head=heads[0].for_triton(),
        head_q=heads[1].for_triton() if len(heads) == 2 else None,
        terms=terms,
        rows=rows,
        tokens=tokens,
        pitch=pitch,
        first_token=first_token,
        choices=0 if terms.ids is None else terms.ids.shape[1],
        TWO_HEADS=len(heads) == 2,  # Triton 3.6 cannot compare a tuple such as `head_q` with None
        HIDDEN_SIZE=heads[0].hidden_size,
        HIDDEN_SIZE_Q=heads[-1].hidden_size,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return grads


def _run_natively(
    heads: Sequence[Head], terms: RowTerms, first_token: int, dtypes: Sequence[torch.dtype | None]
) -> list[Tensor | None]:
    """The matmuls' float32 outputs are overwritten with their gradients."""
    matmuls = [tile_matmuls("native", head.hidden, head.weight).contiguous() for head in heads]
    biases = [None if head.bias is None else head.bias.float().contiguous() for head in heads]
    statistics = (terms.row_max, terms.log_sum), (terms.row_max_q, terms.log_sum_q)
    native_heads = [(0, 0, 1.0, 0.0, 0, 0, False)] * 2
    for i, head in enumerate(heads):
        row_max, log_sum = map(address, statistics[i])
        logits = address(matmuls[i]), address(biases[i]), head.scale, head.softcap or 0.0
        native_heads[i] = (*logits, row_max, log_sum, dtypes[i] is not None)
    native.logit_gradients(
        p=native_heads[0],
        q=native_heads[1],
        constant=address(terms.constant),
        factor=address(terms.factor),
        ids=address(terms.ids),
        id_grads=address(terms.id_grads),
        choices=0 if terms.ids is None else terms.ids.shape[1],
        rows=len(heads[0].hidden),
        columns=len(heads[0].weight),
        first_token=first_token,
        threads=torch.get_num_threads(),
    )
    return [None if dtype is None else matmul.to(dtype) for matmul, dtype in zip(matmuls, dtypes, strict=True)]


def logit_gradients_reference(backend: str, heads: Sequence[Head], terms: RowTerms, first_token: int) -> list[Tensor]:
    """In float32, for every head. `backend` only makes the matmuls."""
    logits = [head.logits_from(tile_matmuls(backend, head.hidden, head.weight)) for head in heads]
    log_ratio = (logits[0] - terms.row_max[:, None]).sub_(terms.log_sum[:, None]).clamp_(max=0)
    p, grads_q = log_ratio.exp(), []
    if len(heads) == 2:
        log_q = (logits[1] - terms.row_max_q[:, None]).sub_(terms.log_sum_q[:, None]).clamp_(max=0)
        log_ratio -= log_q
        grads_q = [log_q.exp_().sub_(p).mul_(terms.factor[:, None]).mul_(heads[1].logit_slope(logits[1]))]
    multiple = terms.constant[:, None]
    if terms.factor is not None:
        multiple = log_ratio.mul_(terms.factor[:, None]).add_(multiple)
    grads = (p * multiple).masked_fill_(p == 0, 0).mul_(heads[0].logit_slope(logits[0]))
    if terms.ids is not None:
        columns = terms.ids - first_token
        outside = (columns < 0) | (columns >= grads.shape[1])
        grads.scatter_add_(1, columns.masked_fill(outside, 0), terms.id_grads.masked_fill(outside, 0))
    return [grads, *grads_q]


def _examples(
    noise: Noise, kinds: Sequence[HeadKind], dtypes: Sequence[torch.dtype | None], has_factor: bool, has_ids: bool
) -> Iterator[tuple[Any, ...]]:
    """A tile that is not the vocabulary's first, with terms large enough for an error in a probability to show."""
    heads = example_heads(noise, kinds, few_rows=False, backward=True)
    rows, first_token = len(heads[0].hidden), 64
    sums = scan_tiles("torch", heads, argmax=False, moment=False)
    row_max, log_sum = ([head[:, 0].clone() for head in table] for table in (sums.row_max, sums.sum_exp.log()))
    terms = RowTerms(
        row_max=row_max[0],
        log_sum=log_sum[0],
        row_max_q=row_max[1] if len(heads) == 2 else None,
        log_sum_q=log_sum[1] if len(heads) == 2 else None,
        constant=20 * noise(rows).float(),
        factor=5 * noise(rows).float() if has_factor else None,
        ids=example_ids(heads[0], choices=3, shared=False) if has_ids else None,
        id_grads=noise(rows, 3).float() if has_ids else None,
    )
    yield [head.tokens(slice(first_token, None)) for head in heads], terms, first_token, dtypes


_KERNEL = Kernel("logit_gradients", _run, _examples)


@jit()
def _log_probs(logits: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    log_probs = logits - tl.load(row_max)[:, None] - tl.load(log_sum)[:, None]
    return tl.where(log_probs > 0, 0.0, log_probs)  # unlike a minimum, this keeps a NaN


@jit()
def _through_cap_and_scale(head: TritonHead, logits: tl.tensor, grad_logits: tl.tensor) -> tl.tensor:
    if head.softcap is not None:
        tanh = logits * (1.0 / head.softcap)
        grad_logits *= 1 - tanh * tanh
    return grad_logits * head.scale


@jit("rows", "tokens", "first_token", "choices")
def _logit_gradients_kernel(
    grads: tl.tensor,
    grads_q: tl.tensor,
    head: TritonHead,
    head_q: TritonHead,
    terms: RowTerms,
    rows: tl.tensor,
    tokens: tl.tensor,
    pitch: tl.tensor,
    first_token: tl.tensor,
    choices: tl.tensor,
    TWO_HEADS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_SIZE_Q: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_block, column_block = grouped_block(tl.cdiv(rows, ROWS), tl.cdiv(tokens, COLUMNS))
    place = row_block * ROWS + tl.arange(0, ROWS)
    column = column_block * COLUMNS + tl.arange(0, COLUMNS)
    row, token = tl.minimum(place, rows - 1).to(tl.int64), column.to(tl.int64)
    # The padding up to the pitch is written too, which lets the stores be vectors.
    cell, inside = place[:, None] * pitch + column[None, :], (place < rows)[:, None] & (column < pitch)[None, :]

    if TWO_HEADS:
        logits_q = tile_logits(head_q, row, token, tokens, HIDDEN_SIZE_Q, BLOCK_K)
    logits = tile_logits(head, row, token, tokens, HIDDEN_SIZE, BLOCK_K)
    log_ratio = _log_probs(logits, terms.row_max + row, terms.log_sum + row)
    p = tl.exp(log_ratio)
    if terms.factor is not None:
        factor = tl.load(terms.factor + row)[:, None]
    if TWO_HEADS:
        log_q = _log_probs(logits_q, terms.row_max_q + row, terms.log_sum_q + row)
        log_ratio -= log_q
        if grads_q is not None:
            grad_q = _through_cap_and_scale(head_q, logits_q, factor * (tl.exp(log_q) - p))
            tl.store(grads_q + cell, downcast(grad_q, grads_q.dtype.element_ty), inside)

    if grads is not None:
        constant = tl.load(terms.constant + row)[:, None]
        if terms.factor is not None:
            grad = tl.where(p == 0, 0.0, p * (constant + factor * log_ratio))
        else:
            grad = p * constant
        grad = _through_cap_and_scale(head, logits, grad)
        if terms.ids is not None:
            for choice in range(choices):
                chosen = (tl.load(terms.ids + row * choices + choice) - first_token).to(tl.int32)
                id_grad = tl.load(terms.id_grads + row * choices + choice)
                grad += tl.where(column[None, :] == chosen[:, None], id_grad[:, None], 0.0)
        tl.store(grads + cell, downcast(grad, grads.dtype.element_ty), inside)
