"""A block as two sublayers, each with our core or the model's own."""

import pytest
import torch
from transformers.models.llama import modeling_llama as llama_code
from transformers.models.mixtral import modeling_mixtral as mixtral_code

from mmlu_fast import evaluate
from mmlu_fast.engine.layers.split import Step, split_blocks
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.pausing import PausableCall
from tests.engine.test_self_check import clamps_rarely
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved


@pytest.mark.parametrize(
    ("family", "mixer", "feed_forward"),
    [
        ("llama", ("input_layernorm", "self_attn", None), ("post_attention_layernorm", "mlp", None)),
        ("olmo2", (None, "self_attn", "post_attention_layernorm"), (None, "mlp", "post_feedforward_layernorm")),
    ],
)
def test_a_block_is_split_by_what_its_forward_does(family, mixer, feed_forward):
    children = split_blocks(LanguageModel(make_model(family))).blocks[0].children
    assert (children["mixer"][:3], children["feed_forward"][:3]) == (mixer, feed_forward)


def test_a_block_that_does_more_runs_whole(llama, tokenizer):
    class Damped(llama_code.LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) * 0.999

    llama.model.layers[0].__class__ = Damped
    assert split_blocks(LanguageModel(llama)).steps == [Step(0), Step(1, "mixer"), Step(1, "feed_forward")]
    assert_scores(evaluate(llama, tokenizer, **QUICK), own_logprobs(llama, tokenizer))


def test_an_odd_core_runs_between_our_norms_and_beside_our_mixer(llama, tokenizer, monkeypatch):
    clamps_rarely(llama)
    kinds, call = [], Sublayer.__call__

    def noted(sublayer, hidden_states, inputs):
        if not inputs.attention.isolate:  # as it is in the self-check
            kinds.append((type(sublayer.pre_norm).__name__, type(sublayer.core).__name__))
        return call(sublayer, hidden_states, inputs)

    monkeypatch.setattr(Sublayer, "__call__", noted)
    assert_scores(evaluate(llama, tokenizer, **QUICK), own_logprobs(llama, tokenizer))
    cores = ["FusedAttention", "ModelFeedForward", "FusedAttention", "GatedMlp"]
    assert kinds[:4] == [("Norm", core) for core in cores]


@pytest.mark.parametrize("path", ["fused", "tree"])
def test_only_a_whole_block_is_paused_for_its_experts(tokenizer, tmp_path, never_resident, monkeypatch, path):
    model, pauses, resume = make_model("mixtral"), [], PausableCall.resume
    monkeypatch.setattr(PausableCall, "resume", lambda *args: pauses.append(1) or resume(*args))
    result = evaluate(saved(model, tokenizer, tmp_path), device="cpu", path=path, **QUICK)
    assert (result.stats.path, result.stats.streamed, bool(pauses)) == (path, True, path == "tree")
    assert_scores(result, own_logprobs(model, tokenizer))


def test_streamed_experts_whose_sum_is_not_just_added(tokenizer, never_resident):
    class Squashing(mixtral_code.MixtralSparseMoeBlock):
        def forward(self, hidden_states):
            return torch.sin(super().forward(hidden_states))

    model = make_model("mixtral")
    model.model.layers[0].mlp.__class__ = Squashing
    result = evaluate(model, tokenizer, device="cpu", max_memory="64MiB", **QUICK)
    assert result.stats.streamed and "does more to its experts' sum" in result.stats.path_reason
    assert_scores(result, own_logprobs(model, tokenizer))
