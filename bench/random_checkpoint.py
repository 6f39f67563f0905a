"""A checkpoint with random weights, stored as the published one of its config would be, and written at disk speed.

Every tensor is cut from one small pool of random values, so no tensor is ever held in memory.
"""

import json
import math
import random
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers

from mmlu_fast.engine.storage.stored import FileTensor, LocalFile

_POOL_VALUES = 2**22 + 1  # odd, so that a large matrix's rows do not repeat
_DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
    torch.uint8: "U8",
}
_EXPERTS_STORED_SINGLY = ("qwen3_moe", "deepseek_v3")
_SHARD_BYTES = 4 * 10**9


class RandomTensor(NamedTuple):
    """Normal values around `centre`. Integers with a `spread` are random bits."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    centre: float = 0
    spread: float = 0

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    def values(self, *, start, size):
        """So many bytes in pieces, from about `start` bytes into its pool and on round it."""
        pool, itemsize = _pool(self.dtype, self.centre, self.spread), self.dtype.itemsize
        start = start // itemsize % _POOL_VALUES * itemsize
        while size:
            yield (piece := pool[start : start + size])
            start, size = 0, size - len(piece)


def write_checkpoint(config, folder):
    """Returns the size of its shards, in bytes."""
    return _write(config, folder, hollow=False)[0]


@contextmanager
def hollow_checkpoint(config, folder):
    """The same with sparse files, which take no disk. While this lasts, mmlu_fast reads random values from them."""
    size, tensors = _write(config, folder, hollow=True)
    by_name, read_from_file = {tensor.name: tensor for tensor in tensors}, FileTensor.read_into

    def read_into(stored, pieces):
        if not isinstance(stored.file, LocalFile):  # a dry run's
            return read_from_file(stored, pieces)
        tensor = by_name[stored.name]
        for start, buffer in pieces:
            view = buffer.numpy().data
            for values in tensor.values(start=stored.offset + start, size=len(view)):
                view[: len(values)], view = values, view[len(values) :]

    with patch.object(FileTensor, "read_into", read_into), patch.object(FileTensor, "announce", lambda _: None):
        yield size
    _pool.cache_clear()


def _write(config, folder, *, hollow):
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del parameters["lm_head.weight"]
    tensors = [each for name, p in parameters.items() for each in _stored_as(name, tuple(p.shape), config)]

    numbers, total = {}, 0
    for tensor in tensors:
        numbers[tensor.name] = 1 + total // _SHARD_BYTES
        total += tensor.nbytes
    last = max(numbers.values())
    # transformers' names for shards, which AirLLM parses.
    shard_of = {name: f"model-{number:05}-of-{last:05}.safetensors" for name, number in numbers.items()}
    config.save_pretrained(folder)
    offsets = random.Random(0)
    for shard, its_tensors in groupby(tensors, key=lambda tensor: shard_of[tensor.name]):
        _write_shard(folder / shard, list(its_tensors), None if hollow else offsets)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    _pool.cache_clear()
    return total, tensors


def _stored_as(name, shape, config):
    """The tensors that a published checkpoint has for this parameter.

    Embeddings are large beside what a layer adds to them. Otherwise all tokens' hidden states grow alike with depth,
    and choose the same few experts.
    """
    method, stem = getattr(config, "quantization_config", {}).get("quant_method"), name.removesuffix("weight")
    spread = shape[-1] ** -0.5
    embedding_spread = config.hidden_size**-0.5 if config.tie_word_embeddings else 1
    if any(output in name for output in ("o_proj", "out_proj", "down_proj")):
        spread *= embedding_spread / config.num_hidden_layers**0.5

    if len(shape) == 3 and "experts" in name and config.model_type in _EXPERTS_STORED_SINGLY:
        mixture, _, joined = name.removesuffix("_proj").rpartition(".")
        projections = joined.split("_")
        for expert in range(shape[0]):
            for projection in projections:
                matrix = (shape[1] // len(projections), shape[2])
                yield from _stored_as(f"{mixture}.{expert}.{projection}_proj.weight", matrix, config)
    elif method == "mxfp4" and len(shape) == 3:
        groups = (shape[0], shape[2], shape[1] // 32)
        yield RandomTensor(f"{name}_blocks", (*groups, 16), torch.uint8, spread=1)
        yield RandomTensor(f"{name}_scales", groups, torch.uint8, centre=119)
    elif method == "fp8" and "_proj" in name:
        blocks = tuple(-(-size // 128) for size in shape)
        yield RandomTensor(name, shape, torch.float8_e4m3fn, spread=1)
        yield RandomTensor(f"{name}_scale_inv", blocks, torch.float32, centre=spread, spread=spread / 8)
    elif method == "awq" and "_proj" in name:
        rows, columns = shape
        yield RandomTensor(f"{stem}qweight", (columns, rows // 8), torch.int32, spread=1)
        yield RandomTensor(f"{stem}qzeros", (columns // 128, rows // 8), torch.int32, centre=0x77777777)
        yield RandomTensor(f"{stem}scales", (columns // 128, rows), torch.float16, centre=spread / 8)
    elif len(shape) == 1:
        yield RandomTensor(name, shape, torch.bfloat16, centre="norm" in name, spread=0.01)
    else:
        yield RandomTensor(name, shape, torch.bfloat16, spread=embedding_spread if "embed_tokens" in name else spread)


def _write_shard(path, tensors, offsets):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for tensor in tensors:
        span = [end, end := end + tensor.nbytes]
        header[tensor.name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        if offsets is None:
            file.truncate(file.tell() + end)
            return
        for tensor in tensors:
            start = offsets.randrange(_POOL_VALUES) * tensor.dtype.itemsize
            file.writelines(tensor.values(start=start, size=tensor.nbytes))


@cache
def _pool(dtype, centre, spread):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        values = (torch.randn(_POOL_VALUES, generator=generator) * spread + centre).to(dtype)
    elif spread:
        values = torch.randint(256, (_POOL_VALUES * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    else:
        values = torch.full((_POOL_VALUES,), centre, dtype=dtype)
    return values.view(torch.uint8).numpy().data
