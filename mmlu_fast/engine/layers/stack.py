"""A decoder taken apart into what comes before its layers, the layers, and what comes after.

The model's own `forward` is run over stand-ins for its layers. That records what each layer would be
given (scaled embeddings, rotary tables, masks) and leaves the loop over layers to the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.attention import TREE_ATTENTION, PackAttention, serving
from mmlu_fast.engine.layers.cpu_matmuls import fastest_matmuls
from mmlu_fast.engine.layers.delta_net import delta_nets
from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor, replaced_forward
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.tasks import while_running

_UNKNOWN = object()  # a stand-in's further outputs, which no later layer may be given


class LayerCall(NamedTuple):
    """A layer's arguments, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Inputs:
    states: Tensor  # [..., 1, tokens, width]
    calls: list[LayerCall]


class _Captured(Exception):
    pass


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _index=index, _answer=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
        return self._answer(self._index, states, LayerCall(args, kwargs))


class LayerStack:
    def __init__(self, model: LanguageModel, longest: int) -> None:
        if model.layers is None:
            raise Unsupported("it has no single list of layers")
        self.model, self.longest, self.layers = model, longest, list(model.layers)
        self._list, self.delta_nets = model.layers, delta_nets(model, model.device)
        self._stand_ins = [_StandIn(layer, i) for i, layer in enumerate(self.layers)]
        decoder = [m for m in model.base.modules() if any(child is model.layers for child in m.children())]
        configs = [vars(module).get("config") for module in (*decoder, *model.layers.modules())]
        configs.append(model.base.config.get_text_config(decoder=True))  # the borrowed model's own copies
        self._configs: list[Any] = list({id(c): c for c in configs if internals.chooses_attention(c)}.values())
        own = internals.attention_name(model.text_config)
        # Flash and flex attention would take the self-check's spread positions for packed sequences.
        # In their place sdpa is the closer, since eager attention rounds its scores to 16 bits.
        capped = getattr(model.text_config, "attn_logit_softcapping", None)
        nearest = "sdpa" if internals.supports_sdpa(model.base) and not capped else "eager"
        self._reference = own if own in ("sdpa", "eager") else nearest
        self.extra_outputs = 0  # that a layer returns after its states

    def learn_outputs(self, tokens: Tensor) -> None:
        """Find out whether a layer returns its states alone or first in a tuple."""
        failures = []
        for self.extra_outputs in range(4):
            try:
                self.finish(tokens, None, self.begin(tokens, None, own=True).states, own=True, to_head=True)
                return
            except (Unsupported, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
                failures.append(error)
        raise failures[0]

    def begin(self, tokens: Tensor, position_ids: Tensor | None, *, own: bool = False) -> Inputs:
        """What the layers are given for [1, tokens]; with `own`, for the model's own attention."""
        inputs = Inputs(tokens, [])

        def record(index: int, states: Tensor, call: LayerCall) -> None:
            if index == 0:
                inputs.states = states
            inputs.calls.append(call)
            if index == len(self.layers) - 1:
                raise _Captured

        with suppress(_Captured):
            self._around_layers(tokens, position_ids, own, record)
        if len(inputs.calls) != len(self.layers) or inputs.states.shape[-3:-1] != tokens.shape:
            raise Unsupported("it does not run each layer once over just the prompt's tokens")
        return inputs

    def run(self, index: int, states: Tensor, call: LayerCall, attention: PackAttention | None) -> Tensor:
        """One layer, with the model's own attention where `attention` is None."""
        with while_running(partial(self._running, index, attention)):
            return first_tensor(self.layers[index](states, *call.args, **call.kwargs))

    @contextmanager
    def _running(self, index: int, attention: PackAttention | None) -> Iterator[None]:
        with self.attending(own=attention is None, attention=attention), ExitStack() as stack:
            if attention is not None:
                stack.enter_context(fastest_matmuls(self.model))
                if net := self.delta_nets.get(index):
                    stack.enter_context(replaced_forward(net.module, partial(net.forward, attention)))
            yield

    def finish(
        self,
        tokens: Tensor,
        position_ids: Tensor | None,
        states: Tensor,
        *,
        own: bool = False,
        to_head: bool = False,
    ) -> Any:
        """The model's output, given what its last layer made of these tokens."""
        last = len(self.layers) - 1
        head = self.model.base.get_output_embeddings()

        def stop(*_: Any) -> None:
            raise _Captured

        with suppress(_Captured), head.register_forward_pre_hook(stop) if to_head else nullcontext():
            return self._around_layers(tokens, position_ids, own, lambda i, *_: states if i == last else None)

    @contextmanager
    def attending(self, *, own: bool, attention: PackAttention | None = None) -> Iterator[None]:
        before = list(map(internals.attention_name, self._configs))
        try:
            for config in self._configs:
                internals.set_attention(config, self._reference if own else TREE_ATTENTION)
            # A loaded model runs as it is, and transformers' sdpa has no soft cap.
            with serving(self.longest, self._reference != "sdpa", attention):
                yield
        finally:
            for config, name in zip(self._configs, before, strict=True):
                internals.set_attention(config, name)

    def _around_layers(
        self,
        tokens: Tensor,
        position_ids: Tensor | None,
        own: bool,
        output_of: Callable[[int, Tensor, LayerCall], Tensor | None],
    ) -> Any:
        outputs: list[Tensor] = []
        # What a stand-in returns is NaN, so any use of it but as the next layer's input shows.
        blanks = torch.full((len(self.layers),), torch.nan, dtype=self.model.dtype, device=self.model.device)

        def answer(index: int, states: Tensor, call: LayerCall) -> Any:
            chained = index == len(outputs) and (index == 0 or _is_view_of_all(states, outputs[-1]))
            if not chained or any(value is _UNKNOWN for value in (*call.args, *call.kwargs.values())):
                raise Unsupported("its layers do not simply feed one another")
            output = output_of(index, states, call)
            outputs.append(blanks[index].expand(states.shape) if output is None else output)
            return (outputs[-1], *[_UNKNOWN] * self.extra_outputs) if self.extra_outputs else outputs[-1]

        try:
            for i, stand_in in enumerate(self._stand_ins):
                vars(stand_in)["_answer"] = answer
                self._list._modules[str(i)] = stand_in
            with self.attending(own=own):
                return self.model.forward(**whole_inputs(tokens, position_ids))
        finally:
            for i, (layer, stand_in) in enumerate(zip(self.layers, self._stand_ins, strict=True)):
                self._list._modules[str(i)] = layer
                vars(stand_in)["_answer"] = None


def _is_view_of_all(view: Tensor, tensor: Tensor) -> bool:
    return view is tensor or (
        isinstance(view, Tensor) and (view.data_ptr(), view.shape) == (tensor.data_ptr(), tensor.shape)
    )


def whole_inputs(tokens: Tensor, position_ids: Tensor | None) -> dict[str, Any]:
    """With a mask of ones, since transformers otherwise looks for packed sequences in the positions."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs if position_ids is None else inputs | {"position_ids": position_ids}
