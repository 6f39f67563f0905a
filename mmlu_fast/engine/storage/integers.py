"""GPTQ and AWQ: integers packed into 32-bit words, with a scale and a zero for each group of inputs.

Both store the weight transposed, as [inputs, outputs].
"""

from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.storage.parts import require_shapes, siblings
from mmlu_fast.engine.storage.quantised import COLUMNS, Cut, Quantised, fields
from mmlu_fast.engine.storage.stored import FileTensor


def gptq_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    """The first version of the format stores each zero less one."""
    is_second_version = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    weights = []
    for stem, (words, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        groups, outputs = scales.shape
        bits = max(1, 32 * zeros.shape[1] // outputs)  # some tools vary it from layer to layer
        inputs = words.shape[0] * 32 // bits
        expected = {words: (words.shape[0], outputs), zeros: (groups, outputs * bits // 32)}
        order = [tensors[name] for name in [f"{stem}g_idx"] if name in tensors]
        require_shapes(expected | dict.fromkeys(order, (inputs,)))
        cuts = (COLUMNS, COLUMNS, Cut(dim=1, per_row=Fraction(bits, 32)), *[None] * len(order))
        group_size = config["group_size"] if config.get("group_size", -1) > 0 else inputs
        dequantise = partial(
            _dequantise_gptq, bits=bits, group_size=group_size, zero_offset=0 if is_second_version else 1
        )
        weights.append(
            Quantised(
                name=f"{stem}weight",
                shape=(outputs, inputs),
                parts=(words, scales, zeros, *order),
                cuts=cuts,
                dequantise=dequantise,
            )
        )
    return weights


def _dequantise_gptq(
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None = None,
    *,
    bits: int,
    group_size: int,
    zero_offset: int,
) -> Tensor:
    values = fields(words.T, bits).float()
    groups = torch.arange(values.shape[1], device=values.device) // group_size if groups is None else groups
    if 32 % bits:
        zero = (fields(zeros, bits) + zero_offset & (1 << bits) - 1).T
    else:  # the ones were taken from the whole word, so a zero of 0 has borrowed from its neighbour
        zero = fields(zeros + zero_offset * (2**32 - 1) // (2**bits - 1), bits).T
    return values.sub_(zero.index_select(1, groups)).mul_(scales.T.index_select(1, groups))


def awq_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    weights, by_word = [], Cut(dim=1, per_row=Fraction(1, 8))
    for stem, (words, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        (groups, outputs), inputs = scales.shape, words.shape[0]
        require_shapes({words: (inputs // groups * groups, outputs // 8), zeros: (groups, outputs // 8)})
        weights.append(
            Quantised(
                name=f"{stem}weight",
                shape=(outputs, inputs),
                parts=(words, scales, zeros),
                cuts=(by_word, COLUMNS, by_word),
                dequantise=_dequantise_awq,
            )
        )
    return weights


def _dequantise_awq(words: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    def in_order(int32s: Tensor) -> Tensor:
        """A word holds its four even outputs and then its four odd ones."""
        return fields(int32s, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)

    values = in_order(words).float().unflatten(0, (len(scales), -1))
    return values.sub_(in_order(zeros)[:, None]).mul_(scales[:, None]).flatten(0, 1).T
