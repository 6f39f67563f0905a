"""Reading weights while earlier ones are in use: on to the device, or into host memory."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.runtime.transfers import mark, new_stream, streams_of
from mmlu_fast.engine.storage.quantised import Weight

Loaded = TypeVar("Loaded", dict[Any, Any], list[Any])


class ReadAhead:
    """Loads made in turn on a side stream. Events order the two streams, so the host waits for neither."""

    def __init__(self, device: torch.device, ahead: bool) -> None:
        """Without room to read `ahead`, each load is made when its turn comes, on the caller's own stream."""
        self._device, self._ahead, self._stream = device, ahead, new_stream(device)

    def in_turn(self, loads: Sequence[Callable[[], Loaded]]) -> Generator[Loaded, None, None]:
        """Each load's tensors, which are dropped when the next are asked for. At most two loads are held at once."""
        if not self._ahead or not loads:
            for load in loads:
                tensors = load()
                try:
                    yield tensors
                finally:
                    tensors.clear()
            return

        self._stream.wait_event(mark(self._device))  # a load may read what the caller has left on the device
        # The thread takes its tasks in order: load the next, release the one in use, load the one after the next.
        with ThreadPoolExecutor(1, "mmlu_fast-reader") as thread:
            coming = thread.submit(self._load_aside, loads[0])
            for number in range(1, len(loads) + 1):
                tensors, loaded = coming.result()
                if number < len(loads):
                    coming = thread.submit(self._load_aside, loads[number])
                streams_of(self._device).current_stream(self._device).wait_event(loaded)
                try:
                    yield tensors
                finally:
                    thread.submit(self._release, tensors, used=mark(self._device))

    def _load_aside(self, load: Callable[[], Loaded]) -> tuple[Loaded, Any]:
        with streams_of(self._device).stream(self._stream), torch.no_grad():
            return load(), mark(self._device)

    def _release(self, tensors: Loaded, *, used: Any) -> None:
        """Their memory returns to the side stream, which must not overwrite it before it has been `used`."""
        self._stream.wait_event(used)
        tensors.clear()


@contextmanager
def read_into_host_memory(reader: Reader, batches: Sequence[Sequence[Weight]]) -> Iterator[list[Future[None]]]:
    """Have a thread read the batches in turn. From its future's end until this ends, `reader` holds a batch."""
    with ExitStack() as held:
        thread = ThreadPoolExecutor(1, "mmlu_fast-host-reader")
        try:
            yield [thread.submit(held.enter_context, reader.holding(batch)) for batch in batches]
        finally:
            thread.shutdown(cancel_futures=True)
