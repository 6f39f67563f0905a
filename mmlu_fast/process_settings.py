"""Settings of the whole process that a run changes for a while, safely for runs on several threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def process_wide(change: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """Like `contextmanager`, but the first thread in makes the change and the last one out undoes it."""
    lock, undo, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                undo.enter_context(contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    undo.close()

    return shared
