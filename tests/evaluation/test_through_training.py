"""Subsets, checkpoints, and models that are not yet transformers' own."""

import copy
import csv
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmlu_fast import compare, evaluate, load_result, score
from mmlu_fast.cli import main
from mmlu_fast.errors import ModelError, ResultError, UsageError
from mmlu_fast.evaluation.checkpoints import entries_of
from tests.tiny import QUICK, assert_scores, logprobs_of, make_model, own_logprob, own_logprobs, saved

SAMPLE = {"data": "sample", "shots": np.int64(1), "progress": False}


def test_a_subset_estimates_the_whole_and_is_compared_on_the_overlap(llama, tokenizer, tmp_path):
    small = evaluate(llama, tokenizer, subset=12, seed=5, output=tmp_path, **SAMPLE)
    whole = evaluate(llama, tokenizer, subset=1.0, **SAMPLE)
    assert load_result(tmp_path).estimate == small.estimate and "On all 36 questions" in str(small)
    assert whole.estimate.interval == (whole.accuracy,) * 2
    with pytest.raises(ResultError, match="--overlap"):
        compare(whole, small)
    found = compare(whole, small, overlap=True)
    assert (found.count, found.changed, found.accuracy_a) == (12, 0, small.accuracy)
    assert small.to_lm_eval()["n-samples"]["sample_not_mmlu_anatomy"] == {"original": 6, "effective": 2}
    with pytest.raises(ResultError, match="differs in seed"):
        evaluate(llama, tokenizer, subset=12, output=tmp_path, **SAMPLE)


def test_a_run_says_how_it_read_the_data_and_what_it_left_out(llama, tokenizer, tmp_path, capsys):
    rows = [
        {"question": "Q\x1b[2J", "choices": choices, "answer": "B"}
        for choices in (["x", "y"], ["x", "All of the above"], [])
    ]
    with pytest.warns(UserWarning, match="1 questions have a choice such as"):
        evaluate(llama, tokenizer, data=rows, permute=True, skip_bad_rows=True, output=tmp_path)
    assert "Read 2 test rows of memory: question=question, choices=choices, answer=answer" in capsys.readouterr().err
    result = load_result(tmp_path)
    assert [q.rotations is None for q in result.questions] == [False, True] and result.robustness.left_out == 1
    assert "item 3" in result.data.skipped_rows[0]
    assert main(["export", str(tmp_path), "--format", "csv"]) == 0
    assert "Q\\x1b[2J" in capsys.readouterr().out


def test_a_sweep_follows_a_trainers_checkpoints(tokenizer, tmp_path, capsys):
    models = {step: make_model("llama", seed=step) for step in (100, 20, 3)}
    for step, model in models.items():
        model.save_pretrained(tmp_path / "train" / f"checkpoint-{step}")
    tokenizer.save_pretrained(tmp_path / "train")
    runs, flags = (
        tmp_path / "runs",
        ["--data", "sample", "--subjects", "anatomy,astronomy", "--limit", "4", "--shots", "2"],
    )
    assert main(["sweep", str(tmp_path / "train"), *flags, "--name", "mine", "--output", str(runs)]) == 0
    table = capsys.readouterr().out
    assert table.index("mine/checkpoint-3") < table.index("mine/checkpoint-20") < table.index("mine/checkpoint-100")
    for result in map(load_result, runs.iterdir()):
        assert_scores(result, own_logprobs(models[result.model.step], tokenizer))

    assert main(["show", str(runs)]) == 0 and capsys.readouterr().out == table
    assert main(["export", str(runs), "--format", "csv"]) == 0
    assert [row["step"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))][::8] == ["3", "20", "100"]
    assert main(["show", str(runs), "--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 3


def test_revisions_are_matched_and_ordered_by_step(monkeypatch):
    branches = [SimpleNamespace(name=name) for name in ("main", "step1000", "stage1-step20-tokens5B", "step3")]
    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_refs", lambda *_: SimpleNamespace(branches=branches, tags=[]))
    entries = entries_of("us/model", None, ["main", "*step*0*"], False)
    found = [(entry.loading["revision"], entry.training and entry.training[1]) for entry in entries]
    assert found == [("stage1-step20-tokens5B", 20), ("step1000", 1000), ("main", None)]
    with pytest.raises(UsageError, match="no revision like 'epoch"):
        entries_of("us/model", None, ["epoch*"], False)


class Homemade(nn.Module):
    def __init__(self, inner, form):
        super().__init__()
        self.inner, self.form, self.dropout = inner, form, nn.Dropout(0.5)

    def forward(self, idx):
        return self.form(self.dropout(self.inner(idx).logits))


@pytest.mark.filterwarnings(
    "error::mmlu_fast.errors.MMLUFastWarning", "ignore:the letters hold", "ignore:prompts share no prefixes"
)
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: (x[:, -1:], None), lambda x: (x.sum(), x), lambda x: {"logits": x}]
)
def test_any_module_from_ids_to_logits_is_scored(llama, tokenizer, tmp_path, form):
    model = Homemade(llama, form)
    result = evaluate(model, tokenizer, output=tmp_path, **QUICK)
    assert any("share no prefixes" in warning for warning in result.warnings)
    assert_scores(result, own_logprobs(llama, tokenizer))
    assert (result.model.name, result.model.parameters) == ("Homemade", llama.num_parameters())
    assert model.dropout.training and not llama.training
    assert evaluate(model, tokenizer, output=tmp_path, **QUICK).stats.computed_tokens == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_module_is_scored_too(tokenizer, tmp_path):
    model = nn.Sequential(nn.Embedding(700, 8), nn.Linear(8, 700))
    expected = logprobs_of(evaluate(model, tokenizer, **QUICK))
    for number, compiled in enumerate(
        [torch.jit.script(model), torch.jit.trace(model, torch.ones((1, 3), dtype=torch.int64))]
    ):
        assert_scores(evaluate(compiled, tokenizer, output=tmp_path / str(number), **QUICK), expected)


def test_a_module_that_cannot_serve_is_told_why(llama, tokenizer):
    for form, settings, complaint in [
        (lambda x: x[:, -1], {}, r"must give logits of \[1, 2, vocabulary\], not \[1, 700\]"),
        (lambda x: x[:, -1:], {"protocol": "continuation"}, "last token only"),
        (lambda x: x + torch.zeros(50, 1)[: x.shape[1]], {}, "pass max_length"),
        (lambda x: x[..., :32], {}, "vocabulary has 32"),
        (lambda x: x, {"protocol": "cot"}, "only a transformers model can generate"),
    ]:
        with pytest.raises(ModelError, match=complaint):
            evaluate(Homemade(llama, form), tokenizer, **QUICK | settings)


def test_a_modules_own_context_length_is_kept_to(llama, tokenizer):
    model = Homemade(llama, lambda x: x)
    model.config = SimpleNamespace(block_size=60)
    with pytest.warns(UserWarning, match="shortened to 60"):
        assert_scores(evaluate(model, tokenizer, **QUICK), own_logprobs(llama, tokenizer, max_length=60))


def test_score_takes_token_ids(llama, tokenizer):
    context = tokenizer.encode("The following are")
    continuation = tokenizer.encode("The following are multiple choice")[len(context) :]
    expected = own_logprob(llama, tokenizer, "The following are", " multiple choice")[0]
    pairs = [(context, continuation), (torch.tensor(context), np.array(continuation))]
    for model in (llama, Homemade(llama, lambda x: x)):
        assert [found.logprob for found in score(model, None, pairs)] == pytest.approx([expected] * 2, abs=1e-4)
    for bad in [([], [1]), ([1], "a"), ([1.5], [1]), ([-1], [1]), ([[1]], [1]), ([1], [2], [3])]:
        with pytest.raises(UsageError, match="pair 1"):
            score(llama, None, [pairs[0], bad])
    with pytest.raises(ModelError, match="vocabulary has 700"):
        score(llama, None, [([1], [700])])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "how", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}]
)
def test_a_lora_folder_whose_tokenizer_gained_tokens(llama, tokenizer, llama_folder, tmp_path, how):
    peft, tokenizer = pytest.importorskip("peft"), copy.deepcopy(tokenizer)
    model = type(llama).from_pretrained(llama_folder)
    tokenizer.add_tokens([f"<new{n}>" for n in range(700 - len(tokenizer))] + ["multiple choice", "<other>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | how)
    )
    folder = saved(model.eval(), tokenizer, tmp_path)
    assert_scores(evaluate(folder, **QUICK), own_logprobs(model, tokenizer))
