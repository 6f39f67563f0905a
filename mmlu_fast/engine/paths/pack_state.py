"""A pack of the token tree on its way through the model: the microbatch of the `fused` and `tree` paths."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.attention import KVCache, PackAttention
from mmlu_fast.engine.layers.head import Head, HeadInput
from mmlu_fast.engine.layers.split import BlockCall, Step
from mmlu_fast.engine.layers.stack import BlockStack
from mmlu_fast.engine.layers.sublayer import MixerInputs, Sublayer
from mmlu_fast.engine.memory.experts import ExpertRequest
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.packs import Pack
from mmlu_fast.engine.runtime.pausing import PausableCall, leaves, tensors_among


class PackState:
    hidden_states: Tensor  # [..., 1, tokens, hidden size]; after the last mixer, maybe only the scored rows

    def __init__(
        self,
        pack: Pack,
        *,
        stack: BlockStack,
        sublayers: Mapping[Step, Sublayer],
        weights: Weights,
        head: Head,
        kv_caches: Sequence[KVCache],
        isolate: bool,
        state_slots: int,
    ) -> None:
        """`kv_caches` is by block, and is shared with the packs before and after this one."""
        self._pack, self._stack, self._sublayers, self._weights = pack, stack, sublayers, weights
        self._head, self._kv_caches, self._isolate = head, kv_caches, isolate
        self._state_slots = state_slots
        self._calls: list[BlockCall] = []
        self._paused: PausableCall | None = None  # a whole block that waits for its streamed experts

    @property
    def tokens(self) -> np.ndarray:
        return self._pack.tokens

    def rows_at(self, step: Step) -> int:
        """The last feed-forward part is given only the scored rows."""
        is_last = step == Step(len(self._kv_caches) - 1, "feed_forward")
        return min(len(self._pack.scored_rows), len(self.tokens)) if is_last else len(self.tokens)

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        on_device = self._pack.on(self._stack.model.device)
        inputs = self._stack.begin(on_device.tokens, on_device.position_ids)
        self._keep(inputs.hidden_states)
        self._calls = inputs.calls

    def run(self, step: Step) -> ExpertRequest | None:
        self._attention = PackAttention(self._pack, self._kv_caches[step.block], self._isolate, self._state_slots)
        call, experts = self._calls[step.block], self._weights.experts_of(step)
        if step.part is None and experts:
            return self._run_until_experts(step)
        if step.part is None:
            self._keep(self._stack.run(step, self.hidden_states, call, self._attention))
            return None

        sublayer, inputs = self._sublayers[step], MixerInputs(call=call, attention=self._attention)
        if experts and self.hidden_states.shape[1]:
            return experts[0].route(sublayer, self.hidden_states, inputs)
        is_last_mixer = step == Step(len(self._calls) - 1, "mixer")
        if is_last_mixer and len(self._pack.scored_rows) < len(self.tokens):
            inputs = inputs._replace(only_rows=self._pack.on(self.hidden_states.device).scored_rows)
        self._keep(sublayer(self.hidden_states, inputs))
        return None

    def resume(self, step: Step, expert_sums: Tensor) -> ExpertRequest | None:
        if step.part is None:
            return self._run_until_experts(step, expert_sums)
        self._keep(self._sublayers[step].after_experts(self.hidden_states, expert_sums))
        return None

    def finish(self) -> Iterator[HeadInput]:
        on_device, most = self._pack.on(self._stack.model.device), self._head.most_positions
        for start in range(0, len(on_device.scored_rows), most):
            part = slice(start, start + most)
            rows = on_device.scored_rows[part]
            if self.hidden_states.shape[-2] < len(self.tokens):  # the last block has kept only the scored rows
                hidden_states = self.hidden_states[..., part, :]
            else:
                hidden_states = self.hidden_states.index_select(-2, rows.to(self.hidden_states.device))
            to_head = partial(
                self._stack.finish, on_device.tokens[:, rows], on_device.position_ids[:, rows], hidden_states
            )
            yield HeadInput(self._pack.scored_positions[part], self._head.take(to_head, lambda last: last[0]))

    def tensors(self) -> dict[str, Tensor]:
        return tensors_among(leaves({"hidden_states": self.hidden_states, "calls": self._calls}, "pack"))

    def notes(self) -> None:
        return None

    def close(self) -> None:
        if self._paused is not None:
            self._paused.close()
        vars(self).update(hidden_states=None, _calls=[], _paused=None)

    def _keep(self, hidden_states: Tensor) -> None:
        """A view would hold on to its base's device memory while the hidden states wait in host memory."""
        self.hidden_states = hidden_states.detach()

    def _run_until_experts(self, step: Step, *expert_sums: Tensor) -> ExpertRequest | None:
        with self._stack.running(step.block, self._attention):
            if self._paused is None:
                block = partial(self._stack.call_block, step.block, self.hidden_states, self._calls[step.block])
                self._paused = PausableCall(block)
            result = self._paused.resume(*expert_sums)
        if not self._paused.dead:
            return result
        self._paused = None
        self._keep(result)
        return None
