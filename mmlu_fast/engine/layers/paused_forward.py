"""A model's own `forward`, paused before each block, so that many batches can pass a block while it is loaded."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.pausing import PausableCall, current_call, pause


class PausedForward(PausableCall):
    def __init__(self, forward: Callable[[], Any], *, blocks: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__(forward)
        self._blocks, self._device = blocks, device
        self.output_shapes: list[Any] = []  # of each block so far, in plain values that can be saved

    def begin(self, skipped: Sequence[Any] = ()) -> None:
        """Run as far as the first block, and on past one block for each of the `skipped` output shapes.

        A skipped block returns NaN. A wave that is resumed puts its saved tensors in their place.
        """
        _add_pauses(self._blocks)
        with ExitStack() as stand_ins:
            for block, shape in zip(self._blocks, skipped, strict=False):
                stand_ins.enter_context(replaced_forward(block, partial(_nan_output, shape, self._device)))
            for index in range(len(skipped) + 1):
                self.run_to(index)

    def run_to(self, block: int, *expert_sums: Tensor) -> Any:
        """Run until the start of a block. If it pauses for streamed experts on the way, return its request."""
        reason = self.resume(*expert_sums)
        if self.dead or (isinstance(reason, int) and reason != block):
            raise Unsupported("it does not run each of its layers once, in turn")
        return None if isinstance(reason, int) else reason

    def finish(self) -> Any:
        """After the last block: the model's output."""
        output = self.resume()
        if not self.dead:
            raise Unsupported("it runs a layer more than once")
        return output


def _add_pauses(blocks: Sequence[nn.Module]) -> None:
    """The hooks stay for good: blocks are paused only where they are streamed, and then the model is our own copy."""
    if not hasattr(blocks[0], "mmlu_fast_pauses"):
        vars(blocks[0])["mmlu_fast_pauses"] = True
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(_pause_at, index), prepend=True)
            block.register_forward_hook(_note_output_shape)
        blocks[-1].register_forward_hook(partial(_pause_at, len(blocks)))


def _pause_at(block: int, *_: Any) -> None:
    if isinstance(current_call(), PausedForward):
        pause(block)


def _note_output_shape(_: nn.Module, __: Any, output: Any) -> None:
    if isinstance(call := current_call(), PausedForward):
        call.output_shapes.append(_shape_of(output))


def _shape_of(output: Any) -> Any:
    if isinstance(output, Tensor):
        return {"size": tuple(output.shape), "dtype": output.dtype}
    return [_shape_of(part) for part in output] if isinstance(output, tuple | list) else None


def _nan_output(shape: Any, device: torch.device, /, *_: Any, **__: Any) -> Any:
    if isinstance(shape, dict):
        value = torch.nan if shape["dtype"].is_floating_point else 0
        return torch.full((), value, dtype=shape["dtype"], device=device).expand(shape["size"])
    return shape and tuple(_nan_output(part, device) for part in shape)
