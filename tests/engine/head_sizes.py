"""Each family's head sizes in its published models. Code that is right for heads of 8 may refuse those."""

from dataclasses import replace

import numpy as np

_FEWER_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # which keeps large heads quick
_GEMMA = {"head_dim": 256, **_FEWER_HEADS}
_SCALED_GEMMA = _GEMMA | {"query_pre_attn_scalar": 168}
_DELTA = _GEMMA | {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_LATENT = {
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def _stated(size, *model_types):
    return {key: {"head_dim": size} for key in model_types}


def _share_of_hidden_size(size, *model_types):
    return {key: {"hidden_size": 2 * size, "num_attention_heads": 2} for key in model_types}


HEAD_SIZES = {
    **_stated(64, "llama", "gpt_oss", "granite"),
    **_stated(80, "phi"),
    **_stated(128, "mistral", "ministral3", "qwen2", "qwen3", "smollm3", "starcoder2", "olmo", "olmo2", "cohere"),
    **_stated(128, "hyperclovax", "glm", "diffllama", "mixtral", "qwen2_moe", "qwen3_moe", "phimoe"),
    **_stated(128, "llama4_text", "llama4", "qwen3_vl", "olmo3", "apertus", "glm4_moe", "minimax_m2"),
    **_share_of_hidden_size(64, "opt", "gpt_neox", "gpt_bigcode", "stablelm"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), _SCALED_GEMMA),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _DELTA),
    "qwen3_next": _DELTA | {"seed": 1},  # with seed 0, bfloat16 sends the audited token to another of its four experts
    "gpt2": {"hidden_size": 64, "num_attention_heads": 1},
    "phi3": {"head_dim": 96, "hidden_size": 192, **_FEWER_HEADS},
    "qwen2_5_vl": {"head_dim": 128, "hidden_size": 256, **_FEWER_HEADS},
    "gemma": _GEMMA,
    "gemma3n_text": _GEMMA,
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA | {"global_head_dim": 512}),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    "deepseek_v32": _LATENT | {"index_head_dim": 64},  # an indexer's heads hold the rotated part
    "glm_moe_dsa": _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_head_dim": 64},
    "mistral4": _LATENT | {"qk_nope_head_dim": 64},
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text"), _DELTA | {"indexer_head_dim": 256}),
}


def with_real_heads(family):
    """A family that our attention does not run keeps its sizes."""
    if family.path not in ("fused", "tree"):
        return family
    heads = HEAD_SIZES[family.model_type]

    def resized(settings):
        if "text_config" in settings.get("sizes", ()):
            return settings | {"sizes": settings["sizes"] | {"text_config": resized(settings["sizes"]["text_config"])}}
        if "rope_parameters" in settings and "head_dim" in heads:
            settings = settings | {"rope_parameters": _rope_for(heads["head_dim"] // 2, settings["rope_parameters"])}
        return settings | heads

    return replace(family, settings=resized(family.settings), without=family.without and resized(family.without))


def _rope_for(pairs, rope):
    """Some of RoPE's settings have an entry for each pair of values."""
    factors = {name: rope[name] for name in ("short_factor", "long_factor") if name in rope}
    stretched = {name: np.linspace(few[0], few[-1], pairs).tolist() for name, few in factors.items()}
    sections = {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]} if "mrope_section" in rope else {}
    return rope | stretched | sections
