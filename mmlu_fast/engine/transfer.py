"""Copies between host and device that do not make either wait for the other.

torch.cpu has streams and events that do nothing, so the same code runs without a GPU.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor


def streams_of(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else torch.cpu


def new_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def mark(device: torch.device, stream: Any = None) -> Any:
    """An event that is reached when the work now queued on the stream is done."""
    event = streams_of(device).Event()
    event.record(stream or streams_of(device).current_stream(device))
    return event


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = mark(tensor.device)

    def ready(self) -> bool:
        return self._arrived.query()

    def result(self) -> np.ndarray:
        self._arrived.synchronize()
        return self._host.numpy()


class HasStates(Protocol):
    states: Tensor


Holder = TypeVar("Holder", bound=HasStates)


class Shelf:
    """Where packs' states wait for their next layer. This one leaves them where they are."""

    def put(self, holder: HasStates) -> None:
        pass

    def visit(self, holders: Sequence[Holder], *, last: bool = False) -> Iterator[Holder]:
        """Each in turn, with its states on the device. After the `last` visit they are not kept."""
        yield from holders


class HostShelf(Shelf):
    """States wait in pinned host memory, and travel on side streams while their neighbours are computed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, streams_of(device)
        self._up, self._down = new_stream(device), new_stream(device)
        self._stored: dict[int, tuple[Tensor, Any]] = {}  # by holder: its buffer, and when that is written
        self._leaving: deque[tuple[Tensor, Any]] = deque()  # held until their copies are done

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
        coming = [self._fetch(holder) for holder in holders[:1]]
        for i, holder in enumerate(holders):
            holder.states, arrived = coming.pop()
            coming += [self._fetch(following) for following in holders[i + 1 : i + 2]]
            self._streams.current_stream(self._device).wait_event(arrived)
            yield holder
            if last:
                holder.states = torch.empty(0)
                del self._stored[id(holder)]
            else:
                self.put(holder)

    def _fetch(self, holder: HasStates) -> tuple[Tensor, Any]:
        buffer, written = self._stored[id(holder)]
        states = torch.empty(buffer.shape, dtype=buffer.dtype, device=self._device)
        self._up.wait_stream(self._streams.current_stream(self._device))  # the memory's last user may be queued there
        self._up.wait_event(written)
        with self._streams.stream(self._up):
            states.copy_(buffer, non_blocking=True)
        return states, mark(self._device, self._up)
