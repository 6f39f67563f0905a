"""Limits for CI on how far a variant may be from its base."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from mmlu_fast.errors import UsageError


class Measured(NamedTuple):
    limit: float | None
    value: float
    sentence: str  # a template, for the value and the models' names `a` and `b`


def require_limits(**limits: float | None) -> bool:
    """Refuse a limit that is out of range, and say whether any is set."""
    for name, limit in limits.items():
        if limit is not None and not 0 <= limit < math.inf:
            raise UsageError(f"the limit `{name}` must be 0 or more, not {limit}")
    return any(limit is not None for limit in limits.values())


def over_their_limits(measured: Iterable[Measured], *, a: str, b: str) -> list[str]:
    """A sentence for each. A value of exactly its limit passes."""
    return [
        f"{sentence.format(value, a=a, b=b)}, over the {limit:g} allowed"
        for limit, value, sentence in measured
        if limit is not None and round(value - limit, 9) > 0
    ]
