"""The reference's last hidden states, by chunk: in host memory while they fit, and otherwise in a file.

The file is a run of entries. Each is a line with a checksum and a JSON header, and then the states' bytes. It is only
a shortcut: from the first entry that is torn, damaged or of another run, the work is done again.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np

from mmlu_fast.errors import ResultError
from mmlu_fast.queries import States

_VERSION = 1
_MOST_HEADER_BYTES = 1024


class _Entry(NamedTuple):
    number: int
    logprob: float
    states: States


class KeptStates:
    """It starts with the sound entries that `file` has of this `run`. `place` is how an error names the file."""

    def __init__(self, file: IO[bytes], *, run: str, place: str) -> None:
        self._file, self._run, self._place = file, run, place
        self._offsets: dict[int, int] = {}
        self.logprobs: dict[int, float] = {}  # of the chunks that it has
        with self._reporting_failure():
            end = file.seek(0)
            while entry := self._read_entry():
                self._offsets[entry.number], self.logprobs[entry.number] = end, entry.logprob
                end = file.tell()
            file.truncate(end)

    def add(self, number: int, logprob: float, states: States) -> None:
        fields = {
            "version": _VERSION,
            "run": self._run,
            "chunk": number,
            "logprob": logprob,
            "dtype": states.dtype,
            "is_logits": states.is_logits,
            "shape": states.rows.shape,
            "checksum": zlib.crc32(states.rows.data),
        }
        header = json.dumps(fields).encode()
        with self._reporting_failure():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(b"%08x %s\n" % (zlib.crc32(header), header))
            self._file.write(states.rows.data)
            self._file.flush()
        self._offsets[number], self.logprobs[number] = offset, logprob

    def states_of(self, number: int) -> States:
        with self._reporting_failure():
            self._file.seek(self._offsets[number])
            entry = self._read_entry()
        if entry is None or entry.number != number:
            raise ResultError(f"the reference's hidden states in {self._place} were changed meanwhile; run it again")
        return entry.states

    def _read_entry(self) -> _Entry | None:
        checksum, _, header = self._file.readline(_MOST_HEADER_BYTES).removesuffix(b"\n").partition(b" ")
        if not header or checksum != b"%08x" % zlib.crc32(header):
            return None
        fields = json.loads(header)
        if fields["version"] != _VERSION or fields["run"] != self._run:
            return None
        positions, row_bytes = fields["shape"]
        data = self._file.read(positions * row_bytes)
        if len(data) != positions * row_bytes or zlib.crc32(data) != fields["checksum"]:
            return None
        rows = np.frombuffer(data, np.uint8).reshape(positions, row_bytes)
        states = States(dtype=fields["dtype"], is_logits=fields["is_logits"], rows=rows)
        return _Entry(number=fields["chunk"], logprob=fields["logprob"], states=states)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResultError(f"cannot keep the reference's hidden states in {self._place}: {error}") from error
