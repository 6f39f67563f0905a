"""The attention masks that a model asks transformers for, as rules about positions that hold over the token tree."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor

from mmlu_fast.engine.runtime.failures import Unsupported

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) to whether it is visible


class _MaskUsed(Unsupported, AttributeError):
    def __init__(self) -> None:
        super().__init__("it works on its attention mask itself")


@dataclass(frozen=True, kw_only=True)
class MaskRule:
    """Stands in for a mask. A query sees the keys up to its own that are in its window and in its chunk."""

    window: int | None = None  # so many positions, its own among them
    chunk: int | None = None  # positions are cut into chunks of so many
    known: bool = True  # whether the mask is such a rule at all

    def __getitem__(self, index: tuple[Any, ...]) -> "MaskRule":
        """Taking all of it, or its one head, leaves the rule as it is."""
        if any(part not in (slice(None), slice(0, None)) and (axis, part) != (1, 0) for axis, part in enumerate(index)):
            raise _MaskUsed
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskUsed

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _MaskUsed


class MaskRules:
    """Reads each of a model's masks at the run's full length, since some models state their window nowhere else."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._rules: dict[Hashable, MaskRule] = {}

    def of(self, mask_function: MaskFunction, device: torch.device | str) -> MaskRule:
        """The function may hold tensors on the device. Reading it makes the host wait, so that is done only once."""
        if (key := _definition(mask_function)) not in self._rules:
            self._rules[key] = self._read(mask_function, device)
        return self._rules[key]

    def _read(self, mask_function: MaskFunction, device: torch.device | str) -> MaskRule:
        longest = self._longest
        keys = torch.arange(longest, device=device)[None]
        zero = keys[:, :1]
        reach = int(mask_function(zero, zero, keys.T, zero).sum())  # how many queries see the first key
        some = [0, 1, reach - 1, reach, reach + 1, longest // 3, longest // 2, longest - 2, longest - 1]
        queries = torch.tensor(some, device=device).clamp(0, longest - 1)[:, None]
        visible, causal = mask_function(zero, zero, queries, keys).expand(len(some), longest), keys <= queries
        if torch.equal(visible, causal & (queries - keys < reach)):
            return MaskRule(window=reach if reach < longest else None)
        if reach and torch.equal(visible, causal & (queries // reach == keys // reach)):
            return MaskRule(chunk=reach)
        return MaskRule(known=False)


def _definition(value: Any) -> Hashable:
    """transformers composes a new closure for every call. This is the same for two that have the same parts."""
    if isinstance(value, FunctionType):
        return value.__code__, tuple(_definition(cell.cell_contents) for cell in value.__closure__ or ())
    if isinstance(value, tuple | list):
        return tuple(map(_definition, value))
    if isinstance(value, Tensor):  # such as the padding, of which a pack has none
        return Tensor
    return value if isinstance(value, Hashable) else repr(value)
