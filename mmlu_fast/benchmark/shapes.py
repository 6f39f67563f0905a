"""Published model shapes, with random weights. Only the standard library is imported until one is built."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False  # whether the head shares the embedding's weight

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads


# Llama 3's sizes, with SmolLM2's at 135m, Qwen2.5's at 1.5b, and one that runs anywhere in seconds.
SHAPES = {
    "tiny": Shape(hidden_size=64, intermediate_size=128, layers=2, heads=4, kv_heads=2, vocabulary=49152, tied=True),
    "135m": Shape(hidden_size=576, intermediate_size=1536, layers=30, heads=9, kv_heads=3, vocabulary=49152, tied=True),
    "1b": Shape(
        hidden_size=2048, intermediate_size=8192, layers=16, heads=32, kv_heads=8, vocabulary=128256, tied=True
    ),
    "1.5b": Shape(
        hidden_size=1536, intermediate_size=8960, layers=28, heads=12, kv_heads=2, vocabulary=151936, tied=True
    ),
    "8b": Shape(hidden_size=4096, intermediate_size=14336, layers=32, heads=32, kv_heads=8, vocabulary=128256),
    "70b": Shape(hidden_size=8192, intermediate_size=28672, layers=80, heads=64, kv_heads=8, vocabulary=128256),
    "405b": Shape(hidden_size=16384, intermediate_size=53248, layers=126, heads=128, kv_heads=8, vocabulary=128256),
}


def random_model(shape: Shape, device: Any, dtype: Any, layers: int | None = None) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=layers or shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=shape.tied,
        # At 0.02, a narrow model gives every question nearly the same scores, and agreeing on them shows nothing.
        initializer_range=max(0.02, 1.28 * shape.hidden_size**-0.5),
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
