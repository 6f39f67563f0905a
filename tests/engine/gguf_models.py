"""A tiny model of each architecture that is read from GGUF, with the settings that its published models have."""

import torch

from tests.engine.families import EXPERTS, LOCAL_EXPERTS, rope
from tests.tiny import make_model

SIZES = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {"sliding_window": 40, "query_pre_attn_scalar": 32, "attn_implementation": "eager"}
TWO_ROPES = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": rope("default")["rope_parameters"],
}
GEMMA4 = {"sliding_window": 40, "global_head_dim": 64, "final_logit_softcapping": 30.0, "tie_word_embeddings": True}
WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    **rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
SHARED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
}
LLAMA4 = {"intermediate_size": 32, "intermediate_size_mlp": 64, "max_position_embeddings": 2**16}

# By a name for the tests: the model's type, and its settings.
MODELS = {
    "llama": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "max_position_embeddings": 2**16}
        | rope("llama3", **LLAMA3),
    ),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", rope("yarn", **YARN)),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5_moe": (
        "qwen3_5_moe_text",
        QWEN35
        | EXPERTS
        | {
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
            "intermediate_size": ...,
        },
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": TWO_ROPES}),
    "gemma4_small": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOW_THEN_FULL * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 700},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": WINDOW_THEN_FULL, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 40} | rope("yarn", **YARN, truncate=True)),
    "glm4_moe": ("glm4_moe", SHARED_EXPERTS | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v2": (
        "deepseek_v2",
        SHARED_EXPERTS | LATENT | {"q_lora_rank": 32} | rope("yarn", **YARN, mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        SHARED_EXPERTS
        | LATENT
        | {"q_lora_rank": 32, "n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}
        | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "llama4_scout": (
        "llama4_text",
        LLAMA4
        | {"num_hidden_layers": 4, "num_local_experts": 2}
        | rope("llama3", **LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0}),
    ),
    "llama4_maverick": (
        "llama4_text",
        LLAMA4
        | {
            "num_hidden_layers": 4,
            "num_local_experts": 128,
            "intermediate_size": 4,
            "interleave_moe_layer_step": 2,
            "use_qk_norm": False,
        },
    ),
}


def model_of(name, **changes):
    model_type, settings = MODELS[name]
    model = make_model(model_type, **SIZES | settings | changes)
    for key, buffer in model.named_buffers():
        if key.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(torch.randn_like(buffer), alpha=0.2)
    return model
