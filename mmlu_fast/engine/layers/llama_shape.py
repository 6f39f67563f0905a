"""Recognising a Llama-shaped layer, by its parts and by what each of them does."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mmlu_fast.engine.layers.fused import FusedLayer, Norm
from mmlu_fast.engine.layers.linear import linear_of
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.foreign_code import is_foreign
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_reference
from mmlu_fast.kernels.rms_norm import rms_norm_reference


class LlamaShape:
    """Reads layers one after another, and tries each kind of norm and activation only once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._offsets: dict[tuple[Any, float], float] = {}

    def read(self, layer: Any) -> FusedLayer:
        for module in layer.modules():
            hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            if not all(map(internals.only_records_outputs, hooks)):
                raise Unsupported("its layers have hooks, which have to run")
            # Norms and activations are judged below by what they do, so a hub kernel in their place is fine.
            by_behaviour = type(module) is not nn.Linear and next(module.children(), None) is None
            if "forward" in vars(module) and (not by_behaviour or is_foreign(module.forward)):
                raise Unsupported("its layers have a replaced forward, which has to run")
        try:
            fused = self._parts(layer, layer.self_attn, layer.mlp)
        except AttributeError as error:
            raise Unsupported(f"its layers are not Llama-shaped: there is no {error.name or 'such part'}") from None
        used = {id(p) for part in vars(fused).values() if hasattr(part, "module") for p in part.module.parameters()}
        if spare := [name for name, p in layer.named_parameters() if id(p) not in used]:
            raise Unsupported(f"its layers are not Llama-shaped: they also have {spare[0]}")
        return fused

    def _parts(self, layer: Any, attention: Any, mlp: Any) -> FusedLayer:
        output, down = linear_of(attention.o_proj), linear_of(mlp.down_proj)
        if hasattr(attention, "qkv_proj"):
            queries = output.module.in_features
            keys = (queries + linear_of(attention.qkv_proj).module.out_features) // 2
            query, key, value = (
                linear_of(attention.qkv_proj, *ends) for ends in ((0, queries), (queries, keys), (keys, None))
            )
        else:
            query, key, value = map(linear_of, (attention.q_proj, attention.k_proj, attention.v_proj))
        if hasattr(mlp, "gate_up_proj"):
            inner = down.module.in_features
            gate, up = linear_of(mlp.gate_up_proj, 0, inner), linear_of(mlp.gate_up_proj, inner)
        else:
            gate, up = linear_of(mlp.gate_proj), linear_of(mlp.up_proj)
        sandwiched = hasattr(layer, "pre_feedforward_layernorm")  # Gemma 2 and 3 also normalise what they add
        normed_heads = hasattr(attention, "q_norm")
        return FusedLayer(
            attention_norm=self._norm(layer.input_layernorm),
            query=query,
            key=key,
            value=value,
            query_norm=self._norm(attention.q_norm) if normed_heads else None,
            key_norm=self._norm(attention.k_norm) if normed_heads else None,
            attention_output=output,
            attention_output_norm=self._norm(layer.post_attention_layernorm) if sandwiched else None,
            mlp_norm=self._norm(layer.pre_feedforward_layernorm if sandwiched else layer.post_attention_layernorm),
            gate=gate,
            up=up,
            activation=self._activation(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn),
            down=down,
            mlp_output_norm=self._norm(layer.post_feedforward_layernorm) if sandwiched else None,
            head_size=attention.head_dim,
        )

    def _norm(self, module: Any) -> Norm:
        eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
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

    def _activation(self, function: Any) -> Activation:
        values = torch.linspace(-2, 2, 128, dtype=torch.float32, device=self._device) ** 7
        own = function(values[None].clone())
        for name in ACTIVATIONS:
            if torch.allclose(own, gated_activation_reference(values, torch.ones_like(values), name), atol=1e-6):
                return name
        raise Unsupported(f"its activation, {type(function).__name__}, has no fused kernel")


class ExtraSteps(TorchFunctionMode):
    """Notes a step that no Llama layer takes, and that comparing outputs could miss.

    A clamp may never bite on the self-check's tokens, and a factor near 1 hides in bfloat16's rounding.
    """

    _BENDS = frozenset(
        {"clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "where", "masked_fill", "tanh"}
    )
    _FACTORS = frozenset({"mul", "rmul", "imul", "div", "truediv", "itruediv"})

    def __init__(self) -> None:
        super().__init__()
        self.found: str | None = None
        self.paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        factors = [x for x in args if isinstance(x, int | float) and x != 1] if name in self._FACTORS else []
        if not self.paused and (factors or name in self._BENDS):
            self.found = f"a factor of {factors[0]:g}" if factors else name
        return func(*args, **(kwargs or {}))
