"""Telling one model from another by a hash of all its weights, so that a run is never resumed with other ones.

Nothing here depends on a file's name or time, or on the defaults that a version of transformers fills in.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from xxhash import xxh3_128

from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.user_hooks import UserHook
from mmlu_fast.engine.storage.stored import LocalFile

# A file's fingerprint is a hash of its segments' hashes, so their size is part of the stored format.
_SEGMENT_BYTES = 2**28
_READ_BYTES = 2**20  # stays in the processor's cache between the read and the hash
_READERS = 8  # one thread cannot keep an NVMe drive or a network file system busy
_STAGING_BYTES = 2**25  # of pinned memory, through which a GPU's tensors pass

_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "architectures"}
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters")  # which of peft's weights are in force
# The settings of a generation config that still act under greedy decoding with no repetition penalty.
_GREEDY_SETTINGS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "guidance_scale",
    "min_new_tokens",
    "sequence_bias",
    "suppress_tokens",
)


def model_fingerprint(handle: ModelHandle, user_hooks: Sequence[UserHook]) -> str:
    """`files:HASH` for a model given by name, with its config, and `tensors:HASH` for a loaded one.

    It ends in `+code` where the scores also depend on code that no hash covers: a loaded model's modules and config,
    user hooks, or remote code. Saved answers of such a model have to be checked by scoring some again.
    """
    if handle.loaded:
        return f"tensors:{_hash(_loaded_parts(handle.loaded.module))}+code"
    checkpoint = handle.checkpoint
    assert checkpoint
    runs_remote_code = checkpoint.trust_remote_code and getattr(handle.config, "auto_map", None)
    return f"files:{_hash(_stored_parts(checkpoint))}{'+code' if user_hooks or runs_remote_code else ''}"


def greedy_generation_config(handle: ModelHandle) -> dict[str, Any]:
    """The end tokens, and whatever else in the model's generation config changes the text that it writes."""
    config = getattr(handle.loaded.base if handle.loaded else handle.checkpoint, "generation_config", None)
    stated = [getattr(config, "eos_token_id", None), handle.tokenizer.eos_token_id]
    end_tokens = sorted({int(token) for ids in stated if ids is not None for token in np.ravel(ids)})
    others = {name: value for name in _GREEDY_SETTINGS if (value := getattr(config, name, None)) is not None}
    if isinstance(others.get("sequence_bias"), dict):  # its keys are tuples, which JSON cannot hold
        others["sequence_bias"] = list(others["sequence_bias"].items())
    return json.loads(json.dumps({"eos_token_id": end_tokens} | others))


def config_text(config: Any) -> str:
    """A config as this version of transformers has filled it in, for comparisons within one process."""
    return json.dumps({name: value for name, value in config.to_dict().items() if name not in _INCIDENTAL}, default=str)


def _hash(parts: Iterable[bytes]) -> str:
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _stored_parts(checkpoint: Checkpoint) -> Iterator[bytes]:
    paths: list[Path] = []
    if checkpoint.on_hub and checkpoint.commit:  # the hub's own hash of every file, so none has to be fetched
        yield checkpoint.commit.encode()
    else:
        files = {tensor.file for tensor in checkpoint.tensors.values()}
        paths = sorted(file.path for file in files if isinstance(file, LocalFile))
        if not Path(checkpoint.name).is_file() and (config := checkpoint.file("config.json")):  # GGUF holds its own
            stated = json.loads(config.read_bytes())
            yield json.dumps({name: stated[name] for name in stated.keys() - _INCIDENTAL}, sort_keys=True).encode()
            paths = paths or sorted(config.parent.glob("pytorch_model*.bin"))
    if checkpoint.adapter:
        paths += filter(None, checkpoint.adapter_files)
    segments = [(path, start) for path in paths for start in range(0, path.stat().st_size, _SEGMENT_BYTES)]
    with ThreadPoolExecutor(_READERS, "mmlu_fast-hash") as pool:
        yield from pool.map(lambda segment: _hash_of_segment(*segment), segments)
    checkpoint.require_unchanged()


def _hash_of_segment(path: Path, start: int) -> bytes:
    digest = xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_SEGMENT_BYTES // _READ_BYTES):
            if not (block := file.read(_READ_BYTES)):
                break
            digest.update(block)
    return digest.digest()


def _loaded_parts(model: nn.Module) -> Iterator[bytes]:
    """Tensors count by their order and not by their names, which versions of transformers change."""
    for module in model.modules():
        if hasattr(module, "adapter_layer_names"):  # a layer of peft's
            yield repr([getattr(module, name, None) for name in _ADAPTER_STATE]).encode()
        with align_module_device(module):  # brings in what accelerate has offloaded
            for tensor in _weights_of(module):
                yield from map(_hash_of_tensor, _plain_tensors(tensor.detach()))


def _weights_of(module: nn.Module) -> list[Tensor]:
    """What a checkpoint would hold of a module, apart from its children's."""
    if next(module.children(), None) is None:  # only the state dict has a bitsandbytes layer's scales
        return [value for value in module.state_dict().values() if isinstance(value, Tensor)]
    buffers = module.named_buffers(recurse=False)
    persistent = [buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set]
    return [*module.parameters(recurse=False), *persistent]


def _plain_tensors(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor, as torchao's are
        inner_names, _ = tensor.__tensor_flatten__()
        for name in inner_names:
            yield from _plain_tensors(getattr(tensor, name))
    else:
        yield tensor.as_subclass(Tensor)


def _hash_of_tensor(tensor: Tensor) -> bytes:
    """The same on any device."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    if raw.device.type == "cpu":
        return xxh3_128(raw.numpy().data).digest()
    digest = xxh3_128()
    staging = torch.empty(min(len(raw), _STAGING_BYTES), dtype=torch.uint8, device="cpu", pin_memory=raw.is_cuda)
    for chunk in raw.split(_STAGING_BYTES):
        digest.update(staging[: len(chunk)].copy_(chunk).numpy().data)
    return digest.digest()
