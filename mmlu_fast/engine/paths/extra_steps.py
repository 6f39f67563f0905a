"""Noting a step that no Llama layer takes, and that comparing outputs could miss.

A clamp may never bite on the self-check's tokens, and a factor near 1 hides in bfloat16's rounding.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

_BENDS = {"clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "where", "masked_fill", "tanh"}
_FACTORS = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}


class ExtraSteps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: str | None = None
        self._pauses = 0

    def pause(self, *_: Any) -> None:
        self._pauses += 1

    def go_on(self, *_: Any) -> None:
        self._pauses -= 1

    @contextmanager
    def outside(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(self.pause))
                stack.enter_context(module.register_forward_hook(self.go_on))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        factors = [x for x in args if isinstance(x, int | float) and x != 1] if name in _FACTORS else []
        if not self._pauses and (factors or name in _BENDS):
            self.found = f"a factor of {factors[0]:g}" if factors else name
        return func(*args, **(kwargs or {}))
