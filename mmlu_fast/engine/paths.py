"""What the ways of running a model have in common, and which of them its structure rules out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import nn

from mmlu_fast.engine.model import LanguageModel
from mmlu_fast.engine.requests import Requests
from mmlu_fast.engine.tally import Scored

PATHS = ("fused", "tree", "cached", "plain")  # fastest first


class Meter(Protocol):
    def expect(self, tokens: int) -> None:
        """So many tokens are still to go through the model."""

    def advance(self, tokens: float) -> None: ...


@dataclass(frozen=True)
class Job:
    requests: Requests
    sequences: np.ndarray  # those to run
    pack_tokens: int
    meter: Meter
    isolate: bool = False


class Path(Protocol):
    name: str

    def run(self, job: Job) -> Iterator[Scored]: ...


# Told that a path is given up, and why.
StepDown = Callable[[str, Exception], None]


def why_unshared(model: LanguageModel, longest: int) -> str | None:
    """Why no part of a prompt can be computed apart from the rest."""
    if model.encoder_decoder:
        return "it is an encoder-decoder"
    if model.adapter_reads_prompt:
        return "its adapter works on the whole prompt"
    if model.rope_threshold is not None and longest > model.rope_threshold:
        return f"its rotary frequencies depend on a prompt's length beyond {model.rope_threshold} tokens"
    return None


def why_no_tree(model: LanguageModel) -> str | None:
    if model.layers is None:
        return "it has no single list of layers"
    stated = getattr(model.base, "_is_stateful", False) or "linear_attention" in (
        getattr(model.text_config, "layer_types", None) or ()
    )
    if stated or any(isinstance(module, nn.Conv1d) for module in model.layers.modules()):
        return "its layers carry recurrent or convolution state from token to token"
    if getattr(model.text_config, "attn_temperature_tuning", False):
        return "its attention temperature follows a token's row, not its position"
    if not model.base._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None
