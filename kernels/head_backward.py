"""The backward pass of the heads that scan the whole vocabulary.

Tile by tile, the logits are computed again and turned into their gradient, which two matmuls add into the gradients of
`hidden` and `weight`. Every sum is in float32, and is rounded once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import ceil_div, is_capturing
from mmlu_fast.kernels.gradient_matmul import add_matmul, gradient_library
from mmlu_fast.kernels.head import UPCAST_ELEMENTS, Head, blocks, checked_head, checked_ids, through_chosen_logits
from mmlu_fast.kernels.logit_gradients import RowTerms, logit_gradients
from mmlu_fast.kernels.operators import ForwardCall, Operator
from mmlu_fast.kernels.scan import NATIVE_BLOCK_TOKENS

_MIB = 2**20
_TILE_BYTES = {"cuda": 32 * _MIB, "cpu": 8 * _MIB}  # of logit gradients
_SUM_BYTES = 16 * _MIB  # the most for the float32 sums of the hidden states' gradients, or of a tile's weights'
_MOST_BLOCK_ROWS = {"cuda": 16384, "cpu": 2048}
_MOST_CPU_TOKENS = 1920  # in a tile, so that its weight and that weight's transposed copy stay in the cache
_ROW_STEP, _GPU_TOKEN_STEP = 128, 256  # whole blocks of the Triton kernel


class Gradients(NamedTuple):
    """One head's. Each is None unless it is asked for."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @property
    def any(self) -> bool:
        return any(grad is not None for grad in self)


class _Tiling(NamedTuple):
    group_rows: int  # their hidden states' gradients are summed together, in one sweep over the vocabulary
    block_rows: int  # in a tile
    tokens: int  # in a tile
    in_16_bits: bool  # whether logit gradients are rounded to the heads' dtype, for the tensor cores


def saved_statistics(row_max: Tensor, log_sum: Tensor, value: Tensor | None = None) -> Tensor:
    """What a forward pass keeps, as [2 * heads or one more, rows], from two [heads, rows] and an entropy or KL [rows].

    The two parts of the lse stay apart, since float32 would round their sum by as much as a small KL's gradient.
    """
    return torch.cat([row_max, log_sum] if value is None else [row_max, log_sum, value[None]])


def empty_statistics(hidden: Tensor, heads: int, has_value: bool) -> Tensor:
    return hidden.new_empty((2 * heads + has_value, hidden[..., 0].numel()), dtype=torch.float32)


def head_backward(
    call: ForwardCall,
    *,
    suffixes: Sequence[str] = ("",),
    ids: Tensor | None = None,
    grad_logprobs: Tensor | None = None,
    grad_lse: Tensor | None = None,
    grad_value: Tensor | None = None,
    skip_absent: bool = False,
) -> dict[str, Tensor]:
    """The gradients that `call` needs, by argument name.

    Args:
        suffixes: What ends the names of each head's arguments.
        ids: [choices] or [..., choices], the tokens whose log-probabilities were returned.
        grad_logprobs: [..., choices], the gradient of those.
        grad_lse: [...], that of the lse.
        grad_value: [...], that of one head's entropy or of two heads' KL.
        skip_absent: Whether a row whose one id is -1 is ignored.
    """

    def of_each_head(argument: str) -> list[Any]:
        return [getattr(call.args, argument + suffix) for suffix in suffixes]

    names = [argument + suffix for suffix in suffixes for argument in Gradients._fields]
    grads = _OPERATOR(
        call.saved,
        hiddens=of_each_head("hidden"),
        weights=of_each_head("weight"),
        biases=of_each_head("bias"),
        scales=[float(scale) for scale in of_each_head("scale")],
        softcaps=[float(softcap or 0) for softcap in of_each_head("softcap")],
        ids=ids,
        grad_logprobs=grad_logprobs,
        grad_lse=grad_lse,
        grad_value=grad_value,
        skip_absent=skip_absent,
        needed=[name in call.needs_grad for name in names],
        backend=call.args.backend,
    )
    return dict(zip((name for name in names if name in call.needs_grad), grads, strict=True))


def _head_backward(
    statistics: Tensor,
    hiddens: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor | None],
    scales: list[float],
    softcaps: list[float],
    ids: Tensor | None,
    grad_logprobs: Tensor | None,
    grad_lse: Tensor | None,
    grad_value: Tensor | None,
    skip_absent: bool,
    needed: list[bool],
    backend: str,
) -> list[Tensor]:
    """Returns those of each head's hidden, weight and bias gradients that are `needed`. A soft cap of 0 is none."""
    heads = [
        checked_head(hidden, weight, bias, scale, softcap or None)
        for hidden, weight, bias, scale, softcap in zip(hiddens, weights, biases, scales, softcaps, strict=True)
    ]
    if ids is not None:
        ids = checked_ids(ids, hiddens[0], len(weights[0])).expand(len(heads[0].hidden), -1)
    terms = _row_terms(heads, statistics, ids, grad_logprobs, grad_lse, grad_value)
    kept_rows = None
    if ids is not None and skip_absent:
        heads, terms, kept_rows = _skip_rows(heads, terms, ignored=ids[:, 0] == -1)

    grads = []
    for head, (needs_hidden, needs_weight, needs_bias) in zip(heads, (needed[:3], needed[3:]), strict=False):
        new_hidden = head.hidden.new_empty if kept_rows is None else head.hidden.new_zeros
        grads.append(
            Gradients(
                hidden=new_hidden(head.hidden.shape) if needs_hidden else None,
                weight=head.weight.new_empty(head.weight.shape) if needs_weight else None,
                bias=head.weight.new_zeros(len(head.weight), dtype=torch.float32) if needs_bias else None,
            )
        )
    _fill_gradients(backend, heads, terms, kept_rows, grads)
    pairs = zip((grad for head in grads for grad in head), _inputs(hiddens, weights, biases), strict=True)
    return [grad.view(given.shape).to(given.dtype) for grad, given in pairs if grad is not None]


def _inputs(hiddens: list[Tensor], weights: list[Tensor], biases: list[Tensor | None]) -> list[Any]:
    return [tensor for head in zip(hiddens, weights, biases, strict=True) for tensor in head]


def _fake(statistics: Tensor, hiddens: list[Tensor], weights: list[Tensor], biases: list[Any], *rest: Any) -> Any:
    *_, needed, _ = rest
    inputs = _inputs(hiddens, weights, biases)
    return [tensor.new_empty(tensor.shape) for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]


_OPERATOR = Operator("head_backward", _head_backward, _fake)


def _row_terms(
    heads: Sequence[Head],
    statistics: Tensor,
    ids: Tensor | None,
    grad_logprobs: Tensor | None,
    grad_lse: Tensor | None,
    grad_value: Tensor | None,
) -> RowTerms:
    """By p's logits, the derivative of the lse is p, of log p[id] is onehot(id) - p, of the entropy H is
    -p * (log p + H), and of the KL is p * (log p - log q - KL). By q's logits, the KL's is q - p.
    """
    count, rows = len(heads), len(heads[0].hidden)
    # Copies are aligned for any number of rows, so Triton compiles once.
    row_max, log_sum = ([vector.clone() for vector in statistics[i : i + count]] for i in (0, count))
    constant, factor, id_grads = statistics.new_zeros(rows), None, None
    if grad_lse is not None:
        constant += grad_lse.flatten()
    if grad_value is not None:
        constant -= grad_value.flatten() * statistics[-1]
        factor = grad_value.flatten() * (-1.0 if count == 1 else 1.0)
    if grad_logprobs is not None and ids is not None:
        grad_logprobs = grad_logprobs.reshape(ids.shape).masked_fill(ids == -1, 0)
        constant -= grad_logprobs.sum(1)
        id_grads = through_chosen_logits(heads[0], ids, grad_logprobs).contiguous()
    return RowTerms(
        row_max=row_max[0],
        log_sum=log_sum[0],
        row_max_q=row_max[1] if count == 2 else None,
        log_sum_q=log_sum[1] if count == 2 else None,
        constant=constant,
        factor=factor,
        ids=None if ids is None or id_grads is None else ids.contiguous(),
        id_grads=id_grads,
    )


def _skip_rows(heads: list[Head], terms: RowTerms, ignored: Tensor) -> tuple[list[Head], RowTerms, Tensor | None]:
    """The last result is the rows to go through, or None for all. On a GPU, counting them makes the host wait."""
    if is_capturing(ignored):  # a CUDA graph cannot wait, so there the ignored rows are multiplied, as zeros
        heads = [head._replace(hidden=head.hidden.masked_fill(ignored[:, None], 0)) for head in heads]
        factor = None if terms.factor is None else terms.factor.masked_fill(ignored, 0)
        return heads, terms._replace(constant=terms.constant.masked_fill(ignored, 0), factor=factor), None
    kept_rows = (~ignored).nonzero()[:, 0]
    return heads, terms, None if len(kept_rows) == len(ignored) else kept_rows


def _tiling(heads: Sequence[Head], grads: Sequence[Gradients], rows: int) -> _Tiling:
    """The largest tiles that keep the work space under 64 MiB. docs/kernels.md names the two exceptions."""
    device = "cuda" if heads[0].hidden.is_cuda else "cpu"
    hidden_sizes = sum(head.hidden_size for head in heads)
    in_16_bits = all(head.fits_cublas for head in heads)
    sum_vectors = _SUM_BYTES // (4 * hidden_sizes)
    upcast_vectors = UPCAST_ELEMENTS // hidden_sizes
    # A 16-bit gradient cannot be added to without rounding it again, so each of its tiles has to meet all the rows.
    is_one_group = any(grad.weight is not None and grad.weight.dtype != torch.float32 for grad in grads)

    most_rows = _MOST_BLOCK_ROWS[device]
    if not in_16_bits:
        most_rows = min(most_rows, upcast_vectors)
    elif not is_one_group:
        most_rows = min(most_rows, sum_vectors)
    even_rows = ceil_div(rows, ceil_div(rows, _round_down(most_rows, _ROW_STEP)))
    block_rows = ceil_div(even_rows, _ROW_STEP) * _ROW_STEP

    tokens = _TILE_BYTES[device] // (min(block_rows, rows) * len(heads) * (2 if in_16_bits else 4))
    if device == "cpu":
        tokens = min(tokens, upcast_vectors, _MOST_CPU_TOKENS)
    elif not in_16_bits and any(head.weight.dtype != torch.float32 for head in heads):
        tokens = min(tokens, upcast_vectors)
    elif is_one_group and rows > block_rows:
        tokens = min(tokens, sum_vectors)
    return _Tiling(
        group_rows=rows if is_one_group else block_rows,
        block_rows=block_rows,
        tokens=_round_down(tokens, _GPU_TOKEN_STEP if device == "cuda" else NATIVE_BLOCK_TOKENS),
        in_16_bits=in_16_bits,
    )


def _round_down(size: int, step: int) -> int:
    return max(size // step, 1) * step


def _fill_gradients(
    backend: str, heads: Sequence[Head], terms: RowTerms, kept_rows: Tensor | None, grads: Sequence[Gradients]
) -> None:
    rows = len(heads[0].hidden if kept_rows is None else kept_rows)
    if rows == 0:
        for grad in grads:
            if grad.weight is not None:
                grad.weight.zero_()
        return
    tiling = _tiling(heads, grads, rows)
    for group in blocks(rows, tiling.group_rows):
        selected = group if kept_rows is None else kept_rows[group]
        sweep = _Sweep(
            backend=backend,
            heads=[head.rows(selected) for head in heads],
            terms=terms.rows(selected),
            tiling=tiling,
            is_first=group.start == 0,
        )
        _add_group(sweep, selected, grads)
        del sweep  # and its copy of the rows, before the next is made


def _add_group(sweep: _Sweep, selected: slice | Tensor, grads: Sequence[Gradients]) -> None:
    """Write the gradient of a group's hidden states, which are the `selected` rows, and add to the other gradients.

    Where that gradient's float32 sums would be large, they borrow the last rows of the weight's gradient. Those tokens
    are then visited twice: once for the hidden states, and once more for the weight, when the loan is over.
    """
    rows, vocabulary = len(sweep.heads[0].hidden), len(sweep.heads[0].weight)
    sum_bytes = sum(4 * rows * grad.hidden.shape[1] for grad in grads if grad.hidden is not None)
    first_lent = (vocabulary - 2 * rows) // _GPU_TOKEN_STEP * _GPU_TOKEN_STEP  # a float32 row fills two 16-bit ones
    if sum_bytes <= _SUM_BYTES or first_lent < vocabulary // 2:  # more would cost over an eighth of the matmuls
        first_lent = vocabulary

    def hidden_sums(grad: Gradients) -> Tensor | None:
        if grad.hidden is None:
            return None
        shape = (rows, grad.hidden.shape[1])
        if first_lent < vocabulary and grad.weight is not None and grad.weight.itemsize == 2:
            return grad.weight[first_lent : first_lent + 2 * rows].view(-1).view(torch.float32).view(shape).zero_()
        return grad.hidden.new_zeros(shape, dtype=torch.float32)

    totals = [grad._replace(hidden=hidden_sums(grad)) for grad in grads]
    sweep.add(totals, start=0, stop=first_lent)
    sweep.add([total._replace(weight=None) for total in totals], start=first_lent, stop=vocabulary)
    for grad, total in zip(grads, totals, strict=True):
        if grad.hidden is None or total.hidden is None:
            continue
        if isinstance(selected, slice):
            grad.hidden[selected] = total.hidden
        else:
            for block in blocks(rows, UPCAST_ELEMENTS // grad.hidden.shape[1]):
                grad.hidden[selected[block]] = total.hidden[block].to(grad.hidden.dtype)
    sweep.add([grad._replace(hidden=None, bias=None) for grad in grads], start=first_lent, stop=vocabulary)


class _Sweep(NamedTuple):
    """A group of rows, on its way through the vocabulary."""

    backend: str
    heads: list[Head]
    terms: RowTerms
    tiling: _Tiling
    is_first: bool  # if so, the weights' gradients hold nothing yet

    def add(self, totals: Sequence[Gradients], start: int, stop: int) -> None:
        """Add what the tokens from `start` to `stop` contribute. The totals for `hidden` and `bias` are float32."""
        if not any(total.any for total in totals):
            return
        rows = len(self.heads[0].hidden)
        writes_once = self.tiling.in_16_bits and rows <= self.tiling.block_rows
        for tokens in blocks(stop, self.tiling.tokens, start):
            targets = [None if total.weight is None else total.weight[tokens] for total in totals]
            weight_sums = [
                target.new_empty(target.shape, dtype=torch.float32)
                if target is not None and target.dtype != torch.float32 and not writes_once
                else target
                for target in targets
            ]
            for block in blocks(rows, self.tiling.block_rows):
                tile_totals = [
                    Gradients(
                        hidden=None if total.hidden is None else total.hidden[block],
                        weight=weight_sum,
                        bias=None if total.bias is None else total.bias[tokens],
                    )
                    for total, weight_sum in zip(totals, weight_sums, strict=True)
                ]
                self._add_tile(tile_totals, block, tokens)
            for target, weight_sum in zip(targets, weight_sums, strict=True):
                if target is not None and weight_sum is not None and weight_sum is not target:
                    target.copy_(weight_sum)

    def _add_tile(self, totals: Sequence[Gradients], block: slice, tokens: slice) -> None:
        tiles = [head.rows(block).tokens(tokens) for head in self.heads]
        dtypes = [
            (tile.hidden.dtype if self.tiling.in_16_bits else torch.float32) if total.any else None
            for tile, total in zip(tiles, totals, strict=True)
        ]
        grads = logit_gradients(self.backend, tiles, self.terms.rows(block), tokens.start, dtypes)
        for tile, total, grad in zip(tiles, totals, grads, strict=True):
            if grad is None:
                continue
            library = "torch" if self.backend == "torch" else gradient_library(tile.hidden, tile.weight)
            if total.hidden is not None:
                add_matmul(total.hidden, grad, tile.weight, library=library)
            if total.weight is not None:
                is_first = self.is_first and block.start == 0
                add_matmul(total.weight, grad.T, tile.hidden, overwrite=is_first, library=library)
            if total.bias is not None:
                total.bias.add_(grad.sum(0, dtype=torch.float32))
