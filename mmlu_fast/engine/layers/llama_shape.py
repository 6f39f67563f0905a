"""Recognising a Llama-shaped layer, by its parts and by what each of them does."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from mmlu_fast.engine.layers.delta_net import DeltaNet
from mmlu_fast.engine.layers.experts import FusedExperts, RoutedMlp
from mmlu_fast.engine.layers.fused import FusedAttention, FusedLayer, GatedMlp
from mmlu_fast.engine.layers.linear import LoraLinear, linear_of
from mmlu_fast.engine.layers.norm import Norm, epsilon_of
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.user_hooks import is_user_code
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_reference
from mmlu_fast.kernels.rms_norm import rms_norm_reference


class LlamaShape:
    """Reads a model's layers one after another, and tries each kind of norm and activation only once."""

    def __init__(self, model: LanguageModel, delta_nets: Mapping[int, DeltaNet]) -> None:
        self._model, self._device, self._delta_nets = model, model.device, delta_nets
        self._offsets: dict[tuple[Any, float], float] = {}
        self._activations: dict[tuple[Any, str], Activation] = {}

    def read(self, index: int) -> FusedLayer:
        assert self._model.layers is not None
        layer = self._model.layers[index]
        for module in layer.modules():
            hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            if not all(map(internals.only_records_outputs, hooks)):
                raise Unsupported("its layers have hooks, which have to run")
            # Norms and activations are judged below by what they do, so a hub kernel in their place is fine.
            by_behaviour = type(module) is not nn.Linear and next(module.children(), None) is None
            if (
                "forward" in vars(module)
                and "mmlu_fast_streams" not in vars(module)
                and (not by_behaviour or is_user_code(module.forward))
            ):
                raise Unsupported("its layers have a replaced forward, which has to run")
        try:
            sandwiched = hasattr(layer, "pre_feedforward_layernorm")  # Gemma 2 and 3 also normalise what they add
            fused = FusedLayer(
                mixer=self._delta_nets.get(index) or self._attention(layer.self_attn),
                mlp=self._routed(layer.mlp) if hasattr(layer.mlp, "experts") else self._mlp(layer.mlp),
                mixer_norm=self._norm(layer.input_layernorm),
                mixer_output_norm=self._norm(layer.post_attention_layernorm) if sandwiched else None,
                mlp_norm=self._norm(layer.pre_feedforward_layernorm if sandwiched else layer.post_attention_layernorm),
                mlp_output_norm=self._norm(layer.post_feedforward_layernorm) if sandwiched else None,
            )
        except AttributeError as error:
            raise Unsupported(f"its layers are not Llama-shaped: there is no {error.name or 'such part'}") from None
        used = {id(p) for part in _parts(fused) for p in part.module.parameters()}
        if spare := [name for name, p in layer.named_parameters() if id(p) not in used]:
            raise Unsupported(f"its layers are not Llama-shaped: they also have {spare[0]}")
        return fused

    def _attention(self, attention: Any) -> FusedAttention:
        output = linear_of(attention.o_proj)
        queries = output.module.in_features
        if hasattr(attention, "qkv_proj"):
            keys = (queries + linear_of(attention.qkv_proj).module.out_features) // 2
            query, key, value = (
                linear_of(attention.qkv_proj, *ends) for ends in ((0, queries), (queries, keys), (keys, None))
            )
        else:
            query, key, value = map(linear_of, (attention.q_proj, attention.k_proj, attention.v_proj))
        normed_heads = hasattr(attention, "q_norm")
        return FusedAttention(
            query=query,
            key=key,
            value=value,
            query_norm=self._norm(attention.q_norm) if normed_heads else None,
            key_norm=self._norm(attention.k_norm) if normed_heads else None,
            output=output,
            head_size=attention.head_dim,
            gated=query.module is not key.module and query.module.out_features == 2 * queries,
        )

    def _mlp(self, mlp: Any) -> GatedMlp:
        down = linear_of(mlp.down_proj)
        if hasattr(mlp, "gate_up_proj"):
            inner = down.module.in_features
            gate, up = linear_of(mlp.gate_up_proj, 0, inner), linear_of(mlp.gate_up_proj, inner)
        else:
            gate, up = linear_of(mlp.gate_proj), linear_of(mlp.up_proj)
        return GatedMlp(gate, up, self.activation(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn), down)

    def _routed(self, mlp: Any) -> RoutedMlp:
        arguments = inspect.signature(mlp.forward).parameters.values()
        if sum(argument.kind == argument.POSITIONAL_OR_KEYWORD for argument in arguments) != 1:
            raise Unsupported("its experts are given more than the hidden states")
        experts, fused = mlp.experts, None
        plain = all(type(p) is nn.Parameter and p.dtype == self._model.dtype for p in experts.parameters())
        if plain and "mmlu_fast_streams" not in vars(experts) and internals.are_gated_experts(experts):
            with suppress(Unsupported):
                fused = FusedExperts(experts, self.activation(experts.act_fn))
        return RoutedMlp(mlp, fused, self._model)

    def _norm(self, module: Any) -> Norm:
        eps = epsilon_of(module)
        if [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
            raise Unsupported(f"its {type(module).__name__} is not an RMS norm")
        if (kind := (getattr(module.forward, "__func__", module.forward), eps)) not in self._offsets:
            weight = torch.linspace(0.5, 2, len(module.weight), dtype=torch.float32, device=self._device)
            states = torch.stack([weight.flip(0), weight * eps**0.5])  # the second shows where eps goes
            own = torch.func.functional_call(module, {"weight": weight}, (states,))
            fits = [
                x
                for x in (0.0, 1.0)
                if torch.allclose(own, rms_norm_reference(states, weight, eps, x, None), rtol=1e-4)
            ]
            if not fits:
                raise Unsupported(f"its {type(module).__name__} is not an RMS norm")
            self._offsets[kind] = fits[0]
        return Norm(module, eps, self._offsets[kind])

    def activation(self, function: Any) -> Activation:
        own = getattr(function, "forward", function)
        numbers = {name: x for name, x in getattr(function, "__dict__", {}).items() if name[0] != "_"}
        if (kind := (getattr(own, "__func__", own), repr(numbers))) not in self._activations:
            values = torch.linspace(-2, 2, 128, dtype=torch.float32, device=self._device) ** 7
            made, ones = function(values[None].clone()), torch.ones_like(values)
            fits = [
                x for x in ACTIVATIONS if torch.allclose(made, gated_activation_reference(values, ones, x), atol=1e-6)
            ]
            if not fits:
                raise Unsupported(f"its activation, {type(function).__name__}, has no fused kernel")
            self._activations[kind] = fits[0]
        return self._activations[kind]


def whole_modules(fused: FusedLayer) -> list[nn.Module]:
    """Those that it calls, or stands in for as a whole. What steps they take within is no concern of the layer's."""
    return [part.module for part in _parts(fused) if isinstance(part, DeltaNet | RoutedMlp | LoraLinear)]


def _parts(fused: FusedLayer) -> Iterator[Any]:
    for half in vars(fused).values():
        parts = half if isinstance(half, FusedAttention | GatedMlp) else [half]
        yield from (part for part in parts if hasattr(part, "module"))
