"""What the head kernels share: their arguments, and the logits of chosen tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import as_rows, check_device, check_tensor, is_capturing, is_traced, jit, tl
from mmlu_fast.kernels.dispatch import Noise
from mmlu_fast.kernels.primitives import soft_cap
from mmlu_fast.kernels.storage_checks import check_storage

TokenIds = Tensor | Sequence[int] | Sequence[Sequence[int]]
# Triton drops device assertions unless `debug` is on, which would also add overflow checks to every multiplication.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}
UPCAST_ELEMENTS = 2**21  # the most in one float32 copy of a part of `hidden` or `weight`
_FLOAT32_MAX = torch.finfo(torch.float32).max


class HeadKind(NamedTuple):
    """What a compiled kernel is specialised on."""

    hidden_size: int
    hidden_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    has_softcap: bool


class TritonHead(NamedTuple):
    """A head as one argument of a Triton kernel. A stride goes from row to row, and a step along a row."""

    hidden: Any
    weight: Any
    bias: Any
    scale: Any
    softcap: Any
    hidden_stride: Any
    hidden_step: Any
    weight_stride: Any
    weight_step: Any
    bias_step: Any


class Head(NamedTuple):
    """A logit is (hidden @ weight.T + bias) * scale, then softcap * tanh(logit / softcap)."""

    hidden: Tensor  # [rows, hidden size]
    weight: Tensor  # [vocabulary, hidden size]
    bias: Tensor | None  # [vocabulary]
    scale: float
    softcap: float | None

    @property
    def hidden_size(self) -> int:
        return self.hidden.shape[1]

    @property
    def kind(self) -> HeadKind:
        return HeadKind(
            hidden_size=self.hidden_size,
            hidden_dtype=self.hidden.dtype,
            weight_dtype=self.weight.dtype,
            bias_dtype=None if self.bias is None else self.bias.dtype,
            has_softcap=self.softcap is not None,
        )

    @property
    def fits_cublas(self) -> bool:
        """Whether cuBLAS can sum its 16-bit matmuls into float32. Not bfloat16's, on a card that only emulates it."""
        if not self.hidden.is_cuda or self.hidden.dtype != self.weight.dtype:
            return False
        emulates_bfloat16 = tuning.before_ampere(self.hidden.device)
        return self.hidden.dtype == torch.float16 or (self.hidden.dtype == torch.bfloat16 and not emulates_bfloat16)

    def rows(self, rows: slice | Tensor) -> Head:
        return self._replace(hidden=self.hidden[rows])

    def tokens(self, tokens: slice) -> Head:
        return self._replace(weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])

    def logits_from(self, matmul: Tensor) -> Tensor:
        return transform_logits(matmul, self.bias, self.scale, self.softcap)

    def logit_slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of these logits by the matmul's output."""
        return self.scale if self.softcap is None else self.scale * (1 - (logits / self.softcap).square())

    def for_triton(self) -> TritonHead:
        return TritonHead(
            hidden=self.hidden,
            weight=self.weight,
            bias=self.bias,
            scale=self.scale,
            softcap=self.softcap,
            hidden_stride=self.hidden.stride(0),
            hidden_step=self.hidden.stride(1),
            weight_stride=self.weight.stride(0),
            weight_step=self.weight.stride(1),
            bias_step=0 if self.bias is None else self.bias.stride(0),
        )


def checked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None, suffix: str = ""
) -> Head:
    """`hidden` is [..., hidden size]. `suffix` ends the arguments' names in an error."""
    check_tensor(f"hidden{suffix}", hidden, ("...", "hidden size"))
    check_tensor(f"weight{suffix}", weight, ("vocabulary", hidden.shape[-1]))
    check_device(f"weight{suffix}", weight, hidden)
    if weight.numel() == 0:
        raise ValueError(f"weight{suffix} is empty: its shape is {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (len(weight),))
        check_device("bias", bias, hidden)
    for name, value in (("scale", scale), ("softcap", softcap)):
        if isinstance(value, Tensor) and value.requires_grad:
            raise TypeError(f"{name} must be a number, which has no gradient. To learn a scale, multiply hidden by it")
    if not abs(scale) <= _FLOAT32_MAX:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    if softcap is not None and not 1e-30 < softcap < 1e30:  # beyond these, float32 loses its reciprocal
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    return Head(as_rows(hidden), weight, bias, float(scale), None if softcap is None else float(softcap))


def as_ids(ids: TokenIds, hidden: Tensor) -> Tensor:
    """In a traced program a list becomes a constant on the device."""
    if isinstance(ids, Tensor):
        return ids
    tensor = torch.tensor(ids, device=hidden.device if is_traced(hidden) else "cpu")
    return tensor if tensor.numel() else tensor.long()  # torch takes an empty list for floats


def integer_ids(name: str, ids: Tensor) -> Tensor:
    check_storage(name, ids)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, not {ids.dtype}")
    return ids.long().resolve_neg().contiguous()


def placed_ids(name: str, ids: Tensor, hidden: Tensor) -> Tensor:
    if ids.device == hidden.device:
        return ids
    if not ids.is_cpu:
        check_device(f"the tensor of {name}", ids, hidden)
    if is_capturing(hidden):
        raise ValueError(f"a CUDA graph cannot copy from the host, so the {name} must be a tensor on {hidden.device}")
    return ids.to(hidden.device)


def checked_ids(ids: Tensor, hidden: Tensor, vocabulary: int) -> Tensor:
    """Contiguous int64 [choices] or [rows, choices], on the device of `hidden`."""
    ids = integer_ids("token ids", ids)
    fits_rows = ids.ndim == 1 or (ids.ndim > 1 and ids.shape[:-1] == hidden.shape[:-1])
    if not fits_rows or ids.shape[-1] == 0:
        rows = ", ".join(map(str, hidden.shape[:-1]))
        raise ValueError(f"token ids must have shape [choices] or [{rows}, choices], not {list(ids.shape)}")
    if ids.is_cpu and ids.numel():  # a GPU's are checked there
        for extreme in map(int, ids.aminmax()):
            if not -1 <= extreme < vocabulary:
                raise ValueError(
                    f"token id {extreme} is outside the vocabulary of {vocabulary} (-1 is an absent choice)"
                )
    return placed_ids("token ids", ids if ids.ndim == 1 else as_rows(ids), hidden)


def ids_of_rows(ids: Tensor, rows: slice | Tensor) -> Tensor:
    """A vector of ids serves every row."""
    return ids if ids.ndim == 1 else ids[rows]


def empty_rows(hidden: Tensor, *sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[..., *sizes] for hidden [..., hidden size]."""
    return hidden.new_empty((*hidden.shape[:-1], *sizes), dtype=dtype)


def blocks(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def example_head(noise: Noise, rows: int, vocabulary: int, kind: HeadKind) -> Head:
    """A head for a kernel's first-use check."""
    return Head(
        hidden=noise(rows, kind.hidden_size).to(kind.hidden_dtype),
        weight=(noise(vocabulary, kind.hidden_size) * kind.hidden_size**-0.5).to(kind.weight_dtype),
        bias=None if kind.bias_dtype is None else noise(vocabulary).to(kind.bias_dtype),
        scale=1.5,
        softcap=5.0 if kind.has_softcap else None,
    )


def example_ids(head: Head, choices: int, shared: bool) -> Tensor:
    """They include the last token and, where there is room, an absent choice."""
    rows, vocabulary = len(head.hidden), len(head.weight)
    ids = (vocabulary - 1 - 37 * torch.arange(rows * choices, device=head.hidden.device).view(rows, -1)) % vocabulary
    if choices > 2:
        ids[::2, 1] = -1
    return ids[0] if shared else ids


def transform_logits(matmul: Tensor, bias: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    """Logits, from the output of the head's matmul."""
    logits = matmul if bias is None else matmul + bias
    if scale != 1:
        logits = logits * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def gather_tokens(table: Tensor, ids: Tensor) -> Tensor:
    """table[ids] in float32, with the first token's entry for an absent choice."""
    present_ids = ids.masked_fill(ids == -1, 0)  # unlike indexing, index_select refuses any other negative id
    return table.index_select(0, present_ids.flatten()).unflatten(0, ids.shape).float()


def chosen_logits_reference(head: Head, ids: Tensor) -> Tensor:
    """float32 [rows, choices], with -inf for an absent choice."""
    matmul = empty_rows(head.hidden, ids.shape[-1])
    if ids.ndim == 1:
        chosen = gather_tokens(head.weight, ids)
        for rows in blocks(len(matmul), UPCAST_ELEMENTS // head.hidden_size):
            matmul[rows] = head.hidden[rows].float() @ chosen.T
    else:
        for rows in blocks(len(matmul), UPCAST_ELEMENTS // (head.hidden_size * ids.shape[1])):
            matmul[rows] = gather_tokens(head.weight, ids[rows]).mul_(head.hidden[rows, None]).sum(-1)
    bias = None if head.bias is None else gather_tokens(head.bias, ids)
    return transform_logits(matmul, bias, head.scale, head.softcap).masked_fill(ids == -1, -math.inf)


def through_chosen_logits(head: Head, ids: Tensor, grad_logits: Tensor) -> Tensor:
    """From the gradient of the chosen logits [rows, choices] to that of the matmul's output, 0 for an absent choice."""
    slope = head.scale if head.softcap is None else head.logit_slope(chosen_logits_reference(head, ids))
    return (grad_logits * slope).masked_fill(ids == -1, 0)


@jit()
def load_ids(pointers: tl.tensor, mask: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """The ids, with -1 wherever nothing may be read."""
    ids = tl.load(pointers, mask, other=-1)
    tl.device_assert((ids >= -1) & (ids < vocabulary), "mmlu_fast: a token id is outside the vocabulary")
    return tl.where(ids < vocabulary, ids, -1)


@jit()
def row_logits(
    head: TritonHead, row: tl.tensor, ids: tl.tensor, HIDDEN_SIZE: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """One row's logits at a few ids, as [1, ids]."""
    present = ids >= 0
    hidden_row, weight_rows = head.hidden + row * head.hidden_stride, head.weight + ids * head.weight_stride
    sums = tl.zeros((ids.shape[0], BLOCK_K), tl.float32)
    for start in range(0, HIDDEN_SIZE, BLOCK_K):
        k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        x = tl.load(hidden_row + k * head.hidden_step, k < HIDDEN_SIZE, other=0.0)
        mask = present[:, None] & (k < HIDDEN_SIZE)[None, :]
        w = tl.load(weight_rows[:, None] + k[None, :] * head.weight_step, mask, other=0.0)
        sums += x.to(tl.float32)[None, :] * w.to(tl.float32)
    return finish_logits(head, tl.sum(sums, 1)[None, :], ids, present)


@jit()
def finish_logits(head: TritonHead, matmul: tl.tensor, ids: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Bias, scale and cap for a [rows, tokens] matmul, with -inf where a token is not present."""
    if head.bias is not None:
        matmul += tl.load(head.bias + ids * head.bias_step, present, other=0.0).to(tl.float32)[None, :]
    logits = matmul * head.scale
    if head.softcap is not None:
        logits = soft_cap(logits, head.softcap)
    return tl.where(present[None, :], logits, float("-inf"))
