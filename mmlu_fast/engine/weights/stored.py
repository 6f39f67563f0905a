"""Tensors in safetensors shards or in host memory, read piece by piece and never mapped."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mmlu_fast.errors import ModelError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
    "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(self, pieces: Sequence[tuple[int, Tensor]]) -> None:
        """Fill each uint8 buffer from its byte offset in the tensor."""
        with self.path.open("rb", buffering=0) as file:
            for start, buffer in pieces:
                file.seek(self.offset + start)
                view = buffer.numpy().data
                while len(view):
                    if not (count := file.readinto(view)):
                        raise ModelError(f"{self.path} became shorter while {self.name} was being read")
                    view = view[count:]

    def announce(self) -> None:
        """Let the system start reading it into its file cache."""
        if hasattr(os, "posix_fadvise"):
            with self.path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), self.offset, self.nbytes, os.POSIX_FADV_WILLNEED)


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
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(size - 8, _LARGEST_HEADER):
            raise ModelError(f"the shard {path} is truncated or not a safetensors file; fetch it again")
        text = file.read(length)
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            start, end = entry["data_offsets"]
            if 8 + length + end > size:
                raise ModelError(
                    f"the shard {path} is truncated: it has {size:,} bytes, and {name} ends at "
                    f"{8 + length + end:,}; fetch it again"
                )
            if entry["dtype"] not in _DTYPES:  # packed below a byte: transformers may load it, streaming cannot
                tensors[name] = FileTensor(name, (end - start,), torch.uint8, path, 8 + length + start)
                continue
            tensors[name] = FileTensor(name, tuple(entry["shape"]), _DTYPES[entry["dtype"]], path, 8 + length + start)
            if start < 0 or tensors[name].nbytes != end - start:
                raise ModelError(
                    f"{name} in {path} has {end - start} bytes, which do not fit its shape {entry['shape']}"
                )
    except ModelError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the shard {path} has a damaged header ({error}); fetch it again") from None
    return tensors
