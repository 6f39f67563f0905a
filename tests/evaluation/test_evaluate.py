import copy
import warnings

import pytest
import torch

from mmlu_fast import evaluate, load_result
from mmlu_fast.benchmark.peers import tokenised_task
from mmlu_fast.data import load_questions
from mmlu_fast.engine import engine
from mmlu_fast.engine.layers import head
from mmlu_fast.engine.paths.fallback import PATHS
from mmlu_fast.errors import DataError, ModelError, UsageError
from mmlu_fast.prompts.prompter import rotated
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.engine.families import FAMILIES, rope
from tests.tiny import (
    QUICK,
    assert_scores,
    make_model,
    make_tokenizer,
    own_logprob,
    own_logprobs,
    probs_of,
    saved,
)

T5 = next(family for family in FAMILIES if family.name == "Flan-T5")


def test_by_name_saved_and_printed(llama, llama_folder, tokenizer, tmp_path, capsys):
    result = evaluate(llama_folder, output=tmp_path, **QUICK | {"progress": True})
    expected = own_logprobs(llama, tokenizer)
    assert_scores(result, expected)
    assert [q.prediction for q in result.questions] == expected.argmax(1).tolist()
    assert load_result(tmp_path) == result and [path.name for path in tmp_path.iterdir()] == ["result.json"]
    assert result.model.parameters == llama.num_parameters() and result.versions["torch"]
    assert "not MMLU" in str(result) and "tokens/s" in capsys.readouterr().err
    assert 0 < result.stats.computed_tokens < result.stats.prompt_tokens


@pytest.mark.parametrize("path", PATHS)
def test_without_logprobs_the_vocabulary_is_not_scanned(llama, tokenizer, monkeypatch, path):
    monkeypatch.delattr(head, "scan_vocabulary")
    result = evaluate(llama, tokenizer, logprobs=False, path=path, **QUICK)
    assert result.questions[0].logprobs is None
    torch.testing.assert_close(probs_of(result), own_logprobs(llama, tokenizer).softmax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("logprobs", [True, False])
def test_letters_of_several_tokens_are_summed(llama, logprobs):
    tokenizer = make_tokenizer(size=260)  # no merges: a space, then the letter
    result = evaluate(llama, tokenizer, logprobs=logprobs, **QUICK)
    expected = own_logprobs(llama, tokenizer)
    torch.testing.assert_close(probs_of(result), expected.softmax(1), atol=1e-4, rtol=0)
    if logprobs:
        assert_scores(result, expected)


@pytest.mark.parametrize("path", PATHS)
def test_choices_vary_by_row(llama, tokenizer, path):
    rows = [{"question": "Which?", "choices": [f"x{i}" for i in range(n)], "answer": "B"} for n in (2, 4, 10, 26)]
    result = evaluate(llama, tokenizer, data=rows, path=path, progress=False)
    for question, asked in zip(result.questions, load_questions(rows).questions, strict=True):
        prompt, letters = PROTOCOLS["lm-eval"].prompt(asked, []), PROTOCOLS["lm-eval"].labels(asked)
        assert question.logprobs == pytest.approx(
            [own_logprob(llama, tokenizer, prompt, f" {x}")[0] for x in letters], abs=1e-4
        )
    assert result.settings.shots == 0


@pytest.mark.parametrize("protocol", ["lm-eval", "continuation"])
def test_long_prompts_lose_their_first_tokens(llama, tokenizer, protocol):
    with pytest.warns(UserWarning, match="8 of 8 prompts were shortened to 50 tokens"):
        result = evaluate(llama, tokenizer, max_length=50, protocol=protocol, **QUICK)
    assert_scores(result, own_logprobs(llama, tokenizer, protocol, max_length=50), 5e-4)


def test_original_drops_shots_first(llama, tokenizer):
    one = QUICK | {"subjects": ["anatomy"], "limit": 1, "protocol": "original"}
    two_shots = evaluate(llama, tokenizer, **one)
    with pytest.warns(UserWarning, match="losing shots"):
        fitted = evaluate(llama, tokenizer, max_length=two_shots.stats.prompt_tokens + 1, **one | {"shots": 5})
    assert_scores(fitted, own_logprobs(llama, tokenizer, **one))
    assert (fitted.stats.shortened_prompts, list(fitted.categories)) == (1, ["other"])


def test_continuation_branches_from_one_pass_and_normalises(llama, tokenizer):
    result = evaluate(llama, tokenizer, protocol="continuation", **QUICK | {"shots": 0})
    assert result.stats.computed_tokens < result.stats.prompt_tokens / 3
    lengths = torch.tensor([[len(choice) for choice in q.choices] for q in result.questions])
    picks = (own_logprobs(llama, tokenizer, "continuation", shots=0) / lengths).argmax(1)
    assert [q.prediction_norm for q in result.questions] == picks.tolist()


def test_permute_scores_every_rotation(llama, tokenizer):
    settings, protocol = QUICK | {"shots": 0}, PROTOCOLS["lm-eval"]
    result = evaluate(llama, tokenizer, permute=True, **settings)
    assert_scores(result, own_logprobs(llama, tokenizer, shots=0))
    asked = load_questions("sample", subjects=QUICK["subjects"], limit=QUICK["limit"]).questions
    for question, found in zip(asked, result.questions, strict=True):
        for turn in range(4):
            shown = rotated(question, turn)
            scores = [own_logprob(llama, tokenizer, protocol.prompt(shown, []), f" {x}")[0] for x in "ABCD"]
            assert question.choices[found.rotations[turn]] == shown.choices[scores.index(max(scores))]


def test_a_dev_question_is_never_its_own_shot(llama, tokenizer):
    task, prompts, _ = tokenised_task({"data": "sample", "split": "dev"}, llama, tokenizer)
    assert task.settings.shots == 4
    for question, prompt in zip(task.data.questions, prompts, strict=True):
        assert prompt.text.count(task.protocol.item(question)) == 1


def test_unifiedqa_generates_greedily(tokenizer, tmp_path):
    model = T5.model()
    with pytest.warns(UserWarning, match="4 of 4 generated answers are empty or name no choice"):
        result = evaluate(
            model, tokenizer, protocol="unifiedqa", output=tmp_path, **QUICK | {"shots": None, "limit": 2}
        )
    assert [q.prediction for q in result.questions] == [None] * 4 and result.accuracy == 0
    for asked, found in zip(
        load_questions("sample", subjects=QUICK["subjects"], limit=2).questions, result.questions, strict=True
    ):
        ids = tokenizer(PROTOCOLS["unifiedqa"].prompt(asked, []), return_tensors="pt").input_ids
        assert found.generation == tokenizer.decode(
            model.generate(ids, max_new_tokens=100)[0], skip_special_tokens=True
        )
    assert (result.settings.shots, result.calibration, load_result(tmp_path)) == (0, None, result)


def test_unifiedqa_on_flan_t5(pretrained):
    rows = [
        {
            "question": "What colour is grass?",
            "choices": ["purple", "green", "black", "white"],
            "answer": "B",
        },
        {
            "question": "Which animal barks?",
            "choices": ["a fish", "a bee", "a dog", "a snake"],
            "answer": "C",
        },
    ]
    result = evaluate(pretrained("google/flan-t5-small"), data=rows, protocol="unifiedqa", progress=False)
    assert [(q.generation, q.prediction) for q in result.questions] == [("(b)", 1), ("(d)", 3)]
    assert result.model.parameters == 76_961_152  # with its own head, which its config calls tied


def state_of(model):
    modules = [
        (name, type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]
    tensors = [
        (name, id(t), t.requires_grad, t.tolist()) for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    return (
        modules,
        tensors,
        model.config._attn_implementation,
        model.config.to_dict(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize("fails_at", [None, 1, 3, 9])
def test_the_model_is_left_as_it_was(tokenizer, path, fails_at):
    model, calls = make_model("llama", attention_dropout=0.5), []
    expected = own_logprobs(model, tokenizer)
    model.train().model.norm.eval()

    def interrupt(*_):
        calls.append(1)
        if len(calls) == fails_at:
            raise KeyboardInterrupt

    model.model.layers[1].mlp.register_forward_hook(interrupt)
    before = state_of(model)
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            evaluate(model, tokenizer, path=path, pack_tokens=32, trust_hooks=True, **QUICK)
    else:
        assert_scores(evaluate(model, tokenizer, path=path, trust_hooks=True, **QUICK), expected)
    assert state_of(model) == before and torch.is_grad_enabled()


def test_dynamic_rope_forgets_the_run(tokenizer):
    model = make_model("llama", max_position_embeddings=64, **rope("dynamic", factor=2.0))
    before = state_of(model)
    evaluate(model, tokenizer, max_length=999, **QUICK)
    assert state_of(model) == before and model.model.rotary_emb.max_seq_len_cached == 64


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("logprobs", [True, False])
def test_nan_names_its_own_question(llama, tokenizer, path, logprobs):
    rows = [{"question": text, "choices": ["a", "b"], "answer": "A"} for text in ("a", "b", "c ~", "d", "e " * 20)]
    llama.half().model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("~")] = torch.inf
    with pytest.raises(ModelError, match="NaN or infinite logits for general_knowledge row 2 in float16"):
        evaluate(llama, tokenizer, data=rows, path=path, logprobs=logprobs, progress=False)


def test_a_broken_layer_is_an_error_and_not_a_score(llama, tokenizer):
    llama.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match=r"NaN or infinite logits for \w+ row \d in float32"):
        evaluate(llama, tokenizer, **QUICK)


def test_ties_and_little_mass_earn_warnings(llama, tokenizer):
    likely = copy.deepcopy(llama)
    llama.lm_head.weight.data.zero_()
    with warnings.catch_warnings(record=True, action="always") as raised:
        result = evaluate(llama, tokenizer, **QUICK)
    assert [str(warning.message) for warning in raised] == list(result.warnings)
    assert "tie on 8 of 8" in result.warnings[0] and "almost none of the probability" in result.warnings[1]
    likely.lm_head.bias = torch.nn.Parameter(
        torch.zeros(700).index_fill(0, torch.tensor(tokenizer.encode(" A")[-1]), 12)
    )
    assert evaluate(likely, tokenizer, **QUICK).warnings == ()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"subjects": ["anatomie"]}, (DataError, UsageError), "anatomy"),
        ({"shots": 6}, DataError, "too few for 6 shots"),
        ({"shots": 5, "split": "dev"}, DataError, "anatomy has 4 dev rows apart from the question itself"),
        ({"protocol": "helm"}, UsageError, "choose from lm-eval"),
        ({"protocol": "unifiedqa", "shots": 0}, UsageError, "encoder-decoders"),
        ({"protocol": "continuation", "permute": True}, UsageError, "permute"),
        ({"chat_template_args": {"a": 1}}, UsageError, "needs chat=True"),
        ({"chat": True, "chat_template_args": {"a": object()}}, UsageError, "must be JSON"),
        ({"max_length": 0}, UsageError, "max_length"),
        ({"dtype": "int8"}, UsageError, "dtype must be"),
        ({"device": "gpu"}, UsageError, "cannot use the device"),
        ({"path": "quick"}, UsageError, "path must be"),
        ({"pack_tokens": 0}, UsageError, "pack_tokens"),
        ({"batch_size": 8}, UsageError, "batch_size"),
    ],
)
def test_bad_arguments_are_refused_before_the_weights_load(llama_folder, monkeypatch, settings, error, message):
    monkeypatch.delattr(engine, "load_whole")
    with pytest.raises(error, match=message):
        evaluate(llama_folder, **QUICK | settings)


def test_bad_models_are_refused_before_the_weights_load(llama, tokenizer, tmp_path, monkeypatch):
    monkeypatch.delattr(engine, "load_whole")
    llama.save_pretrained(tmp_path / "bare")
    make_model("gpt2").save_pretrained(tmp_path / "bare gpt2")
    cases = {
        "tokenizer is unknown": llama,
        r"bare(.|\n)*--tokenizer": tmp_path / "bare",
        r"bare gpt2(.|\n)*--tokenizer": tmp_path / "bare gpt2",
        "ids up to .* vocabulary has 300": saved(make_model("llama", vocab_size=300), tokenizer, tmp_path / "small"),
        "no model folder": tmp_path / "absent",
        "no config.json": tmp_path,
        "not int": 5,
    }
    for message, model in cases.items():
        with pytest.raises(ModelError, match=message):
            evaluate(model, **QUICK)
    with pytest.raises(UsageError, match="learnt only 64 positions"):
        evaluate(make_model("gpt2", max_position_embeddings=64), tokenizer, max_length=999, **QUICK)
