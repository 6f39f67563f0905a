"""Where a wave's hidden states wait between layers."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mmlu_fast.engine.runtime.transfers import mark, new_stream, streams_of


class HasStates(Protocol):
    states: Tensor


Holder = TypeVar("Holder", bound=HasStates)


class ActivationStore:
    """This one leaves them where they are."""

    def put(self, holder: HasStates) -> None:
        pass

    def visit(self, holders: Sequence[Holder], *, last: bool = False) -> Iterator[Holder]:
        """Each in turn, with its states on the device. After the `last` visit they are not kept."""
        yield from holders

    def close(self) -> None:
        pass


class HostOffload(ActivationStore):
    """States wait in pinned host memory, and travel on side streams while their neighbours are computed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, streams_of(device)
        self._up, self._down = new_stream(device), new_stream(device)
        self._stored: dict[int, tuple[Tensor, Any]] = {}  # by holder: its buffer, and when that is written
        self._leaving: deque[tuple[Tensor, Any]] = deque()  # held until their copies are done
        self._coming: deque[tuple[Tensor, Any]] = deque()

    def put(self, holder: HasStates) -> None:
        states = holder.states
        buffer, _ = self._stored.get(id(holder), (None, None))
        if buffer is None or (buffer.shape, buffer.dtype) != (states.shape, states.dtype):
            buffer = torch.empty(states.shape, dtype=states.dtype, device="cpu", pin_memory=states.is_cuda)
        self._down.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._down):
            holder.states = buffer.copy_(states, non_blocking=True)
        written = mark(self._device, self._down)
        self._stored[id(holder)] = buffer, written
        self._leaving.append((states, written))
        if len(self._leaving) > 2:  # also keeps the host from running more than two packs ahead
            self._leaving[0][1].synchronize()
            self._leaving.popleft()

    def visit(self, holders: Sequence[Holder], *, last: bool = False) -> Iterator[Holder]:
        self._fetch(holders[0])
        for i, holder in enumerate(holders):
            if i + 1 < len(holders):
                self._fetch(holders[i + 1])
            self._streams.current_stream(self._device).wait_event(self._coming[0][1])
            holder.states = self._coming.popleft()[0]
            yield holder
            if last:
                holder.states = torch.empty(0)
                del self._stored[id(holder)]
            else:
                self.put(holder)

    def close(self) -> None:
        """A wave that ends early has copies under way, whose memory must not be handed out again before they end."""
        for stream in (self._up, self._down):
            mark(self._device, stream).synchronize()
        self._coming.clear()
        self._leaving.clear()

    def _fetch(self, holder: HasStates) -> None:
        buffer, written = self._stored[id(holder)]
        states = torch.empty(buffer.shape, dtype=buffer.dtype, device=self._device)
        self._up.wait_stream(self._streams.current_stream(self._device))  # the memory's last user may be queued there
        self._up.wait_event(written)
        with self._streams.stream(self._up):
            states.copy_(buffer, non_blocking=True)
        self._coming.append((states, mark(self._device, self._up)))
