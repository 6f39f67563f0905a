"""Telling one model from another, so that a run is never resumed with other weights."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from mmlu_fast.engine.handle import ModelHandle

_HASHED_WHOLE = 2**31  # bytes; a larger checkpoint is known by samples and its files' times
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "architectures"}
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters")


def model_fingerprint(handle: ModelHandle, *, portable: bool = False) -> str:
    """A `portable` one leaves out the files' times."""
    settings = {name: value for name, value in handle.config.to_dict().items() if name not in _INCIDENTAL}
    digest = hashlib.sha256(json.dumps(settings, default=str).encode())
    for part in _loaded_parts(handle.loaded.module) if handle.loaded else _stored_parts(handle, portable):
        digest.update(part)
    return digest.hexdigest()


def _stored_parts(handle: ModelHandle, portable: bool) -> Iterator[bytes]:
    checkpoint = handle.checkpoint
    assert checkpoint
    paths = sorted({tensor.path for tensor in checkpoint.tensors.values()})
    if not paths and (config := checkpoint.file("config.json")) and checkpoint.commit is None:
        paths = sorted(config.parent.glob("*.bin"))
    if checkpoint.commit and not Path(checkpoint.name).is_dir():
        yield checkpoint.commit.encode()
        paths = []
    elif sum(path.stat().st_size for path in paths) > _HASHED_WHOLE:
        yield repr([(path.stat().st_size, portable or path.stat().st_mtime_ns) for path in paths]).encode()
        for tensor in checkpoint.tensors.values():
            sample = torch.empty(min(tensor.nbytes, 4096), dtype=torch.uint8, device="cpu")
            tensor.read_into([(0, sample)])
            yield sample.numpy().tobytes()
        paths = []
    for path in filter(None, [*paths, *(checkpoint.adapter_files if checkpoint.adapter else ())]):
        with path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()


def _loaded_parts(model: nn.Module) -> Iterator[bytes]:
    for name, module in model.named_modules():
        yield repr((name, [vars(module).get(key) for key in _ADAPTER_STATE])).encode()
        with align_module_device(module):  # brings in what accelerate has offloaded
            kept = (
                b for key, b in module.named_buffers(recurse=False) if key not in module._non_persistent_buffers_set
            )
            for tensor in (*module.parameters(recurse=False), *kept):
                yield from _checksums(tensor.detach())


def _checksums(tensor: Any) -> Iterator[bytes]:
    """Sums of the raw bits along both sides of a grid, taken where the tensor lies: any one change shows."""
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor made of plain ones
        for name in tensor.__tensor_flatten__()[0]:
            yield from _checksums(getattr(tensor, name))
        return
    raw = tensor.as_subclass(Tensor).reshape(-1).view(torch.uint8)
    whole = len(raw) // 4096 * 4096
    grid = (raw[:whole].clone() if raw.storage_offset() % 4 else raw[:whole]).view(torch.int32).view(-1, 1024)
    for part in (grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32), raw[whole:]):
        yield part.cpu().numpy().tobytes()
