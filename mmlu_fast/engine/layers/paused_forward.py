"""A model's own `forward`, paused between layers, so that many batches can pass a layer while it is loaded.

It runs as a greenlet: on the caller's thread, but with a stack of its own that can be left and taken up again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.runtime.failures import Unsupported


class PausedForward:
    """With no `layers` there is nothing to pause for, and `finish` does it all."""

    def __init__(self, forward: Callable[[], Any], layers: Sequence[nn.Module], device: torch.device) -> None:
        self._forward, self._layers, self._device = forward, layers, device
        self._call: Any = None
        self.outlines: list[Any] = []  # of each layer's output so far

    def begin(self, outlines: Sequence[Any] = ()) -> None:
        """As far as the first layer; or on past as many as have `outlines`, with NaN for what they would return."""
        if not self._layers:
            return
        from greenlet import greenlet

        _add_pauses(self._layers)
        self._call = greenlet(self._forward)
        self._call.gr_context, self._call.outlines = copy_context(), self.outlines
        with ExitStack() as stand_ins:
            for layer, outline in zip(self._layers, outlines, strict=False):
                stand_ins.enter_context(replaced_forward(layer, partial(_filled, outline, self._device)))
            for index in range(len(outlines) + 1):
                self._go_on_to(index)

    def run_layer(self, index: int) -> None:
        self._go_on_to(index + 1)

    def values(self) -> Iterator[tuple[str, Any]]:
        """Whatever the paused call holds in its variables, each with a name that is the same in another process."""
        frame, depth = self._call and self._call.gr_frame, 0
        while frame:
            variables = dict(frame.f_locals)
            if frame.f_globals.get("__name__") == nn.Module.__module__:  # the rest depends on which hooks have run
                variables = {name: variables.get(name) for name in ("args", "kwargs", "result")}
            yield from leaves(variables, str(depth))
            frame, depth = frame.f_back, depth + 1

    def finish(self) -> Any:
        if self._call is None:
            return self._forward()
        output = self._switched().switch()
        if not self._call.dead:
            raise Unsupported("it runs a layer more than once")
        return output

    def close(self) -> None:
        """Unwind it now, so that no `with` block of the model's is left to end at some later time."""
        if self._call:
            self._switched().throw()

    def _switched(self) -> Any:
        from greenlet import getcurrent

        self._call.parent = getcurrent()
        return self._call

    def _go_on_to(self, index: int) -> None:
        reached = self._switched().switch()
        if self._call.dead or reached != index:
            raise Unsupported("it does not run each of its layers once, in turn")


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(inner, int | str | None):
                yield from leaves(inner, f"{name}.{key}")
    else:
        yield name, value


def tensors_among(values: Iterator[tuple[str, Any]]) -> dict[str, Tensor]:
    return {name: value for name, value in values if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)}


def _add_pauses(layers: Sequence[nn.Module]) -> None:
    """For good: layers are paused only where they are streamed, and then the model is a copy of our own."""
    if not hasattr(layers[0], "mmlu_fast_pauses"):
        vars(layers[0])["mmlu_fast_pauses"] = True
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(_pause, index), prepend=True)
            layer.register_forward_hook(_note_outline)
        layers[-1].register_forward_hook(partial(_pause, len(layers)))


def _pause(index: int, *_: Any) -> None:
    from greenlet import getcurrent

    if hasattr(call := getcurrent(), "outlines"):
        call.parent.switch(index)  # type: ignore[union-attr]


def _note_outline(_: nn.Module, __: Any, output: Any) -> None:
    from greenlet import getcurrent

    if (outlines := getattr(getcurrent(), "outlines", None)) is not None:
        outlines.append(_outline(output))


def _outline(output: Any) -> Any:
    if isinstance(output, Tensor):
        return {"size": tuple(output.shape), "dtype": output.dtype}
    return [_outline(part) for part in output] if isinstance(output, tuple | list) else None


def _filled(outline: Any, device: torch.device, /, *_: Any, **__: Any) -> Any:
    if isinstance(outline, dict):
        value = torch.nan if outline["dtype"].is_floating_point else 0
        return torch.full((), value, dtype=outline["dtype"], device=device).expand(outline["size"])
    return outline and tuple(_filled(part, device) for part in outline)
