"""Published model shapes, with random weights. Only the standard library is imported until one is built."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False


# Llama 3's sizes, with SmolLM2's at 135m, Qwen2.5's at 1.5b, and one that runs anywhere in seconds.
SHAPES = {
    "tiny": Shape(64, 128, 2, 4, 2, 49152, tied=True),
    "135m": Shape(576, 1536, 30, 9, 3, 49152, tied=True),
    "1b": Shape(2048, 8192, 16, 32, 8, 128256, tied=True),
    "1.5b": Shape(1536, 8960, 28, 12, 2, 151936, tied=True),
    "8b": Shape(4096, 14336, 32, 32, 8, 128256),
    "70b": Shape(8192, 28672, 80, 64, 8, 128256),
    "405b": Shape(16384, 53248, 126, 128, 8, 128256),
}


def random_model(shape: Shape, device: Any, dtype: Any, layers: int | None = None) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=layers or shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=shape.tied,
        # At 0.02, a narrow model gives every question nearly the same scores, and agreeing on them shows nothing.
        initializer_range=max(0.02, 1.28 * shape.width**-0.5),
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
