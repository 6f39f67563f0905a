"""Recognising the modules that our kernels can stand in for, by their parts and by what each part does.

What is recognised is only a candidate. The self-check then compares it with the model's own module.
"""

from collections.abc import Mapping
from typing import Any

import torch

from mmlu_fast.engine.layers.delta_net import DeltaNet
from mmlu_fast.engine.layers.experts import fused_experts
from mmlu_fast.engine.layers.fused_attention import FusedAttention
from mmlu_fast.engine.layers.gated_mlp import GatedMlp
from mmlu_fast.engine.layers.linear import linear_of
from mmlu_fast.engine.layers.norm import Norm, epsilon_of
from mmlu_fast.engine.layers.routed_mlp import RoutedMlp
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.layers.sublayer import Core
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_reference
from mmlu_fast.kernels.rms_norm import rms_norm_reference
from mmlu_fast.tolerances import same_activation, same_norm


class Recogniser:
    """Each method raises Unsupported with the reason. Each kind of norm and activation is tried only once."""

    def __init__(self, model: LanguageModel, delta_nets: Mapping[int, DeltaNet]) -> None:
        self._model, self._delta_nets = model, delta_nets
        self._offsets: dict[tuple[Any, float], float] = {}
        self._activations: dict[tuple[Any, str], Activation] = {}

    def core(self, step: Step, module: Any) -> Core:
        what = "attention" if step.part == "mixer" else "feed-forward part"
        core: Core
        try:
            if step.part == "mixer":
                core = self._delta_nets.get(step.block) or self._attention(module)
            else:
                core = self._routed_mlp(module) if hasattr(module, "experts") else self._gated_mlp(module)
        except AttributeError as error:
            raise Unsupported(f"its {what} is not Llama-shaped: there is no {error.name or 'such part'}") from None
        used = {id(p) for part in core.parts() for p in part.module.parameters()}
        if spare := [name for name, p in module.named_parameters() if id(p) not in used]:
            raise Unsupported(f"its {what} is not Llama-shaped: it also has {spare[0]}")
        return core

    def norm(self, module: Any) -> Norm:
        not_rms = Unsupported(f"its {type(module).__name__} is not an RMS norm")
        has_eps = hasattr(module, "variance_epsilon") or getattr(module, "eps", None) is not None
        if not has_eps or [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
            raise not_rms
        eps = epsilon_of(module)
        kind = (getattr(module.forward, "__func__", module.forward), eps)
        if kind not in self._offsets:
            weight = torch.linspace(0.5, 2, len(module.weight), dtype=torch.float32, device=self._model.device)
            rows = torch.stack([weight.flip(0), weight * eps**0.5])  # the second shows where eps goes
            expected = torch.func.functional_call(module, {"weight": weight}, (rows,))
            offsets = [x for x in (0.0, 1.0) if same_norm(expected, rms_norm_reference(rows, weight, eps, x, None))]
            if not offsets:
                raise not_rms
            self._offsets[kind] = offsets[0]
        return Norm(module, eps=eps, offset=self._offsets[kind])

    def activation(self, function: Any) -> Activation:
        code = getattr(function, "forward", function)
        settings = {name: x for name, x in getattr(function, "__dict__", {}).items() if not name.startswith("_")}
        kind = (getattr(code, "__func__", code), repr(settings))
        if kind not in self._activations:
            values = torch.linspace(-2, 2, 128, dtype=torch.float32, device=self._model.device) ** 7
            expected, ones = function(values[None].clone()), torch.ones_like(values)
            names = [x for x in ACTIVATIONS if same_activation(expected, gated_activation_reference(values, ones, x))]
            if not names:
                raise Unsupported(f"its activation, {type(function).__name__}, has no fused kernel")
            self._activations[kind] = names[0]
        return self._activations[kind]

    def _attention(self, attention: Any) -> FusedAttention:
        output = linear_of(attention.o_proj)
        queries_end = output.module.in_features
        if hasattr(attention, "qkv_proj"):
            joined = attention.qkv_proj
            keys_end = (queries_end + linear_of(joined).module.out_features) // 2
            query = linear_of(joined, start=0, stop=queries_end)
            key = linear_of(joined, start=queries_end, stop=keys_end)
            value = linear_of(joined, start=keys_end)
        else:
            query, key, value = map(linear_of, (attention.q_proj, attention.k_proj, attention.v_proj))
        normed_heads = hasattr(attention, "q_norm")
        return FusedAttention(
            query=query,
            key=key,
            value=value,
            query_norm=self.norm(attention.q_norm) if normed_heads else None,
            key_norm=self.norm(attention.k_norm) if normed_heads else None,
            output=output,
            head_size=attention.head_dim,
            gated=query.module is not key.module and query.module.out_features == 2 * queries_end,
        )

    def _gated_mlp(self, mlp: Any) -> GatedMlp:
        down = linear_of(mlp.down_proj)
        if hasattr(mlp, "gate_up_proj"):
            inner_size = down.module.in_features
            gate = linear_of(mlp.gate_up_proj, start=0, stop=inner_size)
            up = linear_of(mlp.gate_up_proj, start=inner_size)
        else:
            gate, up = linear_of(mlp.gate_proj), linear_of(mlp.up_proj)
        activation = self.activation(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn)
        return GatedMlp(gate=gate, up=up, activation=activation, output=down)

    def _routed_mlp(self, mlp: Any) -> RoutedMlp:
        is_streamed = "mmlu_fast_streams" in vars(mlp.experts)
        experts = None if is_streamed else fused_experts(mlp.experts, self._model)
        return RoutedMlp(mlp, experts=experts, model=self._model)
