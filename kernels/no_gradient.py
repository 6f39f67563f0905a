"""Results that have no gradient. A backward pass that needs one raises, rather than going on without that term."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import is_traced


def tracked(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values` for which autograd would record an operation now."""
    if not torch.is_grad_enabled():
        return []
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def without_gradient(result: Tensor, kernel: str, inputs: Sequence[Tensor]) -> Tensor:
    """The same values, joined to the `tracked` inputs by a step whose backward pass raises."""
    if not inputs or not result.is_floating_point():
        return result
    if is_traced(result):
        return _traced_without_gradient(result.detach(), kernel, list(inputs))
    return _NoGradient.apply(result, kernel, False, *inputs)


def mark_overwritten(target: Tensor, kernel: str, inputs: Sequence[Tensor]) -> None:
    """`without_gradient` in place, for a tensor that a kernel is about to overwrite."""
    _NoGradient.apply(target, kernel, True, *(tensor for tensor in inputs if tensor is not target))


def _refuse(kernel: str) -> NoReturn:
    raise RuntimeError(
        f"{kernel} has no gradient, and this backward pass needs one. "
        "To train without that term, detach its inputs or call it under torch.no_grad()"
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, kernel: str, in_place: bool, *inputs: Tensor) -> Tensor:
        context.kernel = kernel
        if not in_place:
            return result.detach()
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        _refuse(context.kernel)


# torch.compile traces the backward pass even if it never runs, so there the error has to be an operator of its own.


@torch.library.custom_op("mmlu_fast::without_gradient", mutates_args=())
def _traced_without_gradient(result: Tensor, kernel: str, inputs: list[Tensor]) -> Tensor:
    return result.clone()


@torch.library.custom_op("mmlu_fast::missing_gradient", mutates_args=())
def _missing_gradient(grad_result: Tensor, kernel: str) -> Tensor:
    _refuse(kernel)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.kernel, tensors = inputs
    ctx.shapes = [tensor.shape for tensor in tensors]


def _traced_backward(context: Any, grad_result: Tensor) -> tuple[Any, ...]:
    missing = _missing_gradient(grad_result, context.kernel)
    return None, None, [missing.expand(shape) for shape in context.shapes]


_traced_without_gradient.register_fake(lambda result, kernel, inputs: torch.empty_like(result))
_traced_without_gradient.register_autograd(_traced_backward, setup_context=_remember_inputs)
_missing_gradient.register_fake(lambda grad_result, kernel: grad_result.new_empty(()))
