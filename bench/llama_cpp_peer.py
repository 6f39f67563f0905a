"""llama.cpp at its best: flash attention, a subject's prefix decoded once, and questions batched as its sequences.

It is given tokens, and its model is loaded beforehand, so only decoding and reading the logits are timed.
"""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import gguf
import llama_cpp as lc
import numpy as np
import torch

FORMATS = ("F32", "BF16", "Q8_0", "Q4_0")
_SEQUENCES = 32
_BATCH_TOKENS = 512
_SILENT = lc.llama_log_callback(lambda *_: None)


def write_gguf(model, path: Path, kind: str) -> Path:
    """A Llama, with its matrices in that format and no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not half against half
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaCpp:
    def __init__(self, context, batch, vocabulary: int) -> None:
        self._context, self._batch, self._vocabulary = context, batch, vocabulary

    def logprobs(self, prompts: Sequence[Sequence[int]], letters: Sequence[int]) -> torch.Tensor:
        """[questions, choices] for one subject's prompts."""
        memory, rows = lc.llama_get_memory(self._context), []
        shared = min(len(os.path.commonprefix(prompts)), min(map(len, prompts)) - 1)
        lc.llama_memory_clear(memory, False)
        self._decode([prompts[0][:shared]], 0, first_sequence=0)
        for group in _groups([prompt[shared:] for prompt in prompts]):
            for sequence in range(1, len(group) + 1):
                lc.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
            rows.append(self._decode(group, shared, first_sequence=1).log_softmax(1)[:, letters])
            for sequence in range(1, len(group) + 1):
                lc.llama_memory_seq_rm(memory, sequence, -1, -1)
        return torch.cat(rows)

    def _decode(self, sequences, start: int, first_sequence: int) -> torch.Tensor:
        """The logits after each."""
        batch, at = self._batch, 0
        for number, tokens in enumerate(sequences, first_sequence):
            for offset, token in enumerate(tokens):
                batch.token[at], batch.pos[at], batch.logits[at] = token, start + offset, offset == len(tokens) - 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
                at += 1
        batch.n_tokens = at
        if status := lc.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(lc.llama_get_logits(self._context), (len(sequences), self._vocabulary))
        return torch.from_numpy(logits)


@contextmanager
def loaded(path: Path, longest: int) -> Iterator[LlamaCpp]:
    lc.llama_log_set(_SILENT, ctypes.c_void_p())
    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(os.fsencode(path), lc.llama_model_default_params())
    settings = lc.llama_context_default_params()
    settings.n_ctx = settings.n_batch = longest + _BATCH_TOKENS
    settings.n_ubatch, settings.n_seq_max, settings.kv_unified = _BATCH_TOKENS, _SEQUENCES + 1, True
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = lc.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context, batch = lc.llama_init_from_model(model, settings), lc.llama_batch_init(settings.n_batch, 0, 1)
    try:
        yield LlamaCpp(context, batch, lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model)))
    finally:
        lc.llama_batch_free(batch)
        lc.llama_free(context)
        lc.llama_model_free(model)


def _groups(endings):
    group = []
    for ending in endings:
        if group and (len(group) == _SEQUENCES or sum(map(len, group)) + len(ending) > _BATCH_TOKENS):
            yield group
            group = []
        group.append(ending)
    yield group
