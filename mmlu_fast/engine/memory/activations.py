"""Where a wave's hidden states wait between steps, with whatever else its microbatches hold."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from mmlu_fast.engine.runtime.transfers import mark, new_stream, streams_of

_LEAST_VALUES = 8  # for each token; ids and positions are not worth moving


class HasTensors(Protocol):
    @property
    def tokens(self) -> Any: ...

    def tensors(self) -> Mapping[str, Tensor]:
        """All that it holds between steps. The store swaps their data, and leaves the objects in place."""


Holder = TypeVar("Holder", bound=HasTensors)


class ActivationStore:
    """This one leaves them where they are."""

    def put(self, holder: HasTensors) -> None:
        pass

    def visit(self, holders: Sequence[Holder]) -> Iterator[Holder]:
        """Each in turn, with its tensors on the device. They stay there until it is put again."""
        yield from holders

    def forget(self, holder: HasTensors) -> None:
        pass

    def on_host(self, holder: HasTensors) -> dict[str, Tensor]:
        return {key: tensor.detach().cpu() for key, tensor in holder.tensors().items()}

    def release_device_memory(self) -> None:
        """Between visits: hand back all the device memory that is not in use, so that it can be cut up anew."""

    def close(self) -> None:
        pass


class _Parked(NamedTuple):
    tensor: Tensor
    buffer: Tensor
    version: int | None  # of the tensor, when the buffer was written

    @property
    def is_current(self) -> bool:
        is_away = not self.tensor.numel()
        return is_away or (self.version is not None and self.version == _version(self.tensor))


class HostOffload(ActivationStore):
    """Tensors wait in pinned host memory, and travel on side streams while their neighbours are computed."""

    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device, self._streams = device, streams_of(device)
        self._up, self._down = new_stream(device), new_stream(device)
        self._of_model = {id(x) for m in model.modules() for x in (*m._buffers.values(), *vars(m).values())}
        self._stored: dict[int, tuple[list[_Parked], Any]] = {}  # by holder, with when its buffers are written
        self._leaving: deque[tuple[list[Tensor], Any]] = deque()  # held until their copies are done
        self._coming: deque[tuple[list[Tensor], Any]] = deque()

    def put(self, holder: HasTensors) -> None:
        """What has not changed since it was last put is not copied again. It need not have been visited since."""
        least = _LEAST_VALUES * holder.tokens.size
        held = {id(tensor): tensor for tensor in holder.tensors().values()}
        tensors = {key: tensor for key, tensor in held.items() if tensor.numel() >= least and self._moves(tensor)}
        before, _ = self._stored.get(id(holder), ((), None))
        same = [parked for parked in before if id(parked.tensor) in held and parked.is_current]
        spare = [p.buffer for p in before if not any(p is other for other in same)]
        parked, leaving = list(same), [tensor.detach() for tensor in tensors.values()]
        self._down.wait_event(mark(self._device))
        for tensor in tensors.values():
            if not any(p.tensor is tensor for p in same):
                buffer = _buffer_for(tensor, spare)
                with self._streams.stream(self._down):
                    parked.append(_Parked(tensor, buffer.copy_(tensor, non_blocking=True), _version(tensor)))
            tensor.data = tensor.new_empty(0)
        written = mark(self._device, self._down)
        self._stored[id(holder)] = parked, written
        self._leaving.append((leaving, written))
        if len(self._leaving) > 2:  # also keeps the host from running more than two packs ahead
            self._finish_oldest_copy()

    def visit(self, holders: Sequence[Holder]) -> Iterator[Holder]:
        self._fetch(holders[0])
        for i, holder in enumerate(holders):
            if i + 1 < len(holders):
                self._fetch(holders[i + 1])
            self._arrive(holder)
            yield holder

    def forget(self, holder: HasTensors) -> None:
        del self._stored[id(holder)]

    def on_host(self, holder: HasTensors) -> dict[str, Tensor]:
        parked, written = self._stored[id(holder)]
        written.synchronize()
        buffers = {id(p.tensor): p.buffer for p in parked}
        return {key: buffers[id(t)] if id(t) in buffers else t.detach().cpu() for key, t in holder.tensors().items()}

    def release_device_memory(self) -> None:
        while self._leaving:
            self._finish_oldest_copy()
        torch.cuda.empty_cache()

    def close(self) -> None:
        """A wave that ends early has copies under way, whose memory must not be handed out again before they end."""
        for stream in (self._up, self._down):
            mark(self._device, stream).synchronize()
        self._coming.clear()
        self._leaving.clear()

    def _finish_oldest_copy(self) -> None:
        _, written = self._leaving[0]
        written.synchronize()
        self._leaving.popleft()

    def _moves(self, tensor: Tensor) -> bool:
        spread = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.device == self._device and not spread and id(tensor) not in self._of_model

    def _fetch(self, holder: HasTensors) -> None:
        parked, written = self._stored[id(holder)]
        coming = [torch.empty(p.buffer.shape, dtype=p.buffer.dtype, device=self._device) for p in parked]
        self._up.wait_event(mark(self._device))  # the memory's last user may still be queued on the main stream
        self._up.wait_event(written)
        with self._streams.stream(self._up):
            for tensor, p in zip(coming, parked, strict=True):
                tensor.copy_(p.buffer, non_blocking=True)
        self._coming.append((coming, mark(self._device, self._up)))

    def _arrive(self, holder: HasTensors) -> None:
        self._streams.current_stream(self._device).wait_event(self._coming[0][1])
        for p, data in zip(self._stored[id(holder)][0], self._coming.popleft()[0], strict=True):
            p.tensor.data = data


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _buffer_for(tensor: Tensor, spare: list[Tensor]) -> Tensor:
    for i, buffer in enumerate(spare):
        if (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype):
            return spare.pop(i)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
