"""A run's folder while the run lasts: a lock, and a journal of finished work to resume from.

The journal's first line says which run it is. Each later line is a checksum and a JSON list of answers.
A line that is torn or damaged is passed over, and its work is done again.
"""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout

from mmlu_fast.errors import ResultError
from mmlu_fast.queries import Answer
from mmlu_fast.results import migrations
from mmlu_fast.results.identity import RunIdentity, SavedRun
from mmlu_fast.results.record import Record
from mmlu_fast.results.storage import (
    EVALUATION,
    JOURNAL_FILE,
    RESULT_FILE,
    ResultFormat,
    load_record,
    save_record,
    write_atomically,
)

REFERENCE_FOLDER = ".reference"  # holds the journals of a run's reference

_VERSION = 2
_LOCK_FILE = ".lock"
_WAVE_FILES = "wave-*.pt"  # the hidden states of a streamed run, which the engine saves
_SYNC_SECONDS = 2.0
_ANSWERS_PER_LINE = 64  # when a journal is written anew


class Journal:
    """Entering it reads the folder into `saved`, refuses another run's, and locks it unless the run is finished.

    Args:
        identity: of this attempt. Its tokens may be filled in later, but before anything is appended.
        items: what is asked, in the order of the answers' numbers.
        result_format: of the file that takes the journal's place when the run is finished.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        identity: RunIdentity,
        items: Sequence[migrations.Item] = (),
        result_format: ResultFormat = EVALUATION,
    ) -> None:
        self.folder = Path(folder).expanduser()
        self.identity = identity
        self.saved: SavedRun | None = None
        self._items = items
        self._result_format = result_format
        self._path, self._result_path = self.folder / JOURNAL_FILE, self.folder / result_format.file
        self._lock = FileLock(self.folder / _LOCK_FILE)
        self._file: BinaryIO | None = None
        self._synced = 0.0

    def __enter__(self) -> Self:
        with self._writing():
            self._read()  # before locking too, so that a folder that is refused gains no file
            if not (self.saved and self.saved.finished):
                self.folder.mkdir(parents=True, exist_ok=True)
                lock_or_refuse(self._lock, self.folder)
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
            if self._result_path.exists():  # whoever comes later finds the result, and needs no lock
                with suppress(OSError):
                    os.unlink(self._lock.lock_file)
            self._lock.release()

    def append(self, answers: Sequence[Answer]) -> None:
        with self._writing():
            if self._file is None:
                self._file = self._start()
            line = _line_of(answers)
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def finish(self, result: Any) -> None:
        self._result_format.save(result, self.folder)
        if self._file:
            self._file.close()
        self._path.unlink(missing_ok=True)

    def _start(self) -> BinaryIO:
        """Write the journal anew with the answers that it held, which leaves damaged lines and old formats behind."""
        header = json.dumps({"journal": _VERSION, "run": asdict(self.identity)}).encode() + b"\n"
        kept = self.saved.answers if self.saved else []
        lines = [_line_of(kept[start : start + _ANSWERS_PER_LINE]) for start in range(0, len(kept), _ANSWERS_PER_LINE)]
        write_atomically(self._path, b"".join([header, *lines]))
        return self._path.open("ab", buffering=0)

    def _read(self) -> None:
        if self._result_path.exists():
            result = self._result_format.load(self._result_path)
            self.saved = SavedRun(migrations.current_identity(RunIdentity.of(result)), answers=[], finished=result)
        elif self._path.exists():
            self.saved = self._read_journal()
        if self.saved and (difference := self.identity.difference_from(self.saved.identity)):
            raise another_run(self.folder, difference, self.saved.identity)

    def _read_journal(self) -> SavedRun | None:
        first, *lines = self._path.read_bytes().split(b"\n")
        entries = [entry for line in lines for entry in _entries_of(line)]
        try:
            header = json.loads(first)
            version = header["journal"]
            if version == _VERSION:
                return SavedRun(RunIdentity.from_json(header["run"]), [Answer(**entry) for entry in entries])
            if version < _VERSION:
                return migrations.read_journal_v1(header["run"], entries, self._items)
        except (ValueError, KeyError, TypeError):
            if any(lines):
                raise ResultError(
                    f"the first line of {self._path} is damaged; delete the file to start again"
                ) from None
            return None  # it was cut short before it held any work
        raise ResultError(f"{self._path} is from a newer mmlu_fast; upgrade to resume it")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResultError(
                f"cannot save in {self.folder}: {error}. What was saved is kept, and the same command goes on from it"
            ) from error


def another_run(folder: str | os.PathLike[str], difference: str, saved: RunIdentity) -> ResultError:
    refusal = f"{folder} holds another run, which differs in {difference}"
    sentences = [refusal, "It is left as it is; choose another output folder"]
    return ResultError(". ".join([*sentences, *migrations.ways_to_continue(saved, difference)]))


def answer_to_json(answer: Answer) -> dict[str, Any]:
    """Its fields by name, without those that have their defaults. `Answer(**entry)` is the inverse."""
    defaults = Answer._field_defaults
    return {name: value for name, value in answer._asdict().items() if name not in defaults or value != defaults[name]}


def save_unless_taken(result: Record, folder: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Save a result in a folder that holds no other run, finished or not. With `overwrite`, that run is deleted."""
    folder = Path(folder).expanduser()
    if not overwrite and (held := _other_run_in(folder, result)):
        raise ResultError(f"{folder} holds {held}. It is left as it is; choose another folder, or pass overwrite=True")
    if (folder / _LOCK_FILE).exists():  # a run that is still going would save its own result over this one
        lock = FileLock(folder / _LOCK_FILE)
        lock_or_refuse(lock, folder)
        lock.release()
    path = save_record(result, folder)
    if overwrite:
        (folder / JOURNAL_FILE).unlink(missing_ok=True)
        shutil.rmtree(folder / REFERENCE_FOLDER, ignore_errors=True)
        remove_saved_waves(folder)
    return path


def remove_saved_waves(folder: Path) -> None:
    for path in folder.glob(_WAVE_FILES):
        path.unlink(missing_ok=True)


def _other_run_in(folder: Path, result: Record) -> str | None:
    """What would be lost by saving there, in the words of an error."""
    if not (folder / RESULT_FILE).exists():
        begun = any(any(folder.glob(pattern)) for pattern in (JOURNAL_FILE, REFERENCE_FOLDER, _WAVE_FILES))
        return "an unfinished run" if begun else None
    try:
        held = load_record(folder)
    except ResultError:
        return f"a {RESULT_FILE} that cannot be read"
    same_outcome = held.questions == result.questions and held.settings == result.settings
    renamed_or_repeated = held.created == result.created or held.model.name == result.model.name
    return None if same_outcome and renamed_or_repeated else f"another run, of {held.title}"


def lock_or_refuse(lock: FileLock, folder: Path) -> None:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ResultError(f"{folder} is in use by a run that is still going") from None


def _line_of(answers: Sequence[Answer]) -> bytes:
    body = json.dumps([answer_to_json(answer) for answer in answers]).encode()
    return b"%08x %s\n" % (zlib.crc32(body), body)


def _entries_of(line: bytes) -> list[Any]:
    checksum, _, body = line.partition(b" ")
    return json.loads(body) if body and checksum == b"%08x" % zlib.crc32(body) else []
