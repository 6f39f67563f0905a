"""Work that can stop in the middle of a layer, so that many units reach its experts before any expert is loaded.

A task is a greenlet: it runs on the caller's thread, with a stack of its own that can be left and taken up again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

Setting = Callable[[], AbstractContextManager[Any]]


class _Thread(threading.local):
    task: "Task | None" = None


_thread = _Thread()


class Task:
    def __init__(self, work: Callable[[], None]) -> None:
        from greenlet import greenlet

        self._whole = self._stopped = greenlet(work)  # it may stop within a greenlet of its own
        self._whole.gr_context = copy_context()
        self.settings: list[tuple[ExitStack, Setting]] = []

    def advance(self, *answer: Any) -> Any:
        """What it stops to ask for, or None once it has ended."""
        try:
            _thread.task = self
            return self._stopped.switch(*answer)
        finally:
            _thread.task = None

    def ask(self, request: Any) -> Any:
        """From within: stop until there is an answer."""
        from greenlet import getcurrent

        self._stopped = getcurrent()
        for entered, _ in reversed(self.settings):
            entered.close()
        answer = self._whole.parent.switch(request)  # type: ignore[union-attr]
        for entered, setting in self.settings:
            entered.enter_context(setting())
        return answer

    def close(self) -> None:
        if self._whole:
            self._whole.throw()


def current_task() -> Task | None:
    return _thread.task


@contextmanager
def while_running(setting: Setting) -> Iterator[None]:
    """A setting that other tasks would see is undone whenever this one stops."""
    settings = _thread.task.settings if _thread.task else []
    with ExitStack() as entered:
        entered.enter_context(setting())
        settings.append(own := (entered, setting))
        try:
            yield
        finally:
            settings.remove(own)
