"""llama.cpp's method written out in plain PyTorch on whole logits, for the tests and the benchmark."""

import numpy as np
import pytest
import torch

from mmlu_fast.data import load_questions

TEXT = "\n".join(f"{question.text} {', '.join(question.choices)}." for question in load_questions("sample").questions)
SMALL = {"context": 32, "chunks": 9, "progress": False}


def plain_chunks(tokenizer, text, context, chunks=None):
    """int64 [chunks, context]."""
    ids = torch.tensor(tokenizer.encode(text, split_special_tokens=True, verbose=False))
    cut = ids[: len(ids) // context * context].view(-1, context)[:chunks].clone()
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        cut[:, 0] = tokenizer.bos_token_id
    return cut


@torch.no_grad()
def plain_logprobs(model, chunks):
    """float64 [chunks, scored tokens, vocabulary]."""
    return model(chunks.to(model.device)).logits[:, chunks.shape[1] // 2 : -1].cpu().double().log_softmax(2)


def plain_losses(logprobs, chunks):
    """Each chunk's mean."""
    return -logprobs.gather(2, chunks[:, chunks.shape[1] // 2 + 1 :, None]).mean((1, 2))


def plain_kl(p, q):
    return (p.exp() * (p - q)).sum(2)


def assert_as_plain(result, model, tokenizer, *, reference=None, text=TEXT, context=32, chunks=9):
    """Every figure of a result, with its standard error."""

    def stderr(by_chunk):
        return float(by_chunk.std() / len(by_chunk) ** 0.5)

    tokens = plain_chunks(tokenizer, text, context, chunks)
    q = plain_logprobs(model, tokens)
    losses = plain_losses(q, tokens)
    perplexity = float(losses.mean().exp())
    assert result.tokens == q.shape[0] * q.shape[1]
    assert (result.perplexity, result.stderr) == pytest.approx((perplexity, perplexity * stderr(losses)), rel=1e-4)
    if reference is None:
        assert result.divergence is result.ratio is result.reference is result.noise_floor is result.kl is None
        return
    p = plain_logprobs(reference, tokens)
    kl, same_top, gaps = plain_kl(p, q), (p.argmax(2) == q.argmax(2)).double(), losses - plain_losses(p, tokens)
    assert result.kl == pytest.approx(kl.numpy(), rel=2e-3)
    expected = {
        "mean": float(kl.mean()),
        "median": np.median(kl.numpy()),
        "p99": np.quantile(kl.numpy(), 0.99),
        "top_agreement": float(same_top.mean()),
        "stderr": stderr(kl.mean(1)),
        "top_agreement_stderr": stderr(same_top.mean(1)),
    }
    assert vars(result.divergence) == pytest.approx(expected, rel=2e-3)
    ratio = float(gaps.mean().exp())
    assert (result.ratio.value, result.ratio.stderr) == pytest.approx((ratio, ratio * stderr(gaps)), rel=2e-4)
    assert result.reference_perplexity.value == pytest.approx(perplexity / ratio, rel=1e-4)
