"""Files, folders and archives on this machine. An archive's members are read in memory."""

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from mmlu_fast.data import limits
from mmlu_fast.data.sources.source import File
from mmlu_fast.errors import DataError

# RuntimeError is zipfile's for an encrypted member, and KeyError is tarfile's for a dead link.
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    KeyError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _read(name: str, size: int, open_file: Callable[[], IO[bytes] | None]) -> bytes:
    limits.check_size(name, size)
    with _reading(name):
        if (stream := open_file()) is None:
            raise DataError(f"{name} is not a regular file")
        with stream:
            content = stream.read(size + 1)
            if len(content) > size:  # a pipe or a link has no size of its own
                content += stream.read(limits.FILE_BYTES + 1 - len(content))
    limits.check_size(name, len(content))
    return content


def read_file(path: Path) -> bytes:
    with _reading(path):
        return _read(str(path), path.stat().st_size, lambda: path.open("rb"))


def folder_files(folder: Path) -> dict[str, File]:
    """Every file below `folder`, by relative path."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {error.strerror}")

    files, seen = {}, 0
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen += len(folders) + len(names)
        limits.check_entries(str(folder), seen)
        here = Path(parent).resolve()
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not here.is_relative_to((here / name).resolve())
        )
        for name in sorted(names):
            path = Path(parent, name)
            files[path.relative_to(folder).as_posix()] = File(str(path), partial(read_file, path))
    return files


def is_archive(path: Path) -> bool:
    if re.search(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", path.name, re.I):
        return True
    if not path.is_file():
        return False
    with _reading(path), path.open("rb") as stream:
        return stream.read(262)[257:] == b"ustar" and tarfile.is_tarfile(path)


@contextmanager
def archive_files(path: Path) -> Iterator[dict[str, File]]:
    files: dict[str, File] = {}
    with ExitStack() as stack:
        with _reading(path):
            total = 0
            for count, (name, size, open_member) in enumerate(_members(path, stack), 1):
                total += size
                limits.check_entries(str(path), count)
                limits.check_size(str(path), total, limits.ARCHIVE_BYTES)
                name = name.replace("\\", "/").removeprefix("./")
                if open_member:
                    if name in files:
                        raise DataError(f"{path} holds {name} twice")
                    files[name] = File(f"{path}/{name}", partial(_read, f"{path}/{name}", size, open_member))
        yield files


def _members(path: Path, stack: ExitStack) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None] | None]]:
    """Each entry's name, size and opener; a folder has no opener."""
    if path.suffix.lower() == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        for entry in archive.infolist():
            yield entry.filename, entry.file_size, None if entry.is_dir() else partial(archive.open, entry)
        return
    tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
    for member in tar:
        yield member.name, member.size, None if member.isdir() else partial(tar.extractfile, member)
    # tarfile stops without complaint where a cut or damaged archive runs out of headers.
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise DataError(f"{path} is cut short or damaged; fetch it again")
