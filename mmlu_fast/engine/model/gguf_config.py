"""A transformers config from GGUF metadata. Whatever it states that the config could not hold is an error."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mmlu_fast.errors import ModelError

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_OF_GEMMA = {
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_OF_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
# These follow from the shapes, which are checked, or llama.cpp itself does not act on them.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "attention.sliding_window"}
# The layers of the 27B models, which alone scale queries by hidden size over heads and not by the head size.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def gguf_config(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_factors: Tensor | None) -> Any:
    """`shapes` are those of the file's tensors, by GGUF's names. `rope_factors` is its tensor `rope_freqs`."""
    architecture = metadata["general.architecture"]
    model_type = ARCHITECTURES[architecture]
    # Keys are taken out as they are understood, so that what is left at the end is unknown.
    stated = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}

    settings = _take(stated, _SETTINGS)
    heads = settings["num_attention_heads"]
    settings = {"head_dim": settings["hidden_size"] // heads, "num_key_value_heads": heads} | settings
    settings |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # the class's defaults are another's
    settings["rope_parameters"] = _rope_parameters(stated, rope_factors)

    if architecture in _GEMMA_27B_LAYERS:
        settings |= _gemma_settings(architecture, stated, settings)
    elif architecture == "qwen3moe":
        settings |= {"num_experts": settings.pop("num_local_experts"), "norm_topk_prob": True}
    elif "num_local_experts" in settings:
        model_type = "mixtral"
    elif architecture == "llama":
        settings["attention_bias"] = "blk.0.attn_q.bias" in shapes
    if stated.get("rope.dimension_count") == settings["head_dim"]:
        del stated["rope.dimension_count"]
    if unknown := sorted(key for key, value in stated.items() if value and key not in _REDUNDANT):
        raise ModelError(f"the file sets {architecture}.{unknown[0]}, which mmlu_fast cannot follow in GGUF")

    config = transformers.AutoConfig.for_model(model_type, **settings)
    if rope_factors is not None:
        _require_llama3_frequencies(config, rope_factors)
    return config


def _take(stated: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Remove these keys, and return those that are set under transformers' names."""
    return {name: value for key, name in names.items() if (value := stated.pop(key, None))}


def _rope_parameters(stated: dict[str, Any], rope_factors: Tensor | None) -> dict[str, Any]:
    rope = _take(stated, _OF_ROPE)
    rope = {"rope_type": "linear" if "factor" in rope else "default", "rope_theta": 1e4} | rope  # as llama.cpp does
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    if rope_factors is not None:  # Llama 3.1 and later; the file has only what their rule comes to
        rope |= {"rope_type": "llama3", "factor": float(rope_factors.max()), "original_max_position_embeddings": 8192}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return rope


def _gemma_settings(architecture: str, stated: dict[str, Any], common: Mapping[str, Any]) -> dict[str, Any]:
    gemma, layers = _take(stated, _OF_GEMMA), common["num_hidden_layers"]
    if layers == _GEMMA_27B_LAYERS[architecture]:
        gemma["query_pre_attn_scalar"] = common["hidden_size"] // common["num_attention_heads"]
    else:
        gemma["query_pre_attn_scalar"] = common["head_dim"]
    if architecture == "gemma3":
        windowed = {"rope_type": "default", "rope_theta": stated.pop("rope.freq_base_swa", 1e4)}
        gemma["rope_parameters"] = {"full_attention": common["rope_parameters"], "sliding_attention": windowed}
        if "sliding_window" not in gemma:  # then no layer has one, nor the RoPE that goes with it
            gemma["layer_types"] = ["full_attention"] * layers
    return gemma


def _require_llama3_frequencies(config: Any, rope_factors: Tensor) -> None:
    exponents = torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim
    expected = float(config.rope_parameters["rope_theta"]) ** -exponents / rope_factors
    if not torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0], expected, rtol=1e-4, atol=0):
        raise ModelError("the file's rope_freqs are not those of Llama 3, and mmlu_fast knows no others")
