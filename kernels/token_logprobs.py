"""Log-probabilities over the whole vocabulary, without a rows by vocabulary tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, ceil_div, jit, launch, power_of_two, tl
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.head import (
    WITH_ASSERTIONS,
    TokenIds,
    check_head,
    chosen_logits_reference,
    finish_logits,
    head_example,
    head_shape,
    load_ids,
    row_products,
    transform_logits,
)
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.primitives import dot

_PARTIAL_CELLS = 2**20  # rows times vocabulary splits, at 12 bytes each
_MOST_SPLITS = 512  # enough blocks for any card, and few enough to join in one step
_REFERENCE_TILE = 1024
# Apart from Triton's, the back ends differ only in how they make a tile's float32 products.
_PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "torch": lambda hidden, weight: hidden.float() @ weight.float().T,
    "cublas": lambda hidden, weight: torch.mm(hidden, weight.T, out_dtype=torch.float32),
    "native": partial(linear, wide=True),
}


class VocabularyScan(NamedTuple):
    logprobs: Tensor  # float32 [rows, choices]
    normaliser: Tensor  # float32 [rows]: the log-sum-exp of all logits
    top_logit: Tensor  # float32 [rows]
    top_id: Tensor | None  # int64 [rows]: the first token with the top logit, if asked for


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
    """The log-softmax over the vocabulary at the given tokens, as float32 [rows, choices].

    The arguments are those of `choice_softmax`, with any number of tokens. An id of -1 gives -inf.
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
    ids = check_head(hidden, weight, token_ids, bias, scale, softcap)
    # cuBLAS can sum 16-bit products into float32, though not bfloat16's on a card that only emulates it.
    narrow = hidden.dtype == torch.float16 or (
        hidden.dtype == torch.bfloat16 and not tuning.before_ampere(hidden.device)
    )
    library = "cublas" if hidden.is_cuda and narrow else "torch"
    order = backend_order(backend, hidden, library=library)
    shape = (len(hidden) <= tuning.FEW_ROWS, argmax, *head_shape(hidden, ids, bias, softcap))
    return _KERNEL(order, shape, hidden, weight, ids, bias, scale, softcap, argmax)


def _run(
    backend: str, hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None,
    scale: float, softcap: float | None, argmax: bool, most_splits: int = _MOST_SPLITS,
) -> VocabularyScan:  # fmt: skip
    if backend != "triton" or len(hidden) == 0:
        product = _PRODUCTS.get(backend, _PRODUCTS["torch"])
        return scan_vocabulary_reference(hidden, weight, ids, bias, scale, softcap, argmax, product)

    (rows, width), vocabulary, choices = hidden.shape, len(weight), ids.shape[-1]
    tile = tuning.vocabulary_tile(hidden)
    tiles = ceil_div(vocabulary, tile.columns)
    tiles_per_split = ceil_div(tiles, min(max(1, _PARTIAL_CELLS // rows), most_splits))
    splits = ceil_div(tiles, tiles_per_split)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=hidden.device)

    partials = (
        empty(rows, splits),
        empty(rows, splits),
        empty(rows, splits, dtype=torch.int32) if argmax else None,
    )
    scan = VocabularyScan(
        empty(rows, choices), empty(rows), empty(rows), empty(rows, dtype=torch.int64) if argmax else None
    )
    head = (
        hidden, weight, bias, vocabulary, *hidden.stride(), *weight.stride(),
        0 if bias is None else bias.stride(0), float(scale), softcap and float(softcap),
    )  # fmt: skip
    launch(
        _scan_kernel, (ceil_div(rows, tile.rows) * splits,), *head, *partials, rows, splits, tiles_per_split,
        WIDTH=width, ROWS=tile.rows, COLUMNS=tile.columns, BLOCK_K=tile.block_k,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    columns = min(power_of_two(choices), 32)
    launch(
        _finish_kernel, (rows * ceil_div(choices, columns),), *head, *partials, *scan,
        ids, choices if ids.ndim == 2 else 0, choices, splits,
        WIDTH=width, COLUMNS=columns, BLOCK_K=min(1024, 4096 // columns), SPLITS=_MOST_SPLITS,
        num_warps=4, **WITH_ASSERTIONS,
    )  # fmt: skip
    return scan


def _examples(noise: Noise, few_rows: bool, argmax: bool, *shape: Any) -> Iterator[tuple[Any, ...]]:
    """Two splits of several tiles each, ragged in rows and in tokens."""
    rows = 41 if few_rows else 137
    columns = tuning.vocabulary_tile(noise(rows, shape[0])).columns
    yield *head_example(noise, rows, 3 * columns + 5, shape), argmax, 2


_KERNEL = Kernel("token_logprobs", _run, _examples)


@torch.no_grad()
def scan_vocabulary_reference(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    argmax: bool,
    product: Callable[[Tensor, Tensor], Tensor] = _PRODUCTS["torch"],
) -> VocabularyScan:
    top_logit = torch.full((len(hidden),), -3e38, dtype=torch.float32, device=hidden.device)
    sum_exp, top_id = torch.zeros_like(top_logit), torch.zeros_like(top_logit, dtype=torch.int64)
    columns = _REFERENCE_TILE * (4 if product is _PRODUCTS["cublas"] or len(hidden) <= _REFERENCE_TILE // 4 else 1)
    for first in range(0, len(weight), columns):
        tokens = slice(first, first + columns)
        biases = None if bias is None else bias[tokens]
        for start in range(0, len(hidden), _REFERENCE_TILE):
            rows = slice(start, start + _REFERENCE_TILE)
            logits = transform_logits(product(hidden[rows], weight[tokens]), biases, scale, softcap)
            row_max = torch.maximum(top_logit[rows], logits.amax(1))
            if argmax and hidden.is_cpu:  # where it is slow, and choosing the few rows that need it costs no wait
                better = row_max > top_logit[rows]
                top_id[rows][better] = logits[better].argmax(1) + first
            elif argmax:
                top_id[rows] = torch.where(row_max > top_logit[rows], logits.argmax(1) + first, top_id[rows])
            sum_exp[rows] = sum_exp[rows] * (top_logit[rows] - row_max).exp() + logits.sub_(
                row_max[:, None]
            ).exp_().sum(1)
            top_logit[rows] = row_max
    chosen = chosen_logits_reference(hidden, weight, ids, bias, scale, softcap)
    logprobs = (chosen - top_logit[:, None] - sum_exp.log()[:, None]).clamp(max=0)
    return VocabularyScan(logprobs, top_logit + sum_exp.log(), top_logit, top_id if argmax else None)


@jit("vocabulary", "rows", "splits", "tiles_per_split")
def _scan_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, vocabulary: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor,
    rows: tl.tensor, splits: tl.tensor, tiles_per_split: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The top logit and the sum of exponentials for one block of rows over one split of the vocabulary."""
    # Blocks that run together cover few rows and few splits, so that both operands stay in the L2 cache.
    GROUP: tl.constexpr = 16
    first_block = tl.program_id(0) // (GROUP * splits) * GROUP
    group_size = tl.minimum(tl.cdiv(rows, ROWS) - first_block, GROUP)
    within = tl.program_id(0) % (GROUP * splits)
    split = within // group_size
    row = (first_block + within % group_size).to(tl.int64) * ROWS + tl.arange(0, ROWS)

    # Rows and tokens past the end repeat the last one, which keeps masks out of the inner loop.
    k = tl.arange(0, BLOCK_K).to(tl.int64)
    hidden_tile = hidden + tl.minimum(row, rows - 1)[:, None] * hidden_stride + k[None, :] * hidden_step
    row_max = tl.full((ROWS,), -3e38, tl.float32)
    sum_exp = tl.zeros((ROWS,), tl.float32)
    top_id = tl.zeros((ROWS,), tl.int32)
    first = split * tiles_per_split * COLUMNS
    for start in range(first, tl.minimum(first + tiles_per_split * COLUMNS, vocabulary), COLUMNS):
        token = (start + tl.arange(0, COLUMNS)).to(tl.int64)
        x_tile = hidden_tile
        w_tile = weight + tl.minimum(token, vocabulary - 1)[None, :] * weight_stride + k[:, None] * weight_step
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, WIDTH, BLOCK_K):
            if WIDTH % BLOCK_K == 0:
                products = dot(tl.load(x_tile), tl.load(w_tile), products)
            else:
                x = tl.load(x_tile, (k < WIDTH - done)[None, :], other=0.0)
                products = dot(x, tl.load(w_tile, (k < WIDTH - done)[:, None], other=0.0), products)
            x_tile += tl.cast(hidden_step, tl.int64) * BLOCK_K
            w_tile += tl.cast(weight_step, tl.int64) * BLOCK_K
        logits = finish_logits(products, token, token < vocabulary, bias, bias_step, scale, softcap)
        if top_ids is not None:
            best, where = tl.max(logits, 1, return_indices=True)
            top_id = tl.where(best > row_max, start + where, top_id)
        else:
            best = tl.max(logits, 1)
        best = tl.maximum(row_max, best)
        sum_exp = sum_exp * tl.exp(row_max - best) + tl.sum(tl.exp(logits - best[:, None]), 1)
        row_max = best

    cell = row * splits + split
    tl.store(row_maxes + cell, row_max, row < rows)
    tl.store(sum_exps + cell, sum_exp, row < rows)
    if top_ids is not None:
        tl.store(top_ids + cell, top_id, row < rows)


@jit("vocabulary", "ids_stride", "choices", "splits")
def _finish_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, vocabulary: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor,
    logprobs: tl.tensor, normalisers: tl.tensor, top_logits: tl.tensor, best_ids: tl.tensor,
    token_ids: tl.tensor, ids_stride: tl.tensor, choices: tl.tensor, splits: tl.tensor,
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
