"""Messages among the processes of a torchrun job.

A thread in each process trades whatever has been sent, several times a second, over a gloo group of our
own. The trade doubles as a heartbeat: a rank that dies or hangs is noticed however long the others' work
takes, and the caller's own process groups are never used.
"""

import itertools
import json
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist

from mmlu_fast.errors import RankError, UsageError

_PAUSE_SECONDS = 0.2
_groups = itertools.count()  # every rank makes its groups in the same order

Message = tuple[int, str, Any]  # the sender, a kind, and anything that JSON holds


def launched_ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
    return 0, 1


class Ranks:
    """A lone process sends nothing, and starts no thread."""

    def __init__(self, distributed: bool | None) -> None:
        self.rank, self.size = (0, 1) if distributed is False else launched_ranks()
        if distributed and self.size == 1:
            raise UsageError("distributed=True needs several processes; start them with torchrun")
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._received: dict[str, deque[tuple[int, Any]]] = defaultdict(deque)  # by kind
        self._thread = threading.Thread(target=self._trade, name="mmlu_fast-ranks", daemon=True)

    def __enter__(self) -> Self:
        if self.size > 1:
            timeout = timedelta(seconds=float(os.environ.get("MMLU_FAST_RANK_TIMEOUT", "120")))
            try:
                store = (
                    dist.distributed_c10d._get_default_store() if dist.is_initialized() else _launcher_store(timeout)
                )
                run_store = dist.PrefixStore(
                    f"mmlu_fast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups)}", store
                )
                self._group: Any = dist.ProcessGroupGloo(run_store, self.rank, self.size, timeout)
            except RuntimeError as error:
                raise RankError(
                    f"not all {self.size} ranks joined the evaluation ({error}). Call it on every rank, or "
                    "pass distributed=False to run it on this one alone"
                ) from error
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self.size > 1:
            self._send("left" if error is None else "failed", f"{type(error).__name__}: {error}")
            self._thread.join()
            del self._group

    def gather(self, kind: str, content: Any) -> list[Any]:
        """What each rank gives, by rank."""
        if self.size == 1:
            return [content]
        self._send(kind, content)
        found = dict(self._receive(kind) for _ in range(self.size))
        return [found[rank] for rank in range(self.size)]

    def pooled(self, tag: Any, batches: Iterable[list[Any]]) -> Iterator[tuple[int, Any, list[Any]]]:
        """Every rank's batches as they come, each with its sender and that rank's `tag`, until all have ended."""
        working = self.size - 1
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                yield self.rank, tag, batch
            if self.size > 1 and batch != []:
                self._send("batch", (tag, batch))
            while working and (message := self._receive("batch", wait=batch is None)):
                sender, (their_tag, theirs) = message
                if sender != self.rank:
                    working -= theirs is None
                    yield sender, their_tag, theirs or []

    def _send(self, kind: str, content: Any) -> None:
        self._outbox.put((self.rank, kind, content))

    def _receive(self, wanted: str, *, wait: bool = True) -> Any:
        """The sender and content of the next message of a kind; without `wait`, None if there is none yet."""
        while not self._received[wanted] and (wait or not self._inbox.empty()):
            sender, kind, content = self._inbox.get()
            if kind == "failed":
                raise RankError(f"rank {sender} failed: {content}")
            if kind == "lost":
                raise RankError(f"another rank died or stopped answering ({content})")
            self._received[kind].append((sender, content))
        return self._received[wanted].popleft() if self._received[wanted] else None

    def _trade(self) -> None:
        left: set[int] = set()
        pause = threading.Event()
        try:
            while len(left) < self.size:
                pause.wait(_PAUSE_SECONDS)
                mine = [self._outbox.get() for _ in range(self._outbox.qsize())]
                for sender, kind, content in itertools.chain(*map(json.loads, self._gather(json.dumps(mine).encode()))):
                    self._inbox.put((sender, kind, content))
                    if kind == "failed":
                        return
                    if kind == "left":
                        left.add(sender)
        except Exception as error:  # the thread's only way to report
            self._inbox.put((self.rank, "lost", str(error).partition("\n")[0]))

    def _gather(self, content: bytes) -> list[bytes]:
        def everyones(tensor: torch.Tensor) -> list[torch.Tensor]:
            gathered = [torch.empty_like(tensor) for _ in range(self.size)]
            self._group.allgather([gathered], [tensor]).wait()
            return gathered

        longest = int(max(everyones(torch.tensor([len(content)], device="cpu"))))
        padded = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
        return [tensor.numpy().tobytes() for tensor in everyones(padded)]


@cache
def _launcher_store(timeout: timedelta) -> Any:
    return next(dist.rendezvous("env://", timeout=timeout))[0]
