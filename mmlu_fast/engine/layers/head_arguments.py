"""A model's head as arguments for the head kernels."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmlu_fast.engine.layers.head import FusedHead, find_head
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.errors import ModelError
from mmlu_fast.tolerances import SAME_INPUTS, within

_PROBE_TOKENS = 8


def head_arguments(model: Any) -> dict[str, Any]:
    """The keywords with which a head kernel gives this model's logits from its last hidden states.

    The scale and the cap are found by running the model on a few tokens, so call this once and keep the result.

    Args:
        model: A transformers language model. It may be wrapped by PEFT, DDP or `torch.compile`.

    Returns:
        `weight` [vocabulary, hidden size] and `bias` ([vocabulary] or None), which are the model's own parameters and
        so get the gradients; and the numbers `scale` and `softcap` (or None).

    Raises:
        ModelError: If the logits are more than a linear layer, a scale and a cap of the last hidden states.
    """
    parts = LanguageModel(model)
    if parts.bare is not None:
        raise _refusal(parts, "it is not a transformers model, so its head is not known")
    tokens = torch.arange(_PROBE_TOKENS, device=parts.device)[None]
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if parts.encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with parts.borrowed():
        head = find_head(parts, partial(parts.forward, **inputs))
        if not isinstance(head, FusedHead):
            raise _refusal(parts, head.reason)
        scale = head.scale * _scale_before_head(parts, head, inputs)
    return {
        "weight": head.module.weight,
        "bias": head.module.bias,
        "scale": 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale,  # what is left of measuring it in float32
        "softcap": head.softcap,
    }


def _scale_before_head(model: LanguageModel, head: FusedHead, inputs: dict[str, Tensor]) -> float:
    """The factor from the last hidden states to the head's input. T5, for one, scales there and not after the head."""
    hidden_states: list[Tensor] = []

    def keep_last_hidden_state(module: nn.Module, args: Any, output: Any) -> None:
        if getattr(output, "last_hidden_state", None) is not None:
            hidden_states.append(output.last_hidden_state)

    with ExitStack() as hooks:
        for module in model.base.modules():
            if isinstance(module, PreTrainedModel):
                hooks.enter_context(module.register_forward_hook(keep_last_hidden_state))
        head_input = head.take(partial(model.forward, **inputs), select=lambda states: states).cpu().double()
    if not hidden_states:
        raise _refusal(model, "no part of it returns a last_hidden_state")
    last = hidden_states[-1].cpu().double()
    if torch.equal(last, head_input):
        return 1.0
    if last.shape == head_input.shape and head.module.bias is None:  # a bias would be scaled too
        factor = float((last * head_input).sum() / last.square().sum())
        if within(factor * last, head_input, roundings=SAME_INPUTS, dtype=model.dtype):
            return factor
    raise _refusal(model, "it changes its last hidden states before they reach its head")


def _refusal(model: LanguageModel, reason: str) -> ModelError:
    name = type(model.base if model.bare is None else model.bare).__name__
    return ModelError(f"the head kernels cannot stand in for the head of this {name}: {reason}")
