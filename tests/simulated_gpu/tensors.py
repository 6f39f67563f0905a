"""Which device a tensor is taken to be on, and CUDA's rules for operations on it."""

import contextlib
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu.streams import Uses, place
from tests.simulated_gpu.traffic import operation_traffic

Base, CPU, CUDA = torch._C.TensorBase, torch.device("cpu"), torch.device("cuda", 0)
# Their result, or its size, is needed on the host.
_WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class _Thread(threading.local):
    target = None  # the device that the call under way has asked for
    undisguised = False


_thread = _Thread()


class Memory:
    """Marks a storage as on the device, or else as pinned."""

    def __init__(self, gpu, size, *, on_device):
        self.gpu, self.block = gpu, None
        self.block = gpu.allocator.allocate(size, gpu.timeline.current) if on_device else None
        self.uses = Uses(gpu.timeline, on_device=on_device)

    def __del__(self):
        if self.block:  # torch itself keeps pinned memory until its copies are done
            self.gpu.allocator.free(self.block)
            self.uses.check_free()


def memory_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(Base.untyped_storage(tensor), "simulated", None) if torch._C._has_storage(tensor) else None


def on_device(tensor):
    return bool((memory := memory_of(tensor)) and memory.block)


def uses_of(tensors):
    return [memory.uses for memory in map(memory_of, tensors) if memory]


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def apparent_device(tensor):
    with torch._C.DisableTorchFunction():
        return CUDA if not _thread.undisguised and on_device(tensor) else Base.device.__get__(tensor)


@contextlib.contextmanager
def undisguised():
    """Within this, tensors are the CPU tensors that they really are."""
    with _setting("undisguised", True), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def _mark(gpu, tensor, *, on_device):
    if not memory_of(tensor) and not tensor.is_meta:
        storage = Base.untyped_storage(tensor)
        storage.simulated = Memory(gpu, storage.nbytes(), on_device=on_device)
    return tensor


def adopt(gpu, tensor):
    """Take a CPU tensor to be on the device from now on, without copying it."""
    return _mark(gpu, tensor, on_device=True)


def _device_named(name):
    device = torch.device("cuda") if isinstance(name, int) else torch.device(name)
    return CUDA if device.type == "cuda" else device


class Placement(TorchFunctionMode):
    """Takes "cuda" out of calls before torch can refuse it, and notes where their results were meant to be."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if function is torch.device and type(args[0]) is int:
            return CUDA
        if function is Base.to:
            return self._to(*args, **kwargs)
        if function in (Base.cuda, Base.cpu):
            return self._moved(args[0], _device_named(name), non_blocking=kwargs.get("non_blocking", False))
        if function is Base.pin_memory:
            return _mark(self.gpu, args[0].clone(), on_device=False)
        if name == "__deepcopy__" and on_device(args[0]):
            return args[1].setdefault(id(args[0]), args[0].detach().clone())
        if name in ("tolist", "__repr__") and on_device(args[0]):
            return function(self._moved(args[0], CPU), *args[1:], **kwargs)
        if name in ("numpy", "__array__", "tolist") and (memory := memory_of(args[0])):
            if memory.block:
                raise TypeError("can't convert cuda:0 device type tensor to numpy (simulated)")
            memory.uses.check(None, True, place())
        if name == "scaled_dot_product_attention" and all(map(on_device, tensors_in(args, kwargs))):
            with _setting("target", CUDA):  # the CPU's form makes tensors of its own
                return function(*args, **kwargs)
        return function(*args, **kwargs) if name == "_parse_to" else self._made(function, name, args, kwargs)

    def _made(self, function, name, args, kwargs):
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        elif device is None and name == "new_tensor":
            device = apparent_device(args[0])
        if not isinstance(device, str | int | torch.device) or (device := _device_named(device)).type == "meta":
            made = function(*args, **kwargs)
        elif name in _FROM_DATA:
            made = self._moved(function(*args, **kwargs | {"device": CPU}), device)
        else:
            with _setting("target", device):
                made = function(*args, **kwargs | {"device": CPU})
        return _mark(self.gpu, made, on_device=False) if pinned else made

    def _to(self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = apparent_device(args[0]), args[0].dtype, *args[1:]
        args = [_device_named(arg) if type(arg) is int else arg for arg in args]
        kwargs = {name: _device_named(arg) if type(arg) is int else arg for name, arg in kwargs.items()}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device = _device_named(device) if device else apparent_device(tensor)
        return self._moved(tensor, device, dtype, non_blocking, copy, memory_format)

    def _moved(self, tensor, device, dtype=None, non_blocking=False, copy=False, memory_format=torch.preserve_format):
        if device == apparent_device(tensor):
            return Base.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=memory_format)
        if device.type == "meta":
            return Base.to(tensor, device, dtype or tensor.dtype)
        with _setting("target", device):
            moved = torch.empty_like(tensor, dtype=dtype, device=CPU, memory_format=memory_format)
        if device == CPU and non_blocking:  # torch pins the target of such a copy
            _mark(self.gpu, moved, on_device=False)
        return moved.copy_(tensor, non_blocking=non_blocking)


class Operations(TorchDispatchMode):
    """Refuses mixed devices, queues each operation on the timeline, and puts its results on the device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        name, schema, timeline = operation.overloadpacket.__name__, operation._schema.arguments, self.gpu.timeline
        if operation.is_view or name in ("set_", "_unsafe_view"):
            return operation(*args, **kwargs)
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        given = tensors_in(args, kwargs)
        written = tensors_in([named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])
        if _thread.target != CUDA and not any(map(on_device, given)):
            for writing, tensors in ((False, given), (True, written)):
                for uses in uses_of(tensors):
                    uses.check(None, writing, place())
            return operation(*args, **kwargs)

        waits = self._waits(name, args, named, given, written)
        if name == "mm" and "out_dtype" in named:  # only CUDA has it
            result = args[0].to(named["out_dtype"]) @ args[1].to(named["out_dtype"])
        elif name == "addmm" and "out_dtype" in named:
            total, left, right = (operand.to(named["out_dtype"]) for operand in args[:3])
            result = torch.addmm(total, left, right, beta=named.get("beta", 1), out=named.get("out"))
        elif name == "histc":  # only CUDA's takes integers
            result = operation(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            result = operation(*args, **kwargs)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is other for other in given)]
        if (_thread.target or CUDA) == CUDA and kwargs.get("device", CPU) == CPU:
            written += [_mark(self.gpu, tensor, on_device=True) for tensor in made]
        if name == "copy_" and on_device(args[0]) != on_device(args[1]):
            self.gpu.bus_bytes["to device" if on_device(args[0]) else "to host"] += args[0].nbytes
        if "empty" not in name:
            launches = len(named["offs"]) if self._loops_over_groups(name, args, named) else 1
            timeline.enqueue(name, uses_of(given), uses_of(written), launches=launches)
            if self.gpu.on_launch:
                crosses_bus = name == "copy_" and not all(map(on_device, given))
                traffic = 0 if crosses_bus else operation_traffic(name, given, tensors_in(result), named.get("out"))
                self.gpu.on_launch(name, given, launches, traffic)
        if waits:
            timeline.current.synchronize()
        return result

    def _waits(self, name, args, named, given, written):
        """Whether the host has to wait for it. A scalar on the host may join in any operation that only reads it."""
        strays = [t for t in given if not on_device(t) and (t.ndim or any(t is other for other in written))]
        if name == "copy_":
            on_host = [tensor for tensor in args[:2] if not on_device(tensor)]
            return bool(on_host) and not (named.get("non_blocking") and memory_of(on_host[0]))
        if name in _INDEXING and on_device(args[0]) and not any(t is named.get("values") for t in strays):
            return bool(strays) or any(index is not None and index.dtype == torch.bool for index in args[1])
        if strays and not _thread.target:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} has cuda:0 and cpu (simulated)"
            )
        if name in ("mm", "addmm", "bmm") and not given[0].is_floating_point():
            raise RuntimeError(f"{name} is not implemented for integers on CUDA (simulated)")
        if name == "histc":  # without a range it fetches the least and greatest values, as with a single expert
            return named.get("min", 0) == named.get("max", 0) and args[0].numel() > 0
        if name == "repeat_interleave":  # the sum of the repeats is the size of its result
            return named.get("output_size") is None
        return name in _WAITING or self._loops_over_groups(name, args, named)

    def _loops_over_groups(self, name, args, named):
        """Whether a grouped matmul fetches its offsets and then launches one matmul for each group.

        torch has a single kernel only for bfloat16 on compute capabilities 9 and 10: see `_grouped_mm_cuda` in its
        GroupedBlas.cpp, and `_grouped_mm_fallback` in GroupedMMUtils.h. Without offsets the fallback is one `bmm`.
        Before Ampere, transformers has a loop of its own.
        """
        if name not in ("_grouped_mm", "grouped_mm_fallback") or named.get("offs") is None:
            return False
        has_kernel = name == "_grouped_mm" and self.gpu.capability[0] in (9, 10) and args[0].dtype == torch.bfloat16
        return not has_kernel
