"""A GGUF file, or one split into several, as a checkpoint under transformers' names."""

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from mmlu_fast.engine.model.checkpoint import Checkpoint, explained
from mmlu_fast.engine.model.gguf_config import ARCHITECTURES, gguf_config
from mmlu_fast.engine.model.gguf_tokenizer import end_of_turn_tokens, gguf_tokenizer
from mmlu_fast.engine.storage.formats import Format
from mmlu_fast.engine.storage.ggml import ggml_weight, without_rope_permutation
from mmlu_fast.engine.storage.quantised import Weight, transformed
from mmlu_fast.engine.storage.stored import FileTensor, LocalFile, Stamp, damaged, read_whole
from mmlu_fast.errors import ModelError, UsageError, import_extra

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_IN_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class _ExpertNames(NamedTuple):
    qwen: str
    mixtral: str


_EXPERTS = {
    "ffn_gate_exps": _ExpertNames(qwen="mlp.experts.{}.gate_proj", mixtral="block_sparse_moe.experts.{}.w1"),
    "ffn_up_exps": _ExpertNames(qwen="mlp.experts.{}.up_proj", mixtral="block_sparse_moe.experts.{}.w3"),
    "ffn_down_exps": _ExpertNames(qwen="mlp.experts.{}.down_proj", mixtral="block_sparse_moe.experts.{}.w2"),
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, revision: str | None) -> None:
        if revision:
            raise UsageError(f"{name} is a file, so it has no revision")
        self._paths = _split_files(Path(name).expanduser())
        self.name, self.commit, self.revision, self.trust_remote_code = str(self._paths[0]), None, None, False
        self._stamps = {path: Stamp.of(path.stat()) for path in self._paths}
        self._gguf, self._stored = import_extra("gguf", "gguf"), dict[str, Weight]()
        self._bytes_by_type: Counter[str] = Counter()
        self._metadata, *_ = (self._read(path) for path in self._paths)
        self._architecture = str(self._metadata.get("general.architecture"))
        if self._architecture not in ARCHITECTURES:
            raise ModelError(
                f"{name} holds a {self._architecture} model, and GGUF is read only for {', '.join(ARCHITECTURES)}. "
                "Use the model's safetensors checkpoint"
            )
        with explained(f"read the config of {name}"):
            stored: Any = self._stored.pop("rope_freqs.weight", None)
            factors = stored and read_whole([stored])[stored]
            self.config = gguf_config(self._metadata, {key: w.shape for key, w in self._stored.items()}, factors)

    @cached_property
    def format(self) -> Format:
        number = self._metadata.get("general.file_type")
        stated = next((kind.name for kind in self._gguf.LlamaFileType if kind == number), None)
        kind = stated.partition("_")[2] if stated else self._bytes_by_type.most_common(1)[0][0]
        is_quantised = bool(self._bytes_by_type.keys() - {"F32", "F16", "BF16"})
        # `weights` has the quantised ones already, so there is nothing left to find.
        return Format(f"gguf {kind}", bits=None, find=lambda *_: [], quantises_activations=is_quantised)

    @cached_property
    def tensors(self) -> dict[str, FileTensor]:
        parts = ((key, part) for key, weight in self._stored.items() for part in weight.parts)
        return {key: part for key, part in parts if isinstance(part, FileTensor)}

    @cached_property
    def weights(self) -> dict[str, Weight]:
        is_gemma, is_mixtral = self._architecture.startswith("gemma"), self.config.model_type == "mixtral"
        in_layer = dict(_IN_LAYER)
        if is_gemma:
            in_layer |= _IN_GEMMA
        if is_mixtral:
            in_layer["ffn_gate_inp"] = "block_sparse_moe.gate"

        found: dict[str, Weight] = {}
        for key, weight in self._stored.items():
            *layer, part, leaf = key.removeprefix("blk.").split(".")  # blk.7.attn_q.weight, or output.weight
            prefix, modules = (f"model.layers.{layer[0]}.", in_layer) if layer else ("", _OUTSIDE_LAYERS)
            if is_gemma and part.endswith("norm"):  # stored with the 1 added that the model adds
                weight = transformed(weight, lambda values: values - 1)
            if self._architecture == "llama" and part in ("attn_q", "attn_k"):
                weight = without_rope_permutation(weight, self.config.head_dim)
            if part in _EXPERTS:
                module = _EXPERTS[part].mixtral if is_mixtral else _EXPERTS[part].qwen
                for expert in range(weight.shape[0]):
                    found[f"{prefix}{module.format(expert)}.{leaf}"] = _one_expert(weight, expert)
            elif len(layer) > 1 or part not in modules:
                raise ModelError(f"{self.name} has {key}, which a {self.config.model_type} model would not use")
            else:
                found[f"{prefix}{modules[part]}.{leaf}"] = weight
        return {key: replace(weight, name=key) for key, weight in found.items()}  # type: ignore[type-var]

    @cached_property
    def generation_config(self) -> Any:
        with explained(f"read the tokenizer of {self.name}"):
            return transformers.GenerationConfig(eos_token_id=end_of_turn_tokens(self._metadata) or None)

    def tokenizer(self, *, auto_tokenizer: bool = False) -> Any:
        with explained(f"read the tokenizer of {self.name}"):
            return gguf_tokenizer(self._metadata, self._paths[0], auto_tokenizer=auto_tokenizer)

    def _read(self, path: Path) -> dict[str, Any]:
        """Record where one file's tensors lie, and return its metadata."""
        file = LocalFile(path, self._stamps[path])
        try:
            reader = self._gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError) as error:
            raise damaged(path, error) from None
        if reader.byte_order != "I":
            raise ModelError(f"{path} is for a machine with the other byte order")
        for tensor in reader.tensors:
            shape, offset = tuple(reversed(tensor.shape.tolist())), int(tensor.data_offset)
            self._stored[tensor.name] = ggml_weight(tensor.name, tensor.tensor_type, shape, file, offset)
            self._bytes_by_type[tensor.tensor_type.name] += int(tensor.n_bytes)
        return {key: field.contents() for key, field in reader.fields.items()}


def _split_files(path: Path) -> list[Path]:
    """All the parts of a model, given any one of them."""
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        paths = [path.with_name(f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf") for i in range(int(split[2]))]
    if absent := [part for part in (path, *paths) if not part.is_file()]:
        raise ModelError(f"there is no GGUF file at {absent[0]}")
    return paths


def _one_expert(stacked: Any, index: int) -> Weight:
    one = stacked.rows(index, index + 1)
    if isinstance(one, FileTensor):
        return replace(one, shape=one.shape[1:])
    return replace(one, shape=one.shape[1:], parts=tuple(replace(p, shape=p.shape[1:]) for p in one.parts))
