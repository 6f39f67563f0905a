"""What a checkpoint's quantization_config says: the format's name and size, and whether we read it ourselves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mmlu_fast.engine.storage import compressed
from mmlu_fast.engine.storage.bnb import STATE, bnb_weights
from mmlu_fast.engine.storage.fp4 import mxfp4_weights
from mmlu_fast.engine.storage.integers import awq_weights, gptq_weights
from mmlu_fast.engine.storage.quantised import Quantised, Weight
from mmlu_fast.engine.storage.scaled import fp8_weights
from mmlu_fast.engine.storage.stored import FileTensor

Finder = Callable[[Mapping[str, FileTensor], Mapping[str, Any]], list[Quantised]]


class Format(NamedTuple):
    name: str
    bits: float | None  # about, for each weight of a layer and with the scales
    find: Finder | None  # None where only its own library can load it
    quantises_activations: bool = False  # a server would
    refusal: str | None = None  # why neither we nor transformers may load it


_OTHER_LAYOUTS = {"gptq_p", "marlin", "bitblas", "gemv", "gemv_fast", "llm-awq"}
FP8 = Format("fp8", 8.01, fp8_weights, True)


def quantisation_of(config: Any) -> dict[str, Any]:
    """A multimodal model may state it for its text side alone."""
    own, of_text = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config(decoder=True)))
    found = own or of_text or {}
    return found if isinstance(found, dict) else found.to_dict()


def method_of(config: Mapping[str, Any]) -> str:
    """bitsandbytes' early configs name none, and nor do MLX's."""
    early = config.get("load_in_4bit") or config.get("load_in_8bit")
    return _plain(config.get("quant_method", "bitsandbytes" if early else "one with no quant_method"))


def format_of(config: Mapping[str, Any]) -> Format | None:
    if not config:
        return None
    method, bits, group = method_of(config), config.get("bits"), config.get("group_size") or -1
    if method in ("fp8", "fbgemm_fp8"):
        return FP8
    if method == "mxfp4":
        return Format("mxfp4", 4.25, mxfp4_weights)
    if method in ("gptq", "awq"):
        find = (gptq_weights if method == "gptq" else awq_weights) if _is_usual_layout(method, config) else None
        refusal = "is rotated at run time, which only gptqmodel's own loader does" if config.get("rotation") else None
        size = bits and bits + (16 + bits) / group * (group > 0)
        return Format(f"{method} {bits}-bit", size, find, bool(config.get("activation")), refusal)
    if method == "bitsandbytes":
        if not config.get("load_in_4bit"):
            return Format("bitsandbytes int8", 8.01, None)
        size = 4.13 if config.get("bnb_4bit_use_double_quant") else 4.5
        return Format(f"bitsandbytes {config.get('bnb_4bit_quant_type', 'fp4')}", size, bnb_weights)
    if method == "compressed-tensors":
        groups = compressed.schemes(config)
        weights = [group["weights"] for group in groups if group.get("weights")]
        kinds = "+".join(dict.fromkeys(f"{_plain(own.get('type', 'int'))}{own['num_bits']}" for own in weights))
        sizes = [own["num_bits"] + (16 / max(own["group_size"], 32) if own.get("group_size") else 0) for own in weights]
        narrows = any(group.get("input_activations") for group in groups) or bool(config.get("kv_cache_scheme"))
        find = compressed.compressed_weights if compressed.is_readable(config) else None
        return Format(f"{method} {kinds}".strip(), max(sizes, default=None), find, narrows)
    return Format(method, bits or config.get("nbits"), None)


def find_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Weight]:
    """By the names that the same model would have unquantised. FP8 needs no config to be recognised."""
    find = (format_of(config) or FP8).find
    packed = find(tensors, config) if find else []
    taken = {part.name for weight in packed for part in weight.parts}
    notes = {key for key in tensors if packed and (STATE in key or key.endswith(".weight_shape"))}
    rest: dict[str, Weight] = {key: tensor for key, tensor in tensors.items() if key not in taken and key not in notes}
    return rest | {weight.name: weight for weight in packed}


def _is_usual_layout(method: str, config: Mapping[str, Any]) -> bool:
    """Others have tensors of the same names and shapes, with the bits in another order."""
    layouts = {_plain(config[key]) for key in ("checkpoint_format", "format", "version") if config.get(key)}
    widths = {own.get("bits", config.get("bits")) for own in (config, *(config.get("dynamic") or {}).values())}
    usual, usual_widths = ({"gptq", "gptq_v2"}, {2, 3, 4, 8}) if method == "gptq" else ({"gemm"}, {4})
    known = (not layouts or bool(layouts & usual)) and not layouts & _OTHER_LAYOUTS
    return known and widths <= usual_widths and config.get("pack_dtype", "int32") == "int32"


def _plain(value: Any) -> str:
    """A loaded model's config holds enumerations."""
    return str(getattr(value, "value", value)).lower()
