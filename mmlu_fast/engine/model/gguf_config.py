"""A transformers config from GGUF metadata. Whatever it states that the config could not hold is an error."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mmlu_fast.errors import ModelError

ARCHITECTURES = {
    "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2", "gemma3": "gemma3_text",
}  # fmt: skip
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
_LARGEST_GEMMA = {"gemma2": 46, "gemma3": 62}  # its layers; only it scales queries by something but the head size


def gguf_config(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_factors: Tensor | None) -> Any:
    architecture = metadata["general.architecture"]
    stated = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}

    def take(names: Mapping[str, str]) -> dict[str, Any]:
        return {name: value for key, name in names.items() if (value := stated.pop(key, None))}

    settings, rope = take(_SETTINGS), {"rope_type": "default", "rope_theta": 1e4} | take(_OF_ROPE)
    own_size = settings["hidden_size"] // settings["num_attention_heads"]
    settings = {"head_dim": own_size, "num_key_value_heads": settings["num_attention_heads"]} | settings
    settings |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    rope["rope_type"] = str(rope["rope_type"]).replace("none", "default")
    if rope_factors is not None:  # Llama 3.1 and later; the file has only what their rule comes to
        rope |= {"rope_type": "llama3", "factor": float(rope_factors.max()), "original_max_position_embeddings": 8192}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    settings["rope_parameters"], kind = rope, ARCHITECTURES[architecture]

    if architecture in _LARGEST_GEMMA:
        largest = settings["num_hidden_layers"] == _LARGEST_GEMMA[architecture]
        settings |= take(_OF_GEMMA) | {"query_pre_attn_scalar": own_size if largest else settings["head_dim"]}
        settings["attn_implementation"] = "eager" if "attn_logit_softcapping" in settings else "sdpa"
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": stated.pop("rope.freq_base_swa", 1e4)}
        settings["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    if architecture == "qwen3moe":
        settings |= {"num_experts": settings.pop("num_local_experts"), "norm_topk_prob": True}
    elif "num_local_experts" in settings:
        kind = "mixtral"
    elif architecture == "llama":
        settings["attention_bias"] = "blk.0.attn_q.bias" in shapes
    if stated.get("rope.dimension_count") == settings["head_dim"]:
        del stated["rope.dimension_count"]
    if unknown := sorted(key for key, value in stated.items() if value and key not in _REDUNDANT):
        raise ModelError(f"the file sets {architecture}.{unknown[0]}, which mmlu_fast cannot follow in GGUF")

    config = transformers.AutoConfig.for_model(kind, **settings)
    if rope_factors is not None:
        plain = float(rope["rope_theta"]) ** -(torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim)  # type: ignore[arg-type]
        if not torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0], plain / rope_factors, rtol=1e-4, atol=0):
            raise ModelError("the file's rope_freqs are not those of Llama 3, and mmlu_fast knows no others")
    return config
