"""Hooks and patches: scored as the caller's own forward would, named in a warning, and part of a run's identity."""

import functools
from contextlib import ExitStack

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama_code

from mmlu_fast import evaluate, score
from mmlu_fast.errors import BudgetError, ResultError, recorded_warnings
from tests.engine.test_streaming import streamed
from tests.tiny import QUICK, assert_scores, own_logprob, own_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:the model has")


def steering(rows, vector=None):
    vector = torch.linspace(-3, 3, 32) if vector is None else vector

    def steer(module, args, states):
        states[:, rows] += vector.to(states)
        return states

    return steer


def assert_runs_as_its_own_forward(model, tokenizer, named, plain):
    expected = own_logprobs(model, tokenizer)
    assert (expected - plain).abs().max() > 0.05
    with pytest.warns(UserWarning, match=f"the model has .*{named}.*trust_hooks=True"):
        result = evaluate(model, tokenizer, **QUICK)
    assert result.stats.path == "plain" and named in result.stats.path_reason
    assert_scores(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("place", "rows"),
    [("model.layers.0", -1), ("model.norm", -1), ("model.layers.0.mlp", slice(30, None)), ("model.embed_tokens", 60)],
)
def test_a_hook_that_depends_on_position(llama, tokenizer, dtype, place, rows):
    plain = own_logprobs(llama.to(dtype), tokenizer)
    llama.get_submodule(place).register_forward_hook(steering(rows, torch.linspace(-30, 30, 32)))
    assert_runs_as_its_own_forward(llama, tokenizer, f"the hook steer on {place}", plain)


def sharper(own):
    @functools.wraps(own)  # so that its name and module say nothing
    def attend(module, query, *args, **how):
        return own(module, torch.cat([query[:, :, :50], 3 * query[:, :, 50:]], 2), *args, **how)

    return attend


def late_rows_doubled(own):
    def forward(*args):
        output = own(*args)
        return torch.cat([output[:, :50], 2 * output[:, 50:]], 1)

    return forward


def in_the_table(model, patch):
    patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper(ALL_ATTENTION_FUNCTIONS["sdpa"]))


def under_a_name_of_its_own(model, patch):
    patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "mine", sharper(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    model.config._attn_implementation = "mine"


def in_the_models_file(model, patch):
    model.set_attn_implementation("eager")
    patch.setattr(llama_code, "eager_attention_forward", sharper(llama_code.eager_attention_forward))


def in_torch(model, patch):
    own = nn.functional.scaled_dot_product_attention

    def attend(query, *args, **how):
        return own(3 * query, *args, **how)

    patch.setattr(nn.functional, "scaled_dot_product_attention", attend)


ATTENTION_PATCHES = [in_the_table, under_a_name_of_its_own, in_the_models_file, in_torch]


@pytest.mark.parametrize("apply", ATTENTION_PATCHES)
def test_a_patched_attention_function(llama, tokenizer, monkeypatch, apply):
    plain = own_logprobs(llama, tokenizer)
    apply(llama, monkeypatch)
    assert_runs_as_its_own_forward(llama, tokenizer, "the patch attend of", plain)


def test_trusted_attention_is_not_replaced_by_the_trees(llama, tokenizer, monkeypatch):
    in_torch(llama, monkeypatch)
    result = evaluate(llama, tokenizer, trust_hooks=True, **QUICK)
    assert result.stats.path == "cached"
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("where", ["class", "instance", "every module", "a wrapper"])
def test_other_ways_in(llama, tokenizer, monkeypatch, where):
    plain, mlp, named = own_logprobs(llama, tokenizer), llama.model.layers[0].mlp, "the patch forward of"
    with ExitStack() as stack:
        if where == "class":
            monkeypatch.setattr(llama_code.LlamaMLP, "forward", late_rows_doubled(llama_code.LlamaMLP.forward))
        elif where == "instance":
            mlp.forward = late_rows_doubled(mlp.forward)
        elif where == "every module":
            hook, named = lambda *args: steering(-1)(*args) if args[0] is mlp else None, "the global hook"
            stack.enter_context(nn.modules.module.register_module_forward_hook(hook))
        else:
            llama, named = torch.compile(llama, backend="eager"), "the hook <lambda> on the model"
            llama.register_forward_hook(lambda module, args, output: output.logits.mul_(2) is None or None)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        assert_runs_as_its_own_forward(llama, tokenizer, named, plain)


def test_a_hook_sees_only_whole_prompts_and_acts_in_score_and_when_streamed(llama, tokenizer):
    shapes = []
    llama.model.layers[0].register_forward_hook(steering(-1))
    with llama.model.norm.register_forward_hook(lambda module, args, output: shapes.append(output.shape[:2])):
        result = evaluate(llama, tokenizer, **QUICK)
    assert len(shapes) == 8 and sum(rows * length for rows, length in shapes) == result.stats.prompt_tokens
    pair = ("The heart is", " a pump")
    assert score(llama, tokenizer, [pair])[0].logprob == pytest.approx(
        own_logprob(llama, tokenizer, *pair)[0], abs=1e-4
    )
    assert_scores(streamed(llama, tokenizer), own_logprobs(llama, tokenizer))


@pytest.mark.filterwarnings("error:the model has", "error:self-check")
@pytest.mark.parametrize("place", ["model.layers.0", "model.layers.1", "model.layers.1.mlp", "model.norm"])
def test_a_trusted_hook_acts_once_on_a_fast_path(llama, tokenizer, place):
    llama.get_submodule(place).register_forward_hook(lambda module, args, output: output + 0.5)
    result = evaluate(llama, tokenizer, trust_hooks=True, **QUICK)
    assert result.stats.path == ("fused" if place == "model.norm" else "tree")
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.filterwarnings("ignore:self-check")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("place", ["model.layers.0", "model.norm"])
def test_misplaced_trust_is_caught_by_the_checks(llama, tokenizer, dtype, place):
    llama.to(dtype).get_submodule(place).register_forward_hook(steering(-1, torch.linspace(-30, 30, 32)))
    assert_scores(evaluate(llama, tokenizer, trust_hooks=True, **QUICK), own_logprobs(llama, tokenizer))


def test_the_libraries_own_hooks_are_not_foreign(llama, tokenizer):
    llama(torch.tensor([[1, 2]]), output_hidden_states=True)
    llama.gradient_checkpointing_enable()
    llama.enable_input_require_grads()
    assert evaluate(llama, tokenizer, **QUICK).stats.path == "fused"


class Steerer:
    def __init__(self):
        self.strength = 1.5

    def __call__(self, module, args, output):
        return output * self.strength


@pytest.mark.parametrize("change", ["added", "removed", "its vector", "its object", "a number", "a table", "a class"])
def test_a_saved_run_is_not_given_for_a_model_that_behaves_otherwise(llama, tokenizer, tmp_path, change):
    vector, steerer, layer = torch.ones(32), Steerer(), llama.model.layers[0]
    hook = {"removed": steerer, "its vector": steering(-1, vector), "its object": steerer}.get(change)
    handle = hook and layer.register_forward_hook(hook)
    evaluate(llama, tokenizer, output=tmp_path, **QUICK)
    assert evaluate(llama, tokenizer, output=tmp_path, **QUICK).stats.computed_tokens == 0
    other = type("LlamaMLP", (llama_code.LlamaMLP,), {"forward": late_rows_doubled(llama_code.LlamaMLP.forward)})
    {
        "added": lambda: layer.register_forward_hook(steerer),
        "removed": lambda: handle.remove(),
        "its vector": lambda: vector.mul_(2),
        "its object": lambda: setattr(steerer, "strength", 2.0),
        "a number": lambda: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
        "a table": lambda: llama.model.rotary_emb.inv_freq.mul_(0.5),
        "a class": lambda: setattr(layer.mlp, "__class__", other),
    }[change]()
    with pytest.raises(ResultError, match="differs in behaviour"):
        evaluate(llama, tokenizer, output=tmp_path, **QUICK)


class Settings:
    strength = 1.0


class Wrapped(llama_code.LlamaMLP):
    def forward(self, x):
        return super().forward(x) + self.vector * self.switched_on


@pytest.mark.parametrize("kept", ["on the module", "in a class", "in a wrapper", "as a switch"])
def test_wherever_the_steering_is_kept(llama, tokenizer, tmp_path, monkeypatch, kept):
    mlp = llama.model.layers[0].mlp
    mlp.vector, mlp.switched_on = torch.ones(32), True
    if kept in ("in a wrapper", "as a switch"):
        mlp.__class__ = Wrapped
    else:
        mlp.register_forward_hook(lambda module, args, output: output + Settings.strength * module.vector)
    with recorded_warnings(silent=True):
        evaluate(llama, tokenizer, output=tmp_path, **QUICK)
        assert evaluate(llama.train(), tokenizer, output=tmp_path, **QUICK).stats.computed_tokens == 0
    change = {"in a class": (Settings, "strength", 2.0), "as a switch": (mlp, "switched_on", False)}
    monkeypatch.setattr(*change.get(kept, (mlp, "vector", -torch.ones(32))))
    with pytest.raises(ResultError, match="differs in behaviour"):
        evaluate(llama, tokenizer, output=tmp_path, **QUICK)


def test_a_hook_on_the_head_is_not_dropped_by_streaming(llama, tokenizer, never_resident):
    llama.lm_head.register_forward_hook(steering(slice(30, None), torch.arange(700.0)))
    with pytest.raises(BudgetError, match="cannot be streamed: it has the hook steer on lm_head"):
        evaluate(llama, tokenizer, max_memory="1GiB", device="cpu", **QUICK)


@pytest.mark.slow
def test_a_late_hook_on_the_real_smollm2(pretrained):
    name, few = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), {"limit": 2, "shots": 1}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model.model.layers[10].register_forward_hook(steering(slice(30, None), torch.linspace(-9, 9, 576)))
    expected = own_logprobs(model, tokenizer, **few)
    with pytest.warns(UserWarning, match="the hook steer"):
        assert_scores(evaluate(model, **QUICK | few), expected, 1e-3)
    with pytest.warns(UserWarning, match="self-check"):
        assert_scores(evaluate(model, trust_hooks=True, **QUICK | few), expected, 1e-3)
