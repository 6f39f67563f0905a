"""What must not change a score, and how large the error is in half precision."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from mmlu_fast.engine.paths.fallback import PATHS
from tests.kernels.cases import needs_gpu
from tests.tiny import QUICK, assert_scores, logprobs_of, make_model, own_logprobs

SAMPLE = load_questions("sample")
ALL = {"subjects": None, "limit": None}


def rows(questions):
    return [
        {"subject": q.subject, "question": q.text, "choices": q.choices, "answer": "ABCD"[q.answer]} for q in questions
    ]


@pytest.fixture(scope="module")
def windowed(tokenizer):
    model = make_model("mistral", sliding_window=90)
    table = own_logprobs(model, tokenizer, **ALL)
    return model, {question.text: row for question, row in zip(SAMPLE.questions, table, strict=True)}


@settings(max_examples=25)
@given(
    order=st.permutations(SAMPLE.questions),
    subjects=st.sets(st.sampled_from(sorted(SAMPLE.examples)), min_size=1, max_size=3),
    pack_tokens=st.integers(7, 600),
    path=st.sampled_from(PATHS),
)
def test_order_selection_pack_size_and_path(windowed, tokenizer, order, subjects, pack_tokens, path):
    model, expected = windowed
    shots = rows(shot for examples in SAMPLE.examples.values() for shot in examples)
    result = evaluate(
        model, tokenizer, data=rows(order), shots_data=shots, subjects=sorted(subjects), shots=2,
        pack_tokens=pack_tokens, path=path, progress=False,
    )  # fmt: skip
    assert result.stats.path == path
    assert_scores(result, torch.stack([expected[question.text] for question in result.questions]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("path", PATHS[:2])
def test_bfloat16_error_is_no_more_than_the_plain_models(tokenizer, path, device):
    ours, own = [], []
    for seed in range(6):  # one model's error is dominated by a few questions
        narrow = make_model("llama", num_hidden_layers=4, seed=seed).to(device, torch.bfloat16)
        exact = own_logprobs(copy.deepcopy(narrow).float(), tokenizer, **ALL)
        result = evaluate(narrow, tokenizer, path=path, **QUICK | ALL)
        assert result.stats.path == path
        ours.append(logprobs_of(result) - exact)
        own.append(own_logprobs(narrow, tokenizer, **ALL) - exact)
    assert torch.cat(ours).norm() <= 1.1 * torch.cat(own).norm()
