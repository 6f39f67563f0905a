"""From a file or a string to chunks of tokens, and the quick errors."""

import os
import random
import tracemalloc
from pathlib import Path

import pytest

from mmlu_fast import perplexity
from mmlu_fast.data.text import Text
from mmlu_fast.errors import BudgetError, DataError, ModelError, UsageError
from mmlu_fast.prompts.chunks import Chunks
from tests.engine.families import FAMILIES
from tests.perplexity.plain import TEXT, plain_chunks
from tests.tiny import make_model, make_tokenizer, saved


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("mmlu_fast.data.text._PIECE_BYTES", 301)
    monkeypatch.setattr("mmlu_fast.prompts.prefix_tokenizer._TEXT_TAIL", 64)
    tokenizer, draw = make_tokenizer(kind), random.Random(0)
    words = [*TEXT.split(" ")[:200], "\r\n", "\n\n", "   ", "é", "日本語", "🙂", "</s>", "<unk>", "1234567"]
    mixed = "\ufeff" + " ".join(draw.choices(words, k=1500))
    for text in (mixed, mixed[:500] + "s" * 999 + " " * 999 + mixed[:500]):
        (tmp_path / "text").write_bytes(text.encode())
        for source, most in ((text, None), (tmp_path / "text", 11)):
            chunks = Chunks(Text(source), tokenizer, context=16, most=most)
            assert chunks.tokens.tolist() == plain_chunks(tokenizer, text, 16, most).tolist()
    Chunks(Text(mixed), tokenizer, context=16, most=1)
    assert tokenizer.backend_tokenizer.encode("</s>", add_special_tokens=False).ids == [2]  # it is left as it was


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, TEXT[:2000].encode())
    os.close(writing)
    with open(reading) as pipe:
        text = Text(Path(f"/dev/fd/{pipe.fileno()}"))
    assert "".join(text.pieces()) == "".join(text.pieces()) == TEXT[:2000]


@pytest.mark.slow
def test_a_long_text_costs_little_more_than_its_tokens(tokenizer, tmp_path):
    def peak_and_tokens(copies):
        (tmp_path / "text").write_text(TEXT * copies)
        tracemalloc.start()
        chunks = Chunks(Text(tmp_path / "text"), tokenizer, context=512, most=None)
        assert sum(map(len, chunks.query_groups)) == len(chunks.tokens)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, chunks.tokens.size

    (small_peak, few), (large_peak, many) = peak_and_tokens(30), peak_and_tokens(120)
    assert large_peak - small_peak < 12 * (many - few)  # 4 bytes a token, and 8 more for each scored one


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "text.txt is empty$"),
        (b" \n" * 500, "is empty, apart from white space"),
        (b"Too short.", r"text.txt has \d+ tokens, fewer than one chunk of 512"),
        (b"one\ntwo\ncaf\xe9 au lait", "text.txt, line 3: byte 0xe9 is not UTF-8"),
        (b"word\n" * 20000 + b"\xe2\x82", "line 20001: byte 0xe2 is not UTF-8"),
        ("wide text".encode("utf-16-le"), "line 1: byte 0x00 is not UTF-8"),
    ],
    ids=["empty", "blank", "short", "Latin-1", "cut", "UTF-16"],
)
def test_a_bad_file_is_named(family, tmp_path, loads, content, complaint):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(DataError, match=complaint):
        perplexity(family.folders.base, tmp_path / "text.txt", chunks=1, output=tmp_path / "run")
    assert not loads and not (tmp_path / "run").exists()


def test_other_mistakes_are_refused_before_any_work(family, tokenizer, tmp_path, loads):
    base, t5 = family.folders.base, next(each for each in FAMILIES if each.name == "Flan-T5").model()
    other_vocabulary = saved(family.base, make_tokenizer("pieces"), tmp_path / "other")
    cases = [
        (DataError, "Give a file as a Path", {"text": __file__}),
        (DataError, "cannot read .*absent: No such file", {"text": tmp_path / "absent"}),
        (DataError, "cannot read .*: Is a directory", {"text": tmp_path}),
        (DataError, "the text, line 1: byte 0xed", {"text": "a lone \ud800"}),
        (UsageError, "text must be a Path", {"text": [TEXT]}),
        (UsageError, "context is 2,049, but .*base takes at most 2,048", {"context": 2049}),
        (UsageError, "context must be .* at least 3", {"context": 2}),
        (UsageError, "chunks must be", {"chunks": 0}),
        (UsageError, "a server does not give", {"model": "http://127.0.0.1:1/v1"}),
        (UsageError, "list of models is empty", {"model": []}),
        (UsageError, "each of the 2 models", {"model": [base, base], "name": "one"}),
        (UsageError, "share a folder", {"model": [base, base]}),
        (
            ModelError,
            "other cannot be compared .*vocabularies differ",
            {"model": [base, other_vocabulary], "reference": base},
        ),
        (ModelError, "the reference: .*absent", {"reference": tmp_path / "absent"}),
        (ModelError, "encoder-decoder", {"model": t5, "tokenizer": tokenizer}),
        (ModelError, "gives ids up to", {"model": make_model("llama", vocab_size=300), "tokenizer": tokenizer}),
        (BudgetError, "the least that works", {"max_memory": 1000}),
    ]
    for error, complaint, arguments in cases:
        with pytest.raises(error, match=complaint):
            perplexity(**{"model": base, "text": TEXT, "output": tmp_path / "run"} | arguments)
    assert not loads and not (tmp_path / "run").exists()
