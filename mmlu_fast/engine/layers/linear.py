"""A matrix product with a model's own weights. The fused block knows no more of a projection than this."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.backends import DTYPES, native


class Linear(Protocol):
    @property
    def module(self) -> Any:
        """The one that it stands for."""

    def __call__(self, states: Tensor) -> Tensor: ...

    def add_into(self, residual: Tensor, states: Tensor) -> Tensor:
        """residual += self(states)"""


class DenseLinear(NamedTuple):
    """Weights are looked up at each call, since streaming swaps them."""

    module: nn.Linear
    rows: slice

    def __call__(self, states: Tensor) -> Tensor:
        bias = self.module.bias
        return nn.functional.linear(states, self.module.weight[self.rows], None if bias is None else bias[self.rows])

    def add_into(self, residual: Tensor, states: Tensor) -> Tensor:
        if self.module.bias is not None:
            return residual.add_(self(states))
        return torch.addmm(residual, states, self.module.weight[self.rows].T, out=residual)


class OneDnnLinear(DenseLinear):
    """float32 on x86. Where a product widens its input, oneDNN was measured ahead of the BLAS behind `F.linear`."""

    def __call__(self, states: Tensor) -> Tensor:
        weight, bias = self.module.weight[self.rows], self.module.bias
        return torch.ops.mkldnn._linear_pointwise(
            states, weight, None if bias is None else bias[self.rows], "none", [], ""
        )


def linear_of(module: Any, start: int | None = None, stop: int | None = None) -> Linear:
    """For a module's outputs from `start` to `stop`."""
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter or module.weight.dtype not in DTYPES:
        raise Unsupported(f"its projections are quantised or adapted ({type(module).__name__})")
    rows = slice(start, stop)
    return OneDnnLinear(module, rows) if _suits_onednn(module.weight[rows]) else DenseLinear(module, rows)


def _suits_onednn(weight: Tensor) -> bool:
    available = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return available and plain and native.instruction_set() != "portable" and weight.shape[0] >= weight.shape[1]
