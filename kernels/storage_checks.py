"""Whether a tensor's values lie where its address and strides say, which Triton and the native code take on trust."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def check_storage(name: str, tensor: Tensor) -> None:
    """Raise unless every element of the tensor can be read from its own memory."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which wraps its values. Pass a plain tensor: "
            "full_tensor() of a DTensor, or dequantize() of a quantised one"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, and the kernels have no forward-mode gradients")
    if span := _span(tensor):
        needed = (tensor.storage_offset() + span) * tensor.itemsize
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
        if held < needed:
            raise ValueError(
                f"{name} needs {needed:,} bytes, but its storage holds {held:,}. "
                "FSDP frees a parameter between uses: call the kernel while the parameter is gathered"
            )


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if the two tensors share no element."""
    if a.data_ptr() > b.data_ptr():
        a, b = b, a
    distance = b.data_ptr() - a.data_ptr()
    if distance >= _span(a) * a.itemsize or b.numel() == 0:
        return False
    if min(a.ndim, b.ndim) < 2 or (pitch := a.stride(0) * a.itemsize) != b.stride(0) * b.itemsize or pitch == 0:
        return True
    # Different columns of one matrix, such as the halves of a fused projection, interleave without touching.
    a_stop, b_start = _span(a, first_dim=1) * a.itemsize, distance % pitch
    return b_start < a_stop or b_start + _span(b, first_dim=1) * b.itemsize > pitch


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.stride() == b.stride() and a.dtype == b.dtype


def _span(tensor: Tensor, first_dim: int = 0) -> int:
    """The number of elements from the first to the last, gaps included, over the dimensions from `first_dim` on."""
    elements = tensor.numel()
    if elements == 0 or (first_dim == 0 and tensor.is_contiguous()):
        return elements
    dims = zip(tensor.shape[first_dim:], tensor.stride()[first_dim:], strict=True)
    return 1 + sum((size - 1) * stride for size, stride in dims)
