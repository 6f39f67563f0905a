"""What is compared: a kernel at some sizes, and its peers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mmlu_fast.benchmark.shapes import Shape
from mmlu_fast.errors import ModelError

Call = Callable[[], Sequence[Tensor]]  # returns the kernel's result, and after a backward pass the gradients


class Sizes(NamedTuple):
    hidden_size: int
    vocabulary: int
    heads: int  # 0 for a model without attention
    kv_heads: int
    head_size: int

    @classmethod
    def of_shape(cls, shape: Shape) -> Self:
        return cls(
            hidden_size=shape.hidden_size,
            vocabulary=shape.vocabulary,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
        )

    @classmethod
    def of_config(cls, config: Any) -> Self:
        """Where the layers' attention differs, the first layer's."""
        text = config.get_text_config(decoder=True)
        text = text.per_layer_config[0] if text.is_heterogeneous else text
        if not (getattr(text, "hidden_size", None) and getattr(text, "vocab_size", None)):
            raise ModelError(
                f"a {config.model_type} config has no hidden or vocabulary size; give --width and --vocabulary"
            )
        heads = getattr(text, "num_attention_heads", None) or 0
        return cls(
            hidden_size=text.hidden_size,
            vocabulary=text.vocab_size,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=heads and (getattr(text, "head_dim", None) or text.hidden_size // heads),
        )


class Setting(NamedTuple):
    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    compile: bool  # whether the peers include those that need torch.compile

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


class Peer(NamedTuple):
    name: str
    prepare: Callable[[], Call]  # imports, builds masks and so on, which is not timed
    work_bytes: int = 0  # about what it needs beside the inputs and its results
    # Another package or a compiler may fail or be wrong here, which is only reported. Eager PyTorch has to agree.
    may_fail: bool = False


class Case(NamedTuple):
    kernel: str
    rows: int
    backward: bool  # whether the backward pass is timed together with the forward pass
    ours: Call
    peers: list[Peer]  # the most obvious one first
    operations: int  # the least that any method needs
    moved_bytes: int  # likewise
    bare_matmuls: Callable[[], Any] | None = None  # those that our method makes, with nothing else
