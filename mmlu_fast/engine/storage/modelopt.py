"""What NVIDIA ModelOpt says of the checkpoints that it exports. Their tensors are found as FP8's are."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Algorithm(NamedTuple):
    bits: float  # for each weight, scales included
    quantises_activations: bool


# Its other algorithms scale a projection's inputs or add a low-rank term, or hold integers.
ALGORITHMS = {
    "FP8": Algorithm(bits=8.01, quantises_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm(bits=8.01, quantises_activations=True),
    "FP8_PB_WO": Algorithm(bits=8.01, quantises_activations=False),
    "MXFP8": Algorithm(bits=8.25, quantises_activations=True),
    "NVFP4": Algorithm(bits=4.5, quantises_activations=True),
    "W4A16_NVFP4": Algorithm(bits=4.5, quantises_activations=False),
    "MXFP4": Algorithm(bits=4.25, quantises_activations=True),
    "W4A16_MXFP4": Algorithm(bits=4.25, quantises_activations=False),
    "W4A8_MXFP4_FP8": Algorithm(bits=4.25, quantises_activations=True),
}
CONFIG_FILE = "hf_quant_config.json"  # its earlier releases state the format only here


def is_modelopt(config: Mapping[str, Any]) -> bool:
    """Some of its releases name no quant_method."""
    method = config.get("quant_method")
    return str(method).startswith("modelopt") if method else "quant_algo" in settings_of(config)


def settings_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """From a quantization_config, or from the contents of `CONFIG_FILE`."""
    return config.get("quantization") or config


def algorithms_of(config: Mapping[str, Any]) -> list[str]:
    """Their names, in order. There are none if only the KV cache is quantised."""
    settings = settings_of(config)
    layers = (
        (settings.get("quantized_layers") or {}).values() if settings.get("quant_algo") == "MIXED_PRECISION" else ()
    )
    return sorted({str(layer["quant_algo"]).upper() for layer in layers or [settings] if layer.get("quant_algo")})
