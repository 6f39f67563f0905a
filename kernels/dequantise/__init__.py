"""Dequantise a matrix, or a stack of them, in one launch that reads the codes once and writes the result once.

Each file here is one family of formats: a `Layout` with its plain PyTorch reference, and its Triton kernel.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.backends import Backend, ceil_div, check_device, check_tensor, launch
from mmlu_fast.kernels.dequantise.layout import Layout
from mmlu_fast.kernels.dispatch import Kernel, Noise, backend_order
from mmlu_fast.kernels.storage_checks import check_storage

_ALIGNED = 16  # Triton compiles again for a size that is a multiple of this


def dequantise_into(
    out: Tensor, layout: Layout, parts: Sequence[Tensor], *, most_values: int = 2**22, backend: Backend = "auto"
) -> Tensor:
    """Overwrite `out` with the weight that `parts` hold, and return it. Each value is rounded once, from float32.

    Args:
        out: [rows, columns] or [matrices, rows, columns], with any strides.
        parts: The stored tensors, in the order of `layout.parts`. Each holds one matrix's entries after another's, or
            those of a single matrix if all share them.
        most_values: About how many the PyTorch reference dequantises at a time. Triton needs no work space.
    """
    check_tensor("out", out, ("matrices", "rows", "columns")[-2 if out.ndim == 2 else 0 :])
    stack = out if out.ndim == 3 else out[None]
    matrices, rows, columns = stack.shape
    expected = layout.parts(rows, columns)
    if len(parts) != len(expected):
        raise ValueError(f"{layout} needs the parts {', '.join(expected)}, and was given {len(parts)}")
    if layout.CODE_DTYPE not in (None, parts[0].dtype):
        raise TypeError(f"{next(iter(expected))} must have dtype {layout.CODE_DTYPE}, not {parts[0].dtype}")
    if out.numel() == 0:
        return out
    stacked = []
    for (name, (shape, _)), part in zip(expected.items(), parts, strict=True):
        check_storage(name, part)
        check_device(name, part, out)
        if part.numel() not in (math.prod(shape), matrices * math.prod(shape)):
            raise ValueError(f"{name} must have shape {list(shape)} for each matrix, not {list(part.shape)} in all")
        stacked.append(part.contiguous().view(-1, *shape))
    order = backend_order(backend, out, native_fits=False) if layout.has_kernel(rows, columns) else ["torch"]
    dtypes = tuple(part.dtype for part in parts)
    shape_key = (layout, dtypes, rows % _ALIGNED == 0, matrices > 1, stack.stride(2) != 1)
    _KERNEL(order, shape_key, stack, layout, stacked, most_values)
    return out


def _run(backend: str, out: Tensor, layout: Layout, parts: Sequence[Tensor], most_values: int) -> Tensor:
    matrices, rows, columns = out.shape
    if backend == "torch":
        for index, matrix in enumerate(out):
            _by_reference(matrix, layout, [part[index % len(part)] for part in parts], most_values)
        return out
    tile = tuning.tile("dequantise", out)
    arguments: dict[str, Any] = {field.name.upper(): getattr(layout, field.name) for field in fields(layout)}
    arguments |= dict.fromkeys(layout.PART_NAMES) | {f"{name}_stride": 0 for name in layout.PART_NAMES}
    for name, part in zip(layout.parts(rows, columns), parts, strict=True):
        is_float8 = part.is_floating_point() and part.itemsize == 1  # Triton refuses these types on older cards
        arguments[name] = part.view(torch.uint8) if is_float8 else part
        arguments[f"{name}_stride"] = part.stride(0) if len(part) > 1 else 0
    launch(
        layout.kernel,
        (ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns), matrices),
        out,
        matrix_stride=out.stride(0) if matrices > 1 else 0,
        row_stride=out.stride(1),
        column_stride=out.stride(2),
        rows=rows,
        columns=columns,
        **arguments,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # so that it gives the reference's very bits
    )
    return out


def _by_reference(out: Tensor, layout: Layout, parts: Sequence[Tensor], most_values: int) -> None:
    rows, columns = out.shape
    cuts = {name: part.cut for name, part in layout.parts(rows, columns).items()}
    together = layout.rows_together(columns)
    step = max(1, most_values // (columns * together)) * together
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        pieces = {
            name: cut.take(part, start, stop) if cut else part
            for (name, cut), part in zip(cuts.items(), parts, strict=True)
        }
        out[start:stop] = layout.reference(stop - start, columns, **pieces)


def _examples(
    noise: Noise, layout: Layout, dtypes: Sequence[torch.dtype], aligned: bool, stacked: bool, transposed: bool
) -> Iterator[tuple[Any, ...]]:
    """Several tiles each way, with a ragged last row of them."""
    columns, matrices = layout.example_columns, 2 if stacked else 1
    together = layout.rows_together(columns)
    rows = ceil_div(160 if aligned else 131, together) * together
    out = noise(matrices, columns, rows).mT if transposed else noise(matrices, rows, columns)
    parts = layout.random_parts(dtypes, matrices=matrices, rows=rows, columns=columns)
    yield out, layout, [part.to(out.device) for part in parts], 2**15


_KERNEL = Kernel("dequantise_into", _run, _examples, overwrites=0)
