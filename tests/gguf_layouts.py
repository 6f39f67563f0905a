"""A transformers model's settings and tensors, under GGUF's names and in its layout. Names are the gguf package's."""

import re

import gguf
import torch

ARCHITECTURES = {
    "mixtral": "llama",
    "llama4_text": "llama4",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
}
_SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_OF_ROPE = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_RENAMED = {  # before the package's table is asked
    "self_attn.sinks": "self_attn.sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "dt_bias": "dt_proj.bias",
    "e_score_correction_bias": "e_score_correction.bias",
}
_NOT_IN_THE_TABLE = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def gguf_settings(config):
    """By key, without the architecture's name."""
    stated, kind = config.to_dict(), config.model_type
    settings = {key: stated[name] for name, key in _SETTINGS.items() if stated.get(name) is not None}
    head_size = stated.get("head_dim")
    settings |= {"attention.key_length": head_size, "attention.value_length": head_size}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings = {key: rope[name] for name, key in _OF_ROPE.items() if name in rope} | settings
        settings["rope.scaling.type"] = rope["rope_type"]
    if "partial_rotary_factor" in rope and kind != "gemma4_text":
        settings["rope.dimension_count"] = int(head_size * rope["partial_rotary_factor"])

    if kind in ("gpt_oss", "llama4_text"):
        settings["expert_feed_forward_length"] = config.intermediate_size
        settings["feed_forward_length"] = stated.get("intermediate_size_mlp", config.intermediate_size)
    if kind.startswith("qwen3_5"):
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if "n_routed_experts" in stated:
        settings["expert_gating_func"] = 1 if kind == "deepseek_v2" else 2
        settings["expert_weights_norm"] = config.norm_topk_prob
    if kind.startswith("deepseek"):
        settings |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"] if "mscale_all_dim" in rope else None,
        }
    return settings | (_gemma4_settings(config) if kind == "gemma4_text" else {})


def _gemma4_settings(config):
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    settings = {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [config.intermediate_size * (1 + (at >= first_wide)) for at in range(len(layers))],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: layers[-1].head_dim, f"{key}_swa": layers[0].head_dim}
    return settings


def gguf_tensors(model, architecture):
    config = model.config
    table = gguf.get_tensor_name_map(next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), 99)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
    if architecture == "gemma4":
        yield "rope_freqs.weight", torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1, 1e30)
    for name, values in model.state_dict().items():
        block = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        in_layer = name.split(".", 3)[-1]
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if in_layer in _NOT_IN_THE_TABLE:
            yield f"{block}.{_NOT_IN_THE_TABLE[in_layer]}", values
        elif experts := re.search(r"\.experts\.(gate_up|down)_proj(_bias)?$", name):
            for part, stacked in _experts(experts[1], values, architecture).items():
                yield f"{block}.ffn_{part}_exps.{'bias' if experts[2] else 'weight'}", stacked
        elif "kv_b_proj" in name:
            heads = values.unflatten(0, (config.num_attention_heads, -1))
            yield f"{block}.attn_k_b.weight", heads[:, : config.qk_nope_head_dim].mT
            yield f"{block}.attn_v_b.weight", heads[:, config.qk_nope_head_dim :]
        else:
            known = next((name.replace(old, new) for old, new in _RENAMED.items() if name.endswith(old)), name)
            yield table.get_name(known, [".weight", ".bias"]), _laid_out(name, values, architecture, config)


def _experts(part, values, architecture):
    if architecture in ("gpt-oss", "llama4") and values.ndim == 3:
        values = values.mT
    if part == "down" or architecture == "gemma4":
        return {part: values}
    gate, up = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, 1)
    return {"gate": gate, "up": up}


def _laid_out(name, values, architecture, config):
    if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
        return values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn." in name:
        return _delta_net(name.split(".")[4], values, config)
    if architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        return values + 1
    return values[0] if "shared_expert_gate" in name else values


def _delta_net(module, values, config):
    """Value heads are reordered, so that head h belongs to key head h % key heads."""
    heads = torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()
    channels = (heads[:, None] * config.linear_value_head_dim + torch.arange(config.linear_value_head_dim)).flatten()
    if module in ("in_proj_qkv", "in_proj_z", "conv1d"):
        first_value = len(values) - len(channels)
        return values[torch.cat([torch.arange(first_value), first_value + channels])].squeeze()
    if module == "out_proj":
        return values[:, channels]
    if module == "A_log":
        return -values[heads].exp()
    return values if module == "norm" else values[heads]
