"""transformers' `rope_parameters` from a GGUF file's keys, and from its tensor `rope_freqs`."""

import math
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.model.gguf.keys import GgufKeys
from mmlu_fast.errors import ModelError

_LLAMA3_CONTEXT = 8192
_NOT_ROTATED = 1e29  # Gemma 4's converter divides a frequency by more than this to stop it


def rope_parameters(keys: GgufKeys, *, context_length: int) -> dict[str, Any]:
    """Plain, linear or YaRN. As in llama.cpp, a factor with no type is linear."""
    keys.ignore("rope.scaling.finetuned")  # llama.cpp only prints it
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 1e4)}
    scaling, factor = keys.take("rope.scaling.type", "linear"), keys.take("rope.scaling.factor") or 1.0
    original_length = keys.take("rope.scaling.original_context_length") or context_length
    if scaling not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type")
    if scaling == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
        rope |= _yarn_parameters(keys, factor)
    elif scaling == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    keys.allow("rope.scaling.attn_factor", 1)
    return rope


def _yarn_parameters(keys: GgufKeys, factor: float) -> dict[str, Any]:
    stated = {name: keys.take(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
    yarn = {name: value for name, value in stated.items() if value is not None}
    keys.allow("rope.scaling.yarn_ext_factor", 1)

    # The converter writes two settings to this key: one replaces YaRN's usual scale, and the other multiplies it.
    # Only the usual scale and its inverse show which was meant. llama.cpp and transformers then both use the usual one.
    usual_scale = 1 + 0.1 * math.log(max(factor, 1))
    ambiguous = keys.take("rope.scaling.yarn_attn_factor", usual_scale)
    if not any(math.isclose(ambiguous, scale, rel_tol=1e-4) for scale in (usual_scale, 1 / usual_scale)):
        raise keys.refusal("rope.scaling.yarn_attn_factor")

    if keys.architecture == "deepseek2":  # it scales whole heads, and the rotated part no further
        mscale = 10 * keys.take("rope.scaling.yarn_log_multiplier", 0.0)
        if factor > 1 and not mscale:
            raise keys.refusal("rope.scaling.yarn_log_multiplier")
        yarn |= {"mscale": round(mscale, 6), "mscale_all_dim": round(mscale, 6)}
    elif (multiplier := keys.take("rope.scaling.attn_factor", 1)) != 1:
        yarn["attention_factor"] = usual_scale * multiplier
    return yarn


def llama3_rope(rope: dict[str, Any], divisors: Tensor, *, head_size: int) -> dict[str, Any]:
    """The rule of Llama 3.1 and later. The file has only what it comes to: a divisor for each frequency."""
    factor = float(divisors.max())
    frequencies = rope["rope_theta"] ** -(torch.arange(0, head_size, 2, device="cpu").double() / head_size)
    turns = frequencies * _LLAMA3_CONTEXT / (2 * math.pi)
    for high in (4.0, 1.0):  # Llama 4 Scout's is 1
        unscaled_share = ((turns - 1) / (high - 1)).clamp(0, 1)
        expected = (1 / (unscaled_share + (1 - unscaled_share) / factor)).to(divisors.dtype)
        fits = expected.shape == divisors.shape and torch.allclose(expected, divisors, rtol=1e-4, atol=0)
        if fits and rope["rope_type"] == "default":
            scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
            return rope | scaling | {"rope_type": "llama3", "original_max_position_embeddings": _LLAMA3_CONTEXT}
    raise ModelError("the file's rope_freqs are not those of Llama 3 or 4, and mmlu_fast knows no others for it")


def proportional_rope(rope: dict[str, Any], divisors: Tensor, *, head_size: int) -> dict[str, Any]:
    """Gemma 4's rule for full attention, which rotates at the highest frequencies only."""
    rotated = int((divisors == 1).sum())
    share = 2 * rotated / head_size
    fits = divisors.shape == (head_size // 2,) and bool((divisors[rotated:] > _NOT_ROTATED).all())
    if not fits or int(share * head_size // 2) != rotated or rope["rope_type"] != "default":
        raise ModelError("the file's rope_freqs are not those of Gemma 4, and mmlu_fast knows no others for it")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": share}
