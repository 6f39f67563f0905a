"""Recognising the modules that our kernels can stand in for, by their parts and by what each part does.

What is recognised is only a candidate. The self-check then compares it with the model's own module.
"""

import copy
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.delta_net import DeltaNet
from mmlu_fast.engine.layers.experts import PROBE_SCALES, fused_experts
from mmlu_fast.engine.layers.fused_attention import FusedAttention, LatentHeads, PlainHeads
from mmlu_fast.engine.layers.gated_mlp import GatedMlp
from mmlu_fast.engine.layers.inner_kernels import InnerKernels
from mmlu_fast.engine.layers.linear import Linear, linear_of
from mmlu_fast.engine.layers.norm import Norm, epsilon_of
from mmlu_fast.engine.layers.routed_mlp import RoutedMlp
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.layers.sublayer import Core
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.kernels.gated_activation import ACTIVATIONS, Activation, gated_activation_reference
from mmlu_fast.kernels.rms_norm import rms_norm_reference
from mmlu_fast.tolerances import same_activation, same_feed_forward, same_norm

_PROBE_SIZE = 128  # for a module that takes rows of any size


class Recogniser:
    """Each method raises Unsupported with the reason. Each kind of norm and activation is tried only once."""

    def __init__(self, model: LanguageModel, delta_nets: Mapping[int, DeltaNet]) -> None:
        self._model, self._delta_nets = model, delta_nets
        self._norms: dict[Hashable, Norm] = {}
        self._activations: dict[Hashable, Activation] = {}

    def core(self, step: Step, module: Any) -> Core:
        what = "attention" if step.part == "mixer" else "feed-forward part"
        core: Core
        try:
            if step.part == "mixer":
                core = self._delta_nets.get(step.block) or self._attention(module)
            elif hasattr(module, "experts"):
                core = RoutedMlp(module, kernels=self.inner_kernels(module), model=self._model)
            else:
                core = self._gated_mlp(module)
        except AttributeError as error:
            raise Unsupported(f"its {what} is not Llama-shaped: there is no {error.name or 'such part'}") from None
        if spare := _spare_parameters(module, core):
            raise Unsupported(f"its {what} is not Llama-shaped: it also has {spare[0]}")
        return core

    def inner_kernels(self, outer: nn.Module) -> InnerKernels:
        """For whichever modules within it are experts, gated MLPs or RMS norms. It does not raise."""
        kernels = InnerKernels(self._model.dtype)
        for module in list(outer.modules())[1:]:
            if "forward" in vars(module):  # streamed experts, or a kernel of transformers' choosing
                continue
            # One that cannot be tried out of its place simply runs as it is.
            with suppress(Unsupported), trial("trying a module"):
                if experts := fused_experts(module, self._model):
                    kernels.add_experts(experts)
                elif hasattr(module, "down_proj"):
                    kernels.add_mlp(module, self._inner_mlp(module))
                elif all(p.dtype == self._model.dtype for p in module.parameters()):
                    kernels.add_norm(self.norm(module))
        return kernels

    def norm(self, module: Any) -> Norm:
        not_rms = Unsupported(f"its {type(module).__name__} is not an RMS norm")
        has_eps = hasattr(module, "variance_epsilon") or getattr(module, "eps", None) is not None
        parameters = [(name, p.ndim) for name, p in module.named_parameters()]
        if not has_eps or parameters != ([] if getattr(module, "weight", None) is None else [("weight", 1)]):
            raise not_rms
        size = len(module.weight) if parameters else None
        kind = (_kind_of(module), size)
        if kind not in self._norms:
            if (found := self._try_norm(module, size)) is None:
                raise not_rms
            self._norms[kind] = found
        return self._norms[kind]._replace(module=module)

    def activation(self, function: Any) -> Activation:
        if (kind := _kind_of(function)) not in self._activations:
            values = self._ramp(-2, 2, _PROBE_SIZE) ** 7
            expected, ones = function(values[None].clone()), torch.ones_like(values)
            names = [x for x in ACTIVATIONS if same_activation(expected, gated_activation_reference(values, ones, x))]
            if not names:
                raise Unsupported(f"its activation, {type(function).__name__}, has no fused kernel")
            self._activations[kind] = names[0]
        return self._activations[kind]

    def _try_norm(self, module: Any, size: int | None) -> Norm | None:
        """`size` is its weight's, if it has one."""
        eps, ramp = epsilon_of(module), self._ramp(0.5, 2, size or _PROBE_SIZE)
        # The second row shows where eps goes, and the third any clamp.
        rows = torch.stack([ramp.flip(0), ramp * eps**0.5, ramp * PROBE_SCALES[-1]])
        if size is None:
            return Norm(module, eps=eps) if same_norm(module(rows), rms_norm_reference(rows, None, eps)) else None

        def by_module(rows: Tensor, weight: Tensor) -> Tensor:
            return torch.func.functional_call(module, {"weight": weight}, (rows.clone(),))

        weight = ramp.clone()
        weight[-1:] *= PROBE_SCALES[-1]
        expected = by_module(rows, weight)
        offsets = [x for x in (0.0, 1.0) if same_norm(expected, rms_norm_reference(rows, weight, eps, x))]
        if not offsets:
            return None
        rows, weight = rows.to(self._model.dtype), ramp.to(self._model.dtype)
        expected = by_module(rows, weight)

        def differences(round_once: bool) -> int:
            return int((expected != rms_norm_reference(rows, weight, eps, offsets[0], round_once=round_once)).sum())

        return Norm(module, eps=eps, offset=offsets[0], round_once=min((False, True), key=differences))

    def _attention(self, attention: Any) -> FusedAttention:
        # Gemma 4's attention module leaves its keys and values for later layers, which ours would not.
        if any(getattr(module, "is_kv_shared_layer", False) for module in self._attention_modules(attention)):
            raise Unsupported("its layers share keys and values")
        output = linear_of(attention.o_proj)
        if hasattr(attention, "kv_a_proj_with_mqa"):
            return FusedAttention(attention, heads=self._latent_heads(attention), output=output)
        return FusedAttention(attention, heads=self._plain_heads(attention, output.module.in_features), output=output)

    def _attention_modules(self, like: nn.Module) -> list[nn.Module]:
        return [child for block in self._model.blocks for child in block.children() if type(child) is type(like)]

    def _plain_heads(self, attention: Any, query_size: int) -> PlainHeads:
        value: Linear | None
        if hasattr(attention, "qkv_proj"):
            joined = attention.qkv_proj
            keys_end = (query_size + linear_of(joined).module.out_features) // 2
            query = linear_of(joined, start=0, stop=query_size)
            key = linear_of(joined, start=query_size, stop=keys_end)
            value = linear_of(joined, start=keys_end)
        else:
            query, key = linear_of(attention.q_proj), linear_of(attention.k_proj)
            value = None if attention.v_proj is None else linear_of(attention.v_proj)
        return PlainHeads(
            query=query,
            key=key,
            value=value,
            query_norm=self._norm_if_any(attention, "q_norm"),
            key_norm=self._norm_if_any(attention, "k_norm"),
            value_norm=self._norm_if_any(attention, "v_norm"),
            head_size=attention.head_dim,
            gated=query.module is not key.module and query.module.out_features == 2 * query_size,
        )

    def _latent_heads(self, attention: Any) -> LatentHeads:
        has_query_latent = getattr(attention, "q_proj", None) is None
        return LatentHeads(
            query_down=linear_of(attention.q_a_proj) if has_query_latent else None,
            query_norm=self.norm(attention.q_a_layernorm) if has_query_latent else None,
            query=linear_of(attention.q_b_proj if has_query_latent else attention.q_proj),
            key_value_down=linear_of(attention.kv_a_proj_with_mqa),
            key_value_norm=self.norm(attention.kv_a_layernorm),
            key_value=linear_of(attention.kv_b_proj),
            unrotated_size=attention.qk_nope_head_dim,
            rotated_size=attention.qk_rope_head_dim,
            value_size=attention.v_head_dim,
        )

    def _norm_if_any(self, parent: Any, name: str) -> Norm | None:
        module = getattr(parent, name, None)
        return None if module is None or type(module) is nn.Identity else self.norm(module)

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

    def _inner_mlp(self, module: Any) -> GatedMlp:
        """The self-check does not trace an inner module, so its `forward` is tried here, with no projections."""
        mlp, shell = self._gated_mlp(module), copy.copy(module)
        vars(shell)["_modules"] = module._modules | {
            "gate_proj": torch.clone,
            "up_proj": lambda rows: rows.flip(-1),
            "gate_up_proj": lambda rows: torch.cat([rows, rows.flip(-1)], -1),
            "down_proj": torch.clone,
        }
        rows = torch.stack([scale * self._ramp(-1, 2, _PROBE_SIZE) for scale in PROBE_SCALES])[None]
        ours = gated_activation_reference(rows, rows.flip(-1), mlp.activation)
        if _spare_parameters(module, mlp) or not same_feed_forward(ours, type(module).forward(shell, rows)):
            raise Unsupported(f"its {type(module).__name__} is more than a gated MLP")
        return mlp

    def _ramp(self, first: float, last: float, size: int) -> Tensor:
        return torch.linspace(first, last, size, dtype=torch.float32, device=self._model.device)


def _spare_parameters(module: nn.Module, core: Core) -> list[str]:
    """Those that our form of the module would not use."""
    used = {id(p) for part in core.parts() for p in part.module.parameters()}
    if isinstance(core, FusedAttention):
        used.add(id(core.sinks))
    return [name for name, p in module.named_parameters() if id(p) not in used]


def _kind_of(function: Any) -> Hashable:
    """A module's or function's code, and its settings."""
    code = getattr(function, "forward", function)
    settings = {name: x for name, x in getattr(function, "__dict__", {}).items() if not name.startswith("_")}
    return getattr(code, "__func__", code), repr(settings)
