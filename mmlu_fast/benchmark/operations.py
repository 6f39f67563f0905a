"""The arithmetic that an evaluation cannot avoid, which its time is held against."""

from torch import nn

from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.packing.requests import Requests


def operations(model: LanguageModel, requests: Requests) -> tuple[float, float]:
    """Those of the layers' products over the tree, and those of attention.

    From the last layer, a token that is not scored needs only its keys and values.
    """
    assert model.layers is not None
    config = model.text_config
    order, shared = requests.sorted()
    lengths = requests.lengths[order]
    tokens, scored = requests.tree_tokens(), lengths[lengths > shared]  # a repeated prompt is scored once
    pairs = (lengths * (lengths + 1) - shared * (shared + 1)).sum() / 2  # each tree token, and those that it sees
    heads = getattr(config, "num_attention_heads", 0)
    head_width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    experts = getattr(config, "num_experts_per_tok", None) or 1

    def weights(module: nn.Module) -> int:
        return sum(p.numel() if p.ndim == 2 else p[0].numel() * experts for p in module.parameters() if p.ndim > 1)

    *earlier, last = model.layers
    keys = sum(weights(module) for name, module in last.named_modules() if name.endswith(("k_proj", "v_proj")))
    products = (sum(map(weights, earlier)) + keys) * tokens + (weights(last) - keys) * len(scored)
    return 2.0 * products, float(4 * head_width * (pairs * len(earlier) + scored.sum()))
