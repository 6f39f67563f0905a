"""The sizes and formats of large open models, as their configs state them."""

import transformers

_HYBRID = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
}
_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# The budget in GiB, the model type, its layers, width and heads, and the rest.
SHAPES = {
    "Qwen3.5-27B": (3, "qwen3_5_text", 64, 5120, 24, _HYBRID | {
        "intermediate_size": 17408, "num_key_value_heads": 4, "linear_num_value_heads": 48}),
    "Qwen3.5-35B-A3B": (3, "qwen3_5_moe_text", 40, 2048, 16, _HYBRID | {
        "num_key_value_heads": 2, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}),
    "Llama 4 Scout": (3, "llama4_text", 48, 5120, 40, {
        "num_key_value_heads": 8, "intermediate_size": 8192, "intermediate_size_mlp": 16384, "num_local_experts": 16,
        "vocab_size": 202048}),
    "gpt-oss-120b, MXFP4": (3, "gpt_oss", 36, 2880, 64, {
        "num_key_value_heads": 8, "head_dim": 64, "intermediate_size": 2880, "num_local_experts": 128,
        "num_experts_per_tok": 4, "vocab_size": 201088, "quantization_config": {"quant_method": "mxfp4"}}),
    "Qwen3-235B": (3, "qwen3_moe", 94, 4096, 64, {
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536, "vocab_size": 151936}),
    "DeepSeek-V3, FP8": (4, "deepseek_v3", 61, 7168, 128, {
        "num_key_value_heads": 128, "intermediate_size": 18432, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "first_k_dense_replace": 3, "vocab_size": 129280, "quantization_config": FP8}),
    "Llama-70B, AWQ": (4, "llama", 80, 8192, 64, _LLAMA | {
        "intermediate_size": 28672, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}),
    "Llama-405B": (8, "llama", 126, 16384, 128, _LLAMA | {"intermediate_size": 53248}),
}  # fmt: skip


def config_of(name, **changes):
    _, kind, layers, width, heads, rest = SHAPES[name]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    sizes |= {"max_position_embeddings": 131072, "dtype": "bfloat16", "tie_word_embeddings": False}
    return transformers.AutoConfig.for_model(kind, **sizes | rest | changes)
