"""The header of one GGUF file: its metadata, and where its tensors lie.

The gguf package's reader makes two arrays for every string, which is too slow for a vocabulary of 262,144 tokens.
"""

import math
import mmap
import struct
from typing import Any, NamedTuple

from mmlu_fast.engine.storage.ggml import ggml_weight
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.engine.storage.stored import LocalFile, damaged
from mmlu_fast.errors import ModelError, import_extra

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct's codes
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    weights: dict[str, Weight]  # by GGUF's names
    block_types: dict[str, str]  # of each weight, such as "Q4_K"


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order
    type_id: int
    offset: int  # from the start of the data


def read_gguf_header(file: LocalFile) -> GgufHeader:
    """The header, once it is known that the file holds all its tensors."""
    gguf = import_extra("gguf", "gguf")
    try:
        with file.path.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            parser = _Parser(content)
            metadata, entries = parser.header(file)
        alignment = metadata.get("general.alignment", 32)
        data_start = -(-parser.position // alignment) * alignment
    except (struct.error, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise damaged(file.path, error) from None

    known_types = {int(kind): kind for kind in gguf.GGMLQuantizationType}
    header = GgufHeader(metadata=metadata, weights={}, block_types={})
    for name, shape, type_id, offset in entries:
        if (kind := known_types.get(type_id)) is None:
            raise ModelError(f"{name} in {file.path} has block type {type_id}, which the gguf package does not know")
        if name in header.weights:
            raise damaged(file.path, f"it has {name} twice")
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if not shape or shape[-1] % block_values:
            raise damaged(file.path, f"the rows of {name} are not whole {kind.name} blocks")
        if data_start + offset + math.prod(shape) // block_values * block_bytes > file.stamp.size:
            raise damaged(file.path, f"it ends before {name} does")
        header.weights[name] = ggml_weight(name, kind, shape, file, data_start + offset)
        header.block_types[name] = kind.name
    return header


class _Parser:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.position = content, 4

    def header(self, file: LocalFile) -> tuple[dict[str, Any], list[_TensorEntry]]:
        if self._content[:4] != b"GGUF":
            raise ValueError("it does not begin as a GGUF file does")
        version = self._number("I")
        if version and version % 2**16 == 0:
            raise ModelError(f"{file.path} is for a machine with the other byte order")
        if version not in (2, 3):
            raise ModelError(f"{file.path} is in version {version} of GGUF, and mmlu_fast reads versions 2 and 3")
        tensor_count, key_count = self._numbers("Q", 2)

        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._string()) in metadata:
                raise ValueError(f"it sets {key} twice")
            metadata[key] = self._values(self._number("I"), 1)[0]
        entries = []
        for _ in range(tensor_count):
            name = self._string()
            shape = self._numbers("Q", self._number("I"))[::-1]
            entries.append(_TensorEntry(name=name, shape=shape, type_id=self._number("I"), offset=self._number("Q")))
        return metadata, entries

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING:
            return [self._string() for _ in range(count)]
        if value_type == _ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        if value_type not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {value_type}")
        return list(self._numbers(_NUMBERS[value_type], count))

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._content, self.position)
        self.position += layout.size
        return numbers

    def _string(self) -> str:
        start = self.position + _LENGTH.size
        self.position = start + _LENGTH.unpack_from(self._content, self.position)[0]
        if self.position > len(self._content):
            raise ValueError("a string runs past its end")
        return self._content[start : self.position].decode()
