"""Models of real sizes that take little memory and time: in a large matrix, only every 64th row is not zero.

The system gives no memory to pages that are never written, and `SkipZeroRows` leaves the zeros out of matmuls. The
results are the true ones for these weights, so the engine's checks run as they always do and choose the path.
"""

import math
import mmap

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

ROW_STEP = 64
LARGE = 2**20  # values in a matrix. A router is smaller, and so uses every expert.


def sparse_model(config):
    """A bfloat16 model on the CPU, with seeded random weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.ones_like(buffer, device="cpu"))
        if list(module.buffers(recurse=False)):
            model._init_weights(module)  # computes the rotary frequencies and the embedding's scale
    weights = {name: _random_weight(parameter, generator) for name, parameter in model.named_parameters()}

    # Streaming loads only the experts that are chosen, and rounding must not change how many those are. Large
    # embeddings spread the tokens over all of them. In the last layer, where a few tokens are left, all choose alike.
    embedding = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = torch.randn(embedding.shape, generator=generator).to(embedding.dtype)
    for router in ("gate", "router"):
        if (name := f"model.layers.{config.num_hidden_layers - 1}.mlp.{router}.weight") in weights:
            weights[name].zero_()[:, 0] = 1
    model.load_state_dict(weights, strict=False, assign=True)
    return model.requires_grad_(False)


def _random_weight(like, generator):
    if like.ndim == 1:
        return (0.5 + 0.1 * torch.randn(like.shape, generator=generator)).to(like.dtype)
    scale = like.shape[-1] ** -0.5
    if math.prod(like.shape[-2:]) < LARGE:
        return (scale * torch.randn(like.shape, generator=generator)).to(like.dtype)
    pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    weight = torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
    rows = weight[..., ::ROW_STEP, :]
    rows.copy_(scale * torch.randn(rows.shape[-2:], generator=generator))  # the same for each expert
    return weight


def _is_sparse(matrix):
    """Whether this right operand of a matmul is one of those weights, transposed or not."""
    if matrix.numel() < LARGE:
        return False
    stored = matrix if matrix.stride(1) == 1 else matrix.T
    return not stored[1].any() and not stored[ROW_STEP - 1].any()


def _sparse_matmul(left, right):
    if right.stride(1) == 1:  # the stored rows are the inputs
        return (left[:, ::ROW_STEP].float() @ right[::ROW_STEP].float()).to(left.dtype)
    result = left.new_zeros(len(left), right.shape[1])
    result[:, ::ROW_STEP] = left.float() @ right.T[::ROW_STEP].float().T
    return result


class SkipZeroRows(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name in ("mm", "addmm", "addmm_") and set(kwargs) <= {"out"} and _is_sparse(args[-1]):
            result = _sparse_matmul(*args[-2:])
            if name != "mm":
                result += args[0]
            target = args[0] if name == "addmm_" else kwargs.get("out")
            return result if target is None else target.copy_(result)
        if name == "_grouped_mm" and args[0].ndim == 2 and args[1].ndim == 3 and _is_sparse(args[1][0]):
            groups = args[0].tensor_split(args[2][:-1].tolist())
            return torch.cat([_sparse_matmul(rows, weight) for rows, weight in zip(groups, args[1], strict=True)])
        return operation(*args, **kwargs)
