"""The only module that uses transformers' private names. A rename there costs one feature, not every run."""

import copy
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers.utils import cached_file

from mmlu_fast.engine.runtime.failures import Failure

_ATTENTION = "_attn_implementation_internal"


def attention_name(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def implementations(config: Any) -> tuple[str | None, str | None]:
    """The implementations of attention and of experts, which `config.to_dict()` leaves out."""
    return attention_name(config), getattr(config, "_experts_implementation", None)


def attention_functions(config: Any) -> list[Any]:
    """The attention and mask functions that a config's choice stands for."""
    places = {"modeling_utils": "ALL_ATTENTION_FUNCTIONS", "masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS"}
    tables = [getattr(sys.modules.get(f"transformers.{module}"), name, {}) for module, name in places.items()]
    return [table[name] for table in tables if (name := attention_name(config)) in table]


def chooses_attention(config: Any) -> bool:
    return hasattr(config, _ATTENTION)


def set_attention(config: Any, name: str | None) -> None:
    """Unlike the public setter, this checks nothing and leaves the configs within alone."""
    vars(config)[_ATTENTION] = name


def attention_is_replaceable(model: Any) -> bool:
    if not (hasattr(model, "_can_set_attn_implementation") and chooses_attention(model.config)):
        raise Failure("this version of transformers chooses attention in a way that mmlu_fast does not know")
    return model._can_set_attn_implementation()


def supports_sdpa(model: Any) -> bool:
    return getattr(model, "_supports_sdpa", False)


def is_stateful(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def with_eager_experts(config: Any) -> Any:
    """A copy, under which a module of experts runs its own `forward` and not a kernel."""
    eager = copy.copy(config)
    vars(eager)["_experts_implementation_internal"] = "eager"
    return eager


def sums_its_experts(module: Any) -> bool:
    """Whether it is declared to be a weighted sum over stacked experts, which transformers itself may reorder."""
    declared = all(hasattr(module, name) for name in ("has_gate", "is_transposed", "num_experts"))
    return declared and not getattr(module, "_is_expert_parallel", False)


def is_llama4_mixture(module: Any) -> bool:
    """It weights an expert's input, not its output, and sends every token through every expert."""
    return type(module).__name__ == "Llama4TextMoe" and type(module).__module__.startswith("transformers.")


def has_quantiser(method: str) -> bool:
    table = getattr(importlib.import_module("transformers.quantizers.auto"), "AUTO_QUANTIZER_MAPPING", None)
    return table is None or any(name.startswith(method) for name in table)


def only_records_outputs(hook: Any) -> bool:
    """transformers leaves such hooks on a model that has once been asked for its hidden states."""
    return "output_capturing" in (getattr(hook, "__module__", None) or "")


def loaded_commit(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def mark_uninitialised(module: nn.Module) -> None:
    """Make `initialize_weights` visit the module again."""
    vars(module).pop("_is_hf_initialized", None)


def kept_in_float32(model: Any) -> Callable[[str], bool]:
    """Whether a parameter, by name, stays in float32 when the model is loaded in its dtype."""
    globs = model._get_dtype_plan(model.dtype) if hasattr(model, "_get_dtype_plan") else ()
    return lambda name: any(re.search(glob.replace("*", ".*"), name) for glob in globs)


def known_to_be_spare(model: Any, key: str) -> bool:
    """Whether the model's class lists this checkpoint key as one to ignore."""
    return any(re.search(pattern, key) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the model's class lists this tensor as one that a checkpoint need not hold."""
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def optional_file(source: str, name: str, revision: str | None) -> Path | None:
    """The path of a file in a folder or hub repository, downloaded if need be. None if there is no such file."""
    try:
        path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        if "does not appear to have a file named" not in str(error):
            raise
        return None
    return path and Path(path)


class Conversion(NamedTuple):
    """What becomes of a checkpoint's tensor as transformers loads it."""

    name: str  # of the parameter
    converter: Any  # None where it is only renamed
    pattern: str | None  # its role in the conversion


def conversions(model: Any, keys: list[str]) -> dict[str, Conversion]:
    """The conversion of each of a checkpoint's keys, in the order in which experts are stacked."""
    expected, found = model.state_dict(), {}
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
        if any(map(is_llama4_mixture, model.modules())):
            converters += _llama4_stacking(loading)
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected:
                plain, _ = loading.rename_source_key(key, [], [], model.base_model_prefix, expected)
                name, pattern = (plain, None) if plain in expected else (name, pattern)
            found[key] = Conversion(name=name, converter=by_pattern.get(pattern), pattern=pattern)
    except (ImportError, AttributeError, TypeError) as error:
        raise Failure(
            f"this version of transformers converts weights in a way that mmlu_fast does not know ({error})"
        ) from error
    return found


def _llama4_stacking(loading: Any) -> list[Any]:
    """compressed-tensors and bitsandbytes store Llama 4's experts one by one. transformers has no converter for it."""
    stack, transpose = loading.MergeModulelist(dim=0), loading.Transpose(1, 2)
    return [
        loading.WeightConverter(
            source_patterns=[f"feed_forward.experts.*.{source}.weight" for source in sources],
            target_patterns=f"feed_forward.experts.{target}",
            operations=operations,
        )
        for target, sources, operations in [
            ("gate_up_proj", ["gate_proj", "up_proj"], [stack, loading.Concatenate(dim=1), transpose]),
            ("down_proj", ["down_proj"], [stack, transpose]),
        ]
    ]


def convert(
    converter: Any, name: str, model: Any, parts: list[tuple[str, str | None, Callable[[], Any]]]
) -> dict[str, Any]:
    """The parameters that a converter makes of its parts: each a key, a pattern, and a way to load it."""
    converter = copy.deepcopy(converter)
    for key, pattern, load in parts:
        converter.add_tensor(name, key, pattern, load)
    made = converter.convert(name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
