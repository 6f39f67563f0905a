"""The kernels as torch.ops.mmlu_fast.*, for whatever traces a program. An eager call goes past the dispatcher."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Output = TypeVar("Output")


def is_traced(tensor: Any) -> bool:
    if torch.compiler.is_compiling():
        return True
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return isinstance(tensor, Tensor)  # such as a fake one, which has no address
    return bool(torch._C._len_torch_dispatch_stack() and get_proxy_mode()) or torch._C._is_tracing()


class Operator(Generic[Output]):
    def __init__(
        self, name: str, function: Callable[..., Output], fake: Callable[..., Any] | None = None, overwrites: str = ""
    ) -> None:
        """`function` checks its own arguments. `fake` makes empty results, where there are any."""
        self._name, self._function = name, function
        self._target = list(inspect.signature(function).parameters).index(overwrites) if overwrites else -1
        made = torch.library.custom_op(f"mmlu_fast::{name}", function, mutates_args=[overwrites] if overwrites else [])
        made.register_fake(fake or (lambda *_: None))
        self._overload = getattr(torch.ops.mmlu_fast, name).default

    def __call__(self, *args: Any) -> Output:
        if not is_traced(args[0]):
            return self._function(*args)
        if self._target >= 0 and args[self._target].requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self._name} overwrites a tensor and has no gradient; trace it under torch.no_grad()")
        detached = [x.detach() if isinstance(x, Tensor) and i != self._target else x for i, x in enumerate(args)]
        return self._overload(*detached)
