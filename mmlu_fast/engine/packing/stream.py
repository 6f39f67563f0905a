"""Queries that are made on another thread, while weights load and packs run."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from itertools import count

from mmlu_fast.process_settings import process_wide
from mmlu_fast.queries import Query, Wanted


@process_wide
def _taking_quick_turns() -> Iterator[None]:
    """Each torch call lets go of the interpreter's lock, and by default would wait 5 ms to have it back."""
    before = sys.getswitchinterval()
    try:
        sys.setswitchinterval(min(before, 5e-5))
        yield
    finally:
        sys.setswitchinterval(before)


class QueryStream:
    """Groups of queries, kept as they are made. Each pass over it starts at the first, and waits where it must."""

    def __init__(self, groups: Iterable[Sequence[Query]], count: int, wanted: Wanted) -> None:
        self.count, self.wanted = count, wanted
        self.made: list[Sequence[Query]] = []
        self._changed, self._ended, self._closed = threading.Condition(), False, False
        self._error: BaseException | None = None
        self._may_go_on = threading.Event()
        self._may_go_on.set()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._make, groups), name="mmlu_fast-tokeniser", daemon=True
        )
        self._thread.start()

    @property
    def ready(self) -> bool:
        """Whether all are made. What went wrong in making them is raised here."""
        if self._error:
            raise self._error
        return self._ended

    def __iter__(self) -> Iterator[Sequence[Query]]:
        for position in count():
            with self._changed:
                while not self.ready and position == len(self.made):
                    self._changed.wait()
            if position == len(self.made):
                return
            yield self.made[position]

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """No further group is begun while this lasts."""
        self._may_go_on.clear()
        try:
            yield
        finally:
            self._may_go_on.set()

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _make(self, groups: Iterable[Sequence[Query]]) -> None:
        error = None
        try:
            with _taking_quick_turns():
                for group in groups:
                    if self._closed:
                        raise RuntimeError("the queries were closed before all were made")
                    with self._changed:
                        self.made.append(group)
                        self._changed.notify_all()
                    self._may_go_on.wait()
        except BaseException as raised:  # the thread's only way to report
            error = raised
        with self._changed:
            self._error, self._ended = error, error is None
            self._changed.notify_all()
