import pytest

from mmlu_fast import score
from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.errors import UsageError
from tests.tiny import own_logprob

PAIRS = [
    ("The heart is", " a pump"),
    ("Which planet", " is it?"),
    ("The heart is", " a pump"),
    ("The heart is ", "a muscle"),
    ("The heart", " is a pump"),
    ("<s>The heart", " is"),
    *(("Many", f" {n}") for n in range(30)),
]


@pytest.mark.filterwarnings("ignore:.*shortened")
@pytest.mark.parametrize("max_length", [None, 6])
def test_results_come_back_in_order(llama, tokenizer, max_length):
    found = score(llama, tokenizer, iter(PAIRS), max_length=max_length)
    expected = [own_logprob(llama, tokenizer, *pair, max_length or 2048) for pair in PAIRS]
    assert [x.logprob for x in found] == pytest.approx([logprob for logprob, _ in expected], abs=1e-4)
    assert [x.is_greedy for x in found] == [greedy for _, greedy in expected]


def test_an_empty_context_is_the_bos(llama, tokenizer):
    expected = own_logprob(llama, tokenizer, "<s>", "The heart")[0]
    found = score(llama, tokenizer, [("", "The heart"), ("", "<s>The heart")])
    assert [x.logprob for x in found] == pytest.approx([expected] * 2, abs=1e-4)
    assert score(llama, tokenizer, [("", "A")])[0].logprob == pytest.approx(
        own_logprob(llama, tokenizer, "<s>", "A")[0], abs=1e-4
    )
    assert score(llama, tokenizer, []) == []


@pytest.mark.parametrize("pair", [("a", ""), ("a", " word" * 30), ("a",), "ab", ("a", 1)])
def test_a_bad_pair_is_named(llama, tokenizer, pair):
    with pytest.raises(UsageError, match="pair 1"):
        score(llama, tokenizer, [("a", " b"), pair], max_length=20)


def test_device_dtype_and_revision_are_as_for_evaluate(llama, llama_folder, tokenizer, monkeypatch):
    pair, revisions = PAIRS[0], []
    exact = own_logprob(llama, tokenizer, *pair)[0]
    (rounded,) = score(llama_folder, None, [pair], device="cpu", dtype="bfloat16")
    assert 1e-4 < abs(rounded.logprob - exact) < 0.5
    with pytest.raises(UsageError, match="cannot use the device 'abacus'"):
        score(llama_folder, None, [pair], device="abacus")

    def checkpoint(name, revision, *rest):
        revisions.append(revision)
        return Checkpoint(str(llama_folder), None, *rest)

    monkeypatch.setattr("mmlu_fast.engine.model.handle.Checkpoint", checkpoint)
    score("some/model", tokenizer, [pair], revision="step100")
    assert revisions == ["step100"]
