"""Fields within fields, as columns with dotted names."""

from collections.abc import Container, Mapping
from string import ascii_uppercase
from typing import Any

_DEEPEST = 3


def flattened(
    fields: Mapping[str, Any], prefix: str = "", depth: int = 0, whole: Container[str] = ()
) -> dict[str, Any]:
    """`question.stem` for a mapping, and `choices.text` for a list of mappings.

    A mapping from A, B, ... stays whole, and so do the fields named in `whole`.
    """
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if not isinstance(value, str):
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
                value = {key: [item.get(key) for item in value] for key in value[0]}
        if isinstance(value, Mapping) and by_letter(value) is None and depth < _DEEPEST and name not in whole:
            flat |= flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def by_letter(value: Mapping[Any, Any]) -> list[Any] | None:
    """Its items in order, if its keys are A, B and so on."""
    items, letters = {str(key).strip().upper(): item for key, item in value.items()}, ascii_uppercase[: len(value)]
    return [items[letter] for letter in letters] if sorted(items) == list(letters) else None
