"""Comparing the tree with the model's own modules, layer by layer and on identical inputs.

The probe is one real sequence with its positions spread up to the longest prompt. In the tree it is cut
across two packs, and a decoy branch made of NaN lies in its middle: anything that passes between tokens
other than through attention then turns the sequence's own rows into NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.attention import AttentionOptions, KVCache, PackAttention
from mmlu_fast.engine.layers.fused import AttentionForm, FusedAttention, FusedLayer
from mmlu_fast.engine.layers.llama_shape import LlamaShape
from mmlu_fast.engine.layers.stack import LayerStack, whole_inputs
from mmlu_fast.engine.model.checkpoint import BUILDING
from mmlu_fast.engine.model.language_model import LanguageModel, replaced_forward
from mmlu_fast.engine.packing.packs import Pack
from mmlu_fast.engine.paths.extra_steps import ExtraSteps
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.failures import Disagreement, Failure, Overflow, Unsupported, trial
from mmlu_fast.engine.runtime.tolerances import agrees, rounding, row_norms
from mmlu_fast.kernels.backends import upload

_DECOY = 3


@dataclass
class _Watched(PackAttention):
    steps: ExtraSteps = field(default_factory=ExtraSteps)
    given: list[tuple[Tensor, Tensor, AttentionOptions]] = field(default_factory=list)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, **how: Any) -> Tensor:
        self.given.append((query, key, options))
        self.steps.pause()
        output = super().attend(query, key, value, options, **how)
        self.steps.go_on()
        return output


class TreeCheck:
    def __init__(self, stack: LayerStack, tokens: np.ndarray) -> None:
        self._stack, self._dtype, device, length = stack, stack.model.precision, stack.model.device, len(tokens)
        spread = np.linspace(0, stack.longest - 1, length).round().astype(np.int64)
        self._tokens, self._position_ids = (
            upload(tokens.astype(np.int64), device)[None],
            upload(spread, device)[None],
        )

        fork = length - min(12, length // 2)
        self._cut = cut = max(1, fork // 2)
        # The tree's rows, each as the sequence's token that it holds; the decoy repeats the one at the fork.
        source = np.r_[:fork, [fork] * _DECOY, fork:length]
        decoy = np.r_[[False] * fork, [True] * _DECOY, [False] * (length - fork)]
        ends = np.where(decoy, np.arange(len(source)) + 1, len(source))
        nothing, forks = np.empty(0, np.int64), np.arange(len(source)) == fork - 1
        self._packs = [
            Pack(tokens[:cut], source[:cut], np.full(cut, cut), forks[:cut], np.arange(cut), nothing, nothing),
            Pack(tokens[source[cut:]], source, ends, forks, nothing, nothing, nothing),
        ]
        self._source, self._decoy, self._real = (upload(x, device) for x in (source, decoy, np.flatnonzero(~decoy)))

        with trial("running it with the tree's attention"):
            stack.learn_outputs(self._tokens[:, :2])
            self._check_default_positions()
            self._check_tokens_stand_alone()
            self._own = stack.begin(self._tokens, self._position_ids, own=True)
            parts = self._source.tensor_split([cut])
            self.inputs = [stack.begin(self._tokens[:, part], self._position_ids[:, part]) for part in parts]
        self._require_finite(self._own.states, "its embedding")

    def layer(self, index: int, whole_modules: Sequence[nn.Module] = ()) -> None:
        """Check the next layer's own modules over the tree, and trace its steps outside `whole_modules`."""
        self._index, self._given = index, self._own.states
        source, decoy = self._source.to(self._given.device), self._decoy.to(self._given.device)
        rows = self._given.index_select(-2, source).masked_fill(decoy[:, None], torch.nan)
        first, self._second = rows.tensor_split([self._cut], -2)
        run, calls = partial(self._stack.run, index), [inputs.calls[index] for inputs in self.inputs]
        self._prefix_cache: KVCache = {}
        with trial("running its layers over the tree"):
            self._own.states = run(self._given.clone(), self._own.calls[index], None)
            self._require_finite(self._own.states, f"layer {index}")
            self._first_output = run(first.clone(), calls[0], PackAttention(self._packs[0], self._prefix_cache))
            self._watched = self._watch()
            with self._watched.steps.outside(whole_modules):
                output = run(self._second.clone(), calls[1], self._watched)
        if not self._agrees(output):
            if index in self._stack.delta_nets:  # our block stood in for its own, whose cache may well be right
                raise Failure(f"layer {index} gives other values with our gated delta rule than with its own")
            raise Disagreement(f"layer {index} gives other values over the tree than it gives for a single prompt")

    def fuse(self, layer: FusedLayer) -> FusedLayer:
        """Complete the fused form of the layer that was just checked, and check that on the second pack."""
        attends = [options.sinks is None for _, _, options in self._watched.given]
        if (step := self._watched.steps.found) or attends != [True] * isinstance(layer.mixer, FusedAttention):
            raise Unsupported(f"its layers take a step that the fused kernels lack ({step or 'attention'})")
        if (found := self.same_heads(layer)) is None:
            kind = Unsupported if self._fuses_a_llama else Failure
            raise kind(f"layer {self._index} makes other queries and keys than the fused block")
        if not self._agrees(found[1]):
            raise Disagreement(f"layer {self._index} gives other values fused than through its own modules")
        return found[0]

    def same_heads(self, layer: FusedLayer) -> tuple[FusedLayer, Tensor] | None:
        """The form of it that hands attention what the layer's own modules do, and its output."""
        index, given = self._index, self._watched.given
        for rotates in (True, False):
            if given:
                layer = layer.with_form(AttentionForm(rotates, given[0][2]))
            watched = self._watch()
            with trial("running its layers fused"):
                output = layer(self._second.clone(), self.inputs[1].calls[index], watched)
            if not given or all(map(self._equal_heads, watched.given[0][:2], given[0][:2])):
                return layer, output
        return None

    def whole(self, *, resident: bool) -> None:
        """After the last layer: check that taking the model apart has lost nothing."""
        head = self._stack.model.base.get_output_embeddings()
        seen: list[Tensor] = []

        def note(states: Tensor) -> Tensor:
            seen.append(states[:, -7:])
            return states.new_zeros((1, 1, self._stack.model.text_config.vocab_size))

        with trial("running what follows its layers"), replaced_forward(head, note):
            # The second, fifth and last are decoys, so the sequence's last row is not last here.
            rows = upload(np.array([-4, -1, -3, -2, -1, -1, -1]), self._tokens.device)
            states = self._own.states[..., rows.to(self._own.states.device), :]
            states[..., 1::3, :] = states[..., -1, :] = torch.nan
            self._stack.finish(self._tokens[:, rows], self._position_ids[:, rows], states)
            ours = seen[0][:, [0, 2, 3, 5]]
            if not ours.isfinite().all():
                raise Disagreement("what follows its layers gives NaN, or mixes tokens or layers")
            if resident:
                with self._stack.attending(own=True):
                    self._stack.model.forward(**whole_inputs(self._tokens, self._position_ids))
                if not agrees(ours, seen[1][:, -4:], torch.zeros_like(ours), self._dtype):
                    raise Disagreement("its forward does more than run its layers in turn")

    @cached_property
    def _fuses_a_llama(self) -> bool:
        return _fuses_a_llama()

    def _watch(self) -> _Watched:
        return _Watched(self._packs[1], dict(self._prefix_cache), isolate=True)

    def _agrees(self, second_output: Tensor) -> bool:
        expected = self._own.states
        found = torch.cat([self._first_output, second_output], dim=-2).index_select(-2, self._real.to(expected.device))
        within = partial(agrees, found, expected, self._given, self._dtype, routed=self._stack.model.routed)
        if within():
            return True
        # Some layers magnify rounding. See how far this one moves when its input moves by a last place.
        jitter = torch.randn(self._given.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
            self._given.device
        )
        nudged = (self._given * (1 + torch.finfo(self._dtype).eps / 2 * jitter)).to(self._given.dtype)
        moved = self._stack.run(self._index, nudged.clone(), self._own.calls[self._index], None)
        slack = row_norms((moved.float() - expected) - (nudged.float() - self._given).to(moved.device))
        return within(2 * slack)

    def _equal_heads(self, ours: Tensor, own: Tensor) -> bool:
        real = self._real[self._cut :] - self._cut
        ours, own = ours[real].float(), own[real].float()
        return ours.shape == own.shape and bool((ours - own).norm() <= 2 * rounding(self._dtype) * own.norm())

    def _check_default_positions(self) -> None:
        tokens = self._tokens[:, :4]
        counted = torch.arange(tokens.shape[1], device=tokens.device)[None]
        told, untold = (self._stack.begin(tokens, positions, own=True) for positions in (counted, None))
        pairs = [(told.states, untold.states)]
        for name, value in told.calls[0].kwargs.items():
            pairs += zip(tree_leaves(value), tree_leaves(untold.calls[0].kwargs.get(name)), strict=False)
        for a, b in pairs:
            comparable = isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
            if comparable and not torch.equal(a.nan_to_num(), b.nan_to_num()):
                raise Unsupported("it does not count positions from 0")

    def _check_tokens_stand_alone(self) -> None:
        """Given tokens and positions in reverse, layers must be given the same values in another order."""
        tokens, positions = self._tokens[:, :6], self._position_ids[:, :6]
        forth, back = (
            self._stack.begin(tokens, positions),
            self._stack.begin(tokens.flip(1), positions.flip(1)),
        )
        pairs = {0: (forth.states.float(), back.states.flip(-2).float())}
        for a, b in zip(*(tree_leaves([tuple(call) for call in x.calls]) for x in (forth, back)), strict=True):
            if isinstance(a, Tensor) and a.is_floating_point() and id(a) not in pairs:
                pairs[id(a)] = a.float().flatten().sort().values, b.float().flatten().sort().values
        if any((a - b).norm() > rounding(self._dtype) * a.norm() for a, b in pairs.values()):
            raise Disagreement("what its layers are given depends on more than each token and its position")

    def _require_finite(self, states: Tensor, where: str) -> None:
        if not states.isfinite().all():
            raise Overflow(f"{where} gives NaN or infinite values in {dtype_name(self._stack.model.dtype)}")


def _fuses_a_llama() -> bool:
    """Other queries and keys are a model's trait only if the fused block does make those of a plain Llama."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    with BUILDING, torch.random.fork_rng([]), torch.device("cpu"):
        model = LanguageModel(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).float())
    with model.borrowed():
        stack = LayerStack(model, 8)
        check = TreeCheck(stack, np.arange(8))
        check.layer(0)
        return check.same_heads(LlamaShape(model, {}).read(0)) is not None
