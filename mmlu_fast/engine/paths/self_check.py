"""The tree's self-check: each step against the model's own modules, on identical inputs.

The probe is one real sequence, with its positions spread up to the longest prompt. In the tree it is cut across two
packs, and a decoy branch made of NaN lies in its middle. Anything that passes between tokens other than through
attention then turns the sequence's own rows into NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.layers.attention import AttentionOptions, KVCache, PackAttention
from mmlu_fast.engine.layers.fused_attention import AttentionForm, FusedAttention
from mmlu_fast.engine.layers.recognise import Recogniser
from mmlu_fast.engine.layers.rope import Rope, possible_ropes
from mmlu_fast.engine.layers.split import Step, split_blocks
from mmlu_fast.engine.layers.stack import BlockStack, whole_inputs
from mmlu_fast.engine.layers.sublayer import MixerInputs, ModelFeedForward, ModelMixer, Sublayer
from mmlu_fast.engine.memory.experts import StreamedExperts
from mmlu_fast.engine.model.checkpoint import BUILDING
from mmlu_fast.engine.model.language_model import LanguageModel, replaced_forward
from mmlu_fast.engine.packing.packs import Pack
from mmlu_fast.engine.paths.unusual_ops import UnusualOps
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.failures import Disagreement, Failure, Overflow, Unsupported, trial
from mmlu_fast.kernels.backends import upload
from mmlu_fast.tolerances import NUDGE_ALLOWANCE, SAME_HEADS, SAME_INPUTS, agrees, row_norms, within

_DECOY_TOKENS = 3
_TOKENS_AFTER_DECOY = 12


class _AttentionCall(NamedTuple):
    query: Tensor
    key: Tensor
    options: AttentionOptions


@dataclass
class _WatchedAttention(PackAttention):
    """Records what attention is given."""

    ops: UnusualOps = field(default_factory=UnusualOps)
    seen: list[_AttentionCall] = field(default_factory=list)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, **how: Any) -> Tensor:
        self.seen.append(_AttentionCall(query, key, options))
        self.ops.look_away()
        output = super().attend(query, key, value, options, **how)
        self.ops.look_again()
        return output


class TreeCheck:
    """Call `check_step` for each step in turn, then `learn` or `confirm` for our form of it, and last `check_ends`.

    Each raises Unsupported if the tree, or that form, is not right for the model.
    """

    def __init__(self, stack: BlockStack, tokens: np.ndarray) -> None:
        self._stack, self._dtype = stack, stack.model.precision
        device, length = stack.model.device, len(tokens)
        spread = np.linspace(0, stack.longest - 1, length).round().astype(np.int64)
        self._tokens = upload(tokens.astype(np.int64), device)[None]
        self._position_ids = upload(spread, device)[None]

        fork = length - min(_TOKENS_AFTER_DECOY, length // 2)
        self._cut = max(1, fork // 2)  # where the second pack begins
        # For each of the tree's rows, the probe's token that it holds. The decoy repeats the one at the fork.
        token_of_row = np.r_[:fork, [fork] * _DECOY_TOKENS, fork:length]
        is_decoy = np.r_[[False] * fork, [True] * _DECOY_TOKENS, [False] * (length - fork)]
        self._packs = _probe_packs(tokens, token_of_row, is_decoy, cut=self._cut, fork=fork)
        self._token_of_row, self._is_decoy = upload(token_of_row, device), upload(is_decoy, device)
        self._real_rows = upload(np.flatnonzero(~is_decoy), device)
        self._ropes_found: set[Rope | None] = set()  # which later blocks try first

        with trial("running it with the tree's attention"):
            stack.learn_outputs(self._tokens[:, :2])
            self._check_default_positions()
            self._check_tokens_stand_alone()
            self._expected = stack.begin(self._tokens, self._position_ids, model_attention=True)
            self._pack_inputs = [
                stack.begin(self._tokens[:, rows], self._position_ids[:, rows])
                for rows in self._token_of_row.tensor_split([self._cut])
            ]
        self._require_finite(self._expected.hidden_states, "its embedding")

    def check_step(self, step: Step, *, core: nn.Module | None = None, called: Sequence[nn.Module] = ()) -> None:
        """The model's own modules over the tree, against the same over the probe alone.

        Meanwhile note unusual operations in the `core` and around it, apart from those in the modules that our form
        has `called` or stands in for as a whole.
        """
        self._step, self._given = step, self._expected.hidden_states
        device = self._given.device
        rows = self._given.index_select(-2, self._token_of_row.to(device))
        rows = rows.masked_fill(self._is_decoy.to(device)[:, None], torch.nan)
        first_pack, self._second_pack = rows.tensor_split([self._cut], -2)
        first_call, second_call = (inputs.calls[step.block] for inputs in self._pack_inputs)
        run = partial(self._stack.run, step)
        self._kv_cache: KVCache = {}
        with trial("running its layers over the tree"):
            self._expected.hidden_states = run(self._given.clone(), self._expected.calls[step.block], None)
            self._require_finite(self._expected.hidden_states, f"layer {step.block}")
            self._first_output = run(first_pack.clone(), first_call, PackAttention(self._packs[0], self._kv_cache))
            self._model_attention = self._watched_attention()
            with self._model_attention.ops.watching(core=core, ignored=called):
                second_output = run(self._second_pack.clone(), second_call, self._model_attention)
        if self._agrees(second_output):
            return
        if step.block in self._stack.delta_nets and step.part != "feed_forward":
            # Our kernel stood in for the model's recurrence, whose own cache may well be right.
            raise Failure(f"layer {step.block} gives other values with our gated delta rule than with its own")
        raise Disagreement(f"layer {step.block} gives other values over the tree than it gives for a single prompt")

    def learn(self, sublayer: Sublayer) -> Sublayer:
        """Our form of the step just checked, with its attention's form filled in and confirmed."""
        self._require_usual_ops(sublayer)
        if not isinstance(sublayer.core, FusedAttention):
            self.confirm(sublayer)
            return sublayer
        call, options = self._pack_inputs[1].calls[self._step.block], self._model_attention.seen[0].options
        ropes = possible_ropes(call, rotated_at_most=sublayer.core.heads.rotated_at_most)
        for rope in sorted(ropes, key=lambda rope: rope not in self._ropes_found):
            form = AttentionForm(rope=rope, options=options._replace(sinks=None))
            candidate = replace(sublayer, core=sublayer.core._replace(form=form))
            output, attention = self._run(candidate)
            if self._same_heads(attention):
                self._require_same_output(output)
                self._ropes_found.add(rope)
                return candidate
        # Other queries and keys are the model's trait only if our attention does make those of a plain Llama.
        kind = Unsupported if self._makes_a_llamas_heads else Failure
        raise kind(f"layer {self._step.block} makes other queries and keys than our attention")

    def confirm(self, sublayer: Sublayer) -> None:
        """A complete form of the step just checked, on the second pack."""
        self._require_usual_ops(sublayer)
        output, attention = self._run(sublayer)
        if isinstance(sublayer.core, FusedAttention) and not self._same_heads(attention):
            raise Disagreement(f"layer {self._step.block} makes other queries and keys than our attention")
        self._require_same_output(output)

    def confirm_block(self) -> None:
        """The whole block just checked, now that it has our kernels within it."""
        call = self._pack_inputs[1].calls[self._step.block]
        with trial("running its layers fused"):
            output = self._stack.run(self._step, self._second_pack.clone(), call, self._watched_attention())
        self._require_same_output(output)

    def confirm_experts_add(self, sublayer: Sublayer, experts: StreamedExperts) -> None:
        """Streaming adds the routed experts' sum to the rest of the feed-forward part later, so that must be all."""
        inputs = self._mixer_inputs(self._watched_attention())
        with trial("running its experts apart from their layer"):
            request = experts.route(sublayer, self._second_pack.clone(), inputs)
            output = sublayer.after_experts(self._second_pack.clone(), experts.first_expert_for_all(request))
        if not self._agrees(output):
            raise Unsupported("it does more to its experts' sum than add it")

    def check_ends(self, *, whole_forward: bool) -> None:
        """After the last step: what follows the blocks treats each token alone.

        With `whole_forward`, also that the model's `forward` gives what our loop over its blocks gave.
        """
        model = self._stack.model
        head_inputs: list[Tensor] = []

        def note(hidden_states: Tensor) -> Tensor:
            head_inputs.append(hidden_states[:, -7:])
            return hidden_states.new_zeros((1, 1, model.text_config.vocab_size))

        with trial("running what follows its layers"), replaced_forward(model.base.get_output_embeddings(), note):
            # The probe's last four rows, with decoys in the second, fifth and last place.
            rows, decoys, real = upload(np.array([-4, -1, -3, -2, -1, -1, -1]), model.device), [1, 4, 6], [0, 2, 3, 5]
            hidden_states = self._expected.hidden_states[..., rows.to(self._expected.hidden_states.device), :]
            for decoy in decoys:
                hidden_states[..., decoy, :] = torch.nan
            self._stack.finish(self._tokens[:, rows], self._position_ids[:, rows], hidden_states)
            ours = head_inputs[0][:, real]
            if not ours.isfinite().all():
                raise Disagreement("what follows its layers gives NaN, or mixes tokens or layers")
            if whole_forward:
                with self._stack.attending(model_attention=True):
                    model.forward(**whole_inputs(self._tokens, self._position_ids))
                if not agrees(ours, head_inputs[1][:, -4:], given=torch.zeros_like(ours), dtype=self._dtype):
                    raise Disagreement("its forward does more than run its layers in turn")

    def _require_usual_ops(self, sublayer: Sublayer) -> None:
        ops, seen = self._model_attention.ops, self._model_attention.seen
        lacking = ops.around_core
        if not isinstance(sublayer.core, ModelMixer | ModelFeedForward):
            our_sinks = [sublayer.core.sinks] if isinstance(sublayer.core, FusedAttention) else []  # one for each call
            other_attention = [id(call.options.sinks) for call in seen] != list(map(id, our_sinks))
            lacking = lacking or ops.in_core or ("attention" if other_attention else None)
        if lacking:
            raise Unsupported(f"its layers take a step that the fused kernels lack ({lacking})")

    def _run(self, sublayer: Sublayer) -> tuple[Tensor, _WatchedAttention]:
        attention = self._watched_attention()
        with trial("running its layers fused"):
            return sublayer(self._second_pack.clone(), self._mixer_inputs(attention)), attention

    def _mixer_inputs(self, attention: PackAttention) -> MixerInputs:
        return MixerInputs(call=self._pack_inputs[1].calls[self._step.block], attention=attention)

    def _watched_attention(self) -> _WatchedAttention:
        """With a copy of the KV cache, since a recurrence updates its states in place."""
        kv_cache = {call: tuple(map(torch.clone, held)) for call, held in self._kv_cache.items()}
        return _WatchedAttention(self._packs[1], kv_cache, isolate=True)

    def _require_same_output(self, second_output: Tensor) -> None:
        if not self._agrees(second_output):
            raise Disagreement(f"layer {self._step.block} gives other values fused than through its own modules")

    def _agrees(self, second_output: Tensor) -> bool:
        expected, given = self._expected.hidden_states, self._given
        found = torch.cat([self._first_output, second_output], dim=-2)
        found = found.index_select(-2, self._real_rows.to(expected.device))
        routed = self._stack.model.routed and self._step.part != "mixer"
        scale = self._stack.splits.blocks[self._step.block].scale(self._step.part) if self._step.part else None
        residual_share = 1 if scale is None else scale.float()
        compare = partial(agrees, found, expected, given=given * residual_share, dtype=self._dtype, routed=routed)
        if compare():
            return True
        # Some layers magnify rounding. See how far this one moves when its input moves by a last place.
        noise = torch.randn(given.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(given.device)
        nudged = (given * (1 + torch.finfo(self._dtype).eps / 2 * noise)).to(given.dtype)
        output = self._stack.run(self._step, nudged.clone(), self._expected.calls[self._step.block], None)
        moved = row_norms((output.float() - expected) - ((nudged.float() - given) * residual_share).to(output.device))
        return compare(slack=NUDGE_ALLOWANCE * moved)

    def _same_heads(self, attention: _WatchedAttention) -> bool:
        """Whether it was handed the queries and keys that the model's own module hands over."""
        ours, models = attention.seen[0], self._model_attention.seen[0]
        real = self._real_rows[self._cut :] - self._cut
        return all(
            found.shape == expected.shape
            and within(found[real], expected[real], roundings=SAME_HEADS, dtype=self._dtype)
            for found, expected in ((ours.query, models.query), (ours.key, models.key))
        )

    @cached_property
    def _makes_a_llamas_heads(self) -> bool:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        with BUILDING, torch.random.fork_rng([]), torch.device("cpu"):
            llama: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).float()
        model, block, step = LanguageModel(llama), llama.model.layers[0], Step(0, "mixer")
        with model.borrowed():
            check = TreeCheck(BlockStack(model, split_blocks(model), longest=8), np.arange(8))
            check.check_step(step)
            recogniser = Recogniser(model, delta_nets={})
            norm, core = recogniser.norm(block.input_layernorm), recogniser.core(step, block.self_attn)
            return check._same_heads(check._run(Sublayer(pre_norm=norm, core=core, post_norm=None))[1])

    def _check_default_positions(self) -> None:
        tokens = self._tokens[:, :4]
        counted = torch.arange(tokens.shape[1], device=tokens.device)[None]
        told = self._stack.begin(tokens, counted, model_attention=True)
        untold = self._stack.begin(tokens, None, model_attention=True)
        pairs = [(told.hidden_states, untold.hidden_states)]
        for name, value in told.calls[0].kwargs.items():
            pairs += zip(tree_leaves(value), tree_leaves(untold.calls[0].kwargs.get(name)), strict=False)
        for a, b in pairs:
            comparable = isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
            if comparable and not torch.equal(a.nan_to_num(), b.nan_to_num()):
                raise Unsupported("it does not count positions from 0")

    def _check_tokens_stand_alone(self) -> None:
        """Given tokens and positions in reverse, the blocks must be given the same values in another order."""
        tokens, positions = self._tokens[:, :6], self._position_ids[:, :6]
        forth = self._stack.begin(tokens, positions)
        back = self._stack.begin(tokens.flip(1), positions.flip(1))
        self._require_finite(forth.hidden_states, "its embedding")
        pairs = {0: (forth.hidden_states, back.hidden_states.flip(-2))}
        arguments = [tree_leaves([tuple(call) for call in inputs.calls]) for inputs in (forth, back)]
        for a, b in zip(*arguments, strict=True):
            if isinstance(a, Tensor) and a.is_floating_point() and id(a) not in pairs and a.isfinite().all():
                pairs[id(a)] = a.float().flatten().sort().values, b.float().flatten().sort().values
        if not all(within(b, a, roundings=SAME_INPUTS, dtype=self._dtype) for a, b in pairs.values()):
            raise Disagreement("what its layers are given depends on more than each token and its position")

    def _require_finite(self, hidden_states: Tensor, where: str) -> None:
        if not hidden_states.isfinite().all():
            raise Overflow(f"{where} gives NaN or infinite values in {dtype_name(self._stack.model.dtype)}")


def _probe_packs(
    tokens: np.ndarray, token_of_row: np.ndarray, is_decoy: np.ndarray, *, cut: int, fork: int
) -> tuple[Pack, Pack]:
    rows, nothing = np.arange(len(token_of_row)), np.empty(0, np.int64)
    forks = rows == fork - 1
    first = Pack(
        tokens=tokens[:cut],
        positions=token_of_row[:cut],
        subtree_end=np.full(cut, cut),
        forks=forks[:cut],
        cached_keys=rows[:cut],
        scored_rows=nothing,
        scored_positions=nothing,
    )
    second = Pack(
        tokens=tokens[token_of_row[cut:]],
        positions=token_of_row,
        subtree_end=np.where(is_decoy, rows + 1, len(rows)),
        forks=forks,
        cached_keys=nothing,
        scored_rows=nothing,
        scored_positions=nothing,
    )
    return first, second
