import numpy as np
import pytest
import torch

from mmlu_fast import _native
from mmlu_fast.kernels.backends import DTYPES, tl
from mmlu_fast.kernels.tree_layout import TreeLayout

needs_triton = pytest.mark.skipif(tl is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
backends = pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton), "native", "torch"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def device_for(backend):
    """Triton runs on the GPU where there is one, and in its interpreter elsewhere."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def noise(*shape, dtype=torch.float32, backend="torch", seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
    return values.to(device_for(backend), dtype)


def exact_logits(hidden, weight, bias=None, scale=1.0, softcap=None):
    logits = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())) * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def pick(table, ids):
    ids = ids.to(table.device).expand(len(table), -1)
    return table.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf)


def far_apart(values, dimension):
    """A copy whose last index along `dimension` lies past 2**31 elements. Untouched pages cost nothing."""
    sizes = values.movedim(dimension, 0).shape
    inner = values.movedim(dimension, 0)[0].contiguous()
    stride = (2**31 // (sizes[0] - 1) // 16 + 1) * 16
    storage = torch.empty(stride * (sizes[0] - 1) + inner.numel(), dtype=values.dtype, device=values.device)
    return storage.as_strided(sizes, (stride, *inner.stride())).movedim(0, dimension).copy_(values)


def pack_layout(sequences, start=0, device="cpu"):
    """The layout of the tree's rows from `start` on, with their prefix."""
    tokens = np.concatenate(sequences).astype(np.int32)
    offsets = np.cumsum([0, *map(len, sequences)])
    spans = np.stack([offsets[:-1], offsets[:-1] + 1, offsets[:-1] + 1, offsets[1:]], axis=1)
    order, _ = _native.sort_sequences(tokens, spans, np.arange(len(sequences)))
    tree = _native.TokenTree(tokens, spans, order, np.ones(len(sequences), np.int64))
    own, positions, ends, _ = tree.pack(start, len(tree))
    rows = np.arange(len(positions) - len(own), len(positions), dtype=np.int32)
    return TreeLayout(*(torch.from_numpy(x).to(device) for x in (rows, positions, ends)))


def few_shot_sequences(subjects=2, prefix=150, questions=4, seed=0):
    rng = np.random.default_rng(seed)
    prefixes = [np.r_[1, 2, 3, rng.integers(999, size=prefix)] for _ in range(subjects)]
    return [np.r_[p, rng.integers(999, size=rng.integers(1, 40))] for p in prefixes for _ in range(questions)]
