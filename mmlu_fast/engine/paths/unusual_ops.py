"""Noting an operation that our kernels lack, and that comparing outputs could miss.

A clamp may never bite on the self-check's tokens, and a factor near 1 hides in bfloat16's rounding.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "where", "masked_fill", "tanh"}
_FACTORS = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}


class UnusualOps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.in_core: str | None = None
        self.around_core: str | None = None  # in a norm, or in the block's own code
        self._ignoring = 0
        self._inside_core = False

    @contextmanager
    def watching(self, *, core: nn.Module | None, ignored: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            if core is not None:
                stack.enter_context(core.register_forward_pre_hook(lambda *_: setattr(self, "_inside_core", True)))
                stack.enter_context(core.register_forward_hook(lambda *_: setattr(self, "_inside_core", False)))
            for module in ignored:
                stack.enter_context(module.register_forward_pre_hook(self.look_away))
                stack.enter_context(module.register_forward_hook(self.look_again))
            with self:
                yield

    def look_away(self, *_: Any) -> None:
        self._ignoring += 1

    def look_again(self, *_: Any) -> None:
        self._ignoring -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        factors = [x for x in args if isinstance(x, int | float) and x != 1] if name in _FACTORS else []
        if not self._ignoring and (factors or name in _CLAMPS):
            found = f"a factor of {factors[0]:g}" if factors else name
            if self._inside_core:
                self.in_core = found
            else:
                self.around_core = found
        return func(*args, **(kwargs or {}))
