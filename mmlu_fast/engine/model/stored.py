"""Tensors in safetensors shards or in host memory, read piece by piece and never mapped."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Self

import torch
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmlu_fast.errors import ModelError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
    "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip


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


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int
    stamp: Stamp  # of the file, when its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(self, pieces: Sequence[tuple[int, Tensor]]) -> None:
        """Fill each uint8 buffer from its byte offset in the tensor."""
        with self._opened() as file:
            for start, buffer in pieces:
                file.seek(self.offset + start)
                view = buffer.numpy().data
                while len(view):
                    if not (count := file.readinto(view)):
                        raise replaced(self.path)
                    view = view[count:]
            if Stamp.of(os.fstat(file.fileno())) != self.stamp:
                raise replaced(self.path)

    def announce(self) -> None:
        """Let the system start reading it into its file cache."""
        if hasattr(os, "posix_fadvise"):
            with self._opened() as file:
                os.posix_fadvise(file.fileno(), self.offset, self.nbytes, os.POSIX_FADV_WILLNEED)

    def _opened(self) -> FileIO:
        try:
            return self.path.open("rb", buffering=0)
        except FileNotFoundError:
            raise replaced(self.path) from None


class HostTensor:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.shape, self.dtype, self.nbytes = (
            name,
            tuple(tensor.shape),
            tensor.dtype,
            tensor.nbytes,
        )
        self._tensor = tensor.detach()

    def read_into(self, pieces: Sequence[tuple[int, Tensor]]) -> None:
        raw = self._tensor.reshape(-1).view(torch.uint8)
        for start, buffer in pieces:
            buffer.copy_(raw[start : start + len(buffer)])

    def announce(self) -> None:
        pass


Stored = FileTensor | HostTensor


def read_header(path: Path) -> dict[str, FileTensor]:
    """A shard's tensors, once it is known that the file holds them all."""
    stamp = Stamp.of(path.stat())
    try:
        with safe_open(path, "pt"):  # checks every offset against the shapes and the file's size
            entries = parse_local_safetensors_file_metadata(path).tensors
    except SafetensorError as error:
        raise ModelError(f"the shard {path} is truncated or damaged ({error}); fetch it again") from None
    data_start = stamp.size - max((entry.data_offsets[1] for entry in entries.values()), default=0)
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        # What is packed below a byte is seen as bytes: transformers may load it, but streaming cannot.
        shape, dtype = (entry.shape, _DTYPES[entry.dtype]) if entry.dtype in _DTYPES else ([end - start], torch.uint8)
        tensors[name] = FileTensor(name, tuple(shape), dtype, path, data_start + start, stamp)
    return tensors
