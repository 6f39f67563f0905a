"""Our kernels in place of the norms, MLPs and experts inside a module that otherwise runs as it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.experts import FusedExperts
from mmlu_fast.engine.layers.gated_mlp import GatedMlp
from mmlu_fast.engine.layers.norm import Norm
from mmlu_fast.engine.model.language_model import replaced_forward


class InnerKernels:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}

    def __len__(self) -> int:
        return len(self._forwards)

    def add_experts(self, experts: FusedExperts) -> None:
        self._forwards[experts.module] = experts.forward

    def add_norm(self, norm: Norm) -> None:
        self._add(norm.module, norm.__call__, input_size=None if norm.weight is None else len(norm.weight))

    def add_mlp(self, module: nn.Module, mlp: GatedMlp) -> None:
        self._add(module, mlp.whole, input_size=mlp.gate.module.in_features)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, forward in self._forwards.items():
                stack.enter_context(replaced_forward(module, forward))
            yield

    def _add(self, module: nn.Module, of_rows: Callable[[Tensor], Tensor], *, input_size: int | None) -> None:
        """The module was recognised by how it treats one tensor of that size. Any other call is left to it."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if len(args) == 1 and not kwargs else None
            if not isinstance(given, Tensor) or given.dtype != self._dtype or input_size not in (None, given.shape[-1]):
                return type(module).forward(module, *args, **kwargs)
            output = of_rows(given.reshape(-1, given.shape[-1]))
            return output.view(*given.shape[:-1], output.shape[1])

        self._forwards[module] = forward
