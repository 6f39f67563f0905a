"""A decoder taken apart into what comes before its blocks, the blocks, and what comes after them.

The model's own `forward` is run over stand-ins for its blocks. That records what each block would be given (scaled
embeddings, rotary tables, masks), and leaves the loop over blocks to the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.attention import TREE_ATTENTION, PackAttention, serving
from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.delta_net import delta_nets
from mmlu_fast.engine.layers.inner_kernels import InnerKernels
from mmlu_fast.engine.layers.masks import MaskRules
from mmlu_fast.engine.layers.split import BlockCall, Splits, Step
from mmlu_fast.engine.layers.stand_ins import AttentionStandIns, every_key, no_selection
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor, replaced_forward
from mmlu_fast.engine.runtime.failures import Unsupported

_UNKNOWN = object()  # a stand-in's further outputs, which no later block may be given


@dataclass
class BlockInputs:
    hidden_states: Tensor  # [..., 1, tokens, hidden size], for the first block
    calls: list[BlockCall]  # by block


class _Captured(Exception):
    pass


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, index: int) -> None:
        super().__init__()
        vars(self).update(_block=block, _index=index, _answer=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden_states, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
        return self._answer(self._index, hidden_states, BlockCall(args, kwargs))


class BlockStack:
    """Where a method takes `model_attention`, that means the model's own attention function in place of the tree's."""

    def __init__(self, model: LanguageModel, splits: Splits, *, longest: int) -> None:
        if model.layers is None:
            raise Unsupported("it has no single list of layers")
        self.model, self.splits, self.longest = model, splits, longest
        self.blocks, self._module_list = list(model.layers), model.layers
        self.delta_nets = delta_nets(model, model.device)
        self._masks = MaskRules(longest)
        self._in_attention = [AttentionStandIns(block) for block in self.blocks]
        self.inner_kernels: dict[int, InnerKernels] = {}  # by block, for those that run whole
        self._stand_ins = [_StandIn(block, index) for index, block in enumerate(self.blocks)]
        self._extra_outputs = 0  # that a block returns after its hidden states

        decoder = [m for m in model.base.modules() if any(child is model.layers for child in m.children())]
        configs = [vars(module).get("config") for module in (*decoder, *model.layers.modules())]
        configs.append(model.base.config.get_text_config(decoder=True))  # the borrowed model's copies
        self._configs: list[Any] = list({id(c): c for c in configs if internals.chooses_attention(c)}.values())
        # Flash and flex attention would take the self-check's spread positions for packed sequences.
        # In their place sdpa is the closer, since eager attention rounds its scores to 16 bits.
        chosen = internals.attention_name(model.text_config)
        capped = getattr(model.text_config, "attn_logit_softcapping", None)
        nearest = "sdpa" if internals.supports_sdpa(model.base) and not capped else "eager"
        self._model_attention = chosen if chosen in ("sdpa", "eager") else nearest

    def learn_outputs(self, tokens: Tensor) -> None:
        """Find out whether a block returns its hidden states alone or first in a tuple."""
        failures = []
        for self._extra_outputs in range(4):
            try:
                hidden_states = self.begin(tokens, None, model_attention=True).hidden_states
                self.finish(tokens, None, hidden_states, model_attention=True, stop_at_head=True)
                return
            except (Unsupported, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
                failures.append(error)
        raise failures[0]

    def begin(self, tokens: Tensor, position_ids: Tensor | None, *, model_attention: bool = False) -> BlockInputs:
        """What the blocks are given for [1, tokens]."""
        inputs = BlockInputs(tokens, [])

        def record(index: int, hidden_states: Tensor, call: BlockCall) -> None:
            if index == 0:
                inputs.hidden_states = hidden_states
            inputs.calls.append(call)
            if index == len(self.blocks) - 1:
                raise _Captured

        with suppress(_Captured):
            self._forward_over_stand_ins(tokens, position_ids, output_of=record, model_attention=model_attention)
        if len(inputs.calls) != len(self.blocks) or inputs.hidden_states.shape[-3:-1] != tokens.shape:
            raise Unsupported("it does not run each layer once over just the prompt's tokens")
        return inputs

    def run(self, step: Step, hidden_states: Tensor, call: BlockCall, attention: PackAttention | None) -> Tensor:
        """A step by the model's own modules: over a pack, or with no `attention` over a single prompt."""
        with self.running(step.block, attention):
            if step.part:
                return self.splits.blocks[step.block].run_alone(step.part, hidden_states, call)
            return self.call_block(step.block, hidden_states, call)

    def run_mixer(self, index: int, normed: Tensor, call: BlockCall, attention: PackAttention) -> Tensor:
        """The model's own mixer of a split block, over a pack."""
        with self.running(index, attention):
            return self.splits.blocks[index].run_mixer(normed, call)

    def call_block(self, index: int, hidden_states: Tensor, call: BlockCall) -> Tensor:
        """Only within `running`."""
        return first_tensor(self.blocks[index](hidden_states, *call.args, **call.kwargs))

    @contextmanager
    def running(self, index: int, attention: PackAttention | None) -> Iterator[None]:
        """While this lasts, the block's tokens meet along the pack's tree."""
        with self.attending(model_attention=attention is None, attention=attention), ExitStack() as stack:
            if attention is not None:
                stack.enter_context(fastest_matmuls(self.model))
                stack.enter_context(self._in_attention[index].over(attention.pack, self.model.device))
                if kernels := self.inner_kernels.get(index):
                    stack.enter_context(kernels.in_place())
                if net := self.delta_nets.get(index):
                    stack.enter_context(replaced_forward(net.module, partial(net.forward, attention)))
            yield

    def finish(
        self,
        tokens: Tensor,
        position_ids: Tensor | None,
        hidden_states: Tensor,
        *,
        model_attention: bool = False,
        stop_at_head: bool = False,
    ) -> Any:
        """The model's output, given the hidden states that its last block made of these tokens."""
        head = self.model.base.get_output_embeddings()

        def stop(*_: Any) -> None:
            raise _Captured

        def output_of(index: int, *_: Any) -> Tensor | None:
            return hidden_states if index == len(self.blocks) - 1 else None

        with suppress(_Captured), head.register_forward_pre_hook(stop) if stop_at_head else nullcontext():
            return self._forward_over_stand_ins(
                tokens, position_ids, output_of=output_of, model_attention=model_attention
            )

    @contextmanager
    def attending(self, *, model_attention: bool, attention: PackAttention | None = None) -> Iterator[None]:
        before = list(map(internals.attention_name, self._configs))
        try:
            for config in self._configs:
                internals.set_attention(config, self._model_attention if model_attention else TREE_ATTENTION)
            # A loaded model runs as it is, and transformers' sdpa has no soft cap.
            with serving(self._masks, self._model_attention != "sdpa", attention):
                yield
        finally:
            for config, name in zip(self._configs, before, strict=True):
                internals.set_attention(config, name)

    def _forward_over_stand_ins(
        self,
        tokens: Tensor,
        position_ids: Tensor | None,
        *,
        output_of: Callable[[int, Tensor, BlockCall], Tensor | None],
        model_attention: bool,
    ) -> Any:
        outputs: list[Tensor] = []
        # Unless `output_of` gives one, a stand-in's output is NaN, so any use of it but as the next input shows.
        nans = torch.full((len(self.blocks),), torch.nan, dtype=self.model.dtype, device=self.model.device)
        extra_outputs: list[Any] = [_UNKNOWN] * self._extra_outputs
        if self._extra_outputs == 1 and any(block.indexers for block in self._in_attention):
            # Blocks with no indexer take the keys that an earlier one has picked.
            device = self.model.device
            extra_outputs = [every_key(tokens.shape[1], device) if model_attention else no_selection(device)]

        def answer(index: int, hidden_states: Tensor, call: BlockCall) -> Any:
            chained = index == len(outputs) and (index == 0 or _is_view_of_all(hidden_states, outputs[-1]))
            if not chained or any(value is _UNKNOWN for value in (*call.args, *call.kwargs.values())):
                raise Unsupported("its layers do not simply feed one another")
            output = output_of(index, hidden_states, call)
            outputs.append(nans[index].expand(hidden_states.shape) if output is None else output)
            return (outputs[-1], *extra_outputs) if extra_outputs else outputs[-1]

        try:
            for index, stand_in in enumerate(self._stand_ins):
                vars(stand_in)["_answer"] = answer
                self._module_list._modules[str(index)] = stand_in
            with self.attending(model_attention=model_attention):
                return self.model.forward(**whole_inputs(tokens, position_ids))
        finally:
            for index, (block, stand_in) in enumerate(zip(self.blocks, self._stand_ins, strict=True)):
                self._module_list._modules[str(index)] = block
                vars(stand_in)["_answer"] = None


def _is_view_of_all(view: Tensor, tensor: Tensor) -> bool:
    return view is tensor or (
        isinstance(view, Tensor) and (view.data_ptr(), view.shape) == (tensor.data_ptr(), tensor.shape)
    )


def whole_inputs(tokens: Tensor, position_ids: Tensor | None) -> dict[str, Any]:
    """With a mask of ones, since transformers otherwise looks for packed sequences in the positions."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs if position_ids is None else inputs | {"position_ids": position_ids}
