"""The models that are counted, with the sizes that their configs state, and the card that each is counted on."""

from dataclasses import dataclass, replace

import transformers

CAPABILITIES = {"H100": (9, 0), "A100": (8, 0)}
VOCABULARY = 512  # the head and the embedding are not counted


@dataclass(frozen=True)
class Case:
    model: str
    model_type: str
    sizes: dict
    layer_kinds: dict[str, int] | None = None  # how many of each the real model has, if they are not all alike
    card: str = "H100"
    streamed: bool = True  # whether to count a streamed run too, which really copies the weights

    @property
    def name(self):
        return f"{self.model} on {self.card}"

    @property
    def counted_layers(self):
        """By index, the share of the real model's layers that each stands for.

        The model has one more layer at each end. The first may do work that the others reuse, and the last needs
        little more than keys and values.
        """
        numbers = list((self.layer_kinds or {"all alike": 1}).values())
        return {index: number / sum(numbers) for index, number in enumerate(numbers, start=1)}

    def config(self):
        settings = {
            "num_hidden_layers": len(self.counted_layers) + 2,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": False,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        if self.layer_kinds:
            kinds = list(self.layer_kinds)
            settings["layer_types"] = [kinds[0], *kinds, kinds[-1]]
        return transformers.AutoConfig.for_model(self.model_type, **settings, **self.sizes)


def _sizes(*, hidden, intermediate, heads, kv_heads, **others):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, intermediate, heads, kv_heads), strict=True)) | others


# transformers takes grouped matmuls for a pack of real size. For the few tokens here it might take another way.
_GROUPED = {"experts_implementation": "grouped_mm"}

_QWEN3_MOE = Case(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    _sizes(
        hidden=2048,
        intermediate=6144,
        heads=32,
        kv_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        **_GROUPED,
    ),
)

CASES = [
    Case("Llama-1B", "llama", _sizes(hidden=2048, intermediate=8192, heads=32, kv_heads=8)),
    Case("Llama-8B", "llama", _sizes(hidden=4096, intermediate=14336, heads=32, kv_heads=8)),
    Case("OLMo 2 7B", "olmo2", _sizes(hidden=4096, intermediate=11008, heads=32, kv_heads=32), streamed=False),
    _QWEN3_MOE,
    replace(_QWEN3_MOE, card="A100", streamed=False),  # where torch has no kernel for a grouped matmul
    Case(
        "gpt-oss-20b",
        "gpt_oss",
        _sizes(
            hidden=2880,
            intermediate=2880,
            heads=64,
            kv_heads=8,
            head_dim=64,
            num_local_experts=32,
            num_experts_per_tok=4,
            sliding_window=128,
            **_GROUPED,
        ),
        layer_kinds={"sliding_attention": 12, "full_attention": 12},
    ),
    Case(
        "DeepSeek-V2-Lite",
        "deepseek_v2",
        _sizes(
            hidden=2048,
            intermediate=10944,
            heads=16,
            kv_heads=16,
            q_lora_rank=None,
            kv_lora_rank=512,
            n_routed_experts=64,
            n_shared_experts=2,
            num_experts_per_tok=6,
            moe_intermediate_size=1408,
            first_k_dense_replace=1,
            **_GROUPED,
        ),
    ),
    Case(
        "Qwen3.5-9B",
        "qwen3_5_text",
        _sizes(
            hidden=4096,
            intermediate=12288,
            heads=16,
            kv_heads=4,
            head_dim=256,
            linear_num_key_heads=16,
            linear_num_value_heads=32,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
        ),
        layer_kinds={"linear_attention": 24, "full_attention": 8},
        streamed=False,
    ),
    Case(
        "Gemma 4 31B",
        "gemma4_text",
        _sizes(
            hidden=5376,
            intermediate=21504,
            heads=32,
            kv_heads=16,
            head_dim=256,
            global_head_dim=512,
            num_global_key_value_heads=4,
            attention_k_eq_v=True,
            sliding_window=1024,
            hidden_size_per_layer_input=0,
            final_logit_softcapping=30.0,
        ),
        layer_kinds={"sliding_attention": 50, "full_attention": 10},
        streamed=False,
    ),
]
