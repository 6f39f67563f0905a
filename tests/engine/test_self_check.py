"""Models made to fool the fast paths. They look like Llama from outside, and have no hooks."""

import warnings

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama_code

from mmlu_fast import evaluate
from tests.tiny import QUICK, assert_scores, own_logprobs


def shifts_tokens(model):
    class Shifting(llama_code.LlamaMLP):
        def forward(self, x):
            return super().forward(x + 1e-3 * nn.functional.pad(x, (0, 0, 1, -1)))

    model.model.layers[1].mlp.__class__ = Shifting


def scales_its_mlp(model):
    class Scaled(llama_code.LlamaMLP):
        def forward(self, x):
            return super().forward(x) * torch.tensor(1.5)

    model.model.layers[1].mlp.__class__ = Scaled


def clamps_rarely(model):
    class Clamping(llama_code.LlamaMLP):
        def forward(self, x):
            return super().forward(x).clamp(-1e3, 1e3)

    model.model.layers[0].mlp.__class__ = Clamping


def changes_at_far_positions(model):
    class Far(llama_code.LlamaAttention):
        def forward(self, hidden_states, *args, position_ids, **kwargs):
            output, weights = super().forward(hidden_states, *args, position_ids=position_ids, **kwargs)
            return output + (position_ids > 100)[..., None], weights

    model.model.layers[0].self_attn.__class__ = Far


def follows_rows(model):
    class ByRow(llama_code.LlamaMLP):
        def forward(self, x):
            return super().forward(x) + torch.arange(x.shape[1]).to(x)[:, None]

    model.model.layers[0].mlp.__class__ = ByRow


def ignores_positions(model):
    class Counting(llama_code.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return super().forward(x, torch.arange(x.shape[1])[None])

    model.model.rotary_emb.__class__ = Counting


def mixes_after_its_layers(model):
    class Mixing(llama_code.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x + 0.5 * nn.functional.pad(x, (0, 0, 1, -1)))

    model.model.norm.__class__ = Mixing


def mixes_before_its_layers(model):
    class Bigrams(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + super().forward(nn.functional.pad(ids, (1, -1)))

    model.model.embed_tokens.__class__ = Bigrams


def passes_an_unknown_argument(model):
    class Novel(llama_code.LlamaAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, temperature=2.0, **kwargs)

    model.model.layers[0].self_attn.__class__ = Novel


def looks_ahead(model):
    class Pooling(llama_code.LlamaMLP):
        def forward(self, x):
            return super().forward(x) + 3 * x.mean(1, keepdim=True)

    model.model.layers[0].mlp.__class__ = Pooling


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("trick", "path", "warns"),
    [
        (scales_its_mlp, "tree", True),
        (changes_at_far_positions, "tree", True),
        (clamps_rarely, "tree", False),
        (passes_an_unknown_argument, "cached", False),
        (shifts_tokens, "plain", True),
        (follows_rows, "plain", True),
        (ignores_positions, "plain", True),
        (mixes_after_its_layers, "plain", True),
        (mixes_before_its_layers, "plain", True),
        (looks_ahead, "plain", True),
    ],
)
def test_trick_is_caught(llama, tokenizer, trick, path, warns, dtype):
    trick(llama.to(dtype))
    with warnings.catch_warnings(action="ignore"):
        result = evaluate(llama, tokenizer, **QUICK)
    assert result.stats.path == path, result.stats.path_reason
    assert any("self-check" in message for message in result.warnings) == warns
    if dtype == torch.float32:
        assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize(
    "change",
    [lambda logits: logits.abs() ** 0.5, lambda logits: logits.index_fill(-1, torch.tensor([650]), -1e9)],
    ids=["bent", "one token masked"],
)
def test_logits_that_are_not_scale_and_cap_are_the_models_own(llama, tokenizer, change):
    llama.lm_head.register_forward_hook(lambda module, args, logits: change(logits))
    assert_scores(evaluate(llama, tokenizer, trust_hooks=True, **QUICK), own_logprobs(llama, tokenizer))


def test_a_model_that_never_calls_its_head(llama, tokenizer):
    class Direct(llama_code.LlamaForCausalLM):
        def forward(self, **inputs):
            output = self.model(**inputs)
            output["logits"] = output.last_hidden_state @ self.lm_head.weight.T
            return output

    llama.__class__ = Direct
    assert_scores(evaluate(llama, tokenizer, **QUICK), own_logprobs(llama, tokenizer))


def test_the_callers_default_device_is_not_used(llama, tokenizer):
    with torch.device("meta"):
        result = evaluate(llama, tokenizer, **QUICK)
    assert result.stats.path == "fused"
    assert_scores(result, own_logprobs(llama, tokenizer))
