"""Which back end runs a kernel. Under "auto", one that fails or is wrong is passed over, with a warning."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mmlu_fast.errors import KernelError, warn
from mmlu_fast.kernels import backends, tuning
from mmlu_fast.kernels.no_gradient import mark_overwritten, tracked, without_gradient
from mmlu_fast.kernels.storage_checks import is_same_view, may_overlap
from mmlu_fast.tolerances import kernel_error

Output = TypeVar("Output")
Noise = Callable[..., Tensor]  # of a shape: seeded normal values, in the dtype and on the device being checked

# By kernel, back end, device, dtype and shape: what is wrong with it, or None. Kept for the whole process.
_faults: dict[tuple[Hashable, ...], str | None] = {}
_UNCHECKED: Any = object()


def backend_order(backend: str, tensor: Tensor, *, native_fits: bool = True, library: str | None = None) -> list[str]:
    """The back ends to try, fastest first.

    A kernel made of matmuls names a `library`: its way through PyTorch's own fast operators.
    """
    fallbacks: Any = [library, "torch"] if library not in (None, "torch") else ["torch"]
    if backend == "auto":
        if tensor.is_cuda and backends.TRITON_INSTALLED and not (library and tuning.before_ampere(tensor.device)):
            return ["triton", *fallbacks]
        return ["native", *fallbacks] if tensor.is_cpu and native_fits else fallbacks
    if backend not in ("triton", "native", *fallbacks):
        raise ValueError(f"backend must be 'auto', 'triton', 'native' or 'torch', not {backend!r}")
    if backend == "triton" and not backends.TRITON_INSTALLED:
        raise ValueError("backend 'triton' needs Triton, which is not installed")
    if backend == "triton" and not (tensor.is_cuda or backends.INTERPRETED):
        raise ValueError(f"backend 'triton' needs CUDA tensors or TRITON_INTERPRET=1; these are on {tensor.device}")
    if backend == "native" and not (tensor.is_cpu and native_fits):
        raise ValueError(f"backend 'native' does not take {tensor.dtype} on {tensor.device} here")
    return [backend]


@dataclass(frozen=True)
class Kernel(Generic[Output]):
    """A kernel's back ends, behind the guards that every kernel needs.

    A call sees to autocast, to inputs that overlap the output, to views that only PyTorch can read, and to autograd:
    if an input requires a gradient, a backward pass through the result raises.
    """

    name: str
    run: Callable[..., Output]  # of a back end and the arguments; "torch" is the reference
    examples: Callable[..., Iterable[Sequence[Any]]]  # of a Noise and a shape: arguments that reach every branch
    overwrites: int | None = None  # the position of the argument that takes the result
    # Whether an input may be that very tensor. Any other input that overlaps it is copied first.
    elementwise: bool = False

    def __call__(self, order: Sequence[str], shape: tuple[Hashable, ...], *args: Any) -> Output:
        """`shape` is all that a compiled kernel is specialised on. The last back end of `order` is trusted."""
        tensors = _tensors_in(args)
        if any(tensor.is_neg() for tensor in tensors):  # such a view's memory holds minus its values
            order = ["torch"]
        inputs = tracked(tensors)
        target = None if self.overwrites is None else args[self.overwrites]
        if target is not None:
            args = tuple(arg if i == self.overwrites else self._apart_from(target, arg) for i, arg in enumerate(args))
            torch._C._increment_version((target,))
            if inputs:
                mark_overwritten(target, self.name, inputs)
        with without_autocast(tensors[0]):
            if not inputs:
                return self._first_that_works(order, shape, tensors[0], args)
            with torch.no_grad():
                output = self._first_that_works(order, shape, tensors[0], args)
        return _map_tensors(lambda made: made if made is target else without_gradient(made, self.name, inputs), output)

    def _apart_from(self, target: Tensor, arg: Any) -> Any:
        def apart(tensor: Tensor) -> Tensor:
            is_safe = not may_overlap(tensor, target) or (self.elementwise and is_same_view(tensor, target))
            return tensor if is_safe else tensor.detach().clone()

        return _map_tensors(apart, arg)

    def _first_that_works(
        self, order: Sequence[str], shape: tuple[Hashable, ...], like: Tensor, args: Sequence[Any]
    ) -> Output:
        for position, backend in enumerate(order[:-1]):
            key = (self.name, backend, like.device, like.dtype, shape)
            if (fault := _faults.get(key, _UNCHECKED)) is _UNCHECKED and not backends.is_capturing(like):
                fault = _faults[key] = self._check(backend, like, shape)
            if fault is None or fault is _UNCHECKED:
                try:
                    return self.run(backend, *args)
                except KernelError as error:  # in compiling or launching, so nothing has been written
                    _faults[key] = str(error)
            warn(
                f"{self.name}: {_faults[key]}. Going on with its {order[position + 1]} back end, which may be slower. "
                "`mmlu-fast doctor` prints what a bug report needs"
            )
        return self.run(order[-1], *args)

    def _check(self, backend: str, like: Tensor, shape: tuple[Hashable, ...]) -> str | None:
        generator = torch.Generator().manual_seed(0)

        def noise(*sizes: int) -> Tensor:
            values = torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(like.dtype).to(like.device)

        def outputs(backend: str, args: Sequence[Any]) -> list[Tensor]:
            return _tensors_in([self.run(backend, *(x.clone() if isinstance(x, Tensor) else x for x in args))])

        for args in self.examples(noise, *shape):
            expected = outputs("torch", args)
            try:
                errors = list(map(kernel_error, outputs(backend, args), expected))
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                return str(error) if isinstance(error, KernelError) else f"{backend} fails ({error!r:.300})"
            if any(errors):
                return f"its {backend} back end is off by {max(errors):.2g} from its reference on {like.device}"
        return None


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(like.device.type):
        return torch.autocast(like.device.type, enabled=False)
    return nullcontext()


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Also those inside tuples and lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple | list):
            tensors += _tensors_in(value)
    return tensors


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return tree_map_only(Tensor, change, value) if isinstance(value, tuple | list) else value


def checked_backends() -> dict[str, str | None]:
    """Each back end that has been checked, in that order, with what was last found wrong with it."""
    return {str(key[1]): fault for key, fault in _faults.items()}


def forget_checks() -> None:
    _faults.clear()
