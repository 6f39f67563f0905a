"""Writes a transformers model as llama.cpp's converter lays it out, with the gguf package."""

import json
import re

import gguf
import torch

ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def write_gguf(model, tokenizer, path, kind="F32", *, rule="gpt-2", most_tensors=0, **metadata):
    """With its matrices of that `kind`, and split into files of `most_tensors`. Returns the first file.

    The tokenizer is a byte-level one of transformers', or a SentencePiece processor.
    """
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most_tensors)
    _add_settings(writer, config)
    if hasattr(tokenizer, "id_to_piece"):
        _add_sentencepiece(writer, tokenizer)
    else:
        _add_tokenizer(writer, tokenizer, config.vocab_size, rule)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in _tensors(model, architecture):
        narrow = values.ndim > 1 and "gate_inp" not in name
        stored = gguf.GGMLQuantizationType[kind if narrow else "F32"]
        writer.add_tensor(name, gguf.quantize(values.detach().float().contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-0*.gguf")) if most_tensors else path


def _add_settings(writer, config):
    rope, stated = config.rope_parameters.get("full_attention", config.rope_parameters), config.to_dict()
    for add, value in [
        (writer.add_context_length, config.max_position_embeddings),
        (writer.add_embedding_length, config.hidden_size),
        (writer.add_feed_forward_length, config.intermediate_size),
        (writer.add_block_count, config.num_hidden_layers),
        (writer.add_head_count, config.num_attention_heads),
        (writer.add_head_count_kv, config.num_key_value_heads),
        (writer.add_key_length, config.head_dim),
        (writer.add_value_length, config.head_dim),
        (writer.add_layer_norm_rms_eps, config.rms_norm_eps),
        (writer.add_rope_freq_base, rope["rope_theta"]),
        (writer.add_expert_count, stated.get("num_local_experts") or stated.get("num_experts")),
        (writer.add_expert_used_count, stated.get("num_experts_per_tok")),
        (writer.add_expert_feed_forward_length, stated.get("moe_intermediate_size")),
        (writer.add_sliding_window, stated.get("sliding_window")),
        (writer.add_attn_logit_softcapping, stated.get("attn_logit_softcapping")),
        (writer.add_final_logit_softcapping, stated.get("final_logit_softcapping")),
    ]:
        if value:
            add(value)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_tokenizer(writer, tokenizer, size, rule):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer))) + [f"[PAD{i}]" for i in range(len(tokenizer), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if i in tokenizer.added_tokens_decoder else 1 for i in range(size)])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _add_sentencepiece(writer, processor):
    ids = range(processor.vocab_size())

    def token_type(i):
        if processor.is_byte(i):
            return gguf.TokenType.BYTE
        if processor.is_unknown(i):
            return gguf.TokenType.UNKNOWN
        return gguf.TokenType.CONTROL if processor.is_control(i) else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("llama")
    writer.add_token_list([processor.id_to_piece(i) for i in ids])
    # As in Llama 2, runs of spaces come last and share one score.
    writer.add_token_scores(
        [-1e9 if re.fullmatch("▁▁+", processor.id_to_piece(i)) else processor.get_score(i) for i in ids]
    )
    writer.add_token_types([token_type(i) for i in ids])
    writer.add_bos_token_id(processor.bos_id())
    writer.add_eos_token_id(processor.eos_id())


def _tensors(model, architecture):
    config = model.config
    names = gguf.get_tensor_name_map(next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), 99)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
    for name, values in model.named_parameters():
        if experts := re.fullmatch(r"model.layers.(\d+).mlp.experts.(\w+)_proj", name):
            parts = experts[2].split("_")
            for part, own in zip(parts, values.chunk(len(parts), 1), strict=True):
                yield f"blk.{experts[1]}.ffn_{part}_exps.weight", own
            continue
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        is_offset = architecture.startswith("gemma") and name.endswith("norm.weight")
        yield names.get_name(name, [".weight", ".bias"]), values + is_offset
