"""Sharing where a path holds only up to some length, or keys pass between layers; and runs that share nothing."""

import json

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.engine.loop import run_wave
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import longest_dense_prompt
from mmlu_fast.engine.paths.cached import CachedPath
from mmlu_fast.engine.paths.tree import TreePath
from mmlu_fast.results.journal import Journal
from tests.engine.families import BY_NAME, LENGTH_LIMIT
from tests.tiny import QUICK, assert_scores, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report")
STREAMED = QUICK | {"device": "cpu", "max_memory": "256MiB", "max_length": 2048}


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "GLM-5", "Qwen4"])
def test_up_to_its_top_k_an_indexer_leaves_out_no_key(name):
    setting = "indexer_budget" if name == "Qwen4" else "index_topk"
    sparse, dense = (BY_NAME[name].model(**{setting: top_k}) for top_k in (16, 2048))
    limit, tokens = longest_dense_prompt(LanguageModel(sparse)), torch.arange(3, 43)[None]
    with torch.no_grad():
        by_position = (sparse(tokens).logits - dense(tokens).logits)[0].abs().amax(1)
    assert limit == 16 and by_position[:limit].max() < 1e-4 < by_position[limit:].max()


def test_only_prompts_beyond_the_top_k_leave_the_tree(tokenizer, monkeypatch):
    lengths = {TreePath: [], CachedPath: []}

    def noted(own):
        def microbatches(self, job, sequences):
            lengths[type(self)] += job.requests.lengths[sequences].tolist()
            return own(self, job, sequences)

        return microbatches

    for path in lengths:
        monkeypatch.setattr(path, "microbatches", noted(path.microbatches))
    result = evaluate(BY_NAME["DeepSeek-V3.2, long prompts"].model(), tokenizer, **QUICK)
    assert max(lengths[TreePath]) <= LENGTH_LIMIT < min(lengths[CachedPath])
    assert f"sparse beyond {LENGTH_LIMIT} tokens" in result.stats.path_reason


def test_plan_counts_the_pass_for_long_prompts(tokenizer, tmp_path, capsys, never_resident):
    folder = saved(BY_NAME["Phi-3, longrope, long prompts"].model(), tokenizer, tmp_path)
    flags = ["--data=sample", "--subjects=anatomy,astronomy", "--limit=4", "--shots=2", "--max-length=2048"]
    assert main(["plan", str(folder), "--json", "--device=cpu", "--max-memory=256MiB", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)
    with pytest.warns(UserWarning, match="the remaining prompts share no prefixes .* beyond 150 tokens"):
        stats = evaluate(folder, pack_tokens=200, **STREAMED).stats  # a batch is then one prompt, with no padding
    assert (planned["expected_path"], planned["waves"]) == ("plain", 2)
    assert planned["computed_tokens"] == stats.computed_tokens < stats.prompt_tokens


@pytest.mark.filterwarnings("error:prompts share no prefixes")
@pytest.mark.parametrize(
    ("name", "reason"), [("BART", "it is an encoder-decoder"), ("Mamba", "it ignores its cached recurrent_states")]
)
def test_a_run_that_shares_nothing_says_why_before_its_first_answer(name, reason, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "append", lambda self, answers: answers and pytest.fail("an answer came first"))
    with pytest.raises(UserWarning, match=f"^prompts share no prefixes .*, since {reason}"):
        evaluate(BY_NAME[name].model(), tokenizer, output=tmp_path, **QUICK)


def test_nothing_is_said_if_the_caller_chose_that(llama, tokenizer):
    assert not any("prefixes" in warning for warning in evaluate(llama, tokenizer, path="plain", **QUICK).warnings)


def test_a_prefixs_cache_stays_on_the_gpu_when_its_shared_keys_leave(tokenizer, tmp_path, gpu, never_resident):
    model, questions = BY_NAME["Gemma 4"].model(), {"subjects": ["anatomy"], "limit": 2}
    expected = own_logprobs(model, tokenizer, **questions)
    result = evaluate(saved(model, tokenizer, tmp_path), path="cached", **STREAMED | questions | {"device": "cuda"})
    assert (result.stats.path, result.stats.streamed) == ("cached", True)
    assert_scores(result, expected, 5e-4)


def test_a_wave_has_room_for_each_rows_copy_of_shared_keys(tokenizer, tmp_path, never_resident, monkeypatch):
    """Between layers a row holds the keys of its whole prompt, so these prompts are no smaller than on `plain`."""
    model, rows = BY_NAME["Gemma 4"].model(), []

    def noted(path, wave):
        rows.append(sum(len(batch.rows) for batch in wave.microbatches if hasattr(batch, "copied_tokens")))
        return run_wave(path, wave)

    monkeypatch.setattr("mmlu_fast.engine.loop.run_wave", noted)
    monkeypatch.setattr("mmlu_fast.engine.run.Run._wave_tokens", 900)
    result = evaluate(saved(model, tokenizer, tmp_path), path="cached", **STREAMED)
    assert result.stats.computed_tokens < 900 and sum(rows) == 8 and max(rows) * 132 <= 900  # the shortest has 132
    assert_scores(result, own_logprobs(model, tokenizer))
