"""Tensors in files or in host memory, read piece by piece and never mapped."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import torch
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmlu_fast.errors import ModelError

Pieces = Sequence[tuple[int, Tensor]]  # uint8 buffers to fill, each with its byte offset

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}


class Stamp(NamedTuple):
    """Changes when a file is written to, or another is put in its place."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def replaced(path: Path) -> ModelError:
    return ModelError(
        f"{path} was changed or removed while it was being evaluated, and going on would mix two models. "
        "Evaluate a copy of the checkpoint that nothing writes to"
    )


def damaged(shard: object, how: object) -> ModelError:
    return ModelError(f"the shard {shard} is truncated or damaged ({how}); fetch it again")


class Shard(Protocol):
    """A file of tensors, on disk or on the hub."""

    @property
    def name(self) -> str: ...

    def read_into(self, pieces: Pieces) -> None: ...

    def announce(self, offset: int, size: int) -> None:
        """Hint that these bytes will soon be read."""


class LocalFile(NamedTuple):
    path: Path
    stamp: Stamp  # when its header was read

    @property
    def name(self) -> str:
        return self.path.name

    def read_into(self, pieces: Pieces) -> None:
        with self._opened() as file:
            for start, buffer in pieces:
                file.seek(start)
                view = buffer.numpy().data
                while len(view):
                    if not (count := file.readinto(view)):
                        raise replaced(self.path)
                    view = view[count:]
            if Stamp.of(os.fstat(file.fileno())) != self.stamp:
                raise replaced(self.path)

    def announce(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            with self._opened() as file:
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def _opened(self) -> FileIO:
        try:
            return self.path.open("rb", buffering=0)
        except FileNotFoundError:
            raise replaced(self.path) from None


@dataclass(frozen=True)
class FileTensor:
    """Where a tensor lies in a file. It holds no values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Shard
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def parts(self) -> tuple["Stored", ...]:
        return (self,)

    def rows(self, start: int, stop: int) -> Self:
        skipped = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(min(stop, self.shape[0]) - start, *self.shape[1:]), offset=self.offset + skipped)

    def read_into(self, pieces: Pieces) -> None:
        self.file.read_into([(self.offset + start, buffer) for start, buffer in pieces])

    def announce(self) -> None:
        self.file.announce(self.offset, self.nbytes)


class HostTensor:
    """A tensor in host memory, read like one in a file."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.shape, self.dtype, self.nbytes = name, tuple(tensor.shape), tensor.dtype, tensor.nbytes
        self._tensor = tensor.detach()

    @property
    def parts(self) -> tuple["Stored", ...]:
        return (self,)

    def rows(self, start: int, stop: int) -> "HostTensor":
        return HostTensor(self.name, self._tensor[start:stop])

    def read_into(self, pieces: Pieces) -> None:
        raw = self._tensor.reshape(-1).view(torch.uint8)
        for start, buffer in pieces:
            buffer.copy_(raw[start : start + len(buffer)])

    def announce(self) -> None:
        pass


Stored = FileTensor | HostTensor


def read_whole(tensors: Iterable[FileTensor], *, pinned: bool = False) -> dict[FileTensor, Tensor]:
    """Read tensors into host memory, each file's together: on the hub, neighbours then share a request."""
    made = {t: torch.empty(t.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned) for t in tensors}
    for file in dict.fromkeys(tensor.file for tensor in made):
        file.read_into([(tensor.offset, raw) for tensor, raw in made.items() if tensor.file == file])
    return {tensor: raw.view(tensor.dtype).view(tensor.shape) for tensor, raw in made.items()}


def read_header(path: Path) -> dict[str, FileTensor]:
    """A safetensors shard's tensors, once it is known that the file holds them all."""
    file = LocalFile(path, Stamp.of(path.stat()))
    try:
        with safe_open(path, "pt"):  # checks every offset against the shapes and the file's size
            entries = parse_local_safetensors_file_metadata(path).tensors
    except SafetensorError as error:
        raise damaged(path, error) from None
    start = file.stamp.size - max((entry.data_offsets[1] for entry in entries.values()), default=0)
    return {
        name: safetensor(
            name, dtype=entry.dtype, shape=entry.shape, span=entry.data_offsets, file=file, data_start=start
        )
        for name, entry in entries.items()
    }


def safetensor(
    name: str, *, dtype: str, shape: Sequence[int], span: Sequence[int], file: Shard, data_start: int
) -> FileTensor:
    """A tensor from its entry in a safetensors header. `span` counts from the end of that header, `data_start`."""
    if dtype == "F4":  # two to a byte
        dtype, shape = "U8", [*shape[:-1], shape[-1] // 2]
    if dtype not in _DTYPES:  # another dtype of less than a byte is seen as bytes, which only transformers may load
        dtype, shape = "U8", [span[1] - span[0]]
    return FileTensor(name=name, shape=tuple(shape), dtype=_DTYPES[dtype], file=file, offset=data_start + span[0])
