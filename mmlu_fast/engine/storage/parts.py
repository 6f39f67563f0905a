"""Finding the tensors that make one quantised weight, and naming any that is missing or misshapen."""

from collections.abc import Iterator, Mapping, Sequence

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


def require_shapes(expected: Mapping[FileTensor, Sequence[int]]) -> None:
    for tensor, shape in expected.items():
        if tensor.shape != tuple(shape):
            raise ModelError(
                f"{tensor.name} in {tensor.file.name} has shape {list(tensor.shape)}, but the tensors beside it "
                f"call for {list(shape)}"
            )
