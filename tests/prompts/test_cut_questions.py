import pytest

from mmlu_fast import evaluate, load_result
from mmlu_fast.data import load_questions
from mmlu_fast.prompts.encoder import QueryEncoder
from mmlu_fast.prompts.prompter import Prompter
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.tiny import QUICK, make_tokenizer


def question_tokens(tokenizer, prompt):
    """By the offsets of the whole prompt's tokens."""
    offsets = tokenizer(prompt.text, return_offsets_mapping=True)["offset_mapping"]
    return sum(end > len(prompt.beginning) for _, end in offsets)


def prompts(shots):
    data = load_questions("sample", subjects=QUICK["subjects"], limit=QUICK["limit"])
    return [Prompter(data, PROTOCOLS["lm-eval"], shots, None).prompt(0, question) for question in data.questions]


@pytest.mark.parametrize("shots", [0, 2])
def test_a_question_is_cut_from_the_loss_of_its_first_token(shots):
    tokenizer = make_tokenizer()
    encoder = QueryEncoder(tokenizer, encoder_decoder=False)
    for prompt, query in zip(prompts(shots), encoder.encode(prompts(shots)), strict=True):
        needed = question_tokens(tokenizer, prompt)
        assert [encoder.cuts_question(prompt, query, limit) for limit in (needed - 1, needed)] == [True, False]


@pytest.mark.filterwarnings("ignore:.*were shortened")
def test_the_result_and_the_report_count_cut_questions(llama, tokenizer, tmp_path):
    lengths = sorted(question_tokens(tokenizer, prompt) for prompt in prompts(2))
    limit = lengths[4]
    expected = sum(length > limit for length in lengths)
    evaluate(llama, tokenizer, max_length=limit, output=tmp_path, **QUICK)
    result = load_result(tmp_path)
    assert 0 < expected == result.stats.cut_questions < result.stats.shortened_prompts == 8
    line = f"{expected} prompts lost part of the question itself"
    assert line in str(result) and line in result.report(tmp_path / "report.html", mistakes=0).read_text()
    assert "question itself" not in str(evaluate(llama, tokenizer, max_length=lengths[-1], **QUICK))
