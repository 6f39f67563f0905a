"""A GGUF file's tensors as transformers' parameters. This undoes what llama.cpp's converter did to their layout."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.engine.model.gguf.names import parameter_name
from mmlu_fast.engine.storage.ggml import without_rope_permutation
from mmlu_fast.engine.storage.quantised import Weight, transformed
from mmlu_fast.engine.storage.rearranged import Rearranged
from mmlu_fast.errors import ModelError

_NORMS_STORED_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")  # these models add the 1 themselves
_GATE_AND_UP = ("ffn_gate_exps", "ffn_up_exps")


def split_name(name: str) -> tuple[int | None, str]:
    """`blk.7.attn_q.weight` is (7, `attn_q.weight`), and `output.weight` is in no layer."""
    in_layer = re.fullmatch(r"blk\.(0|[1-9][0-9]*)\.(.*)", name)
    return (int(in_layer[1]), in_layer[2]) if in_layer else (None, name)


def gguf_weights(stored: Mapping[str, Weight], architecture: str, config: Any) -> dict[str, Weight | Rearranged]:
    """By parameter name. A tensor that has no place in the model is an error."""
    sources: dict[str, dict[str, Weight]] = {}  # for each parameter, by GGUF's name for the module
    for name, whole in stored.items():
        layer, stored_as = split_name(name)
        if layer is not None and layer >= config.num_hidden_layers:
            raise ModelError(f"the file has {name}, but only {config.num_hidden_layers} layers")
        for tensor, weight in _unfused(stored_as, whole, layer, config):
            if (parameter := parameter_name(architecture, tensor, layer)) is None:
                raise ModelError(f"the file has {name}, which a {config.model_type} model would not use")
            found, module = sources.setdefault(parameter, {}), tensor.partition(".")[0]
            if module in found:
                raise ModelError(f"the file has both {found[module].name} and {name} for {parameter}")
            found[module] = weight
    return {parameter: _parameter(found, architecture, config) for parameter, found in sources.items()}


def _unfused(tensor: str, weight: Weight, layer: int | None, config: Any) -> Iterator[tuple[str, Weight]]:
    """The tensor, or the projections that the converter has stacked in it because they share their input."""
    module, _, leaf = tensor.partition(".")
    is_delta_net = layer is not None and config.model_type.startswith("qwen3_5")
    is_delta_net = is_delta_net and config.layer_types[layer] == "linear_attention"
    rows = weight.shape[0]
    if is_delta_net and module == "attn_qkv_gate":
        gate_rows = config.linear_num_value_heads * config.linear_value_head_dim
        sizes = {"attn_qkv": rows - gate_rows, "attn_gate": gate_rows}
    elif is_delta_net and module == "ssm_beta_alpha":
        sizes = {"ssm_beta": rows - rows // 2, "ssm_alpha": rows // 2}
    elif layer is not None and not is_delta_net and module == "attn_qkv":
        of_layer = config.per_layer_config[layer] if config.model_type == "gemma4_text" else config
        kv_rows = of_layer.num_key_value_heads * of_layer.head_dim
        sizes = {"attn_q": rows - 2 * kv_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    else:
        yield tensor, weight
        return
    if min(sizes.values()) < 1:
        raise ModelError(f"{weight.name} has {rows} rows, too few for {', '.join(sizes)}")
    for part, (start, stop) in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
        # Weights that are kept in their stored size are told apart by name.
        yield f"{part}.{leaf}", replace(weight.rows(start, stop), name=f"{weight.name}[{start}:{stop}]")  # type: ignore[type-var]


def _parameter(found: Mapping[str, Weight], architecture: str, config: Any) -> Weight | Rearranged:
    if found.keys() == set(_GATE_AND_UP):
        join = {"gpt-oss": _interleave_columns, "llama4": _join_columns}.get(architecture, _join_rows)
        return Rearranged(tuple(found[module] for module in _GATE_AND_UP), join)
    if found.keys() == {"attn_k_b", "attn_v_b"}:
        return Rearranged((found["attn_k_b"], found["attn_v_b"]), _join_latent_heads)
    (module, weight), *others = found.items()
    if others:
        raise ModelError(f"the file has both {weight.name} and {others[0][1].name} for one parameter")
    if module in (*_GATE_AND_UP, "attn_k_b", "attn_v_b"):
        raise ModelError(f"the file has {weight.name}, but not the tensor that goes with it")

    if architecture in _NORMS_STORED_PLUS_ONE and module.endswith("norm") and module != "ssm_norm":
        weight = transformed(weight, lambda values: values - 1)
    elif module == "ssm_a":
        weight = transformed(weight, lambda values: values.neg().log())
    elif architecture == "llama" and module in ("attn_q", "attn_k"):
        weight = without_rope_permutation(weight, config.head_dim)
    arrange = _arrangement(module, weight, architecture, config)
    return Rearranged((weight,), arrange) if arrange else weight


def _arrangement(module: str, weight: Weight, architecture: str, config: Any) -> Callable[[Tensor], Tensor] | None:
    if architecture in ("gpt-oss", "llama4") and module == "ffn_down_exps" and len(weight.shape) == 3:
        return lambda stacked: stacked.mT
    if module == "ffn_gate_inp_shexp":
        return lambda row: row.reshape(1, -1)
    if architecture.startswith("qwen35"):
        return _delta_net_arrangement(module, config)
    return None


def _delta_net_arrangement(module: str, config: Any) -> Callable[[Tensor], Tensor] | None:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    regroup = partial(_group_value_heads, key_heads=key_heads, value_heads=value_heads)

    def after_queries_and_keys(rows: Tensor) -> Tensor:
        first_value = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([rows[:first_value], regroup(rows[first_value:], dim=0)])

    if module == "ssm_conv1d":
        return lambda rows: after_queries_and_keys(rows).unsqueeze(1)
    if key_heads == value_heads:
        return None
    if module == "attn_qkv":
        return after_queries_and_keys
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return partial(regroup, dim=0)
    return partial(regroup, dim=1) if module == "ssm_out" else None


def _group_value_heads(values: Tensor, *, dim: int, key_heads: int, value_heads: int) -> Tensor:
    """In the file, value heads take the key heads in turn. In transformers, those of one key head lie together."""
    tiled = values.unflatten(dim, (value_heads // key_heads, key_heads, -1))
    return tiled.transpose(dim, dim + 1).flatten(dim, dim + 2)


def _join_latent_heads(keys: Tensor, values: Tensor) -> Tensor:
    """[heads, latent, key size] and [heads, value size, latent], to [heads * (key size + value size), latent]."""
    return torch.cat([keys.mT, values], dim=1).flatten(0, 1)


# These take the experts' gate and up projections, each [experts, outputs, inputs].


def _join_rows(gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate, up], dim=1)


def _join_columns(gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate.mT, up.mT], dim=2)


def _interleave_columns(gate: Tensor, up: Tensor) -> Tensor:
    """To [experts, inputs, 2 * outputs]. Biases have no dimension of inputs."""
    return torch.stack([gate.movedim(1, -1), up.movedim(1, -1)], dim=-1).flatten(-2)
