"""The conformance suite's models. `python -m tests.engine.families` writes their table into docs/models.md."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import transformers

from tests.tiny import SIZES, VOCABULARY, make_model

WINDOW = 40  # the prompts have about 100 to 200 tokens
MIXED = ["sliding_attention", "full_attention"]
HYBRID = ["linear_attention", "full_attention"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
NO_HEAD_SIZE = {"head_dim": ...}
NO_GROUPS = {"head_dim": ..., "num_key_value_heads": ...}
DELTA = {
    "layer_types": HYBRID,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"state_size": 4, "intermediate_size": ..., "num_attention_heads": ..., **NO_GROUPS}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 2}
SEQ2SEQ = {"auto": "AutoModelForSeq2SeqLM"}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA4 = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0], "floor_scale": 16}
GEMMA3 = {"sliding_window": WINDOW, "layer_types": MIXED, "query_pre_attn_scalar": 5}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": MIXED * 2,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": ...,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
# With few heads an indexer's scores tie at 0, and transformers' own top-k then depends on padding.
INDEXER = {"index_topk": 2048, "index_head_dim": 8, "index_n_heads": 32}
LENGTH_LIMIT = 150  # some prompts are shorter, and some longer
QWEN4 = DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
}
QWEN4_MOE = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 16, "intermediate_size": ...}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


def long_rope(threshold):
    factors = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 5.0, 7.0, 9.0]}
    limit = {"original_max_position_embeddings": threshold}
    return rope("longrope", **factors, **limit) | limit


def multimodal(text, vision, **settings):
    sizes = {"text_config": SIZES | text, "vision_config": vision}
    return {"auto": "AutoModelForImageTextToText", "sizes": sizes, **settings}


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    path: str
    exercised: str = ""
    settings: dict = field(default_factory=dict)
    # Settings under which the scores must differ, which shows that what is exercised takes effect.
    without: dict | None = None

    def model(self, **changes):
        if self.model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {self.model_type}")
        return make_model(self.model_type, **self.settings | changes)


FAMILIES = [
    Family("Llama, SmolLM2", "llama", "fused", "biases", {"attention_bias": True, "mlp_bias": True}),
    Family(
        "Llama 3",
        "llama",
        "fused",
        "scaled RoPE",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        rope("default"),
    ),
    Family(
        "Llama, dynamic RoPE",
        "llama",
        "plain",
        "prompts either side of the RoPE threshold",
        rope("dynamic", factor=4.0) | {"max_position_embeddings": LENGTH_LIMIT},
        rope("default"),
    ),
    Family("Mistral", "mistral", "fused", "window", {"sliding_window": WINDOW}, {"sliding_window": None}),
    Family(
        "Ministral 3",
        "ministral3",
        "tree",
        "query scale by position",
        rope("yarn", factor=32.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.5),
    ),
    Family(
        "Qwen2",
        "qwen2",
        "fused",
        "window in some layers, biases",
        {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": MIXED},
        {"sliding_window": 999},
    ),
    Family(
        "Qwen3",
        "qwen3",
        "fused",
        "query and key norms, YaRN",
        rope("yarn", factor=4.0, original_max_position_embeddings=512),
        rope("default"),
    ),
    Family(
        "SmolLM3", "smollm3", "fused", "a layer without RoPE", {"no_rope_layers": [1, 0]}, {"no_rope_layers": [1, 1]}
    ),
    Family(
        "Phi-3",
        "phi3",
        "fused",
        "joined projections, partial RoPE, window",
        {"sliding_window": WINDOW, **rope("default", partial_rotary_factor=0.5)},
        {"sliding_window": None},
    ),
    Family("Phi-3, longrope", "phi3", "fused", "prompts within the RoPE threshold", long_rope(1024)),
    Family(
        "Phi-3, longrope, long prompts",
        "phi3",
        "plain",
        "prompts either side of the RoPE threshold",
        long_rope(LENGTH_LIMIT),
        long_rope(1024),
    ),
    Family("Gemma", "gemma", "fused", "scaled embeddings, offset norms"),
    Family(
        "Gemma 2",
        "gemma2",
        "fused",
        "attention and logit caps, window",
        GEMMA3 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
        {"attn_logit_softcapping": None},
    ),
    Family("Gemma 3", "gemma3_text", "fused", "two RoPEs, window", GEMMA3, {"sliding_window": 999}),
    Family(
        "Gemma 3, multimodal",
        "gemma3",
        "fused",
        "text side",
        multimodal(GEMMA3, VISION | {"image_size": 16, "patch_size": 4}, mm_tokens_per_image=4),
    ),
    Family(
        "Qwen3-VL",
        "qwen3_vl",
        "fused",
        "text side, multimodal RoPE",
        multimodal(
            rope("default", mrope_section=[2, 1, 1]),
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        ),
    ),
    Family(
        "Qwen2.5-VL",
        "qwen2_5_vl",
        "fused",
        "text side, multimodal RoPE",
        multimodal(
            rope("default", mrope_section=[2, 1, 1]),
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        ),
    ),
    Family(
        "Gemma 3n",
        "gemma3n_text",
        "tree",
        "keys shared between layers",
        SHARED_KEYS | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
        {"sliding_window": 999},
    ),
    Family(
        "Gemma 4",
        "gemma4_text",
        "tree",
        "keys shared between layers",
        SHARED_KEYS | {"global_head_dim": 16},
        {"sliding_window": 999},
    ),
    Family(
        "Gemma 4, dense",
        "gemma4_text",
        "fused",
        "values that are the keys, a scale for each layer",
        {
            "layer_types": MIXED,
            "sliding_window": WINDOW,
            "global_head_dim": 16,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
        {"sliding_window": 999},
    ),
    Family(
        "Gemma 4, unified",
        "gemma4_unified_text",
        "fused",
        "two head sizes, window",
        {"sliding_window": WINDOW, "layer_types": MIXED, "global_head_dim": 16},
        {"sliding_window": 999},
    ),
    Family(
        "GPT-2",
        "gpt2",
        "tree",
        "learnt positions, scale by layer",
        {"scale_attn_by_inverse_layer_idx": True, **NO_GROUPS},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    Family(
        "OPT",
        "opt",
        "tree",
        "offset positions, projected embeddings",
        {"ffn_dim": 48, "word_embed_proj_dim": 16, **NO_GROUPS},
    ),
    Family("GPT-NeoX, Pythia", "gpt_neox", "tree", "parallel residual, partial RoPE", NO_GROUPS),
    Family("GPT-BigCode", "gpt_bigcode", "tree", "one key head", NO_GROUPS),
    Family("StarCoder2", "starcoder2", "tree", "window", {"sliding_window": WINDOW}, {"sliding_window": None}),
    Family("Phi-2", "phi", "tree", "bias in the head"),
    Family("StableLM", "stablelm", "tree", "layer norms", NO_HEAD_SIZE),
    Family("OLMo", "olmo", "tree", "clipped projections", {"clip_qkv": 0.8}, {"clip_qkv": None}),
    Family(
        "OLMo 3",
        "olmo3",
        "fused",
        "norms after each block, window",
        {"sliding_window": WINDOW, "layer_types": MIXED},
        {"sliding_window": 999},
    ),
    Family("Apertus", "apertus", "tree", "an activation with weights", rope("default")),
    Family("OLMo 2", "olmo2", "fused", "norms after each block"),
    Family("Cohere", "cohere", "tree", "multiplied logits", {"logit_scale": 0.5}, {"logit_scale": 1.0}),
    Family(
        "Granite",
        "granite",
        "tree",
        "divided logits, a residual factor near 1",
        {"logits_scaling": 3.0, "residual_multiplier": 0.99, "attention_multiplier": 0.3},
        {"logits_scaling": 1.0},
    ),
    Family(
        "HyperCLOVAX",
        "hyperclovax",
        "tree",
        "multiplied logits",
        {"logits_scaling": 3.0, "residual_multiplier": 0.5},
        {"logits_scaling": 1.0},
    ),
    Family("GLM", "glm", "fused", "interleaved RoPE"),
    Family("DiffLlama", "diffllama", "tree", "differential attention"),
    Family("Mixtral", "mixtral", "fused", "experts", LOCAL_EXPERTS),
    Family(
        "Qwen2-MoE",
        "qwen2_moe",
        "fused",
        "a window that is only in the mask",
        EXPERTS
        | {
            "shared_expert_intermediate_size": 16,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "layer_types": MIXED,
        },
        {"sliding_window": 999},
    ),
    Family("Qwen3-MoE", "qwen3_moe", "fused", "experts", EXPERTS),
    Family(
        "PhiMoE",
        "phimoe",
        "tree",
        "a window that is only in the mask",
        LOCAL_EXPERTS | {"sliding_window": WINDOW},
        {"sliding_window": None},
    ),
    Family("DeepSeek-V2", "deepseek_v2", "fused", "latent attention, complex RoPE", LATENT | {"q_lora_rank": None}),
    Family("DeepSeek-V3", "deepseek_v3", "fused", "latent attention, experts", LATENT),
    Family("DeepSeek-V3.2", "deepseek_v32", "tree", "prompts within the indexer's top-k", LATENT | INDEXER),
    Family(
        "DeepSeek-V3.2, long prompts",
        "deepseek_v32",
        "cached",
        "prompts either side of the indexer's top-k",
        LATENT | INDEXER | {"index_topk": LENGTH_LIMIT},
        INDEXER,
    ),
    Family(
        "GLM-5",
        "glm_moe_dsa",
        "tree",
        "a layer that takes an earlier indexer's keys",
        LATENT | INDEXER | {"indexer_types": ["full", "shared"]},
    ),
    Family(
        "GLM-5, long prompts",
        "glm_moe_dsa",
        "cached",
        "prompts beyond the indexer's top-k",
        LATENT | INDEXER | {"indexer_types": ["full", "shared"], "index_topk": WINDOW},
        INDEXER,
    ),
    Family(
        "DeepSeek-V4",
        "deepseek_v4",
        "cached",
        "compressed and sparse attention, several residual streams",
        INDEXER
        | {
            "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
            "mlp_layer_types": ["hash_moe", "moe"],
            "compress_rates": {"heavily_compressed_attention": 16, "compressed_sparse_attention": 4},
            "index_topk": 8,
            "sliding_window": WINDOW,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "q_lora_rank": 16,
            "o_groups": 2,
            "o_lora_rank": 8,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "intermediate_size": ...,
        },
        INDEXER,
    ),
    Family("GLM-4.5", "glm4_moe", "fused", "partial RoPE, experts", ROUTED),
    Family("MiniMax-M2", "minimax_m2", "fused", "norms across the heads, experts", LOCAL_EXPERTS),
    Family(
        "Mistral Small 4",
        "mistral4",
        "tree",
        "latent attention, query scale by position, experts",
        LATENT
        | rope("yarn", factor=32.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.5)
        | {"auto": "AutoModelForImageTextToText"},
    ),
    Family(
        "gpt-oss",
        "gpt_oss",
        "fused",
        "sinks, window, experts",
        LOCAL_EXPERTS | {"sliding_window": WINDOW, "layer_types": MIXED},
        {"sliding_window": 999},
    ),
    Family(
        "Llama 4",
        "llama4_text",
        "tree",
        "temperature by position, chunked attention",
        LLAMA4 | {"attention_chunk_size": WINDOW},
        {"attn_temperature_tuning": False},
    ),
    Family(
        "Llama 4, multimodal",
        "llama4",
        "tree",
        "text side, a temperature that begins beyond the self-check's probe",
        multimodal(
            LLAMA4 | {"attention_chunk_size": WINDOW, "floor_scale": 64},
            VISION
            | {
                "image_size": 16,
                "patch_size": 4,
                "vision_output_dim": 16,
                "projector_input_dim": 16,
                "projector_output_dim": 16,
            },
        ),
    ),
    Family(
        "Qwen3-Next",
        "qwen3_next",
        "fused",
        "gated delta rule, experts",
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    ),
    Family("Qwen3.5", "qwen3_5_text", "fused", "gated delta rule", DELTA),
    Family(
        "Qwen3.5-MoE",
        "qwen3_5_moe_text",
        "fused",
        "gated delta rule, experts",
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 16, "intermediate_size": ...},
    ),
    Family("Qwen4", "qwen4_text", "tree", "gated delta rule, prompts within the indexer's top-k", QWEN4),
    Family("Qwen4-MoE", "qwen4_moe_text", "tree", "gated delta rule, several residual streams, experts", QWEN4_MOE),
    Family(
        "Qwen4-MoE, n-gram embeddings",
        "qwen4_moe_text",
        "cached",
        "earlier tokens in the cache, prompts beyond the indexer's top-k",
        QWEN4_MOE | {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50, "indexer_budget": WINDOW},
        {"indexer_budget": 2048},
    ),
    Family(
        "Kimi Linear",
        "kimi_linear",
        "cached",
        "a delta rule with a decay for each channel, latent attention",
        {name: value for name, value in LATENT.items() if name not in ROUTED}
        | {
            "layer_types": HYBRID,
            "q_lora_rank": None,
            "linear_head_dim": 8,
            "linear_num_heads": 2,
            "num_experts": 4,
            "num_experts_per_token": 2,
            "moe_intermediate_size": 16,
        },
    ),
    Family(
        "Nemotron-H",
        "nemotron_h",
        "cached",
        "layers of Mamba2, attention or experts alone",
        ROUTED
        | {
            "layers_block_type": ["linear_attention", "moe", "full_attention"],
            "num_hidden_layers": ...,
            "moe_shared_expert_intermediate_size": 16,
            "moe_latent_size": 16,
            "ssm_state_size": 4,
            "mamba_num_heads": 8,
            "mamba_head_dim": 8,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
    Family(
        "Granite 4",
        "granitemoehybrid",
        "cached",
        "Mamba2, experts, divided logits",
        LOCAL_EXPERTS
        | NO_HEAD_SIZE
        | {
            "layer_types": HYBRID,
            "shared_intermediate_size": 16,
            "mamba_n_heads": 8,
            "mamba_d_head": 8,
            "mamba_d_state": 4,
            "mamba_chunk_size": 16,
            "logits_scaling": 2.0,
        },
        {"logits_scaling": 1.0},
    ),
    Family(
        "Inkling",
        "inkling_text",
        "cached",
        "a convolution after the experts, relative positions, window",
        {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "swa_head_dim": 8,
            "sliding_window_size": WINDOW,
            "local_layer_ids": [0],
            "d_rel": 4,
            "rel_extent": 64,
            "logits_mup_width_multiplier": 2.0,
        },
        {"sliding_window_size": 999},
    ),
    Family("LFM2", "lfm2", "cached", "convolutions", {"layer_types": ["conv", "full_attention"], **NO_HEAD_SIZE}),
    Family(
        "Mamba2",
        "mamba2",
        "cached",
        "recurrent state",
        MAMBA | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    ),
    Family("BLOOM", "bloom", "cached", "ALiBi", NO_GROUPS),
    Family("MPT", "mpt", "cached", "ALiBi", NO_GROUPS),
    Family("Falcon, ALiBi", "falcon", "cached", "ALiBi", {"alibi": True, **NO_GROUPS}, {"alibi": False}),
    Family(
        "GPT-Neo",
        "gpt_neo",
        "cached",
        "local attention that cannot be replaced",
        {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW, **NO_GROUPS},
        {"window_size": 999},
    ),
    Family("Mamba", "mamba", "plain", "a cache that cannot be continued", MAMBA),
    Family("FalconMamba", "falcon_mamba", "plain", "a cache that cannot be continued", MAMBA),
    Family(
        "Jamba",
        "jamba",
        "plain",
        "a cache that cannot be continued",
        {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 2,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
    Family("T5, UnifiedQA", "t5", "plain", "tied and scaled head", {"sizes": TOKENS | T5, **SEQ2SEQ}),
    Family(
        "Flan-T5",
        "t5",
        "plain",
        "a head of its own",
        {"sizes": TOKENS | T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, **SEQ2SEQ},
    ),
    Family(
        "BART",
        "bart",
        "plain",
        "encoder-decoder",
        {
            "sizes": TOKENS,
            "d_model": 32,
            "encoder_layers": 1,
            "decoder_layers": 2,
            "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48,
            **SEQ2SEQ,
        },
    ),
]

BY_NAME = {family.name: family for family in FAMILIES}
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def with_table(page):
    rows = [f"| {f.name} | `{f.model_type}` | `{f.path}` | {f.exercised} |\n" for f in FAMILIES]
    table = "| Family | Model type | Path | What the test exercises |\n|---|---|---|---|\n" + "".join(rows)
    return re.sub(r"(?s)(<!-- families -->\n).*(<!-- /families -->)", lambda m: m[1] + table + m[2], page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
