"""Why a way of running a model is given up. Only a known trait of the model passes without a warning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmlu_fast.errors import MMLUFastError, warn


class Unsupported(Exception):
    """A trait of the model rules the path out; the message names it."""

    may_be_our_kernels = False  # then the tree is worth trying again with the model's own modules

    def announce(self, what: str) -> None:
        """Say that `what` is given up, if the caller should hear of it."""


class Disagreement(Unsupported):
    """The path ran, and did not give what the model's own modules give."""

    def announce(self, what: str) -> None:
        warn(f"self-check: {what} is not right for this model ({self}); going on more slowly")


class Failure(Unsupported):
    """Something went wrong that no known trait explains."""

    def announce(self, what: str) -> None:
        warn(f"{what} is not used, since {self}. That may be a fault of mmlu_fast, so please report it")


class Overflow(Unsupported):
    """The model's own modules gave NaN or infinite values in a check."""


class NotFinite(Exception):
    """A query's scores are NaN or infinite."""

    def __init__(self, label: str) -> None:
        self.label = label


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def trial(what: str) -> Iterator[None]:
    """An error in running a model in a way that it was not written for costs that way, and not the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unsupported | MMLUFastError | OSError) or is_out_of_memory(error):
            raise
        raise Failure(f"{what} fails ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})") from error
