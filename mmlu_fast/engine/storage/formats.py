"""What a checkpoint's quantization_config says: the format's name and size, and whether we read it ourselves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mmlu_fast.engine.storage import compressed, modelopt
from mmlu_fast.engine.storage.bnb import STATE, bnb_weights
from mmlu_fast.engine.storage.fp4 import mxfp4_weights
from mmlu_fast.engine.storage.integers import awq_weights, gptq_weights
from mmlu_fast.engine.storage.quantised import Quantised, Weight
from mmlu_fast.engine.storage.scaled import fp8_weights
from mmlu_fast.engine.storage.stored import FileTensor

Finder = Callable[[Mapping[str, FileTensor], Mapping[str, Any]], list[Quantised]]


class Format(NamedTuple):
    name: str
    bits: float | None  # roughly, for each weight of a layer, scales included
    find: Finder | None  # None where only its maker's library can load it
    quantises_activations: bool = False  # on a server; we never do
    refusal: str | None = None  # why neither we nor transformers may load it
    expert_bits: float | None = None  # where a mixture's routed experts have another size than the rest


_OTHER_LAYOUTS = {"gptq_p", "marlin", "bitblas", "gemv", "gemv_fast", "llm-awq"}
FP8 = Format("fp8", bits=8.01, find=fp8_weights, quantises_activations=True)


def quantisation_of(config: Any) -> dict[str, Any]:
    """A model's quantization_config, which a multimodal model may state for its text side alone."""
    text_config = config.get_text_config(decoder=True)
    found = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None) or {}
    found = found if isinstance(found, dict) else found.to_dict()
    expert_dtype = getattr(text_config, "expert_dtype", None)  # DeepSeek states it beside the rest, or among it
    return {"expert_dtype": expert_dtype} | found if found and expert_dtype else found


def method_of(config: Mapping[str, Any]) -> str:
    """Its quant_method. bitsandbytes' early configs name none, and nor do MLX's."""
    if modelopt.is_modelopt(config):
        return "modelopt"
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    return _plain(config.get("quant_method", "bitsandbytes" if is_bitsandbytes else "one with no quant_method"))


def format_of(config: Mapping[str, Any]) -> Format | None:
    """The format that a quantization_config describes, or None if that is empty."""
    if not config:
        return None
    method = method_of(config)
    if method in ("fp8", "fbgemm_fp8"):
        return FP8._replace(name="fp8+fp4", expert_bits=4.25) if config.get("expert_dtype") == "fp4" else FP8
    if method == "modelopt":
        return _modelopt_format(config)
    if method == "mxfp4":
        return Format("mxfp4", bits=4.25, find=mxfp4_weights)
    if method in ("gptq", "awq"):
        return _gptq_or_awq_format(method, config)
    if method == "bitsandbytes":
        if not config.get("load_in_4bit"):
            return Format("bitsandbytes int8", bits=8.01, find=None)
        bits = 4.13 if config.get("bnb_4bit_use_double_quant") else 4.5
        return Format(f"bitsandbytes {config.get('bnb_4bit_quant_type', 'fp4')}", bits=bits, find=bnb_weights)
    if method == "compressed-tensors":
        return _compressed_tensors_format(config)
    return Format(method, bits=config.get("bits") or config.get("nbits"), find=None)


def find_weights(tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Weight]:
    """The weights, by the names that the same model would have unquantised. FP8 needs no config to be recognised."""
    find = (format_of(config) or FP8).find
    quantised = find(tensors, config) if find else []
    taken = {part.name for weight in quantised for part in weight.parts}
    if quantised:  # these tensors only describe a weight
        taken |= {key for key in tensors if STATE in key or key.endswith(".weight_shape")}
    plain: dict[str, Weight] = {key: tensor for key, tensor in tensors.items() if key not in taken}
    return plain | {weight.name: weight for weight in quantised}


def _gptq_or_awq_format(method: str, config: Mapping[str, Any]) -> Format:
    code_bits, group_size = config.get("bits"), config.get("group_size") or -1
    bits = code_bits
    if code_bits and group_size > 0:  # each group has a 16-bit scale and a zero
        bits = code_bits + (16 + code_bits) / group_size
    find = gptq_weights if method == "gptq" else awq_weights
    return Format(
        f"{method} {code_bits}-bit",
        bits=bits,
        find=find if _is_usual_layout(method, config) else None,
        quantises_activations=bool(config.get("activation")),
        refusal="is rotated at run time, which only gptqmodel's own loader does" if config.get("rotation") else None,
    )


def _compressed_tensors_format(config: Mapping[str, Any]) -> Format:
    groups = compressed.schemes(config)
    names, bits = [], []
    for scheme in (group["weights"] for group in groups if group.get("weights")):
        names.append(f"{_plain(scheme.get('type', 'int'))}{scheme['num_bits']}")
        scale_bits = 16 / max(scheme["group_size"], 32) if scheme.get("group_size") else 0
        bits.append(scheme["num_bits"] + scale_bits)
    quantises_inputs = any(group.get("input_activations") for group in groups)
    return Format(
        f"compressed-tensors {'+'.join(dict.fromkeys(names))}".strip(),
        bits=max(bits, default=None),
        find=compressed.compressed_weights if compressed.is_readable(config) else None,
        quantises_activations=quantises_inputs or bool(config.get("kv_cache_scheme")),
    )


def _modelopt_format(config: Mapping[str, Any]) -> Format:
    names, settings = modelopt.algorithms_of(config), modelopt.settings_of(config)
    name = f"modelopt {'+'.join(names).lower()}".strip()
    if not set(names) <= modelopt.ALGORITHMS.keys():
        return Format(name, bits=None, find=None)
    algorithms = [modelopt.ALGORITHMS[name] for name in names]
    quantises_kv_cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    stated = {"scale_fmt": "ue8m0", "weight_block_size": [settings.get("group_size") or 128] * 2}
    return Format(
        name,
        bits=max((algorithm.bits for algorithm in algorithms), default=None),
        expert_bits=min((algorithm.bits for algorithm in algorithms), default=None),
        find=lambda tensors, _: fp8_weights(tensors, stated),
        quantises_activations=quantises_kv_cache or any(algorithm.quantises_activations for algorithm in algorithms),
    )


def _is_usual_layout(method: str, config: Mapping[str, Any]) -> bool:
    """Other layouts have tensors of the same names and shapes, with the bits in another order."""
    layouts = {_plain(config[key]) for key in ("checkpoint_format", "format", "version") if config.get(key)}
    overrides = (config.get("dynamic") or {}).values()  # for some of the layers
    bits = {settings.get("bits", config.get("bits")) for settings in (config, *overrides)}
    usual_layouts, usual_bits = ({"gptq", "gptq_v2"}, {2, 3, 4, 8}) if method == "gptq" else ({"gemm"}, {4})
    is_known = (not layouts or bool(layouts & usual_layouts)) and not layouts & _OTHER_LAYOUTS
    return is_known and bits <= usual_bits and config.get("pack_dtype", "int32") == "int32"


def _plain(value: Any) -> str:
    """A loaded model's config holds enumerations."""
    return str(getattr(value, "value", value)).lower()
