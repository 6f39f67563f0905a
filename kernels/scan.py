"""The tiled scan of the vocabulary, for one head or for two side by side. It keeps a few sums for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import address, ceil_div, jit, launch, native, tl
from mmlu_fast.kernels.dispatch import backend_order
from mmlu_fast.kernels.head import Head, finish_logits, transform_logits
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.primitives import dot

MOST_SPLITS = 512  # enough blocks for any card, and few enough to join in one step
TILE_ROWS = 1024  # apart from Triton's
_PARTIAL_BYTES = 12 * 2**20
_TILE_LOGITS = 2**20
_NO_LOGIT = -3e38  # finite, so that a part with every token masked subtracts to no NaN


class Sums(NamedTuple):
    """Over parts of the vocabulary. Below, a and b are the two heads' logits less their `row_max`; with one, b is 0.

    Nothing here is as large as a logit, so a small divergence is not lost in the rounding of two log-sum-exps.
    """

    row_max: Tensor  # float32 [heads, rows, parts]
    sum_exp: Tensor  # of exp(a), and of exp(b)
    top_id: Tensor | None  # int32, likewise: the first token with the top logit
    moment: Tensor | None  # [1, rows, parts]: the sum of exp(a) * (a - b)

    @classmethod
    def empty(cls, heads: Sequence[Head], parts: int, argmax: bool, moment: bool) -> Sums:
        def new(count: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return heads[0].hidden.new_empty((count, len(heads[0].hidden), parts), dtype=dtype)

        count = len(heads)
        return cls(new(count), new(count), new(count, torch.int32) if argmax else None, new(1) if moment else None)

    @classmethod
    def of(cls, logits: Sequence[Tensor], first_token: int, argmax: bool, moment: bool) -> Sums:
        """The reference: one part, from each head's float32 [rows, tokens]."""
        row_max = torch.stack([x.amax(1, keepdim=True) for x in logits]).clamp(min=_NO_LOGIT)
        top_id = torch.stack([x.argmax(1, keepdim=True) for x in logits]).int() + first_token if argmax else None
        gaps = [x - top for x, top in zip(logits, row_max, strict=True)]
        weights = [x.exp() if moment else x.exp_() for x in gaps]
        sum_exp = torch.stack([x.sum(1, keepdim=True) for x in weights])
        if not moment:
            return cls(row_max, sum_exp, top_id, None)
        terms = (gaps[0] if len(gaps) == 1 else gaps[0].sub_(gaps[1])).mul_(weights[0])
        return cls(row_max, sum_exp, top_id, terms.masked_fill_(weights[0] == 0, 0).sum(1, keepdim=True)[None])

    @classmethod
    def cat(cls, pieces: Sequence[Sums], dim: int) -> Sums:
        fields: Any = (None if own[0] is None else torch.cat(own, dim) for own in zip(*pieces, strict=True))
        return cls(*fields)

    def joined(self) -> Sums:
        """As one part."""
        row_max, best = self.row_max.max(2, keepdim=True)
        shifts = self.row_max - row_max
        factors, moment = shifts.exp(), self.moment
        weights = factors * self.sum_exp
        if moment is not None:
            terms = factors[:1] * moment + weights[:1] * (shifts[:1] - shifts[1:].sum(0))
            moment = terms.masked_fill(weights[:1] == 0, 0).sum(2, keepdim=True)
        top_id = None if self.top_id is None else self.top_id.gather(2, best)
        return Sums(row_max, weights.sum(2, keepdim=True), top_id, moment)


def scan_backends(backend: str, *heads: Head) -> list[str]:
    """cuBLAS can sum 16-bit products into float32, though not bfloat16's on a card that only emulates it."""
    hidden = heads[0].hidden
    narrow = (torch.float16,) if tuning.before_ampere(hidden.device) else (torch.float16, torch.bfloat16)
    fits = hidden.is_cuda and all(head.hidden.dtype == head.weight.dtype in narrow for head in heads)
    return backend_order(backend, hidden, library="cublas" if fits else "torch")


def tile_for(heads: Sequence[Head]) -> tuning.Tile:
    return tuning.vocabulary_tile(*(operand for head in heads for operand in head[:2]))


def tile_matmuls(backend: str, hidden: Tensor, weight: Tensor) -> Tensor:
    """In float32. Where the dtypes differ, neither side is rounded."""
    if backend == "cublas":
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    if backend == "native" and hidden.dtype == weight.dtype:
        return linear(hidden, weight, float32_output=True)
    return linear(hidden.float(), weight.float()) if backend == "native" else hidden.float() @ weight.float().T


@torch.no_grad()
def scan_tiles(backend: str, heads: Sequence[Head], argmax: bool, moment: bool, splits: int | None = None) -> Sums:
    """The joined sums of at most TILE_ROWS rows, by any back end but Triton's."""
    rows, vocabulary = len(heads[0].hidden), len(heads[0].weight)
    columns = _TILE_LOGITS * (4 if backend == "cublas" else 1) // max(rows, 1)
    for head in heads:
        if backend != "cublas" and head.weight.dtype != torch.float32:  # its tile may have to be widened
            columns = min(columns, 2 * _TILE_LOGITS // head.weight.shape[1])
    columns = ceil_div(vocabulary, splits) if splits else max(columns // 96, 1) * 96  # whole blocks of our product
    sums = Sums.empty(heads, ceil_div(vocabulary, columns), argmax, moment)
    for part, first in enumerate(range(0, vocabulary, columns)):
        tiles = [head.tokens(slice(first, first + columns)) for head in heads]
        products = [tile_matmuls(backend, tile.hidden, tile.weight) for tile in tiles]
        if backend == "native" and rows:
            _sum_natively(tiles, products, first, sums, part)
        else:
            logits = [transform_logits(own, *tile[2:]) for own, tile in zip(products, tiles, strict=True)]
            for whole, found in zip(sums, Sums.of(logits, first, argmax, moment), strict=True):
                if whole is not None and found is not None:
                    whole[..., part : part + 1] = found
        del products  # before the next are made
    return sums.joined()


def _sum_natively(tiles: Sequence[Head], products: list[Tensor], first: int, sums: Sums, part: int) -> None:
    _, rows, parts = sums.row_max.shape
    products = [own.contiguous() for own in products]
    biases = [None if tile.bias is None else tile.bias.float().contiguous() for tile in tiles]

    def cell(table: Tensor | None, head: int = 0) -> int:
        return 0 if table is None else table.data_ptr() + 4 * (head * rows * parts + part)

    heads = [(0, 0, 1.0, 0.0, 0, 0, 0)] * 2
    for i, tile in enumerate(tiles):
        places = cell(sums.row_max, i), cell(sums.sum_exp, i), cell(sums.top_id, i)
        heads[i] = (address(products[i]), address(biases[i]), tile.scale, tile.softcap or 0.0, *places)
    native.sum_logits(*heads, cell(sums.moment), rows, len(tiles[0].weight), first, parts, torch.get_num_threads())


def scan_with_triton(
    heads: Sequence[Head], argmax: bool, moment: bool, splits: int | None = None, wanted: Tensor | None = None
) -> Sums:
    """With a part for each split. Rows that are not `wanted` go last, where their blocks stop at once."""
    rows, vocabulary, tile = len(heads[0].hidden), len(heads[0].weight), tile_for(heads)
    tiles, cell_bytes = ceil_div(vocabulary, tile.columns), 12 * len(heads) + 4 * moment
    tiles_per_split = ceil_div(tiles, splits or min(max(1, _PARTIAL_BYTES // (cell_bytes * rows)), MOST_SPLITS))
    splits = ceil_div(tiles, tiles_per_split)
    sums, first, second = Sums.empty(heads, splits, argmax, moment), heads[0].for_triton(), heads[-1].for_triton()
    order, count = (None, None) if wanted is None else (wanted.byte().argsort(descending=True), wanted.sum())
    launch(
        _scan_kernel, (ceil_div(rows, tile.rows) * splits,),
        *first, *(second if len(heads) == 2 else [None] * len(first)), *sums, order, count,
        vocabulary, rows, splits, tiles_per_split,
        WIDTH=heads[0].hidden.shape[1], WIDTH_Q=heads[-1].hidden.shape[1],
        ROWS=tile.rows, COLUMNS=tile.columns, BLOCK_K=tile.block_k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return sums


@jit()
def _tile_logits(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    row: tl.tensor, token: tl.tensor, vocabulary: tl.tensor, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Tokens past the end repeat the last one, which keeps masks out of the inner loop."""
    k = tl.arange(0, BLOCK_K).to(tl.int64)
    x_tile = hidden + row[:, None] * hidden_stride + k[None, :] * hidden_step
    w_tile = weight + tl.minimum(token, vocabulary - 1)[None, :] * weight_stride + k[:, None] * weight_step
    products = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    for done in range(0, WIDTH, BLOCK_K):
        if WIDTH % BLOCK_K == 0:
            products = dot(tl.load(x_tile), tl.load(w_tile), products)
        else:
            x = tl.load(x_tile, (k < WIDTH - done)[None, :], other=0.0)
            products = dot(x, tl.load(w_tile, (k < WIDTH - done)[:, None], other=0.0), products)
        x_tile += tl.cast(hidden_step, tl.int64) * BLOCK_K
        w_tile += tl.cast(weight_step, tl.int64) * BLOCK_K
    return finish_logits(products, token, token < vocabulary, bias, bias_step, scale, softcap)


@jit()
def _new_top(
    logits: tl.tensor, row_max: tl.tensor, top_id: tl.tensor, start: tl.tensor, ARGMAX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if ARGMAX:
        best, where = tl.max(logits, 1, return_indices=True)
        top_id = tl.where(best > row_max, start + where, top_id)
    else:
        best = tl.max(logits, 1)
    return tl.maximum(row_max, best), top_id


@jit("vocabulary", "rows", "splits", "tiles_per_split")
def _scan_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    hidden_stride: tl.tensor, hidden_step: tl.tensor, weight_stride: tl.tensor, weight_step: tl.tensor,
    bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    hidden_q: tl.tensor, weight_q: tl.tensor, bias_q: tl.tensor,
    hidden_stride_q: tl.tensor, hidden_step_q: tl.tensor, weight_stride_q: tl.tensor, weight_step_q: tl.tensor,
    bias_step_q: tl.tensor, scale_q: tl.tensor, softcap_q: tl.tensor,
    row_maxes: tl.tensor, sum_exps: tl.tensor, top_ids: tl.tensor, moments: tl.tensor,
    order: tl.tensor, count: tl.tensor,
    vocabulary: tl.tensor, rows: tl.tensor, splits: tl.tensor, tiles_per_split: tl.tensor,
    WIDTH: tl.constexpr, WIDTH_Q: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The sums of one block of rows over one split of the vocabulary."""
    # Blocks that run together cover few rows and few splits, so that both operands stay in the L2 cache.
    GROUP: tl.constexpr = 16
    first_block = tl.program_id(0) // (GROUP * splits) * GROUP
    group_size = tl.minimum(tl.cdiv(rows, ROWS) - first_block, GROUP)
    within = tl.program_id(0) % (GROUP * splits)
    split, first_row = within // group_size, (first_block + within % group_size).to(tl.int64) * ROWS
    place = first_row + tl.arange(0, ROWS)
    row = tl.minimum(place, rows - 1)
    first = split * tiles_per_split * COLUMNS
    stop = tl.minimum(first + tiles_per_split * COLUMNS, vocabulary)
    if order is not None:
        row = tl.load(order + row)
        stop = tl.where(first_row < tl.load(count), stop, first)

    row_max, row_max_q = tl.full((ROWS,), -3e38, tl.float32), tl.full((ROWS,), -3e38, tl.float32)
    sum_exp, sum_exp_q = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    top_id, top_id_q = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    moment = tl.zeros((ROWS,), tl.float32)
    for start in range(first, stop, COLUMNS):
        token = (start + tl.arange(0, COLUMNS)).to(tl.int64)
        if hidden_q is not None:
            logits_q = _tile_logits(
                hidden_q, weight_q, bias_q, hidden_stride_q, hidden_step_q, weight_stride_q, weight_step_q,
                bias_step_q, scale_q, softcap_q, row, token, vocabulary, WIDTH_Q, BLOCK_K,
            )  # fmt: skip
            best_q, top_id_q = _new_top(logits_q, row_max_q, top_id_q, start, top_ids is not None)
            gap_q, shift_q = logits_q - best_q[:, None], row_max_q - best_q
            sum_exp_q, row_max_q = sum_exp_q * tl.exp(shift_q) + tl.sum(tl.exp(gap_q), 1), best_q
        logits = _tile_logits(
            hidden, weight, bias, hidden_stride, hidden_step, weight_stride, weight_step,
            bias_step, scale, softcap, row, token, vocabulary, WIDTH, BLOCK_K,
        )  # fmt: skip
        best, top_id = _new_top(logits, row_max, top_id, start, top_ids is not None)
        gap, shift = logits - best[:, None], row_max - best
        weights, factor = tl.exp(gap), tl.exp(shift)
        sum_exp *= factor
        if moments is not None:
            if hidden_q is not None:
                gap, shift = gap - gap_q, shift - shift_q
            moment = tl.where(sum_exp > 0, factor * moment + sum_exp * shift, 0.0)
            moment += tl.sum(tl.where(weights > 0, weights * gap, 0.0), 1)
        sum_exp, row_max = sum_exp + tl.sum(weights, 1), best

    cell, inside = row * splits + split, place < rows
    tl.store(row_maxes + cell, row_max, inside)
    tl.store(sum_exps + cell, sum_exp, inside)
    if top_ids is not None:
        tl.store(top_ids + cell, top_id, inside)
    if moments is not None:
        tl.store(moments + cell, moment, inside)
    if hidden_q is not None:
        cell += rows * splits
        tl.store(row_maxes + cell, row_max_q, inside)
        tl.store(sum_exps + cell, sum_exp_q, inside)
        if top_ids is not None:
            tl.store(top_ids + cell, top_id_q, inside)
