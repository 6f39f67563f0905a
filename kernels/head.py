"""What the head kernels share: their arguments, and the logits of chosen tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import as_rows, check_device, check_tensor, is_capturing, jit, tl
from mmlu_fast.kernels.dispatch import Noise
from mmlu_fast.kernels.operators import is_traced
from mmlu_fast.kernels.primitives import soft_cap

TokenIds = Tensor | Sequence[int] | Sequence[Sequence[int]]
# Triton drops device assertions unless `debug` is on, which would also add overflow checks to every product.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


class Head(NamedTuple):
    hidden: Tensor  # [rows, width]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    scale: float
    softcap: float | None

    @property
    def kind(self) -> tuple[Any, ...]:
        """What a compiled kernel is specialised on."""
        bias = None if self.bias is None else self.bias.dtype
        return self.hidden.shape[1], self.hidden.dtype, self.weight.dtype, bias, self.softcap is not None

    def rows(self, rows: slice | Tensor) -> Head:
        return Head(self.hidden[rows], *self[1:])

    def tokens(self, tokens: slice) -> Head:
        return Head(self.hidden, self.weight[tokens], None if self.bias is None else self.bias[tokens], *self[3:])

    def for_triton(self) -> tuple[Any, ...]:
        strides = *self.hidden.stride(), *self.weight.stride(), 0 if self.bias is None else self.bias.stride(0)
        return *self[:3], *strides, float(self.scale), self.softcap and float(self.softcap)


def checked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None, suffix: str = ""
) -> Head:
    """`suffix` ends the arguments' names in an error."""
    check_tensor(f"hidden{suffix}", hidden, ("...", "width"))
    check_tensor(f"weight{suffix}", weight, ("vocabulary", hidden.shape[-1]))
    check_device(f"weight{suffix}", weight, hidden)
    if weight.numel() == 0:
        raise ValueError(f"weight{suffix} is empty: its shape is {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (len(weight),))
        check_device("bias", bias, hidden)
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    return Head(as_rows(hidden), weight, bias, scale, softcap)


def as_ids(ids: TokenIds, hidden: Tensor) -> Tensor:
    """In a traced program a list becomes a constant on the device."""
    if isinstance(ids, Tensor):
        return ids
    return torch.tensor(ids, device=hidden.device if is_traced(hidden) else "cpu")


def integer_ids(name: str, ids: Tensor) -> Tensor:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, not {ids.dtype}")
    return ids.long().contiguous()


def placed_ids(name: str, ids: Tensor, hidden: Tensor) -> Tensor:
    if ids.device == hidden.device:
        return ids
    if not ids.is_cpu:
        check_device(f"the tensor of {name}", ids, hidden)
    if is_capturing(hidden):
        raise ValueError(f"a CUDA graph cannot copy from the host, so the {name} must be a tensor on {hidden.device}")
    return ids.to(hidden.device)


def checked_ids(ids: Tensor, hidden: Tensor, vocabulary: int) -> Tensor:
    """Contiguous int64 [choices] or [rows, choices], on the states' device."""
    ids = integer_ids("token ids", ids)
    if (ids.ndim != 1 and (ids.ndim == 0 or ids.shape[:-1] != hidden.shape[:-1])) or ids.shape[-1] == 0:
        each = ", ".join(map(str, hidden.shape[:-1]))
        raise ValueError(f"token ids must have shape [choices] or [{each}, choices], not {list(ids.shape)}")
    for extreme in map(int, ids.aminmax()) if ids.is_cpu and ids.numel() else ():  # a GPU's are checked there
        if not -1 <= extreme < vocabulary:
            raise ValueError(f"token id {extreme} is outside the vocabulary of {vocabulary} (-1 is an absent choice)")
    return placed_ids("token ids", ids if ids.ndim == 1 else as_rows(ids), hidden)


def empty_rows(hidden: Tensor, *sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return hidden.new_empty((*hidden.shape[:-1], *sizes), dtype=dtype)


def example_head(noise: Noise, rows: int, vocabulary: int, kind: Sequence[Any]) -> Head:
    width, hidden_dtype, weight_dtype, bias_dtype, capped = kind
    hidden, weight = noise(rows, width).to(hidden_dtype), (noise(vocabulary, width) * width**-0.5).to(weight_dtype)
    return Head(hidden, weight, bias_dtype and noise(vocabulary).to(bias_dtype), 1.5, 5.0 if capped else None)


def example_ids(head: Head, choices: int, shared: bool) -> Tensor:
    """They include the last token and, where there is room, an absent choice."""
    rows, vocabulary = len(head.hidden), len(head.weight)
    ids = (vocabulary - 1 - 37 * torch.arange(rows * choices, device=head.hidden.device).view(rows, -1)) % vocabulary
    if choices > 2:
        ids[::2, 1] = -1
    return ids[0] if shared else ids


def transform_logits(products: Tensor, bias: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if bias is not None:
        products = products + bias
    if scale != 1:
        products = products * scale
    return products if softcap is None else softcap * torch.tanh(products / softcap)


def chosen_logits_reference(head: Head, ids: Tensor) -> Tensor:
    """float32 [rows, choices], with -inf for an absent choice."""
    (hidden, weight, bias, scale, softcap), absent = head, ids == -1
    safe = ids.masked_fill(absent, 0)

    def gather(table: Tensor, index: Tensor) -> Tensor:  # unlike indexing, this refuses negative ids
        return table.index_select(0, index.flatten()).unflatten(0, index.shape).float()

    if ids.ndim == 1:
        products = hidden.float() @ gather(weight, safe).T
    else:
        products = torch.stack([(hidden.float() * gather(weight, column)).sum(-1) for column in safe.T], dim=1)
    logits = transform_logits(products, None if bias is None else gather(bias, safe), scale, softcap)
    return logits.masked_fill(absent, -math.inf)


@jit()
def load_ids(pointers: tl.tensor, mask: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """The ids, with -1 wherever nothing may be read."""
    ids = tl.load(pointers, mask, other=-1)
    tl.device_assert((ids >= -1) & (ids < vocabulary), "mmlu_fast: a token id is outside the vocabulary")
    return tl.where(ids < vocabulary, ids, -1)


@jit()
def row_products(
    hidden_row: tl.tensor, weight_rows: tl.tensor, present: tl.tensor,
    hidden_step: tl.tensor, weight_step: tl.tensor, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One hidden state times each of a few weight rows."""
    sums = tl.zeros((weight_rows.shape[0], BLOCK_K), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        x = tl.load(hidden_row + k * hidden_step, k < WIDTH, other=0.0)
        mask = present[:, None] & (k < WIDTH)[None, :]
        w = tl.load(weight_rows[:, None] + k[None, :] * weight_step, mask, other=0.0)
        sums += x.to(tl.float32)[None, :] * w.to(tl.float32)
    return tl.sum(sums, 1)


@jit()
def finish_logits(
    products: tl.tensor, ids: tl.tensor, present: tl.tensor,
    bias: tl.tensor, bias_step: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Bias, scale and cap for [rows, tokens] products, with -inf where a token is not present."""
    if bias is not None:
        products += tl.load(bias + ids * bias_step, present, other=0.0).to(tl.float32)[None, :]
    logits = products * scale
    if softcap is not None:
        logits = soft_cap(logits, softcap)
    return tl.where(present[None, :], logits, float("-inf"))
