"""A PEFT adapter given by folder or hub name: its config and the headers of its weights."""

import json
import math
import re
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.weight_files import WeightFiles, read_tensors, require_one_model
from mmlu_fast.errors import ModelError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_EMBEDDING_OR_HEAD = re.compile(
    r"\.(embed_tokens|wte|embed_in|word_embeddings|shared|lm_head|embed_out)(\.base_layer)?\.weight$"
)


class Adapter:
    def __init__(self, name: str, revision: str | None, config_path: Path) -> None:
        self.name, self.revision, self.config_path = name, revision, config_path
        self.config: dict[str, Any] = json.loads(config_path.read_text(encoding="utf-8"))
        self.weights_path = self.file(_WEIGHT_FILES[0]) or self.file(_WEIGHT_FILES[1])
        self.base: str = self.config.get("base_model_name_or_path") or ""
        if not self.base:
            raise ModelError(f"{config_path} names no base model; load the adapter yourself and pass the model")
        self._require_one_model()

    @classmethod
    def find(cls, name: str, revision: str | None) -> Self | None:
        config_path = internals.optional_file(name, "adapter_config.json", revision)
        return None if config_path is None else cls(name, revision, config_path)

    def file(self, name: str) -> Path | None:
        return internals.optional_file(self.name, name, self.revision)

    @cached_property
    def has_tokenizer(self) -> bool:
        return self.file("tokenizer_config.json") is not None

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Of its tensors, by name."""
        if self.weights_path is None:
            raise ModelError(f"the adapter {self.name} has no {_WEIGHT_FILES[0]}")
        return {name: tensor.shape for name, tensor in read_tensors(self.weights_path).items()}

    @property
    def wraps_multimodal_class(self) -> bool:
        """Whether it was trained on a model's image-and-text class, which names its modules otherwise."""
        return any(".language_model." in name for name in self.shapes)

    def saved_vocabularies(self) -> set[int]:
        """The rows of the embeddings and the head, which peft saves whole if they were resized."""
        return {shape[0] for name, shape in self.shapes.items() if _EMBEDDING_OR_HEAD.search(name)}

    def nbytes(self, dtype: torch.dtype) -> int:
        """The most that its tensors take in a model of that dtype. peft upcasts LoRA's matrices to float32."""
        return sum(
            math.prod(shape) * (dtype.itemsize if _EMBEDDING_OR_HEAD.search(name) else torch.float32.itemsize)
            for name, shape in self.shapes.items()
        )

    def base_not_found(self, cause: object) -> ModelError:
        return ModelError(
            f"cannot find the adapter's base model {self.base}, which is base_model_name_or_path in "
            f"{self.config_path}. Set that to the base's folder or hub name ({cause})"
        )

    def _require_one_model(self) -> None:
        paths = [path for name in _WEIGHT_FILES if (path := Path(self.name, name)).is_file()]
        require_one_model(self.name, {path.name: partial(read_tensors, path) for path in paths})
        is_beside_its_base = Path(self.base).expanduser().resolve() == Path(self.name).resolve()
        if is_beside_its_base or self.file("config.json") is None:
            return
        if whole := WeightFiles(self.name, self.revision).present():
            raise ModelError(
                f"{self.name} holds both a whole model, in {whole[0]}, and an adapter for {self.base}, in "
                "adapter_config.json. Remove the one that is not to be scored, or load the other and pass the model"
            )
