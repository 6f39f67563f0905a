"""Finding the tensors that make one quantised weight, and naming any that is missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError


def siblings(tensors: Mapping[str, FileTensor], *suffixes: str) -> Iterator[tuple[str, list[FileTensor]]]:
    """For each name that ends in the first suffix: its stem, and the tensors of that stem with each suffix."""
    for key in tensors:
        if key.endswith(suffixes[0]):
            stem = key.removesuffix(suffixes[0])
            yield stem, beside(tensors, key, stem, suffixes)


def beside(tensors: Mapping[str, FileTensor], found: str, stem: str, suffixes: Sequence[str]) -> list[FileTensor]:
    """The tensors of `stem` with each suffix, which the tensor named `found` cannot do without."""
    if absent := [stem + suffix for suffix in suffixes if stem + suffix not in tensors]:
        raise ModelError(f"the checkpoint has {found} but no {absent[0]}")
    return [tensors[stem + suffix] for suffix in suffixes]


def those_present(tensors: Mapping[str, FileTensor], *names: str) -> list[FileTensor]:
    return [tensors[name] for name in names if name in tensors]


def as_exponents(scales: FileTensor) -> FileTensor:
    """A scale that is stored as a plain byte is a power of two."""
    return replace(scales, dtype=torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def require_words(*tensors: FileTensor) -> None:
    for tensor in tensors:
        if tensor.dtype != torch.int32:
            raise ModelError(f"{tensor.name} in {tensor.file.name} holds {tensor.dtype}, but its format has int32")
