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
    weights, second_version = [], "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    for stem, (words, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        groups, outputs = scales.shape
        bits = max(1, 32 * zeros.shape[1] // outputs)  # some tools vary it from layer to layer
        inputs = words.shape[0] * 32 // bits
        expected = {words: (words.shape[0], outputs), zeros: (groups, outputs * bits // 32)}
        order = [tensors[name] for name in [f"{stem}g_idx"] if name in tensors]
        require_shapes(expected | dict.fromkeys(order, (inputs,)))
        cuts = (COLUMNS, COLUMNS, Cut(1, Fraction(bits, 32)), *[None] * len(order))
        size = config["group_size"] if config.get("group_size", -1) > 0 else inputs
        dequantise = partial(_gptq, bits, size, int(not second_version))
        weights.append(Quantised(f"{stem}weight", (outputs, inputs), (words, scales, zeros, *order), cuts, dequantise))
    return weights


def _gptq(
    bits: int, size: int, shift: int, words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None = None
) -> Tensor:
    values = fields(words.T, bits).float()
    groups = torch.arange(values.shape[1], device=values.device) // size if groups is None else groups
    if 32 % bits:
        zero = (fields(zeros, bits) + shift & (1 << bits) - 1).T
    else:  # the ones were taken from the whole word, so a zero of 0 has borrowed from its neighbour
        zero = fields(zeros + shift * (2**32 - 1) // (2**bits - 1), bits).T
    return values.sub_(zero.index_select(1, groups)).mul_(scales.T.index_select(1, groups))


def awq_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    weights, by_word = [], Cut(1, Fraction(1, 8))
    for stem, (words, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        (groups, outputs), inputs = scales.shape, words.shape[0]
        require_shapes({words: (inputs // groups * groups, outputs // 8), zeros: (groups, outputs // 8)})
        parts = words, scales, zeros
        weights.append(Quantised(f"{stem}weight", (outputs, inputs), parts, (by_word, COLUMNS, by_word), _awq))
    return weights


def _awq(words: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    def in_order(packed: Tensor) -> Tensor:
        """A word holds its four even outputs and then its four odd ones."""
        return fields(packed, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)

    values = in_order(words).float().unflatten(0, (len(scales), -1))
    return values.sub_(in_order(zeros)[:, None]).mul_(scales[:, None]).flatten(0, 1).T
