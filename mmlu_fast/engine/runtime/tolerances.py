"""When two ways of running a layer count as the same."""

import torch
from torch import Tensor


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
    tokens is judged by its median, though without experts no token may be far out. Otherwise all must agree.
    """
    found, expected = found.float(), expected.float()
    allowed = rounding(dtype) * (4 * row_norms(expected - given.to(expected)) + row_norms(expected)) + slack
    errors = row_norms(found - expected)
    wrong = ~(errors <= allowed)
    far_out = (errors > 8 * allowed).any() & (not routed)
    if routed or dtype.itemsize == 2:
        run = 4 if dtype.itemsize > 2 else max(12, len(wrong) // 4)
        wrong = torch.stack([part.float().mean() > 0.5 for part in wrong.tensor_split(max(1, len(wrong) // run))])
    return not bool(wrong.any() | far_out | ~found.isfinite().all())
