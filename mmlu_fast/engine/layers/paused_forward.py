"""A model's own `forward`, paused between layers, so that many batches can pass a layer while it is loaded.

It runs as a greenlet: on the caller's thread, but with a stack of its own that can be left and taken up again.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from torch import nn

from mmlu_fast.engine.runtime.failures import Unsupported


class PausedForward:
    """With no `layers` there is nothing to pause for, and `finish` does it all."""

    def __init__(self, forward: Callable[[], Any], layers: Sequence[nn.Module]) -> None:
        self._forward, self._layers = forward, layers
        self._call: Any = None

    def begin(self) -> None:
        """As far as the first layer."""
        if self._layers:
            from greenlet import greenlet

            _add_pauses(self._layers)
            self._call = greenlet(self._forward)
            self._call.gr_context, self._call.pauses = copy_context(), True
            self._go_on_to(0)

    def run_layer(self, index: int) -> None:
        self._go_on_to(index + 1)

    def finish(self) -> Any:
        if self._call is None:
            return self._forward()
        output = self._call.switch()
        if not self._call.dead:
            raise Unsupported("it runs a layer more than once")
        return output

    def close(self) -> None:
        """Unwind it now, so that no `with` block of the model's is left to end at some later time."""
        if self._call:
            self._call.throw()

    def _go_on_to(self, index: int) -> None:
        reached = self._call.switch()
        if self._call.dead or reached != index:
            raise Unsupported("it does not run each of its layers once, in turn")


def _add_pauses(layers: Sequence[nn.Module]) -> None:
    """For good: layers are paused only where they are streamed, and then the model is a copy of our own."""
    if not hasattr(layers[0], "mmlu_fast_pauses"):
        vars(layers[0])["mmlu_fast_pauses"] = True
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(_pause, index), prepend=True)
        layers[-1].register_forward_hook(partial(_pause, len(layers)))


def _pause(index: int, *_: Any) -> None:
    from greenlet import getcurrent

    call: Any = getcurrent()
    if getattr(call, "pauses", False):
        call.parent.switch(index)
