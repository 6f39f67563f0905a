"""What is known to come before what, among the streams and the host.

Each has a vector clock: for every stream, how many of its operations are certain to be done by now. Two uses of
one storage race if either writes and the later one's clock does not include the earlier.
"""

import contextlib
import sys
import threading
from collections import Counter


def place():
    """The innermost line of the product that is running."""
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("mmlu_fast."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the caller"


class Stream:
    def __init__(self, timeline):
        self.timeline, self.clock = timeline, Counter()
        timeline.streams.append(self)

    def wait_stream(self, other):
        with self.timeline.lock:
            self.clock |= other.clock

    wait_event = wait_stream

    def synchronize(self):
        self.timeline.wait_for(self.clock)


class Event:
    def __init__(self, timeline):
        self.timeline, self.clock, self._asked = timeline, Counter(), 0

    def record(self, stream=None):
        with self.timeline.lock:
            self.clock = (stream or self.timeline.current).clock.copy()

    def synchronize(self):
        self.timeline.wait_for(self.clock)

    def query(self):
        """The device lags behind: an event is not reached until it has been asked about a few times."""
        self._asked += 1
        if self._asked > 2:
            with self.timeline.lock:
                self.timeline.host |= self.clock
        return self._asked > 2


class Timeline:
    def __init__(self):
        self.lock, self._thread = threading.RLock(), threading.local()
        self.streams, self.host = [], Counter()
        self.default = Stream(self)
        self.races, self.waits, self.launches = set(), Counter(), Counter()

    @property
    def current(self):
        return getattr(self._thread, "stream", self.default)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def wait_for(self, clock):
        with self.lock:
            if clock - self.host:
                self.waits[place()] += 1
                self.host |= clock

    def wait_for_all(self):
        for stream in self.streams:
            self.wait_for(stream.clock)

    def enqueue(self, name, reads, writes, *, launches=1):
        """An operation on the current stream, with the `Uses` of the storages that it touches."""
        with self.lock:
            stream, where = self.current, place() if len(self.streams) > 1 or name == "copy_" else "earlier work"
            stream.clock |= self.host
            stream.clock[stream] += 1
            self.launches[name] += launches
            for writing, touched in ((False, reads), (True, writes)):
                for uses in touched:
                    uses.check(stream, writing, where)
                    uses.last[stream, writing] = stream.clock[stream], where


class Uses:
    """The last read and the last write of one storage on each stream."""

    def __init__(self, timeline, *, on_device):
        self.timeline, self.owner, self.last = timeline, timeline.current, {}
        if on_device:  # work on whatever had this memory before may still be queued on the stream that allocates it
            self.last[self.owner, True] = self.owner.clock[self.owner], "its allocation"

    def check(self, stream, writing, where):
        """`stream` is None for the host."""
        known = stream.clock if stream else self.timeline.host
        for (other, wrote), (tick, there) in list(self.last.items()):
            if other is not stream and (writing or wrote) and known[other] < tick:
                self.timeline.races.add(f"the {'write' if writing else 'read'} at {where} may overtake {there}")

    def check_free(self):
        """Freed memory goes straight back to its own stream, which has to be past every other's use of it."""
        for (other, _), (tick, there) in self.last.items():
            if other is not self.owner and max(self.owner.clock[other], self.timeline.host[other]) < tick:
                self.timeline.races.add(f"memory is freed while another stream uses it at {there}")
