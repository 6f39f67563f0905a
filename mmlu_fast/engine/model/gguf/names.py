"""What transformers calls each of GGUF's tensors.

A key with no suffix names a module, and stands for its `.weight` and its `.bias`. Any other names one tensor. Where
several have one target, `weights.py` joins them.
"""

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_GEMMA4_OUTSIDE_LAYERS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}

_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_FFN_NORM = {"ffn_norm": "post_attention_layernorm"}
_POST_ATTENTION_NORM = {"post_attention_norm": "post_attention_layernorm"}
_ROUTER = {"ffn_gate_inp": "mlp.gate"}


def _mlp(module: str, *, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _experts(module: str) -> dict[str, str]:
    return {
        "ffn_gate_exps.weight": f"{module}.gate_up_proj",
        "ffn_up_exps.weight": f"{module}.gate_up_proj",
        "ffn_down_exps.weight": f"{module}.down_proj",
    }


_MIXTURE = _ROUTER | _experts("mlp.experts") | {"ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj"}
_LLAMA = _ATTENTION | _FFN_NORM | _mlp("mlp") | _MIXTURE
_LLAMA4 = {
    **_ATTENTION,
    **_FFN_NORM,
    **_mlp("feed_forward"),
    **_mlp("feed_forward.shared_expert", suffix="_shexp"),
    **_experts("feed_forward.experts"),
    "ffn_gate_inp": "feed_forward.router",
}
_QWEN35 = {
    **_ATTENTION,
    **_POST_ATTENTION_NORM,
    **_mlp("mlp"),
    **_MIXTURE,
    **_mlp("mlp.shared_expert", suffix="_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GPT_OSS = {
    **_ATTENTION,
    **_POST_ATTENTION_NORM,
    **_experts("mlp.experts"),
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GEMMA = {
    **_ATTENTION,
    **_POST_ATTENTION_NORM,
    **_mlp("mlp"),
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    **_GEMMA,
    **_experts("experts"),
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_DEEPSEEK_EXPERTS = {
    **_mlp("mlp"),
    **_MIXTURE,
    **_mlp("mlp.shared_experts", suffix="_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_DEEPSEEK = {
    **_ATTENTION,
    **_FFN_NORM,
    **_DEEPSEEK_EXPERTS,
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",  # newer files have the next two instead
    "attn_k_b": "self_attn.kv_b_proj",
    "attn_v_b": "self_attn.kv_b_proj",
}
_IN_LAYER = {
    "llama": _LLAMA,
    "llama4": _LLAMA4,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3moe": _LLAMA,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA4,
    "gpt-oss": _GPT_OSS,
    "glm4moe": _ATTENTION | _POST_ATTENTION_NORM | _DEEPSEEK_EXPERTS,
    "deepseek2": _DEEPSEEK,
}


def parameter_name(architecture: str, tensor: str, layer: int | None) -> str | None:
    """The name for a tensor such as `attn_q.weight` of a layer, or of none. None if the architecture has no such."""
    if layer is not None:
        prefix, names = f"model.layers.{layer}.", _IN_LAYER[architecture]
    else:
        prefix, names = "", _OUTSIDE_LAYERS | (_GEMMA4_OUTSIDE_LAYERS if architecture == "gemma4" else {})
    module, _, leaf = tensor.rpartition(".")
    if tensor in names:
        return prefix + names[tensor]
    return f"{prefix}{names[module]}.{leaf}" if module in names and leaf in ("weight", "bias") else None
