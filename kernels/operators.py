"""The kernels as torch.ops.mmlu_fast.*, for whatever traces a program. An eager call goes past the dispatcher."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mmlu_fast.kernels.backends import is_traced
from mmlu_fast.kernels.no_gradient import tracked, without_gradient

__all__ = ["ForwardCall", "Operator", "is_traced"]

Output = TypeVar("Output")


class ForwardCall(NamedTuple):
    """What a backward pass knows of the call that it differentiates."""

    args: SimpleNamespace  # by name
    needs_grad: frozenset[str]  # the names of the arguments whose gradients are asked for
    saved: Any  # the last output, if there are several: a tensor made for the backward pass alone


class Operator(Generic[Output]):
    """A function registered as an operator, and called directly unless the program is being traced.

    Args:
        name: Its name in `torch.ops.mmlu_fast`.
        function: The implementation, which checks its own arguments.
        fake: Makes empty results of the right shapes, where there are any.
        overwrites: The name of the argument that it works on in place.
        backward: Takes the `ForwardCall` and each output's gradient (None for an unused output), and returns the
            gradients by argument name. Without it, a backward pass through the operator raises.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Output],
        fake: Callable[..., Any] | None = None,
        overwrites: str = "",
        backward: Callable[..., Mapping[str, Tensor | None]] | None = None,
    ) -> None:
        self.name, self.function, self._formula = name, function, backward
        self._parameters = list(inspect.signature(function).parameters)
        self._target = self._parameters.index(overwrites) if overwrites else None
        made = torch.library.custom_op(f"mmlu_fast::{name}", function, mutates_args=[overwrites] if overwrites else [])
        made.register_fake(fake or (lambda *_: None))
        if backward:
            made.register_autograd(self.backward, setup_context=self.setup_context)
        self._overload = getattr(torch.ops.mmlu_fast, name).default

    def __call__(self, *args: Any, **kwargs: Any) -> Output:
        if kwargs:
            args += tuple(kwargs[name] for name in self._parameters[len(args) :])
        if is_traced(args[0]):
            return self._overload(*args) if self._formula else self._trace_without_gradient(args)
        if self._formula and tracked(args):
            return _EagerFunction.apply(*args, self)
        return self.function(*args)  # where there is no gradient, its `Kernel` makes a backward pass raise

    def _trace_without_gradient(self, args: Sequence[Any]) -> Any:
        inputs = tracked(args)
        target = None if self._target is None else args[self._target]
        if target is not None and tracked([target]):
            raise RuntimeError(f"{self.name} overwrites a tensor and has no gradient; trace it under torch.no_grad()")
        detached = [
            value.detach() if isinstance(value, Tensor) and position != self._target else value
            for position, value in enumerate(args)
        ]
        output = self._overload(*detached)
        if target is not None and inputs:
            target.copy_(without_gradient(target, self.name, inputs))
        if isinstance(output, (tuple, list)):
            return [without_gradient(tensor, self.name, inputs) for tensor in output]
        return None if output is None else without_gradient(output, self.name, inputs)

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = output[-1] if isinstance(output, tuple) else None
        if saved is not None:
            ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]

    def backward(self, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        if self._formula is None or all(grad is None for grad in grad_outputs):
            return (None,) * len(self._parameters)
        values = [
            constant if tensor is None else tensor for tensor, constant in zip(tensors, ctx.constants, strict=True)
        ]
        call = ForwardCall(
            args=SimpleNamespace(**dict(zip(self._parameters, values, strict=True))),
            needs_grad=frozenset(name for i, name in enumerate(self._parameters) if ctx.needs_input_grad[i]),
            saved=saved,
        )
        with torch.no_grad():
            grads = self._formula(call, *(grad_outputs if saved is None else grad_outputs[:-1]))
        second_order_inputs = tracked([*tensors, *grad_outputs])  # there are some only under create_graph=True
        return tuple(
            None if grad is None else without_gradient(grad, f"{self.name}'s backward pass", second_order_inputs)
            for grad in map(grads.get, self._parameters)
        )


class _EagerFunction(torch.autograd.Function):
    """An operator's forward and backward passes, with the operator itself as the last argument."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, ctx.operator = args
        output = ctx.operator.function(*inputs)
        # Autograd would forbid the caller to change a view in place.
        output = tuple(tensor.detach() for tensor in output) if isinstance(output, tuple) else output.detach()
        ctx.operator.setup_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return *ctx.operator.backward(ctx, *grad_outputs), None
