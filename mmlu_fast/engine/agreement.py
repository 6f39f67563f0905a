"""When two ways of running a layer count as the same, and what is raised when a path does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mmlu_fast.errors import MMLUFastError


class Unfit(Exception):
    """The path cannot serve this model; the message says why."""


class Disagreement(Unfit):
    """The path ran, and did not give what the model's own modules give."""


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def trial(what: str) -> Iterator[None]:
    """Whatever a model raises when it is run in a way that it was not written for is a reason to step down."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unfit | MMLUFastError | OSError) or is_out_of_memory(error):
            raise
        raise Unfit(f"{what} fails ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})") from error


def rounding(dtype: torch.dtype) -> float:
    """The relative error that one step of a layer may make in this dtype."""
    if dtype.itemsize == 2:
        return torch.finfo(dtype).eps
    reduced = "tf32" in torch.backends.cuda.matmul.fp32_precision and torch.cuda.is_initialized()
    return 2**-10 if reduced else 2e-5


def row_norms(states: Tensor) -> Tensor:
    """One for each token of [..., tokens, width]."""
    return states.float().movedim(-2, 0).flatten(1).norm(dim=1)


def agrees(
    found: Tensor,
    expected: Tensor,
    given: Tensor,
    dtype: torch.dtype,
    slack: Tensor | float = 0.0,
    *,
    routed: bool = False,
) -> bool:
    """Whether two outputs of a layer differ by no more than rounding, judged by what it added to `given`.

    In half precision, and where rounding can send a lone token to another expert (`routed`), a run of
    tokens is judged by its median. Otherwise every token must agree.
    """
    found, expected = found.float(), expected.float()
    allowed = rounding(dtype) * (4 * row_norms(expected - given.to(expected)) + row_norms(expected)) + slack
    wrong = ~(row_norms(found - expected) <= allowed)
    if routed or dtype.itemsize == 2:
        run = 4 if dtype.itemsize > 2 else max(12, len(wrong) // 4)
        wrong = torch.stack([part.float().mean() > 0.5 for part in wrong.tensor_split(max(1, len(wrong) // run))])
    return not bool(wrong.any() | ~found.isfinite().all())
