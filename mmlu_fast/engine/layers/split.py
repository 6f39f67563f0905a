"""Splitting a transformer block into its two sublayers: a token mixer, then a feed-forward part.

A block splits if its `forward` does exactly this twice, where either norm may be missing:

    hidden_states = hidden_states + post_norm(core(pre_norm(hidden_states)))

A dense block may end by multiplying its hidden states by a buffer that holds one number, as Gemma 4's does.

That is found by running the `forward` over stand-ins for its children. It needs no weights and no module's name.
"""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel, first_tensor
from mmlu_fast.engine.model.user_hooks import is_user_code
from mmlu_fast.engine.runtime.failures import Unsupported

Part = Literal["mixer", "feed_forward"]

# How many values a core may return in a tuple, the usual first; 0 is a bare tensor.
_MIXER_OUTPUTS, _FEED_FORWARD_OUTPUTS = (2, 0, 3), (0, 2)
_NOT_TWO_SUBLAYERS = "its layers are not two sublayers that each add to the residual"


class Step(NamedTuple):
    """What the loop runs, and what streaming loads, at one time: a sublayer, or a block that does not split."""

    block: int
    part: Part | None = None


class BlockCall(NamedTuple):
    """A block's arguments, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Children(NamedTuple):
    """The names of a sublayer's modules within its block."""

    pre_norm: str | None
    core: str
    post_norm: str | None
    core_outputs: int
    scale: str | None = None  # the block's buffer that multiplies the result

    @property
    def names(self) -> list[str]:
        return [name for name in (self.pre_norm, self.core, self.post_norm) if name]


class _MixerDone(Exception):
    def __init__(self, output: Tensor) -> None:
        self.output = output


@dataclass(frozen=True)
class SplitBlock:
    block: nn.Module
    children: Mapping[Part, Children]

    def module(self, name: str) -> nn.Module:
        return self.block.get_submodule(name)

    def scale(self, part: Part) -> Tensor | None:
        name = self.children[part].scale
        return None if name is None else self.block.get_buffer(name)

    def run_alone(self, part: Part, hidden_states: Tensor, call: BlockCall) -> Tensor:
        """One sublayer by the block's own `forward`, with the other adding zeros. Ours are checked against this."""
        other = self.children["feed_forward" if part == "mixer" else "mixer"]

        def zeros(*_: Any, **__: Any) -> Any:
            return _as_output(torch.zeros_like(hidden_states), other.core_outputs)

        silenced: dict[str, Any] = dict.fromkeys(other.names, _identity) | {other.core: zeros}
        if other.scale:
            silenced[other.scale] = 1
        return first_tensor(_forward_with(self.block, silenced, hidden_states, call))

    def run_mixer(self, normed: Tensor, call: BlockCall) -> Tensor:
        """The model's own mixer alone. The block's `forward` calls it, since only that knows its arguments."""
        mixer = self.children["mixer"]

        def mix_and_stop(*args: Any, **kwargs: Any) -> None:
            raise _MixerDone(first_tensor(self.module(mixer.core)(*args, **kwargs)))

        try:
            _forward_with(self.block, dict.fromkeys(mixer.names, _identity) | {mixer.core: mix_and_stop}, normed, call)
        except _MixerDone as done:
            return done.output
        raise Unsupported(_NOT_TWO_SUBLAYERS)


@dataclass(frozen=True)
class Splits:
    """How each block of a model is run."""

    depth: int
    blocks: dict[int, SplitBlock] = field(default_factory=dict)  # those that split
    why_whole: dict[int, Unsupported] = field(default_factory=dict)  # those that were tried and do not

    @property
    def steps(self) -> list[Step]:
        steps = []
        for index in range(self.depth):
            steps += [Step(index, "mixer"), Step(index, "feed_forward")] if index in self.blocks else [Step(index)]
        return steps


def whole_blocks(model: LanguageModel) -> Splits:
    return Splits(depth=len(model.blocks))


def split_blocks(model: LanguageModel) -> Splits:
    """Every block that splits, split."""
    splits = whole_blocks(model)
    hidden_size = getattr(model.text_config, "hidden_size", None) or model.embedding.weight.shape[-1]
    like = torch.empty((1, 2, hidden_size), dtype=model.dtype, device="cpu")
    for index, block in enumerate(() if model.encoder_decoder else model.blocks):
        try:
            splits.blocks[index] = _split(block, like)
        except Unsupported as reason:
            splits.why_whole[index] = Unsupported(str(reason))  # without its traceback
    return splits


def _split(block: nn.Module, like: Tensor) -> SplitBlock:
    if reason := why_user_code(block):
        raise Unsupported(reason)
    for core_outputs in product(_MIXER_OUTPUTS, _FEED_FORWARD_OUTPUTS):
        with suppress(Exception):  # a block that does anything else with a stand-in may raise anything
            children = _Trace(block, like, core_outputs).sublayers()
            break
    else:
        raise Unsupported(_NOT_TWO_SUBLAYERS)
    used = {name for sublayer in children.values() for name in sublayer.names}
    if spare := [name for name, _ in block.named_parameters() if name.partition(".")[0] not in used]:
        raise Unsupported(f"its layers have {spare[0]} beside their two sublayers")
    mixtures = [name for name, module in block.named_modules() if internals.sums_its_experts(module)]
    if len(mixtures) > 1 or any(name.partition(".")[0] != children["feed_forward"].core for name in mixtures):
        raise Unsupported("its layers have experts in more than their feed-forward part")
    if mixtures and children["feed_forward"].scale:  # streamed experts add straight into the residual
        raise Unsupported(_NOT_TWO_SUBLAYERS)
    return SplitBlock(block, children)


def why_user_code(block: nn.Module) -> str | None:
    """What a user has added to a block, if anything. It may pass values between sublayers, so the block runs whole."""
    if is_user_code(type(block).__call__):
        return "its layers have a replaced __call__, which has to run"
    for module in block.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(map(internals.only_records_outputs, hooks)):
            return "its layers have hooks, which have to run"
        if "forward" in vars(module) and "mmlu_fast_streams" not in vars(module):
            # Norms and activations are judged by what they do, so a hub kernel in their place is fine.
            judged_by_behaviour = type(module) is not nn.Linear and next(module.children(), None) is None
            if not judged_by_behaviour or is_user_code(module.forward):
                return "its layers have a replaced forward, which has to run"
    return None


class _Trace(TorchFunctionMode):
    """Follows a block's `forward` from child to child, and raises at anything that a sublayer does not do."""

    def __init__(self, block: nn.Module, like: Tensor, core_outputs: tuple[int, int]) -> None:
        super().__init__()
        self._block, self._core_outputs = block, core_outputs
        self._residual = self._latest = torch.empty_like(like)
        self._fresh = [torch.empty_like(like) for _ in range(9)]  # for what the modules, adds and scale return
        self._called: list[str] = []  # since the last add
        self._found: list[Children] = []

    def sublayers(self) -> dict[Part, Children]:
        stand_ins = {
            name: _identity if type(child) in (nn.Dropout, nn.Identity) else partial(self._child, name)
            for name, child in self._block.named_children()
        }
        call = BlockCall((), dict.fromkeys(_required_arguments(type(self._block).forward)))
        with self:
            output = _forward_with(self._block, stand_ins, self._residual, call)
        mixer, feed_forward = self._found
        _require(first_tensor(output) is self._residual and not self._called)
        _require(not set(mixer.names) & set(feed_forward.names))
        return {"mixer": mixer, "feed_forward": feed_forward}

    def _child(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        is_core = _is_core(self._block.get_submodule(name))
        is_mixer = is_core and not self._found  # which alone may take more than the hidden states
        _require([id(x) for x in arguments if isinstance(x, Tensor)] == [id(self._latest)])
        _require(is_mixer or len(arguments) == 1)
        self._called.append(name)
        self._latest = self._fresh.pop()
        return _as_output(self._latest, self._core_outputs[len(self._found)] if is_core else 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name in ("add", "iadd"):
            _require(not kwargs and {id(x) for x in args} == {id(self._residual), id(self._latest)})
            self._end_sublayer()
            return self._residual
        if name in ("mul", "imul"):
            _require(not kwargs and args[0] is self._residual and len(self._found) == 2 and not self._found[1].scale)
            (scale,) = (name for name, buffer in self._block.named_buffers(recurse=False) if buffer is args[1])
            _require(args[1].numel() == 1)
            self._found[1] = self._found[1]._replace(scale=scale)
            self._residual = self._latest = self._fresh.pop()
            return self._residual
        result = func(*args, **(kwargs or {}))
        if name in ("get", "size", "dim"):  # its shape, dtype or device
            return result
        _require(name in ("view", "reshape", "to", "contiguous"))
        _require((result.shape, result.dtype) == (args[0].shape, args[0].dtype))
        return args[0]

    def _end_sublayer(self) -> None:
        (core,) = (name for name in self._called if _is_core(self._block.get_submodule(name)))
        at = self._called.index(core)
        before, after = self._called[:at], self._called[at + 1 :]
        _require(len(before) <= 1 and len(after) <= 1)
        self._found.append(
            Children(
                pre_norm=before[0] if before else None,
                core=core,
                post_norm=after[0] if after else None,
                core_outputs=self._core_outputs[len(self._found)],
            )
        )
        self._called = []
        self._residual = self._latest = self._fresh.pop()


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported(_NOT_TWO_SUBLAYERS)


def _is_core(module: nn.Module) -> bool:
    """A core has projections within it, and a norm has none."""
    return next(module.children(), None) is not None


@cache
def _required_arguments(forward: Any) -> list[str]:
    """Of a block's `forward`, after the hidden states."""
    parameters = list(inspect.signature(forward).parameters.values())[2:]
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _forward_with(block: nn.Module, stand_ins: Mapping[str, Any], hidden_states: Tensor, call: BlockCall) -> Any:
    """The block's `forward` with some children or buffers replaced. It runs on a shallow copy of the block."""
    shell = copy.copy(block)
    vars(shell).update(
        _modules={name: stand_ins.get(name, child) for name, child in block._modules.items()},
        _buffers={name: stand_ins.get(name, buffer) for name, buffer in block._buffers.items()},
        training=False,
    )
    return type(block).forward(shell, hidden_states, *call.args, **call.kwargs)


def _identity(hidden_states: Tensor) -> Tensor:
    return hidden_states


def _as_output(tensor: Tensor, outputs: int) -> Any:
    return (tensor, *[None] * (outputs - 1)) if outputs else tensor
