"""The audit, layers that fall back alone, and faults of our own, which must be heard of."""

import sys
import warnings
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama_code

from mmlu_fast import evaluate
from mmlu_fast.engine.layers import head, norm, rope
from mmlu_fast.engine.layers.gated_mlp import GatedMlp
from mmlu_fast.engine.layers.stack import BlockStack
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.packing.packs import Tree
from mmlu_fast.engine.paths import audit, batches
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.errors import ModelError
from mmlu_fast.results.journal import Journal
from tests.engine.test_self_check import clamps_rarely
from tests.engine.test_streaming import streamed
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("path", ["fused", "cached"])
@pytest.mark.parametrize("rows", [slice(90, None), -1], ids=["late rows", "the last row"])
def test_a_class_of_the_callers_is_probed_with_a_whole_prompt(llama, tokenizer, dtype, path, rows):
    class Steered(llama_code.LlamaMLP):
        def forward(self, x):
            output = super().forward(x)
            output[:, rows] += torch.linspace(-20, 20, 32).to(x)
            return output

    llama.to(dtype).model.layers[0].mlp.__class__ = Steered
    with pytest.warns(UserWarning, match="self-check"):
        result = evaluate(llama, tokenizer, path=path, pack_tokens=96, **QUICK)
    assert result.stats.path == "plain"
    assert_scores(result, own_logprobs(llama, tokenizer), 1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_audit_catches_what_the_probe_cannot_and_nothing_wrong_is_saved(
    llama, tokenizer, tmp_path, monkeypatch, dtype
):
    entries, append, packs = [], Journal.append, Tree.packs
    monkeypatch.setattr(
        Tree, "packs", lambda *args: (replace(pack, cached_keys=pack.cached_keys * 0) for pack in packs(*args))
    )
    monkeypatch.setattr(Journal, "append", lambda self, batch: entries.extend(batch) or append(self, batch))
    with pytest.warns(UserWarning, match=r"self-check: .*on \w+ row \d it is .* away from the model's own forward"):
        result = evaluate(llama.to(dtype), tokenizer, output=tmp_path, pack_tokens=500, **QUICK)
    assert result.stats.path == "plain" and sorted(entry[0] for entry in entries) == list(range(8))
    assert_scores(result, own_logprobs(llama, tokenizer), 1e-4 if dtype == torch.float32 else 0.05)


def test_the_audit_fails_if_only_our_scores_are_nan(llama, tokenizer, monkeypatch):
    score = head.FusedHead.score
    monkeypatch.setattr(head.FusedHead, "score", lambda *args: score(*args) * torch.nan)
    with pytest.warns(UserWarning, match="gives NaN or infinite scores, and the model's own forward does not"):
        assert_scores(evaluate(llama, tokenizer, **QUICK), own_logprobs(llama, tokenizer))


def test_the_audit_fails_if_only_the_models_scores_are_nan(llama, tokenizer, monkeypatch):
    logits = audit.Audit._model_logits
    monkeypatch.setattr(audit.Audit, "_model_logits", lambda *args, **how: logits(*args, **how) * torch.nan)
    with pytest.warns(UserWarning, match="the model's own forward gives NaN or infinite scores, and it does not"):
        assert evaluate(llama, tokenizer, **QUICK).stats.path == "plain"


def test_the_audit_takes_a_few_questions_and_the_longest(llama, tokenizer, monkeypatch):
    seen, own = [], audit.Audit._compare
    monkeypatch.setattr(
        audit.Audit,
        "_compare",
        lambda self, s: seen.append(self._requests.lengths[s] == self._requests.longest) or own(self, s),
    )
    evaluate(llama, tokenizer, **QUICK)
    assert len(seen) == 3 and seen[0]


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_wrong_head_of_ours_ends_on_the_models_own_logits(llama, tokenizer, monkeypatch, logprobs):
    own = head.FusedHead.score
    monkeypatch.setattr(head.FusedHead, "score", lambda *args: own(*args).flip(2))
    with pytest.warns(UserWarning, match="away from the model's own forward"):
        result = evaluate(llama, tokenizer, logprobs=logprobs, **QUICK)
    assert [q.prediction for q in result.questions] == own_logprobs(llama, tokenizer).argmax(1).tolist()


@pytest.mark.parametrize("run", [evaluate, streamed], ids=["resident", "streamed"])
def test_a_layer_that_cannot_be_fused_falls_back_alone(tokenizer, monkeypatch, request, run):
    if run is streamed:  # with a class of its own, the least budget covers every path, and would hold the weights
        request.getfixturevalue("never_resident")
    model, calls, own = make_model("llama", num_hidden_layers=3), set(), GatedMlp.__call__
    clamps_rarely(model)

    def noted(self, normed, inputs):
        if not inputs.attention.isolate:  # as it is in the check
            calls.add(self.output.module)
        return own(self, normed, inputs)

    monkeypatch.setattr(GatedMlp, "__call__", noted)
    result = run(model, tokenizer, **QUICK)
    assert len(calls) == 2 and "2 of 3 layers are fused, but not layer 0" in result.stats.path_reason
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Sublayer, "add", lambda *_: 1 / 0),
        (Sublayer, "add", lambda self, residual, _: residual),
        (rope, "rotary_", lambda states, *_, **__: states.neg_()),
        (norm.Norm, "__call__", None),
        (BlockStack, "begin", lambda *_, **__: [][0]),
        (head, "transform_logits", None),
    ],
)
def test_a_fault_of_ours_does_not_pass_for_a_trait_of_the_model(llama, tokenizer, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.warns(UserWarning, match="self-check|please report"):
        assert_scores(evaluate(llama, tokenizer, **QUICK), own_logprobs(llama, tokenizer))


def test_a_path_that_fails_after_its_check_is_not_tried_without_end(llama, tokenizer, monkeypatch):
    def refuse(self):
        raise Unsupported("it will not be read")

    monkeypatch.setattr(batches.Batch, "finish", refuse)
    with pytest.raises(ModelError, match="cannot be scored: it will not be read"):
        evaluate(llama, tokenizer, path="cached", **QUICK)


@pytest.mark.parametrize(
    ("name", "path", "streams"),
    [
        ("core_model_loading.rename_source_key", "fused", False),
        ("conversion_mapping.get_model_conversion_mapping", "fused", False),
        ("PreTrainedModel._can_set_attn_implementation", "cached", True),
    ],
)
def test_a_private_name_that_is_gone_costs_a_feature(llama, tokenizer, tmp_path, monkeypatch, name, path, streams):
    from mmlu_fast.engine.model import internals

    folder, expected = saved(llama, tokenizer, tmp_path), own_logprobs(llama, tokenizer)

    def without_it(function):  # transformers itself would have the new name
        def call(*args):
            with monkeypatch.context() as patch:
                owner, attribute = name.split(".")
                patch.delattr(sys.modules.get(f"transformers.{owner}") or getattr(transformers, owner), attribute)
                return function(*args)

        return call

    for function in ("conversions", "attention_is_replaceable"):
        monkeypatch.setattr(internals, function, without_it(getattr(internals, function)))
    with warnings.catch_warnings(action="ignore"):
        result = evaluate(folder, device="cpu", **QUICK)
        assert result.stats.path == path and (path == "fused" or "version of transformers" in result.warnings[0])
        assert_scores(result, expected)
        if not streams:
            with pytest.raises(ModelError, match="cannot be streamed: this version of transformers"):
                streamed(folder)
