"""Writes a transformers model as llama.cpp's converter lays it out, with the gguf package."""

import json
import re

import gguf
import torch

from tests.gguf_layouts import ARCHITECTURES, gguf_settings, gguf_tensors


def write_gguf(model, tokenizer, path, kind="F32", *, rule="gpt-2", most_tensors=0, edit=None, **metadata):
    """With its matrices of that `kind`, and split into files of `most_tensors`. Returns the first file.

    The tokenizer is a byte-level one of transformers', or a SentencePiece processor. `edit` may change the dictionary
    of tensors in place. A key of `metadata` is set, or left out if its value is None.
    """
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most_tensors)
    if hasattr(tokenizer, "id_to_piece"):
        _add_sentencepiece(writer, tokenizer)
    else:
        _add_tokenizer(writer, tokenizer, config.vocab_size, rule)
    settings = {f"{architecture}.{key}": value for key, value in gguf_settings(config).items()}
    for key, value in (settings | metadata).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)

    tensors = dict(gguf_tensors(model, architecture))
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        blocks, stored = _quantised(name, values, kind)
        writer.add_tensor(name, blocks, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-0*.gguf")) if most_tensors else path


def round_as_stored(tensors, kind):
    """An `edit` that gives the tensors the values that they would have in a file of that kind."""
    for name, values in tensors.items():
        tensors[name] = torch.from_numpy(gguf.dequantize(*_quantised(name, values, kind)))


def _quantised(name, values, kind):
    is_matrix = values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
    stored = gguf.GGMLQuantizationType[kind if is_matrix and values.shape[-1] % 32 == 0 else "F32"]
    return gguf.quantize(values.detach().float().contiguous().numpy(), stored), stored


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
