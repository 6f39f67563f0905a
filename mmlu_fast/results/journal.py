"""A run's folder while the run lasts: a lock, and a journal of finished work to resume from.

The journal's first line says which run it is. Each later line is a checksum and a JSON list of entries.
A line that is torn or damaged is passed over, and its work is done again.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout

from mmlu_fast.errors import ResultError
from mmlu_fast.results.record import DataInfo, ModelInfo, Record, Settings
from mmlu_fast.results.storage import JOURNAL_FILE, RESULT_FILE, load_record, save_record, write_atomically

_VERSION = 1
_SYNC_SECONDS = 2.0
TOKENS = "tokens (tokenizer or chat template)"
_BEHAVIOUR = "code (hooks, patches or settings of modules)"


def run_identity(model: ModelInfo, data: DataInfo, settings: Settings, reference: ModelInfo | None) -> dict[str, Any]:
    """What must be the same for two runs to be one, by the name that a refusal gives it."""
    weights, _, behaviour = (model.fingerprint or "").partition("+")
    facts = {**asdict(settings), "data (questions or shots)": data.fingerprint, "dtype": model.dtype}
    facts |= {f"protocol (its {key})": value for key, value in (facts.pop("definition") or {}).items()}
    facts |= {"model (weights or config)": weights or None, _BEHAVIOUR: behaviour or None}
    facts["reference (its presence, weights or dtype)"] = reference and [reference.fingerprint, reference.dtype]
    if data.tokens_fingerprint:
        facts[TOKENS] = data.tokens_fingerprint
    return json.loads(json.dumps(facts))


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    for name, value in ours.items():
        # Release fe309a1 did not record the code. Its runs are taken to have had no hooks.
        unrecorded = name == _BEHAVIOUR and theirs.get(name) is None and not str(value).startswith("hooked")
        unrecorded |= name.startswith("protocol (") and name not in theirs  # it had only built-in ones
        if theirs.get(name) != value and not unrecorded:
            return name if "(" in name else f"{name} ({theirs.get(name)!r}, not {value!r})"
    return None


class Journal:
    def __init__(self, folder: str | os.PathLike[str], identity: Mapping[str, Any]) -> None:
        self.folder, self._identity = Path(folder).expanduser(), identity
        self._path = self.folder / JOURNAL_FILE
        self._lock = FileLock(self.folder / ".lock")
        self._file: BinaryIO | None = None
        self._synced = 0.0
        self._found: Mapping[str, Any] | None = None  # the identity of the run that the folder holds
        self.finished: Record | None = None
        self.entries: list[Any] = []

    def __enter__(self) -> Self:
        with self._writing():
            self._read()  # before locking too, so that a folder that is refused gains no file
            if self.finished is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    self._lock.acquire(blocking=False)
                except Timeout:
                    raise ResultError(f"{self.folder} is in use by a run that is still going") from None
                try:
                    self._read()
                except BaseException:
                    self._lock.release()
                    raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
        if self._lock.is_locked:
            if self.finished:  # whoever comes later finds the result, and needs no lock
                with suppress(OSError):
                    os.unlink(self._lock.lock_file)
            self._lock.release()

    def add_tokens(self, fingerprint: str | None) -> None:
        """Complete the run's identity, which must be done before anything is appended or taken as finished."""
        self._identity = {**self._identity, TOKENS: fingerprint}
        if self._found is not None:
            self._require_same(self._found)

    def append(self, entries: Sequence[Any]) -> None:
        body = json.dumps(entries).encode()
        with self._writing():
            if self._file is None:
                if not self._path.exists():
                    write_atomically(self._path, json.dumps({"journal": _VERSION, "run": self._identity}) + "\n")
                self._file = self._path.open("ab", buffering=0)
                self._file.write(b"\n")  # ends a torn line
            line = b"%08x %s\n" % (zlib.crc32(body), body)
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def finish(self, result: Record) -> None:
        save_record(result, self.folder)
        self.finished = result
        if self._file:
            self._file.close()
        self._path.unlink(missing_ok=True)

    def _read(self) -> None:
        if (self.folder / RESULT_FILE).exists():
            result = load_record(self.folder)
            self._require_same(run_identity(result.model, result.data, result.settings, result.reference))
            self.finished = result
        elif self._path.exists():
            first, *lines = self._path.read_bytes().split(b"\n")
            try:
                header = json.loads(first)
                version, identity = header["journal"], dict(header["run"])
            except (ValueError, KeyError, TypeError):
                if lines and any(lines):
                    raise ResultError(
                        f"the first line of {self._path} is damaged; delete the file to start again"
                    ) from None
                self._path.unlink()  # cut short before it held any work
                return
            if version != _VERSION:
                raise ResultError(f"{self._path} is from a newer mmlu_fast; upgrade to resume it")
            self._require_same(identity)
            sound = [line[9:] for line in lines if line[9:] and line[:8] == b"%08x" % zlib.crc32(line[9:])]
            self.entries = [entry for body in sound for entry in json.loads(body)]

    def _require_same(self, identity: Mapping[str, Any]) -> None:
        self._found = identity
        if difference := first_difference(self._identity, identity):
            raise ResultError(
                f"{self.folder} holds another run, which differs in {difference}. It is left as it is; "
                "choose another output folder"
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResultError(
                f"cannot save in {self.folder}: {error}. What was saved is kept, and the same command goes on from it"
            ) from error
