"""Which files of a folder or hub repository hold the weights, and whether they hold only one model.

Saving into a folder does not clear it, so an older model may lie beside the newer one in another layout.
transformers would load whichever layout it prefers.
"""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import HfApi, try_to_load_from_cache
from torch import Tensor

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.storage.hub import CONNECTIONS, HubFile
from mmlu_fast.engine.storage.stored import FileTensor, HostTensor, Stored, read_header
from mmlu_fast.errors import ModelError

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_SHARDS = "model-*-of-*.safetensors"
_SAMPLE_VALUES = 256  # compared at each end of a tensor

ReadLayout = Callable[[], Mapping[str, Stored]]


class WeightFiles:
    """`source` is a folder or a hub name. With `by_ranges`, no weights are downloaded from the hub."""

    def __init__(self, source: str, revision: str | None, *, by_ranges: bool = False) -> None:
        self._source, self._revision, self._by_ranges = source, revision, by_ranges
        self._folder = Path(source) if Path(source).is_dir() else None

    def tensors(self, named_file: str | None = None) -> dict[str, FileTensor]:
        """The safetensors weights, from their headers; empty if there are only pickles.

        `named_file` is a file or an index that the config names, which leaves no doubt which weights are meant.
        """
        if named_file:
            read = self._indexed if named_file.endswith(".json") else self._header
            return read(named_file, download=not self._by_ranges)
        present = self.present()
        self._require_one_model(present)
        if _SINGLE_FILE in present:
            return self._header(_SINGLE_FILE, download=not self._by_ranges)
        if _INDEX in present:
            return self._indexed(_INDEX, download=not self._by_ranges)
        others = sorted(self._folder.glob("*.safetensors")) if self._folder and not present else []
        others = [path for path in others if not path.name.startswith("adapter_")]
        if others and others[0].match(_SHARDS):
            raise ModelError(
                f"{self._source} has shards such as {others[0].name}, but not the {_INDEX} that lists them. "
                "Copy it from where the model was saved"
            )
        if others:
            raise ModelError(
                f"{self._source} has {others[0].name}, but weights are read from {_SINGLE_FILE} or {_INDEX}"
            )
        return {}

    def present(self) -> list[str]:
        """The names that stand for a set of weights here. On the hub, pickles are not looked for."""
        if self._folder:
            return [name for name in (_SINGLE_FILE, _INDEX, _PICKLE, _PICKLE_INDEX) if (self._folder / name).is_file()]
        indexed = [_INDEX] if self._file(_INDEX) else []
        return [_SINGLE_FILE, *indexed] if self._single_file_is_on_hub() else indexed

    def _single_file_is_on_hub(self) -> bool:
        cached = try_to_load_from_cache(self._source, _SINGLE_FILE, revision=self._revision)
        if cached is not None:  # its path, or the cache's note that there is no such file
            return isinstance(cached, str)
        try:
            return HfApi().file_exists(self._source, _SINGLE_FILE, revision=self._revision)
        except Exception:  # the HTTP library, and so the class of its errors, differs by version of the hub's
            if self._by_ranges and not self._file(_INDEX):
                raise
            # With no network, what is in the cache can still be read.
            return not self._by_ranges and self._file(_SINGLE_FILE) is not None

    def _require_one_model(self, present: list[str]) -> None:
        readers: dict[str, ReadLayout] = {
            _SINGLE_FILE: partial(self._header, _SINGLE_FILE, download=False),
            _INDEX: partial(self._indexed, _INDEX, download=False),
            _PICKLE: partial(self._pickled, [_PICKLE]),
            _PICKLE_INDEX: lambda: self._pickled(self._weight_map(_PICKLE_INDEX).values()),
        }
        layouts = {name: readers[name] for name in present}
        if self._folder and _INDEX not in present and (shards := sorted(self._folder.glob(_SHARDS))):
            layouts[shards[0].name] = lambda: {k: v for shard in shards for k, v in read_header(shard).items()}
        require_one_model(self._source, layouts)

    def _file(self, name: str) -> Path | None:
        return internals.optional_file(self._source, name, self._revision)

    def _weight_map(self, index: str) -> dict[str, str]:
        if (path := self._file(index)) is None:
            raise ModelError(f"{index} is missing from {self._source}")
        return json.loads(path.read_text(encoding="utf-8"))["weight_map"]

    def _indexed(self, index: str, *, download: bool) -> dict[str, FileTensor]:
        shard_of = self._weight_map(index)
        with ThreadPoolExecutor(CONNECTIONS, "mmlu_fast-hub") as pool:
            headers = list(pool.map(partial(self._header, download=download), sorted(set(shard_of.values()))))
        tensors = {name: tensor for header in headers for name, tensor in header.items()}
        if absent := [name for name in shard_of if name not in tensors]:
            raise ModelError(f"{absent[0]} is not in the shard {shard_of[absent[0]]}, though {index} lists it there")
        return tensors

    def _header(self, shard: str, *, download: bool) -> dict[str, FileTensor]:
        if not (self._folder or download):
            cached = try_to_load_from_cache(self._source, shard, revision=self._revision)
            if not isinstance(cached, str):
                return HubFile(self._source, str(self._revision), shard).tensors()
        if (path := self._file(shard)) is None:
            raise ModelError(f"the shard {shard} is missing from {self._source}, though {_INDEX} lists it")
        return read_header(path)

    def _pickled(self, shards: Iterable[str]) -> dict[str, Stored]:
        paths = [Path(self._source, shard) for shard in sorted(set(shards))]
        return {name: tensor for path in paths for name, tensor in read_tensors(path).items()}


def read_tensors(path: Path) -> Mapping[str, Stored]:
    """The tensors of a safetensors file or a pickle. Their values are read only when they are used."""
    if path.suffix == ".safetensors":
        return read_header(path)
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: HostTensor(name, value) for name, value in state.items() if isinstance(value, Tensor)}


def require_one_model(source: str, layouts: Mapping[str, ReadLayout]) -> None:
    """Raise if two sets of files hold different weights. Many repositories ship one model in two layouts."""
    if len(layouts) < 2:
        return
    readable = {}
    for name, read in layouts.items():
        # What cannot be read is no model: an index whose shards are gone, or a Git LFS pointer.
        with suppress(ModelError, OSError, pickle.UnpicklingError):
            readable[name] = read()
    names = list(readable)
    for other in names[1:]:
        if not _same_weights(readable[names[0]], readable[other]):
            raise ModelError(
                f"{source} holds two different sets of weights, in {names[0]} and in {other}. "
                "Remove the one that is not to be scored"
            )


def _same_weights(first: Mapping[str, Stored], second: Mapping[str, Stored]) -> bool:
    """By both ends of every tensor that they share by name. One may be a downcast copy of the other."""

    def same_tensor(name: str) -> bool:
        if first[name].shape != second[name].shape:
            return False
        a, b = _sample(first[name]), _sample(second[name])
        return torch.equal(a.to(b.dtype).double(), b.double()) or torch.equal(b.to(a.dtype).double(), a.double())

    shared = sorted(first.keys() & second.keys())
    return bool(shared) and all(map(same_tensor, shared))


def _sample(tensor: Stored) -> Tensor:
    size = min(tensor.nbytes, _SAMPLE_VALUES * tensor.dtype.itemsize)
    ends = torch.empty((2, size), dtype=torch.uint8, device="cpu")
    tensor.read_into([(0, ends[0]), (tensor.nbytes - size, ends[1])])
    return ends.flatten().view(tensor.dtype)
