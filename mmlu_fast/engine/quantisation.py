"""Recognising quantisation that makes a prompt's score depend on the prompts beside it."""

from typing import Any

from torch import nn


def batch_dependence(model: nn.Module) -> str | None:
    for module in model.modules():
        if cause := _cause(module):
            return (
                f"this model's quantisation ({cause}) scales activations by the whole batch, so a score "
                "depends slightly on the prompts that run beside it, here and in any other tool"
            )
    return None


def _cause(module: Any) -> str | None:
    if type(module).__name__ == "Linear8bitLt" and module.state.threshold > 0:
        return "LLM.int8"
    torchao = getattr(getattr(module._parameters.get("weight"), "act_quant_kwargs", None), "granularity", None)
    compressed = getattr(vars(module).get("quantization_scheme"), "input_activations", None)
    per_tensor = (
        type(torchao).__name__ == "PerTensor"
        or (getattr(compressed, "dynamic", False) and getattr(compressed, "strategy", None) == "tensor")
        or (vars(module).get("activation_scheme") == "dynamic" and vars(module).get("block_size", ()) is None)
    )
    return "dynamic, per tensor" if per_tensor else None
