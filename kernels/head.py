"""What the two head kernels share: their arguments, and the logits of chosen tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import check_device, check_tensor, jit, tl
from mmlu_fast.kernels.dispatch import Noise
from mmlu_fast.kernels.primitives import soft_cap

TokenIds = Tensor | Sequence[int] | Sequence[Sequence[int]]
# Triton drops device assertions unless `debug` is on, which would also add overflow checks to every product.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def check_head(
    hidden: Tensor, weight: Tensor, ids: TokenIds, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """Check a head kernel's arguments, and return the ids as contiguous int64 on the hidden states' device."""
    check_tensor("hidden", hidden, ("rows", "width"))
    check_tensor("weight", weight, ("vocabulary", hidden.shape[1]), like=hidden)
    vocabulary = weight.shape[0]
    if weight.numel() == 0:
        raise ValueError(f"weight is empty: its shape is {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (vocabulary,))
        check_device("bias", bias, hidden)
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")

    if not isinstance(ids, Tensor):
        ids = torch.tensor(ids, device="cpu")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"token ids must have an integer dtype, not {ids.dtype}")
    if ids.ndim not in (1, 2) or ids.shape[:-1] not in ((), hidden.shape[:1]) or ids.shape[-1] == 0:
        raise ValueError(f"token ids must have shape [choices] or [{len(hidden)}, choices], not {list(ids.shape)}")
    ids = ids.long().contiguous()
    if not ids.is_cpu:  # checked where they are, which spares a synchronisation
        check_device("the tensor of token ids", ids, hidden)
        return ids
    for extreme in map(int, ids.aminmax()) if ids.numel() else ():
        if not -1 <= extreme < vocabulary:
            raise ValueError(f"token id {extreme} is outside the vocabulary of {vocabulary} (-1 is an absent choice)")
    return ids.to(hidden.device)


def head_shape(hidden: Tensor, ids: Tensor, bias: Tensor | None, softcap: float | None) -> tuple[Any, ...]:
    return hidden.shape[1], ids.shape[-1], ids.ndim == 1, None if bias is None else bias.dtype, softcap is not None


def head_example(noise: Noise, rows: int, vocabulary: int, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments of a `head_shape`. The ids include the last token and, where there is room, an absent choice."""
    width, choices, shared, bias_dtype, capped = shape
    hidden, weight = noise(rows, width), noise(vocabulary, width) * width**-0.5
    ids = (vocabulary - 1 - 37 * torch.arange(rows * choices, device=hidden.device).view(rows, choices)) % vocabulary
    if choices > 2:
        ids[::2, 1] = -1
    bias = bias_dtype and noise(vocabulary).to(bias_dtype)
    return hidden, weight, ids[0] if shared else ids, bias, 1.5, 5.0 if capped else None


def transform_logits(products: Tensor, bias: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if bias is not None:
        products = products + bias
    if scale != 1:
        products = products * scale
    return products if softcap is None else softcap * torch.tanh(products / softcap)


def chosen_logits_reference(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """float32 [rows, choices], with -inf for an absent choice."""
    absent = ids == -1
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
