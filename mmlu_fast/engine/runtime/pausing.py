"""Pausing a model's own `forward` in the middle, while the weights that it needs next are loaded.

Only streaming does this, and only for code that the engine cannot call piece by piece: a batch's whole `forward`, and
a block with experts that does not split into sublayers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import copy_context
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn


class PausableCall(greenlet):
    """A call that runs on the caller's thread, but on a stack of its own that can be left and taken up again."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)
        self.gr_context = copy_context()

    def resume(self, *answer: Any) -> Any:
        """Run until it calls `pause`, and return the reason; once it is `dead`, this is the function's result."""
        self.parent = getcurrent()
        return self.switch(*answer)

    def close(self) -> None:
        """Unwind it now, so that no `with` block of the model's is left to end at some later time."""
        if self:  # it has started and not ended
            self.parent = getcurrent()
            self.throw()

    def variables(self) -> Iterator[tuple[str, Any]]:
        """Whatever the paused frames hold, each under a name that is the same in another process."""
        frame, depth = self.gr_frame, 0
        while frame:
            variables = dict(frame.f_locals)
            if frame.f_globals.get("__name__") == nn.Module.__module__:  # the rest depends on which hooks have run
                variables = {name: variables.get(name) for name in ("args", "kwargs", "result")}
            yield from leaves(variables, str(depth))
            frame, depth = frame.f_back, depth + 1


def current_call() -> PausableCall | None:
    call = getcurrent()
    return call if isinstance(call, PausableCall) else None


def pause(reason: Any) -> Any:
    """From within a PausableCall: hand `reason` to whoever resumed it, and return their next answer."""
    call = current_call()
    assert call is not None and call.parent is not None
    return call.parent.switch(reason)


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The objects inside nested dicts, lists and tuples, with dotted names."""
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(inner, int | str | None):
                yield from leaves(inner, f"{name}.{key}")
    else:
        yield name, value


def tensors_among(values: Iterator[tuple[str, Any]]) -> dict[str, Tensor]:
    return {name: value for name, value in values if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)}
