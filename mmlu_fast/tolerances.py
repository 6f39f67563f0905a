"""When two ways of computing something count as the same. Every check of the library takes its tolerance from here.

Most are counted in *roundings*: the relative error that one step of a layer may make in a dtype.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Roundings, relative to the norm of what is compared.
SAME_INPUTS = 1  # what the blocks are given for the same tokens in another order: only a sum's order may differ
SAME_HEADS = 2  # queries and keys: a matmul, a norm and a rotation
SAME_LOGITS = 4  # the head's matmul by two libraries, relative to the largest logit
SAME_AS_PEER = 4  # a kernel's results and gradients, and those of a peer that rounds its logits
SAME_WHEN_PADDED = 16  # a prompt alone and in a padded batch, after all the layers

# A sublayer's output may be off by so many roundings of what it added, and one of the residual that it was added to.
_SUBLAYER_ROUNDINGS = 4
_OUTLIER = 8  # times that, for a single token, where runs of tokens are judged by their median

# Some models magnify rounding. A check then also allows so many times what the model moves when its input is nudged.
NUDGE_ALLOWANCE = 2

# The audit allows the larger of these, in log-probability.
_AUDIT_FLOOR = 1e-3  # within which the scores match lm-eval's
_AUDIT_ROUNDINGS = 2  # of the largest logit


class Limit(NamedTuple):
    """Rounding may put this `share` of the answers further than `distance` from what they were, but no more."""

    distance: float
    share: float


# For saved scores that are computed again, in nats. Other batch shapes, kernels and devices round otherwise, and a
# token whose router scores nearly tie may then go to another expert. Hence the shares.
FLOAT32_SCORES = (Limit(distance=1e-3, share=0.25), Limit(distance=0.25, share=0.0))
FLOAT16_SCORES = (Limit(distance=0.04, share=0.5),)
BFLOAT16_SCORES = (Limit(distance=0.2, share=0.5),)
# For texts, which part for good at the first near tie. In 16 bits only the first 120 characters can be relied on.
FLOAT32_TEXTS = (Limit(distance=0.0, share=0.25),)
SIXTEEN_BIT_TEXTS = (Limit(distance=1 / 121, share=0.7),)


def rounding(dtype: torch.dtype) -> float:
    """The relative error that one step of a layer may make in this dtype."""
    if dtype.itemsize == 2:
        return torch.finfo(dtype).eps
    uses_tf32 = "tf32" in torch.backends.cuda.matmul.fp32_precision and torch.cuda.is_initialized()
    return 2**-10 if uses_tf32 else 2e-5


def within(found: Tensor, expected: Tensor, *, roundings: float, dtype: torch.dtype) -> bool:
    """Whether the difference's norm is at most so many roundings of the expected values' norm."""
    found, expected = found.float(), expected.float()
    return bool((found - expected).norm() <= roundings * rounding(dtype) * expected.norm())


def kernel_error(found: Tensor, expected: Tensor) -> float:
    """The largest difference between a kernel's output and its reference's, or 0 if there is only rounding."""
    if expected.numel() == 0:
        return 0.0
    if not expected.is_floating_point():  # an arg max, which rounding may move where two logits nearly tie
        share = float((found != expected).float().mean())
        return share if share > 0.05 else 0.0
    if expected.dtype != torch.float32:
        tolerance = 4 * torch.finfo(expected.dtype).eps
    else:  # the reference's own matmuls may be in TF32
        settings = torch.backends.cuda if expected.is_cuda else torch.backends.mkldnn
        tolerance = 5e-4 if settings.matmul.fp32_precision in ("none", "ieee") else 3e-2
    found, expected = found.float(), expected.float()
    wrong = ~torch.isclose(found, expected, rtol=tolerance, atol=tolerance)
    return float(torch.where(wrong, (found - expected).abs().nan_to_num(torch.inf, torch.inf), 0).max())


def audit_allowance(largest_logit: float, dtype: torch.dtype) -> float:
    return max(_AUDIT_FLOOR, _AUDIT_ROUNDINGS * rounding(dtype) * largest_logit)


def same_norm(found: Tensor, expected: Tensor) -> bool:
    """Whether a model's norm and ours are one formula, given both in float32."""
    return torch.allclose(found, expected, rtol=1e-4)


def same_activation(found: Tensor, expected: Tensor) -> bool:
    """The same for an activation. GELU and its tanh form differ by 5e-4, and have to be told apart."""
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-6)


def same_feed_forward(found: Tensor, expected: Tensor) -> bool:
    """The same for an MLP or an expert, whose rows of output may be of very different sizes."""
    largest = expected.abs().amax(-1, keepdim=True)
    return found.shape == expected.shape and same_activation(found / largest, expected / largest)


def same_logit_transform(found: Tensor, expected: Tensor) -> bool:
    """The same for what a model does to its logits."""
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-6)


def row_norms(hidden_states: Tensor) -> Tensor:
    """One for each token of [..., tokens, hidden size]."""
    return hidden_states.float().movedim(-2, 0).flatten(1).norm(dim=1)


def agrees(
    found: Tensor,
    expected: Tensor,
    *,
    given: Tensor,
    dtype: torch.dtype,
    slack: Tensor | float = 0.0,
    routed: bool = False,
) -> bool:
    """Whether two outputs of a layer differ by no more than rounding, judged by what the layer added to `given`.

    In 16 bits, and where rounding can send a lone token to another expert (`routed`), a run of tokens is judged by
    its median, though without experts no token may be far out. Otherwise every token must agree. `slack` is added to
    each token's allowance.
    """
    found, expected = found.float(), expected.float()
    added = row_norms(expected - given.to(expected))
    allowed = rounding(dtype) * (_SUBLAYER_ROUNDINGS * added + row_norms(expected)) + slack
    errors = row_norms(found - expected)
    wrong = ~(errors <= allowed)
    far_out = (errors > _OUTLIER * allowed).any() & (not routed)
    if routed or dtype.itemsize == 2:
        run_tokens = 4 if dtype.itemsize > 2 else max(12, len(wrong) // 4)
        runs = wrong.tensor_split(max(1, len(wrong) // run_tokens))
        wrong = torch.stack([run.float().mean() > 0.5 for run in runs])
    return not bool(wrong.any() | far_out | ~found.isfinite().all())
