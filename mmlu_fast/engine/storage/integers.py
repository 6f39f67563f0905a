"""Finding GPTQ's and AWQ's weights in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from mmlu_fast.engine.storage.parts import require_words, siblings, those_present
from mmlu_fast.engine.storage.quantised import Quantised
from mmlu_fast.engine.storage.stored import FileTensor
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise.integers import Awq, Gptq


def gptq_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> list[Quantised]:
    """Some tools vary the bits and the group size from layer to layer, so the shapes decide."""
    is_second_version = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    weights = []
    for stem, (codes, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        require_words(codes, zeros)
        outputs, order = scales.shape[1], those_present(tensors, f"{stem}g_idx")
        bits = max(1, 32 * zeros.shape[1] // outputs)
        inputs = codes.shape[0] * 32 // bits
        stated = config.get("group_size") or -1
        is_as_stated = stated > 0 and -(-inputs // stated) == scales.shape[0]  # the last group may be short
        layout = Gptq(
            bits=bits,
            group_size=stated if is_as_stated else group_size_of(scales, groups=scales.shape[0], inputs=inputs),
            reordered=bool(order),
            zero_offset=0 if is_second_version else 1,
        )
        weights.append(Quantised.of(f"{stem}weight", (outputs, inputs), layout, [codes, scales, zeros, *order]))
    return weights


def awq_weights(tensors: Mapping[str, FileTensor], _: Mapping[str, Any]) -> list[Quantised]:
    weights = []
    for stem, (codes, scales, zeros) in siblings(tensors, "qweight", "scales", "qzeros"):
        require_words(codes, zeros)
        (groups, outputs), inputs = scales.shape, codes.shape[0]
        layout = Awq(group_size=group_size_of(scales, groups=groups, inputs=inputs))
        weights.append(Quantised.of(f"{stem}weight", (outputs, inputs), layout, [codes, scales, zeros]))
    return weights


def group_size_of(scales: FileTensor, *, groups: int, inputs: int) -> int:
    """0 stands for all the inputs."""
    if inputs % groups:
        raise ModelError(f"{scales.name} has {groups} groups, which do not divide {inputs} inputs")
    return 0 if groups == 1 else inputs // groups
