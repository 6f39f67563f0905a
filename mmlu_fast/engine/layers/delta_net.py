"""A gated delta-rule block, as in Qwen3.5 and Qwen3-Next, over a pack of the tree."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmlu_fast.engine.layers.attention import PackAttention
from mmlu_fast.engine.layers.linear import Linear, ModelLinear, linear_of
from mmlu_fast.engine.layers.norm import Norm, epsilon_of
from mmlu_fast.engine.layers.sublayer import MixerInputs
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.errors import warn
from mmlu_fast.kernels.backends import TRITON_INSTALLED
from mmlu_fast.kernels.gated_activation import gated_activation_
from mmlu_fast.kernels.gated_delta_rule import ROOT_SLOT, gated_delta_rule, slots_for, state_size
from mmlu_fast.kernels.rms_norm import rms_norm_reference
from mmlu_fast.tolerances import same_norm

MOST_FORKS = 24  # on one path from the root, each keeping a state in every block
_SIGNS = ("A_log", "conv1d", "num_v_heads", "head_k_dim", "head_v_dim")
_INPUTS = (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba"))


class DeltaNet(NamedTuple):
    module: Any
    inputs: tuple[Linear, ...]
    norm: Norm
    output: Linear

    def __call__(self, normed: Tensor, inputs: MixerInputs) -> Tensor:
        return inputs.kept(self._mix(normed, inputs.attention))

    def parts(self) -> list[Any]:
        return [self]

    def _mix(self, normed: Tensor, attention: PackAttention) -> Tensor:
        """What goes into the output projection."""
        module, pack = self.module, attention.pack
        inputs, gate, beta, step = self._projected(normed)
        states = self._states(attention, normed.device)
        mixed = gated_delta_rule(
            inputs,
            module.conv1d.weight[:, 0],
            -module.A_log.float().exp() * F.softplus(step.float() + module.dt_bias),
            beta.float().sigmoid(),
            pack.state_slots,
            states,
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
        )
        # The next pack goes on from these states, in place.
        attention.cache[attention.calls] = (states,) if len(pack.cached_keys) else ()
        attention.calls += 1
        if mixed.is_cpu:
            return gated_activation_(gate, self.norm.of_heads(mixed).flatten(1), "silu")
        return self.norm(mixed, gate=gate.unflatten(1, mixed.shape[1:]), out=mixed).flatten(1)

    def _states(self, attention: PackAttention, device: torch.device) -> Tensor:
        """float32 [slots, heads, state size]: what the pack before has left, with room for this pack's forks."""
        needed = max(attention.pack.state_slots.needed, attention.state_slots)
        if needed > slots_for(MOST_FORKS):
            raise Unsupported(f"its prompts fork more than {MOST_FORKS} times in a row, and each fork keeps a state")
        if not attention.pack.prefix:
            states = torch.empty(needed, *state_shape(self.module), dtype=torch.float32, device=device)
            states[ROOT_SLOT].zero_()  # every other slot is stored before it is loaded
            return states
        (cached,) = attention.cache[attention.calls]
        return cached if len(cached) >= needed else F.pad(cached, (0, 0, 0, 0, 0, needed - len(cached)))

    def forward(self, attention: PackAttention, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """In place of the module's own."""
        return self.output(self._mix(hidden_states[0], attention))[None]

    def _projected(self, normed: Tensor) -> list[Tensor]:
        """The convolution's inputs, the output's gate, and the logits of beta and of the time step."""
        parts = [projection(normed) for projection in self.inputs]
        if len(parts) == 4:
            return parts
        parts = [x[0].flatten(1) for x in self.module.fix_query_key_value_ordering(*(x[None] for x in parts))]
        return [torch.cat(parts[:3], 1), *parts[3:]]


def delta_modules(model: LanguageModel) -> dict[int, Any]:
    """By layer."""
    children = ((i, child) for i, layer in enumerate(model.layers or ()) for child in layer.children())
    return {i: child for i, child in children if all(hasattr(child, name) for name in _SIGNS)}


def delta_nets(model: LanguageModel, device: torch.device) -> dict[int, DeltaNet]:
    """By layer; or none, unless they are all ours to run and no other convolution carries state."""
    modules = delta_modules(model)
    has_kernel = device.type == "cpu" or (device.type == "cuda" and TRITON_INSTALLED)
    if modules and has_kernel and model.layers is not None:
        with suppress(Unsupported, AttributeError, TypeError):
            if sum(isinstance(module, nn.Conv1d) for module in model.layers.modules()) == len(modules):
                return {index: _read(module) for index, module in modules.items()}
    return {}


def state_shape(module: Any) -> tuple[int, int]:
    return module.num_v_heads, state_size(module.head_k_dim, module.head_v_dim, module.conv1d.kernel_size[0])


def announce_slow_delta_rule(model: LanguageModel, device: torch.device) -> None:
    """Off the tree the blocks run as transformers has them, and it takes that library's kernels if it finds them."""
    if device.type == "cuda" and delta_modules(model) and not find_spec("fla"):
        warn(
            "flash-linear-attention is not installed, so this model's gated delta rule runs in plain PyTorch, which "
            "is much slower. Run: pip install flash-linear-attention"
        )


def _read(module: Any) -> DeltaNet:
    names = next((names for names in _INPUTS if hasattr(module, names[0])), _INPUTS[0])
    inputs, output = tuple(_projection(getattr(module, name)) for name in names), _projection(module.out_proj)
    known = {"A_log", "dt_bias", "conv1d.weight", "norm.weight"}
    spare = {
        name for name, _ in module.named_parameters() if name.partition(".")[0] not in (*names, "out_proj")
    } ^ known
    conv, skipped = module.conv1d, (module, module.conv1d, module.norm)
    hooks = [hook for m in skipped for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    plain = type(conv) is nn.Conv1d and conv.dilation == (1,) and module.activation in ("silu", "swish")
    if spare or not plain or not all(map(internals.only_records_outputs, hooks)):
        raise Unsupported
    if any("forward" in vars(m) for m in skipped):
        raise Unsupported
    weight = torch.linspace(0.5, 2, module.head_v_dim, dtype=torch.float32, device="cpu")
    eps = epsilon_of(module.norm)
    states, gate = torch.stack([weight.flip(0), weight * eps**0.5]), torch.stack([8 * weight, -weight])
    expected = torch.func.functional_call(module.norm, {"weight": weight}, (states, gate))
    if not same_norm(expected, rms_norm_reference(states, weight, eps, 0, None) * F.silu(gate)):
        raise Unsupported
    return DeltaNet(module, inputs, Norm(module.norm, eps=eps), output)


def _projection(module: Any) -> Linear:
    """One with a hook or a forward of its own has to be called."""
    if not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in module.modules()):
        with suppress(Unsupported):
            return linear_of(module)
    return ModelLinear(module)
