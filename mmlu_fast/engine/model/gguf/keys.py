"""A GGUF file's settings for its model. Each is taken out as it is understood, and any that is left is an error."""

from collections.abc import Mapping
from typing import Any

from mmlu_fast.errors import ModelError

_NOT_OF_THE_MODEL = {"general", "tokenizer", "split", "quantize"}


class GgufKeys:
    """The keys that begin with the architecture's name, without that name."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.architecture: str = metadata["general.architecture"]
        self._left: dict[str, Any] = {}
        for key, value in metadata.items():
            owner, _, rest = key.partition(".")
            if owner == self.architecture:
                self._left[rest] = value
            # Publishers sign their files with text under their own names. Anything else may change the arithmetic.
            elif owner not in _NOT_OF_THE_MODEL and not isinstance(value, str):
                raise cannot_follow(key, value)
        self._stated = dict(self._left)

    def take(self, key: str, default: Any = None) -> Any:
        """A setting that is the same in every layer."""
        value = self._left.pop(key, default)
        if not isinstance(value, list):
            return value
        if len(set(value)) != 1:
            raise self.refusal(key)
        return value[0]

    def require(self, key: str) -> Any:
        if key not in self._left:
            raise ModelError(f"the file does not set {self.architecture}.{key}")
        return self.take(key)

    def take_list(self, key: str, length: int) -> list[Any] | None:
        """The first `length` values of a setting, such as one for each layer. A single value stands for them all."""
        if (value := self._left.pop(key, None)) is None:
            return None
        values = value[:length] if isinstance(value, list) else [value] * length
        if len(values) != length:
            raise self.refusal(key)
        return values

    def allow(self, key: str, *values: Any) -> None:
        """The file may set this, but only to one of these values."""
        if key in self._left and self.take(key) not in values:
            raise self.refusal(key)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._left.pop(key, None)

    def refusal(self, key: str) -> ModelError:
        if key not in self._stated:
            return ModelError(f"the file does not set {self.architecture}.{key}")
        return cannot_follow(f"{self.architecture}.{key}", self._stated[key])

    def require_all_taken(self) -> None:
        if self._left:
            raise self.refusal(min(self._left))


def cannot_follow(key: str, value: Any) -> ModelError:
    return ModelError(
        f"the file sets {key} to {value!r:.80}, which mmlu_fast cannot follow in GGUF. "
        "Use the model's safetensors checkpoint"
    )
