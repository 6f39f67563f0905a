"""A mixture's stacked experts on our kernels: grouped matmuls on a GPU, and one expert at a time on a CPU."""

import copy
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.kernels.add_expert import add_expert_
from mmlu_fast.kernels.backends import TRITON_INSTALLED
from mmlu_fast.kernels.grouped_experts import Experts, Gating, gating_reference, grouped_experts
from mmlu_fast.tolerances import same_feed_forward

_MATRICES = {"gate_up_proj", "down_proj"}
_BIASES = {"gate_up_proj_bias", "down_proj_bias"}
_PROBE_INTERMEDIATE_SIZE = 8
PROBE_SCALES = (0.5, 2.0, 30.0, 1e4)  # of a probe's rows: from where activations differ to where any clamp bites


class FusedExperts(NamedTuple):
    module: Any
    gating: Gating

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """In place of the module's own."""
        if not hidden_states.is_cpu:
            return grouped_experts(hidden_states, top_k_index, top_k_weights, self.stacked(self.module._parameters))
        # On a CPU, reading the routing costs no wait.
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(self.module.down_proj)).tolist()
        tokens, shares = (order // top_k_index.shape[1]).split(counts), top_k_weights.flatten()[order].split(counts)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, (rows, share) in enumerate(zip(tokens, shares, strict=True)):
            self.add(total, expert, hidden_states, rows, share)
        return total.to(hidden_states.dtype)

    def add(self, total: Tensor, expert: int, hidden_states: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        """On a CPU, one expert's part of the float32 sum, for those rows."""
        gate, up = self.module.gate_up_proj[expert].chunk(2)
        down = self.module.down_proj[expert]
        return add_expert_(total, hidden_states, rows, shares, gate, up, down, self.gating.activation)

    def stacked(self, parameters: Mapping[str, Tensor]) -> Experts:
        """The module's parameters, or a streamed group's by the same names, as the grouped matmuls take them."""
        gate_up, down = parameters["gate_up_proj"], parameters["down_proj"]
        return Experts(
            gate_up=gate_up.mT if self.module.is_transposed else gate_up,
            down=down.mT if self.module.is_transposed else down,
            gate_up_bias=parameters.get("gate_up_proj_bias"),
            down_bias=parameters.get("down_proj_bias"),
            gating=self.gating,
        )


def fused_experts(module: Any, model: LanguageModel) -> FusedExperts | None:
    """None unless our kernels for the model's device compute what this module does. It needs no weights."""
    parameters = dict(module.named_parameters()) if internals.sums_its_experts(module) else {}
    if set(parameters) not in (_MATRICES, _MATRICES | _BIASES):
        return None
    if any(type(p) is not nn.Parameter or p.dtype != model.dtype for p in parameters.values()):
        return None
    if model.device.type == "cpu":  # whose kernel has no biases and no other gating
        if module.is_transposed or set(parameters) != _MATRICES:
            return None
        return _first_that_matches(module, iter([Gating("silu"), Gating("gelu_tanh")]))
    if model.device.type != "cuda" or not TRITON_INSTALLED:
        return None
    return _first_that_matches(module, _gatings_for(module))


def _gatings_for(module: Any) -> Iterator[Gating]:
    """Candidates, the usual first. Their numbers are those that the module holds."""

    def settings(word: str) -> list[float]:
        return [float(x) for name, x in vars(module).items() if word in name and isinstance(x, int | float)]

    for limit, up_offset, interleaved in product([None, *settings("limit")], (0.0, 1.0), (False, True)):
        for slope in (1.0, *settings("alpha")):
            yield Gating("silu", interleaved=interleaved, slope=slope, limit=limit, up_offset=up_offset)
        yield Gating("gelu_tanh", interleaved=interleaved, limit=limit, up_offset=up_offset)


def _first_that_matches(module: Any, gatings: Iterator[Gating]) -> FusedExperts | None:
    """Run the module's own `forward` on one small random expert, and find the gating that gives the same."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()

    inner_size, hidden_size = _PROBE_INTERMEDIATE_SIZE, module.down_proj.shape[2 if module.is_transposed else 1]
    gate_up, down = noise(1, 2 * inner_size, hidden_size) * hidden_size**-0.5, noise(1, hidden_size, inner_size)
    small = {
        "gate_up_proj": gate_up.mT if module.is_transposed else gate_up,
        "down_proj": down.mT if module.is_transposed else down,
    }
    gate_up_bias = down_bias = None
    if "down_proj_bias" in dict(module.named_parameters()):
        gate_up_bias, down_bias = noise(2 * inner_size), noise(hidden_size)
        small |= {"gate_up_proj_bias": gate_up_bias[None], "down_proj_bias": down_bias[None]}
    rows = torch.cat([scale * noise(1, hidden_size) for scale in PROBE_SCALES])
    top_k_weights = noise(len(rows), 1).sigmoid()

    shell = copy.copy(module)
    vars(shell).update(_parameters=small, num_experts=1, config=internals.with_eager_experts(module.config))
    try:
        with trial("trying its experts"):
            expected = type(module).forward(shell, rows, torch.zeros_like(top_k_weights).long(), top_k_weights)
            projected = F.linear(rows, gate_up[0], gate_up_bias)
            for gating in gatings:
                found = top_k_weights * F.linear(gating_reference(projected, gating), down[0], down_bias)
                if same_feed_forward(found, expected):
                    return FusedExperts(module, gating)
    except Unsupported:  # it needs its real sizes or device, and so runs as it is
        pass
    return None
