"""Telling one model from another, so that a run is never resumed with other weights or other hooks."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.user_hooks import UserHook, forward_of, is_user_code
from mmlu_fast.engine.storage.stored import LocalFile

_HASHED_WHOLE = 2**31  # bytes; a larger checkpoint is known by samples and its files' times
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "architectures"}
_TORCHS_OWN = {*vars(nn.Module()), "max_seq_len_cached"}
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters")


def model_fingerprint(handle: ModelHandle, user_hooks: Sequence[UserHook], *, portable: bool = False) -> str:
    """Of the config and weights, then after a "+" of whatever else shapes the scores.

    A `portable` one leaves out what may differ between ranks: the files' times, and that second part.
    """
    weights = _loaded_parts(handle.loaded.module) if handle.loaded else _stored_parts(handle, portable)
    fingerprint = _digest(chain([config_text(handle.config).encode()], weights))
    if portable or not (handle.loaded or user_hooks):
        return fingerprint
    modules = list(handle.loaded.outermost.modules()) if handle.loaded else []
    seen = {id(module): module for module in modules}
    own_classes = [module for module in modules if is_user_code(forward_of(type(module)))]
    code = [(found.description, found.code) for found in user_hooks] + [
        forward_of(type(module)) for module in own_classes
    ]
    # Such code may keep its settings on any module: a steering vector as a plain attribute, say.
    attributes = [_attributes(module) for module in (modules if user_hooks else own_classes)]
    parts = chain(*map(_settings, modules), _state(code, seen), _state(attributes, seen))
    return f"{fingerprint}+{'hooked-' if user_hooks else ''}{_digest(parts)[:16]}"


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def config_text(config: Any) -> str:
    return json.dumps({name: value for name, value in config.to_dict().items() if name not in _INCIDENTAL}, default=str)


def _settings(module: nn.Module) -> Iterator[bytes]:
    """What can be changed on a module without touching a weight: its class, its numbers, its computed tables."""
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float) and name[0] != "_"}
    numbers.pop("max_seq_len_cached", None)
    tables = [dict(module._buffers.items()).get(name) for name in sorted(module._non_persistent_buffers_set)]
    sums = [f"{table.cpu().double().sum():.4g}" for table in tables if table is not None and not table.is_meta]
    if numbers or sums:  # so that a wrapper makes no difference
        yield repr((type(module).__name__, sorted(numbers.items()), sums)).encode()


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Those of simple kinds, apart from the bookkeeping of torch and of a transformers model as a whole."""
    kinds = (Tensor, np.ndarray, int, float, str, list, tuple, dict)
    own = {name: value for name, value in vars(module).items() if isinstance(value, kinds) and name not in _TORCHS_OWN}
    if isinstance(module, PreTrainedModel):
        return {name: value for name, value in own.items() if isinstance(value, Tensor | np.ndarray)}
    return own


def _state(value: Any, seen: dict[int, Any], depth: int = 12) -> Iterator[bytes]:
    """Code, and the values that it can reach: a steering vector is as much part of a hook as its text."""
    inner: Iterable[Any] = ()
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        yield repr(value).encode()
    elif id(value) in seen or depth == 0 or isinstance(value, type | ModuleType):
        return
    elif isinstance(value, Tensor):
        yield from () if value.is_meta else _checksums(value.detach().to_dense().contiguous())
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, FunctionType):
        reached = _reached_by(value) if is_user_code(value) else None
        inner = reached, value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
    elif isinstance(value, MethodType):
        inner = value.__func__, value.__self__
    elif isinstance(value, partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=repr)
    elif isinstance(value, Mapping | list | tuple):
        inner = chain(*value.items()) if isinstance(value, Mapping) else value
    else:
        inner = getattr(value, "__dict__", None), type(value).__call__ if callable(value) else None
    seen[id(value)] = value  # kept alive, so that its id is not another's
    for part in inner:
        yield from _state(part, seen, depth - 1)


def _reached_by(function: FunctionType) -> list[Any]:
    """Its closure and the globals that it names, and the plain values that it names in such classes and modules."""
    names: list[str] = []
    codes = [function.__code__]
    while codes:  # its comprehensions and inner functions too
        names += codes[0].co_names
        codes = codes[1:] + [inner for inner in codes[0].co_consts if isinstance(inner, CodeType)]
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    holders = [vars(value) for value in values if isinstance(value, type | ModuleType)]
    return values + [own[name] for own in holders for name in names if name in own and not callable(own[name])]


def _stored_parts(handle: ModelHandle, portable: bool) -> Iterator[bytes]:
    checkpoint = handle.checkpoint
    assert checkpoint
    files = () if checkpoint.on_hub else {tensor.file for tensor in checkpoint.tensors.values()}
    paths = sorted(file.path for file in files if isinstance(file, LocalFile))
    if not paths and checkpoint.commit is None and (config := checkpoint.file("config.json")):
        paths = sorted(config.parent.glob("*.bin"))
    if checkpoint.commit and checkpoint.on_hub:
        yield checkpoint.commit.encode()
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
    checkpoint.require_unchanged()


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
