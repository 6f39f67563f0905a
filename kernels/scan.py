"""The tiled scan of the vocabulary, for one head or for two side by side. It keeps a few sums for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import address, ceil_div, jit, launch, native, tl
from mmlu_fast.kernels.dispatch import Noise, backend_order
from mmlu_fast.kernels.head import Head, HeadKind, TritonHead, blocks, example_head, finish_logits
from mmlu_fast.kernels.linear import linear
from mmlu_fast.kernels.primitives import dot

MOST_SPLITS = 512  # enough blocks for any card, and few enough to join in one step
TILE_ROWS = 1024  # apart from Triton's
NATIVE_BLOCK_TOKENS = 96  # the native matmul works on so many outputs at a time
_PARTIAL_BYTES = 12 * 2**20
_TILE_LOGITS = 2**20
_NO_LOGIT = -3e38  # finite, so that a part with every token masked subtracts to no NaN


class Sums(NamedTuple):
    """Over parts of the vocabulary. Below, a and b are the two heads' logits less their `row_max`; with one, b is 0.

    Nothing here is as large as a logit, so a small divergence is not lost in the rounding of two lse values.
    """

    row_max: Tensor  # float32 [heads, rows, parts]
    sum_exp: Tensor  # of exp(a), and of exp(b)
    top_id: Tensor | None  # int32, likewise: the first token with the top logit
    moment: Tensor | None  # [1, rows, parts]: the sum of exp(a) * (a - b)

    @classmethod
    def empty(cls, heads: Sequence[Head], parts: int, argmax: bool, moment: bool) -> Sums:
        def new(count: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return heads[0].hidden.new_empty((count, len(heads[0].hidden), parts), dtype=dtype)

        return cls(
            row_max=new(len(heads)),
            sum_exp=new(len(heads)),
            top_id=new(len(heads), torch.int32) if argmax else None,
            moment=new(1) if moment else None,
        )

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
        fields: Any = (None if field[0] is None else torch.cat(field, dim) for field in zip(*pieces, strict=True))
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


def value_of(sums: Sums) -> Tensor:
    """One head's entropy or two heads' KL [rows], from joined sums."""
    assert sums.moment is not None
    totals, mean = sums.sum_exp[..., 0], (sums.moment[0] / sums.sum_exp[0])[:, 0]
    value = totals[0].log() - mean if len(totals) == 1 else mean + (totals[1] / totals[0]).log()
    return value.clamp(min=0)


def scan_backends(backend: str, heads: Sequence[Head]) -> list[str]:
    library = "cublas" if all(head.fits_cublas for head in heads) else "torch"
    return backend_order(backend, heads[0].hidden, library=library)


def tile_for(heads: Sequence[Head], backward: bool = False) -> tuning.Tile:
    operands = [operand for head in heads for operand in (head.hidden, head.weight)]
    return tuning.vocabulary_tile(operands, backward)


def example_heads(noise: Noise, kinds: Sequence[HeadKind], few_rows: bool, backward: bool = False) -> list[Head]:
    """For a first-use check: enough for two splits of several tiles each, ragged in rows and in tokens."""
    rows = 41 if few_rows else 137
    tile = tile_for([example_head(noise, rows, 1, kind) for kind in kinds], backward)
    return [example_head(noise, rows, 3 * tile.columns + 5, kind) for kind in kinds]


def tile_matmuls(backend: str, hidden: Tensor, weight: Tensor) -> Tensor:
    """hidden @ weight.T in float32. Where the dtypes differ, neither side is rounded."""
    if backend == "cublas":
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    if backend == "native" and hidden.dtype == weight.dtype:
        return linear(hidden, weight, float32_output=True)
    return linear(hidden.float(), weight.float()) if backend == "native" else hidden.float() @ weight.float().T


def tile_tokens(backend: str, heads: Sequence[Head]) -> int:
    """How many tokens' float32 logits to make at a time, by any back end but Triton's."""
    tokens = _TILE_LOGITS * (4 if backend == "cublas" else 1) // max(len(heads[0].hidden), 1)
    for head in heads:
        if backend != "cublas" and head.weight.dtype != torch.float32:  # its tile may have to be upcast
            tokens = min(tokens, 2 * _TILE_LOGITS // head.hidden_size)
    return max(tokens // NATIVE_BLOCK_TOKENS, 1) * NATIVE_BLOCK_TOKENS


@torch.no_grad()
def scan_tiles(backend: str, heads: Sequence[Head], argmax: bool, moment: bool, splits: int | None = None) -> Sums:
    """The joined sums of at most TILE_ROWS rows, by any back end but Triton's."""
    rows, vocabulary = len(heads[0].hidden), len(heads[0].weight)
    size = ceil_div(vocabulary, splits) if splits else tile_tokens(backend, heads)
    sums = Sums.empty(heads, ceil_div(vocabulary, size), argmax, moment)
    for part, tokens in enumerate(blocks(vocabulary, size)):
        tiles = [head.tokens(tokens) for head in heads]
        matmuls = [tile_matmuls(backend, tile.hidden, tile.weight) for tile in tiles]
        if backend == "native" and rows:
            _sum_natively(tiles, matmuls, tokens.start, sums, part)
        else:
            logits = [tile.logits_from(matmul) for tile, matmul in zip(tiles, matmuls, strict=True)]
            for whole, found in zip(sums, Sums.of(logits, tokens.start, argmax, moment), strict=True):
                if whole is not None and found is not None:
                    whole[..., part : part + 1] = found
        del matmuls  # before the next are made
    return sums.joined()


def _sum_natively(tiles: Sequence[Head], matmuls: list[Tensor], first_token: int, sums: Sums, part: int) -> None:
    _, rows, parts = sums.row_max.shape
    matmuls = [matmul.contiguous() for matmul in matmuls]
    biases = [None if tile.bias is None else tile.bias.float().contiguous() for tile in tiles]

    def cell(table: Tensor | None, head: int = 0) -> int:
        return 0 if table is None else table.data_ptr() + table.itemsize * (head * rows * parts + part)

    heads = [(0, 0, 1.0, 0.0, 0, 0, 0)] * 2
    for i, tile in enumerate(tiles):
        results = cell(sums.row_max, i), cell(sums.sum_exp, i), cell(sums.top_id, i)
        heads[i] = (address(matmuls[i]), address(biases[i]), tile.scale, tile.softcap or 0.0, *results)
    native.sum_logits(
        p=heads[0],
        q=heads[1],
        moment=cell(sums.moment),
        rows=rows,
        columns=len(tiles[0].weight),
        first_token=first_token,
        parts=parts,
        threads=torch.get_num_threads(),
    )


def scan_with_triton(
    heads: Sequence[Head], argmax: bool, moment: bool, splits: int | None = None, wanted: Tensor | None = None
) -> Sums:
    """With a part for each split. Rows that are not `wanted` go last, where their blocks stop at once."""
    rows, vocabulary, tile = len(heads[0].hidden), len(heads[0].weight), tile_for(heads)
    tiles, cell_bytes = ceil_div(vocabulary, tile.columns), 12 * len(heads) + 4 * moment
    tiles_per_split = ceil_div(tiles, splits or min(max(1, _PARTIAL_BYTES // (cell_bytes * rows)), MOST_SPLITS))
    splits = ceil_div(tiles, tiles_per_split)
    sums = Sums.empty(heads, splits, argmax, moment)
    launch(
        _scan_kernel,
        (ceil_div(rows, tile.rows) * splits,),
        head=heads[0].for_triton(),
        head_q=heads[1].for_triton() if len(heads) == 2 else None,
        row_maxes=sums.row_max,
        sum_exps=sums.sum_exp,
        top_ids=sums.top_id,
        moments=sums.moment,
        row_order=None if wanted is None else wanted.byte().argsort(descending=True),
        wanted_rows=None if wanted is None else wanted.sum(),
        vocabulary=vocabulary,
        rows=rows,
        splits=splits,
        tiles_per_split=tiles_per_split,
        TWO_HEADS=len(heads) == 2,  # Triton 3.6 cannot compare a tuple such as `head_q` with None
        HIDDEN_SIZE=heads[0].hidden_size,
        HIDDEN_SIZE_Q=heads[-1].hidden_size,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return sums


@jit()
def grouped_block(row_blocks: tl.tensor, column_blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's blocks. Those that run together cover few of each, so that both operands stay in the L2 cache."""
    GROUP: tl.constexpr = 16
    first_block = tl.program_id(0) // (GROUP * column_blocks) * GROUP
    group_size = tl.minimum(row_blocks - first_block, GROUP)
    within = tl.program_id(0) % (GROUP * column_blocks)
    return first_block + within % group_size, within // group_size


@jit()
def tile_logits(
    head: TritonHead,
    row: tl.tensor,
    token: tl.tensor,
    vocabulary: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, tokens]. Tokens past the end repeat the last one, which keeps masks out of the inner loop."""
    k = tl.arange(0, BLOCK_K).to(tl.int64)
    x_tile = head.hidden + row[:, None] * head.hidden_stride + k[None, :] * head.hidden_step
    read_token = tl.minimum(token, vocabulary - 1)
    w_tile = head.weight + read_token[None, :] * head.weight_stride + k[:, None] * head.weight_step
    matmul = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    for done in range(0, HIDDEN_SIZE, BLOCK_K):
        if HIDDEN_SIZE % BLOCK_K == 0:
            matmul = dot(tl.load(x_tile), tl.load(w_tile), matmul)
        else:
            x = tl.load(x_tile, (k < HIDDEN_SIZE - done)[None, :], other=0.0)
            matmul = dot(x, tl.load(w_tile, (k < HIDDEN_SIZE - done)[:, None], other=0.0), matmul)
        x_tile += tl.cast(head.hidden_step, tl.int64) * BLOCK_K
        w_tile += tl.cast(head.weight_step, tl.int64) * BLOCK_K
    return finish_logits(head, matmul, token, token < vocabulary)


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
    head: TritonHead,
    head_q: TritonHead,
    row_maxes: tl.tensor,
    sum_exps: tl.tensor,
    top_ids: tl.tensor,
    moments: tl.tensor,
    row_order: tl.tensor,
    wanted_rows: tl.tensor,
    vocabulary: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    tiles_per_split: tl.tensor,
    TWO_HEADS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_SIZE_Q: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The sums of one block of rows over one split of the vocabulary."""
    row_block, split = grouped_block(tl.cdiv(rows, ROWS), splits)
    first_row = row_block.to(tl.int64) * ROWS
    place = first_row + tl.arange(0, ROWS)
    row = tl.minimum(place, rows - 1)
    first = split * tiles_per_split * COLUMNS
    stop = tl.minimum(first + tiles_per_split * COLUMNS, vocabulary)
    if row_order is not None:
        row = tl.load(row_order + row)
        stop = tl.where(first_row < tl.load(wanted_rows), stop, first)

    row_max, row_max_q = tl.full((ROWS,), -3e38, tl.float32), tl.full((ROWS,), -3e38, tl.float32)
    sum_exp, sum_exp_q = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    top_id, top_id_q = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    moment = tl.zeros((ROWS,), tl.float32)
    for start in range(first, stop, COLUMNS):
        token = (start + tl.arange(0, COLUMNS)).to(tl.int64)
        if TWO_HEADS:
            logits_q = tile_logits(head_q, row, token, vocabulary, HIDDEN_SIZE_Q, BLOCK_K)
            best_q, top_id_q = _new_top(logits_q, row_max_q, top_id_q, start, top_ids is not None)
            gap_q, shift_q = logits_q - best_q[:, None], row_max_q - best_q
            sum_exp_q, row_max_q = sum_exp_q * tl.exp(shift_q) + tl.sum(tl.exp(gap_q), 1), best_q
        logits = tile_logits(head, row, token, vocabulary, HIDDEN_SIZE, BLOCK_K)
        best, top_id = _new_top(logits, row_max, top_id, start, top_ids is not None)
        gap, shift = logits - best[:, None], row_max - best
        weights, factor = tl.exp(gap), tl.exp(shift)
        sum_exp *= factor
        if moments is not None:
            if TWO_HEADS:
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
    if TWO_HEADS:
        cell += rows * splits
        tl.store(row_maxes + cell, row_max_q, inside)
        tl.store(sum_exps + cell, sum_exp_q, inside)
        if top_ids is not None:
            tl.store(top_ids + cell, top_id_q, inside)


@jit()
def join_splits(
    row_maxes: tl.tensor, sum_exps: tl.tensor, row: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A row's top logit, the split that has it, each split's top less that, and each split's share of the sum."""
    split = tl.arange(0, SPLITS)
    split_maxes = tl.load(row_maxes + row * splits + split, split < splits, other=-3e38)
    row_max, best_split = tl.max(split_maxes, 0, return_indices=True)
    shifts = split_maxes - row_max
    weights = tl.load(sum_exps + row * splits + split, split < splits, other=0.0) * tl.exp(shifts)
    return row_max, tl.minimum(best_split, splits - 1), shifts, weights


@jit()
def join_moments(
    moments: tl.tensor, row: tl.tensor, splits: tl.tensor, shifts: tl.tensor, shifts_q: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    split = tl.arange(0, shifts.shape[0])
    terms = tl.exp(shifts) * tl.load(moments + row * splits + split, split < splits, other=0.0)
    return tl.sum(tl.where(weights > 0, terms + weights * (shifts - shifts_q), 0.0), 0)
