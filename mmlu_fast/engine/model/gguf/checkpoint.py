"""A GGUF file, or one split into several, as a checkpoint under transformers' names."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from mmlu_fast.engine.model.checkpoint import Checkpoint, explained
from mmlu_fast.engine.model.gguf.config import ARCHITECTURES, gguf_config
from mmlu_fast.engine.model.gguf.header import read_gguf_header
from mmlu_fast.engine.model.gguf.tokenizer import end_of_turn_tokens, gguf_tokenizer
from mmlu_fast.engine.model.gguf.weights import gguf_weights, split_name
from mmlu_fast.engine.storage.formats import Format
from mmlu_fast.engine.storage.quantised import Weight
from mmlu_fast.engine.storage.rearranged import Rearranged
from mmlu_fast.engine.storage.stored import FileTensor, LocalFile, Stamp, read_whole
from mmlu_fast.errors import ModelError, UsageError, import_extra


class GgufCheckpoint(Checkpoint):
    may_omit_buffers = True  # llama.cpp runs without a router's bias or a layer's scale

    def __init__(self, name: str, revision: str | None) -> None:
        if revision:
            raise UsageError(f"{name} is a file, so it has no revision")
        self._paths = _split_files(Path(name).expanduser())
        self.name, self.commit, self.revision, self.trust_remote_code = str(self._paths[0]), None, None, False
        self._stamps = {path: Stamp.of(path.stat()) for path in self._paths}
        headers = [read_gguf_header(LocalFile(path, stamp)) for path, stamp in self._stamps.items()]
        self._metadata = headers[0].metadata
        self._architecture = str(self._metadata.get("general.architecture"))
        if self._architecture not in ARCHITECTURES:
            raise ModelError(
                f"{name} holds a {self._architecture} model, and GGUF is read only for {', '.join(ARCHITECTURES)}. "
                "Use the model's safetensors checkpoint"
            )

        stored: dict[str, Any] = {}
        self._bytes_by_type: Counter[str] = Counter()
        for header in headers:
            if twice := sorted(stored.keys() & header.weights.keys()):
                raise ModelError(f"two parts of {name} hold {twice[0]}, so they are not of one split")
            stored |= header.weights
            for key, weight in header.weights.items():
                self._bytes_by_type[header.block_types[key]] += weight.nbytes
        with explained(f"read the config of {name}"):
            rope_freqs = stored.pop("rope_freqs.weight", None)
            self.config = gguf_config(
                self._metadata,
                shapes={key: weight.shape for key, weight in stored.items()},
                rope_divisors=rope_freqs and read_whole([rope_freqs])[rope_freqs],
            )
            prediction_layers = range(
                self.config.num_hidden_layers, self._metadata[f"{self._architecture}.block_count"]
            )
            self._stored = {key: w for key, w in stored.items() if split_name(key)[0] not in prediction_layers}

    @cached_property
    def format(self) -> Format:
        number = self._metadata.get("general.file_type")
        stated = next((kind.name for kind in import_extra("gguf", "gguf").LlamaFileType if kind == number), None)
        kind = stated.partition("_")[2] if stated else self._bytes_by_type.most_common(1)[0][0]
        is_quantised = bool(self._bytes_by_type.keys() - {"F32", "F16", "BF16"})
        # `weights` has the quantised ones already, so there is nothing left to find.
        return Format(f"gguf {kind}", bits=None, find=lambda *_: [], quantises_activations=is_quantised)

    @cached_property
    def tensors(self) -> dict[str, FileTensor]:
        parts = ((key, part) for key, weight in self._stored.items() for part in weight.parts)
        return {key: part for key, part in parts if isinstance(part, FileTensor)}

    @cached_property
    def weights(self) -> Mapping[str, Weight | Rearranged]:
        with explained(f"read the weights of {self.name}"):
            return gguf_weights(self._stored, self._architecture, self.config)

    @cached_property
    def generation_config(self) -> Any:
        with explained(f"read the tokenizer of {self.name}"):
            return transformers.GenerationConfig(eos_token_id=end_of_turn_tokens(self._metadata) or None)

    def tokenizer(self, *, auto_tokenizer: bool = False) -> Any:
        with explained(f"read the tokenizer of {self.name}"):
            return gguf_tokenizer(self._metadata, self._paths[0], auto_tokenizer=auto_tokenizer)


def _split_files(path: Path) -> list[Path]:
    """All the parts of a model, given any one of them."""
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        paths = [path.with_name(f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf") for i in range(int(split[2]))]
    if absent := [part for part in (path, *paths) if not part.is_file()]:
        raise ModelError(f"there is no GGUF file at {absent[0]}")
    return paths
