"""Perplexity and KL against plain PyTorch, on each path, and in the memory that is allowed."""

import math
import tempfile

import pytest
import torch

from mmlu_fast import perplexity
from mmlu_fast.engine import divergence
from mmlu_fast.engine.layers.head import FusedHead
from mmlu_fast.engine.paths.fallback import PATHS
from mmlu_fast.errors import BudgetError, MMLUFastWarning, ModelError
from mmlu_fast.evaluation.perplexity import study
from tests.evaluation.test_reference import nudged
from tests.gguf_files import write_gguf
from tests.perplexity.plain import SMALL, TEXT, assert_as_plain, plain_chunks, plain_kl, plain_logprobs
from tests.tiny import make_tokenizer


@pytest.fixture(autouse=True)
def several_passes_and_slices(monkeypatch):
    monkeypatch.setattr(divergence, "_STATE_BYTES", {"cpu": 2**15, "cuda": 2**15})
    monkeypatch.setattr(divergence, "_MOST_ROWS", 40)


@pytest.mark.parametrize("path", PATHS)
def test_every_path_with_packs_that_cut_the_chunks(family, tokenizer, path):
    result = perplexity(
        family.far, TEXT, tokenizer=tokenizer, reference=family.base, path=path, pack_tokens=50, **SMALL
    )
    assert_as_plain(result, family.far, tokenizer, reference=family.base)
    assert result.stats.path == path and result.noise_floor is None  # a loaded reference has only its own dtype


def test_all_of_a_text_with_no_bos_and_an_odd_context(family, monkeypatch):
    """The head gets the scored positions and no others."""
    tokenizer, rows, score = make_tokenizer(template="$A"), [], FusedHead.score
    monkeypatch.setattr(FusedHead, "score", lambda head, x, *rest: rows.append(len(x)) or score(head, x, *rest))
    result = perplexity(family.base, TEXT, tokenizer=tokenizer, context=101, progress=False)
    assert_as_plain(result, family.base, tokenizer, context=101, chunks=None)
    assert sum(rows) == result.tokens == 50 * (len(tokenizer.encode(TEXT)) // 101)


def test_equal_chunks_and_chunks_longer_than_a_pass(family, tokenizer):
    settings = {"text": " the" * 600, "context": 128, "chunks": 4, "reference": family.base}
    result = perplexity(family.far, tokenizer=tokenizer, progress=False, **settings)
    tokens = plain_chunks(tokenizer, settings["text"], 128, 4)
    expected = plain_kl(plain_logprobs(family.base, tokens), plain_logprobs(family.far, tokens))
    assert result.kl == pytest.approx(expected.numpy(), rel=2e-3) and result.stats.computed_tokens == 127


def test_one_chunk_has_no_standard_error(family, tokenizer):
    result = perplexity(family.near, TEXT, tokenizer=tokenizer, reference=family.base, **SMALL | {"chunks": 1})
    assert math.isnan(result.stderr) and result.to_dict()["runs"][0]["divergence"]["stderr"] is None
    assert "nan" not in str(result) and "inf%" in result.failures(may_be_worse=1000)[0]


@pytest.mark.filterwarnings("ignore:.*the model has")
def test_heads_that_are_not_fused(llama, tokenizer, monkeypatch):
    variant = nudged(llama)
    for model in (llama, variant):
        model.lm_head.register_forward_hook(lambda _, args, logits: logits.tanh() * 4)
    result = perplexity(variant, TEXT, tokenizer=tokenizer, reference=llama, **SMALL)
    assert_as_plain(result, variant, tokenizer, reference=llama)
    monkeypatch.setattr("mmlu_fast.scorers.local._MOST_LOGIT_BYTES", 10**5)
    with pytest.raises(ModelError, match=r"the reference: .*kept whole.*fewer chunks"):
        perplexity(variant, TEXT, tokenizer=tokenizer, reference=llama, **SMALL)


def test_the_reference_runs_once_and_no_two_models_are_loaded_together(family, tokenizer, loads):
    folders = family.folders
    near, far = perplexity([folders.near, folders.far], TEXT, reference=folders.base, device="cpu", **SMALL)
    assert loads == ["base", "near", "far", "base"]  # the last is the noise floor, in another dtype
    assert_as_plain(near, family.near, tokenizer, reference=family.base)
    assert_as_plain(far, family.far, tokenizer, reference=family.base)

    tokens, floor = plain_chunks(tokenizer, TEXT, 32, 9), near.noise_floor
    rounded = nudged(family.base, 0).to(torch.bfloat16)
    expected = plain_kl(plain_logprobs(family.base, tokens), plain_logprobs(rounded, tokens)).mean()
    assert floor.model.dtype == "bfloat16" and 0.5 < floor.divergence.mean / expected < 2  # each rounds in its own way


def test_a_noise_floor_that_does_not_fit_is_left_out(family, monkeypatch):
    def plan_run(engine, *args, **kwargs):
        if engine.dtype == torch.bfloat16:
            raise BudgetError("max_memory is too small")

    monkeypatch.setattr(study, "plan_run", plan_run)
    with pytest.warns(MMLUFastWarning, match="no noise floor.*max_memory"):
        result = perplexity(family.folders.near, TEXT, reference=family.folders.base, device="cpu", **SMALL)
    assert result.noise_floor is None and result.divergence.mean > 0


@pytest.fixture
def spills(monkeypatch):
    """How many bytes were in memory each time that the reference's states moved to a file."""
    sizes, rollover = [], tempfile.SpooledTemporaryFile.rollover

    def record(spooled):
        sizes.extend([] if spooled._rolled else [spooled.tell()])
        rollover(spooled)

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", record)
    return sizes


def test_states_beyond_the_host_budget_go_to_a_file(family, tokenizer, spills):
    settings = SMALL | {"tokenizer": tokenizer, "reference": family.base}
    in_memory = perplexity(family.far, TEXT, **settings)
    assert not spills
    assert perplexity(family.far, TEXT, max_host_memory=5000, **settings).chunks == in_memory.chunks
    assert len(spills) == 1 and spills[0] <= 5000 + 15 * 32 * 4  # and the chunk that did not fit


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_both_streamed(family, tokenizer, tmp_path, never_resident, spills, request, device):
    base = write_gguf(family.base, tokenizer, tmp_path / "base.gguf")
    request.getfixturevalue("gpu") if device == "cuda" else None
    budget = {"device": device, "max_memory": "300MiB", "max_host_memory": "64KiB", "noise_floor": False}
    result = perplexity(family.folders.far, TEXT, reference=base, **budget, **SMALL)
    assert result.stats.streamed and spills == [0]
    assert_as_plain(result, family.far, tokenizer, reference=family.base)


def test_a_16_bit_reference_on_a_gpu_has_its_floor_in_float32(family, tokenizer, tmp_path, gpu):
    rounded = nudged(family.base, 0).to(torch.bfloat16)
    rounded.save_pretrained(tmp_path)
    result = perplexity(family.folders.far, TEXT, reference=tmp_path, **SMALL | {"chunks": 2})
    tokens = plain_chunks(tokenizer, TEXT, 32, 2)
    expected = plain_kl(plain_logprobs(rounded.float(), tokens), plain_logprobs(family.far, tokens)).mean()
    assert (result.reference.dtype, result.noise_floor.model.dtype) == ("bfloat16", "float32")
    assert result.divergence.mean == pytest.approx(float(expected), rel=0.05)
    assert 0 < result.noise_floor.divergence.mean < expected / 100
