"""A config.json that states its RoPE twice: as `rope_parameters`, and by the keys that came before transformers 5.

Model cards tell users to add `rope_scaling` by hand. transformers then drops `rope_parameters`, and with it the theta.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from mmlu_fast.errors import ModelError

_TYPE_KEYS = ("rope_type", "type")
_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor")


def merge_rope_spellings(config: Any, stated: Mapping[str, Any], path: Path) -> None:
    """Make `config` hold the settings of both spellings, or raise if they contradict each other.

    `stated` is the JSON in `path` that transformers built `config` from. Sub-configs are treated in the same way.
    """
    for name, value in stated.items():
        if isinstance(value, dict) and isinstance(sub_config := vars(config).get(name), PreTrainedConfig):
            merge_rope_spellings(sub_config, value, path)

    parameters, scaling = stated.get("rope_parameters"), stated.get("rope_scaling")
    loaded = getattr(config, "rope_parameters", None)
    if not parameters or not loaded:
        return
    by_layer_type = {name: value for name, value in parameters.items() if isinstance(value, dict)}
    if by_layer_type:
        # Only the model's own config class knows which layers `rope_scaling` is meant for.
        if scaling and not by_layer_type.keys() <= loaded.keys():
            raise ModelError(
                f"{path} has rope_parameters for each type of layer, and rope_scaling does not say which it is "
                "for. Move its settings into rope_parameters"
            )
        return

    current = _settings(parameters)
    top_level = {key: stated.get(key) for key in _TOP_LEVEL_KEYS}
    for spelling, older in (("rope_scaling", scaling or {}), ("the top level", top_level)):
        for key, value in _settings(older).items():
            if current.get(key, value) != value:
                raise ModelError(
                    f"{path} gives {key} as {current[key]!r} in rope_parameters and as {value!r} in {spelling}. "
                    "Delete the one that is wrong"
                )
    if scaling:
        loaded.update(current)


def _settings(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Those that have a value. The type has one name, and is left out if it is the default."""
    settings = {key: value for key, value in rope.items() if value is not None and key not in _TYPE_KEYS}
    rope_type = rope.get("rope_type") or rope.get("type")
    if rope_type not in (None, "default", "mrope"):  # transformers reads "mrope" as the default
        settings["rope_type"] = rope_type
    return settings
