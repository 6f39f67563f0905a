"""The arithmetic that an evaluation cannot avoid, which its time is held against."""

from torch import nn

from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.packing.requests import Requests


def operations(model: LanguageModel, requests: Requests) -> tuple[float, float]:
    """The floating-point operations of the layers' matmuls over the token tree, and those of attention.

    From the last layer, a token that is not scored needs only its keys and values.
    """
    assert model.layers is not None
    config = model.text_config
    order, shared = requests.sorted()
    lengths = requests.lengths[order]
    tokens = requests.tree_tokens()
    scored = lengths[lengths > shared]  # the length of each distinct prompt
    pairs = (lengths * (lengths + 1) - shared * (shared + 1)).sum() / 2  # of a query and a key that it sees
    heads = getattr(config, "num_attention_heads", 0)
    query_size = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    active_experts = getattr(config, "num_experts_per_tok", None) or 1

    def weights(module: nn.Module) -> int:
        return sum(
            p.numel() if p.ndim == 2 else p[0].numel() * active_experts for p in module.parameters() if p.ndim > 1
        )

    *earlier, last = model.layers
    kv_weights = sum(weights(module) for name, module in last.named_modules() if name.endswith(("k_proj", "v_proj")))
    multiply_adds = (sum(map(weights, earlier)) + kv_weights) * tokens + (weights(last) - kv_weights) * len(scored)
    return 2.0 * multiply_adds, float(4 * query_size * (pairs * len(earlier) + scored.sum()))
