"""A transformers config from GGUF metadata. Whatever the file states that the config could not hold is an error.

Where the file is silent, the defaults are llama.cpp's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor

from mmlu_fast.engine.model.gguf.keys import GgufKeys
from mmlu_fast.engine.model.gguf.rope import llama3_rope, proportional_rope, rope_parameters
from mmlu_fast.errors import ModelError

Settings = dict[str, Any]  # for transformers' config, with its `model_type`
_SOFTMAX, _SIGMOID = 1, 2  # the values of expert_gating_func


class _File:
    """What a file says of its model: by its keys, and by which tensors it has."""

    def __init__(self, keys: GgufKeys, shapes: Mapping[str, tuple[int, ...]], rope_divisors: Tensor | None) -> None:
        self.keys, self.shapes, self._rope_divisors = keys, shapes, rope_divisors
        # Layers for multi-token prediction come last, and take no part in a token's score.
        self.layers = keys.require("block_count") - keys.take("nextn_predict_layers", 0)
        self.hidden_size, self.heads = keys.require("embedding_length"), keys.require("attention.head_count")
        self.head_size = keys.take("attention.key_length") or self.hidden_size // self.heads
        self.context_length = keys.require("context_length")
        self.rope = rope_parameters(keys, context_length=self.context_length)

    def has(self, *tensors: str, layer: int = 0) -> bool:
        """Whether the layer has any of these."""
        return any(f"blk.{layer}.{tensor}" in self.shapes for tensor in tensors)

    def take_rope_divisors(self) -> Tensor | None:
        divisors, self._rope_divisors = self._rope_divisors, None
        return divisors


def gguf_config(
    metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_divisors: Tensor | None
) -> Any:
    """`shapes` are those of the file's tensors, by GGUF's names. `rope_divisors` is its tensor `rope_freqs`."""
    keys = GgufKeys(metadata)
    if "token_embd.weight" not in shapes:
        raise ModelError("the file has no token_embd.weight, so it is not a whole model")
    file = _File(keys, shapes, rope_divisors)
    settings = {
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "num_hidden_layers": file.layers,
        "hidden_size": file.hidden_size,
        "num_attention_heads": file.heads,
        "max_position_embeddings": file.context_length,
        "rms_norm_eps": keys.require("attention.layer_norm_rms_epsilon"),
        "rope_parameters": file.rope,
    }
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # the class's defaults are another's
    settings |= ARCHITECTURES[keys.architecture](file)

    keys.ignore("vocab_size", "attention.value_length")  # the tensors' shapes say the same, and are checked
    keys.allow("attention.causal", True)
    keys.allow("attention.rope_pattern", True)
    keys.allow("rope.dimension_count", file.head_size)
    keys.allow("rope.freq_base_swa", file.rope["rope_theta"])
    for key in ("expert_count", "expert_used_count", "pooling_type"):
        keys.allow(key, 0)
    keys.require_all_taken()
    if file.take_rope_divisors() is not None:
        raise ModelError(f"the file has rope_freqs, which a {settings['model_type']} model would not use")
    return transformers.AutoConfig.for_model(**settings)


def _attention(file: _File) -> Settings:
    return {"head_dim": file.head_size, "num_key_value_heads": file.keys.take("attention.head_count_kv", file.heads)}


def _dense(file: _File) -> Settings:
    return _attention(file) | {"intermediate_size": file.keys.require("feed_forward_length")}


def _experts(file: _File, *, count: str, size: str) -> Settings:
    """`count` and `size` are what this model's config calls the number of experts and their intermediate size."""
    return {
        count: file.keys.require("expert_count"),
        size: file.keys.require("expert_feed_forward_length"),
        "num_experts_per_tok": file.keys.require("expert_used_count"),
    }


def _llama_rope(file: _File) -> Settings:
    divisors = file.take_rope_divisors()
    return {} if divisors is None else {"rope_parameters": llama3_rope(file.rope, divisors, head_size=file.head_size)}


def _partial_rope(file: _File) -> Settings:
    share = {"partial_rotary_factor": file.keys.take("rope.dimension_count", file.head_size) / file.head_size}
    return share | {"rope_parameters": file.rope | share}


def _llama(file: _File) -> Settings:
    file.keys.ignore("attention.sliding_window")  # as llama.cpp does
    settings = _dense(file) | _llama_rope(file)
    if experts := file.keys.take("expert_count"):
        used = file.keys.require("expert_used_count")
        return settings | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
    return settings | {"model_type": "llama", "attention_bias": file.has("attn_q.bias", "attn_qkv.bias")}


def _llama4(file: _File) -> Settings:
    """Chunks of 8,192 tokens and the temperature of the layers without RoPE are fixed, here as in llama.cpp."""
    settings = (
        _attention(file) | _llama_rope(file) | _experts(file, count="num_local_experts", size="intermediate_size")
    )
    uses_rope = file.keys.take_list("attention.rope_pattern", file.layers)
    return settings | {
        "model_type": "llama4_text",
        "intermediate_size_mlp": file.keys.require("feed_forward_length"),
        "interleave_moe_layer_step": file.keys.require("interleave_moe_layer_step"),
        "no_rope_layers": uses_rope and [int(uses) for uses in uses_rope],  # despite its name, 1 is a layer with RoPE
        "use_qk_norm": settings["num_local_experts"] != 128,  # Maverick has none, and no key says so
    }


def _qwen(file: _File) -> Settings:
    file.keys.ignore("attention.sliding_window")  # as llama.cpp does
    return _dense(file) | {"model_type": file.keys.architecture}


def _qwen3_moe(file: _File) -> Settings:
    experts = _experts(file, count="num_experts", size="moe_intermediate_size")
    return _qwen(file) | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen35_mixers(file: _File) -> Settings:
    keys = file.keys
    interval = keys.take("full_attention_interval", 4)
    is_recurrent = keys.take_list("attention.recurrent_layers", file.layers)
    is_recurrent = is_recurrent or [(layer + 1) % interval != 0 for layer in range(file.layers)]
    keys.ignore("rope.dimension_sections")  # of an image's time, height and width, which are all one in text
    value_heads = keys.require("ssm.time_step_rank")
    return _partial_rope(file) | {
        "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
        "linear_conv_kernel_dim": keys.require("ssm.conv_kernel"),
        "linear_num_key_heads": keys.require("ssm.group_count"),
        "linear_key_head_dim": keys.require("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.require("ssm.inner_size") // value_heads,
    }


def _qwen35(file: _File) -> Settings:
    return _dense(file) | _qwen35_mixers(file) | {"model_type": "qwen3_5_text"}


def _qwen35_moe(file: _File) -> Settings:
    file.keys.ignore("feed_forward_length")  # no layer is dense
    settings = (
        _attention(file) | _qwen35_mixers(file) | _experts(file, count="num_experts", size="moe_intermediate_size")
    )
    return settings | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": file.keys.require("expert_shared_feed_forward_length"),
    }


def _gpt_oss(file: _File) -> Settings:
    file.keys.ignore("feed_forward_length")  # no layer is dense
    settings = _attention(file) | _experts(file, count="num_local_experts", size="intermediate_size")
    if file.rope["rope_type"] == "yarn":  # the model does not round the ends of YaRN's ramp; only newer files say so
        settings["rope_parameters"] = {"truncate": False} | file.rope
    return settings | {"model_type": "gpt_oss", "sliding_window": file.keys.require("attention.sliding_window")}


def _gemma(file: _File, *, layers_of_27b: int) -> Settings:
    is_27b = file.layers == layers_of_27b  # which alone scales its queries by something other than the head size
    settings = _dense(file) | {"query_pre_attn_scalar": file.hidden_size // file.heads if is_27b else file.head_size}
    for key in ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
        if value := file.keys.take(key):
            settings[key.removeprefix("attention.")] = value
    return settings


def _gemma2(file: _File) -> Settings:
    return _gemma(file, layers_of_27b=46) | {"model_type": "gemma2"}


def _two_ropes(file: _File, full_attention: dict[str, Any]) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": file.keys.take("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {"full_attention": full_attention, "sliding_attention": sliding}}


def _gemma3(file: _File) -> Settings:
    settings = _gemma(file, layers_of_27b=62) | _two_ropes(file, file.rope) | {"model_type": "gemma3_text"}
    if "sliding_window" not in settings:  # then no layer has one, nor the RoPE that goes with it
        settings["layer_types"] = ["full_attention"] * file.layers
    return settings


def _gemma4(file: _File) -> Settings:
    settings = _gemma4_attention(file) | {"model_type": "gemma4_text"}
    keys = file.keys
    if (sizes := keys.take_list("feed_forward_length", file.layers)) is None:
        raise keys.refusal("feed_forward_length")
    settings |= {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "final_logit_softcapping": keys.take("final_logit_softcapping") or None,
        "hidden_size_per_layer_input": keys.take("embedding_length_per_layer_input", 0),
    }
    if table := file.shapes.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = table[0]
    if file.has("ffn_gate_inp.weight"):
        settings |= _experts(file, count="num_experts", size="moe_intermediate_size") | {"enable_moe_block": True}
        settings["top_k_experts"] = settings.pop("num_experts_per_tok")
    keys.ignore("expert_feed_forward_length")
    return settings


def _gemma4_attention(file: _File) -> Settings:
    """The file's plain keys describe the layers with full attention, and transformers' those with a window."""
    keys = file.keys
    is_sliding = keys.take_list("attention.sliding_window_pattern", file.layers)
    if not is_sliding or is_sliding[-1] or not all(isinstance(flag, bool) for flag in is_sliding):
        raise keys.refusal("attention.sliding_window_pattern")
    if (divisors := file.take_rope_divisors()) is None:
        raise ModelError("the file has no rope_freqs.weight, which Gemma 4's full attention needs")
    kv_heads = keys.take_list("attention.head_count_kv", file.layers) or [file.heads] * file.layers
    first_full, sliding_head_size = is_sliding.index(False), keys.require("attention.key_length_swa")
    keys.allow("rope.dimension_count_swa", sliding_head_size)
    keys.ignore("attention.value_length_swa")
    return _two_ropes(file, proportional_rope(file.rope, divisors, head_size=file.head_size)) | {
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in is_sliding],
        "sliding_window": keys.require("attention.sliding_window"),
        "head_dim": sliding_head_size,
        "global_head_dim": file.head_size,
        "num_key_value_heads": kv_heads[is_sliding.index(any(is_sliding))],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not file.has("attn_v.weight", "attn_qkv.weight", layer=first_full),
        "num_kv_shared_layers": keys.take("attention.shared_kv_layers", 0),
    }


def _deepseek_experts(file: _File) -> Settings:
    """Dense layers, and then routed experts beside shared ones. GLM's are the same."""
    keys = file.keys
    return _experts(file, count="n_routed_experts", size="moe_intermediate_size") | {
        "intermediate_size": keys.require("feed_forward_length"),
        "first_k_dense_replace": keys.take("leading_dense_block_count", 0),
        "n_shared_experts": keys.require("expert_shared_count"),
        "routed_scaling_factor": keys.take("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.take("expert_weights_norm", False),
        "n_group": keys.take("expert_group_count") or 1,
        "topk_group": keys.take("expert_group_used_count") or 1,
    }


def _glm4_moe(file: _File) -> Settings:
    file.keys.allow("expert_gating_func", 0, _SIGMOID)
    settings = _attention(file) | _partial_rope(file) | _deepseek_experts(file)
    return settings | {
        "model_type": "glm4_moe",
        "attention_bias": file.has("attn_q.bias", "attn_qkv.bias"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def _deepseek(file: _File) -> Settings:
    """DeepSeek-V2 and V3, and the models built like them, differ only in how they route."""
    keys = file.keys
    # Newer files give the plain keys for attention over the latent, as one wide KV head.
    keys.ignore("attention.head_count_kv")
    rotated_size = keys.require("rope.dimension_count")
    settings: Settings = _deepseek_experts(file) | {
        "num_key_value_heads": file.heads,
        "q_lora_rank": keys.take("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.require("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated_size,
        "qk_nope_head_dim": (keys.take("attention.key_length_mla") or file.head_size) - rotated_size,
        "v_head_dim": keys.take("attention.value_length_mla") or keys.require("attention.value_length"),
    }
    is_glm_flash = file.layers in (47, 48) and file.shapes["token_embd.weight"][0] == 154_880  # as llama.cpp knows it
    gating = keys.take("expert_gating_func") or (_SIGMOID if is_glm_flash else _SOFTMAX)
    if gating == _SIGMOID:
        return settings | {"model_type": "deepseek_v3"}
    if gating != _SOFTMAX:
        raise keys.refusal("expert_gating_func")
    if settings["norm_topk_prob"]:  # transformers' DeepSeek-V2 would take no notice
        raise keys.refusal("expert_weights_norm")
    method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


ARCHITECTURES: dict[str, Callable[[_File], Settings]] = {
    "llama": _llama,
    "llama4": _llama4,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek,
}
