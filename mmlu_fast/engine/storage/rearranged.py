"""A parameter whose values are stored in another order, or in several tensors."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from mmlu_fast.engine.storage.quantised import Weight


class Rearranged(NamedTuple):
    """`arrange` takes the dequantised `weights` and returns the parameter. It only moves values, so any dtype will do.

    Stacked experts are also read one at a time, so it must then work on a stack of any height.
    """

    weights: tuple[Weight, ...]
    arrange: Callable[..., Tensor]
