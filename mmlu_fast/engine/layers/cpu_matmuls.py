"""On a CPU, the matmuls that a model's own modules make go to the fastest library too."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.kernels import matmul_library
from mmlu_fast.kernels.backends import NATIVE_DTYPES
from mmlu_fast.kernels.linear import fastest_library, linear

_GROUPED = {torch._grouped_mm, getattr(F, "grouped_mm", torch._grouped_mm)}
_LEAST_UPCAST_ROWS = 16  # with fewer, upcasting the weight costs more than it saves
_TILE_VALUES, _MOST_TILE_ROWS = 2**20, 1024  # each operand and the result then take at most 4 MiB


def fastest_matmuls(model: LanguageModel) -> AbstractContextManager[Any]:
    return _Rerouted() if _is_worth_rerouting(model) else nullcontext()


def independent_matmuls(model: LanguageModel) -> AbstractContextManager[Any]:
    """For the audit's `forward`, which must not share a fault with the run.

    Where the run takes our own matmul, this takes the faster of oneDNN and torch's default. On AMD's processors with
    AVX-512, torch's is up to twice as slow in float32. Where oneDNN has no bfloat16, torch's is several times as slow
    as upcasting.
    """
    if not _is_worth_rerouting(model):
        return nullcontext()
    if model.dtype == torch.bfloat16 and not matmul_library.has_onednn(torch.bfloat16):
        return _Upcast()
    return _NotNative() if model.dtype == torch.float32 else nullcontext()


def _is_worth_rerouting(model: LanguageModel) -> bool:
    """It costs every torch call a few microseconds, which a toy model would not win back."""
    large = 4 * model.embedding.weight.shape[-1] ** 2 >= matmul_library.LEAST_WEIGHTS
    return model.device.type == "cpu" and bool(large or matmul_library.pinned())


class _NotNative(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _plain(*args) and args[1].ndim == 2:
            rows, weight = args[0].reshape(-1, args[0].shape[-1]), args[1]
            fastest = partial(fastest_library, rows, weight, None)
            if fastest() == "native" and fastest(with_native=False) == "onednn":
                return linear(rows, *args[1:], backend="onednn").view(*args[0].shape[:-1], -1)
        return func(*args, **(kwargs or {}))


class _Upcast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _plain(*args) and args[1].ndim == 2:
            rows = args[0].reshape(-1, args[0].shape[-1])
            if len(rows) >= _LEAST_UPCAST_ROWS:
                return _summed_in_float32(rows, *args[1:]).view(*args[0].shape[:-1], -1)
        return func(*args, **(kwargs or {}))


def _summed_in_float32(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by torch's float32 matmul, rounded once. It goes tile by tile, so no whole copy is made."""
    output = rows.new_empty((len(rows), len(weight)))
    step = min(_MOST_TILE_ROWS, max(1, _TILE_VALUES // weight.shape[1]))
    for first_output in range(0, len(weight), step):
        outputs = slice(first_output, first_output + step)
        weight_tile, bias_tile = weight[outputs].float(), None if bias is None else bias[outputs].float()
        for rows_tile, output_tile in zip(rows.split(step), output[:, outputs].split(step), strict=True):
            output_tile.copy_(F.linear(rows_tile.float(), weight_tile, bias_tile))
    return output


class _Rerouted(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _plain(*args) and args[1].ndim == 2:
            return linear(args[0].reshape(-1, args[0].shape[-1]), *args[1:]).view(*args[0].shape[:-1], -1)
        if func is torch.addmm and not kwargs and _plain(*args) and args[0].shape == args[2].shape[1:]:
            return linear(args[1], args[2].T, args[0])  # as GPT-2 does it
        if func in _GROUPED and set(kwargs or ()) == {"offs"} and _plain(*args) and [x.ndim for x in args] == [2, 3]:
            return _by_expert(args[0], args[1], kwargs["offs"].tolist())
        return func(*args, **(kwargs or {}))


def _plain(first: Any, *others: Any) -> bool:
    given = [first, *(x for x in others if x is not None)]
    alike = all(is_plain(x) and x.is_cpu and x.dtype == first.dtype and x.numel() and x.ndim for x in given)
    return alike and first.dtype in NATIVE_DTYPES and not torch.is_autocast_enabled("cpu")


def _by_expert(states: Tensor, weights: Tensor, ends: list[int]) -> Tensor:
    output = states.new_zeros((len(states), weights.shape[2]))
    for weight, start, end in zip(weights, [0, *ends], ends, strict=False):
        if end > start:
            linear(states[start:end], weight.T, add_into=output[start:end])
    return output
