"""The tokenizers that we load: against their own tokenizer.json, and from GGUF against llama.cpp."""

import io
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from mmlu_fast import evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.model.gguf.tokenizer import end_of_turn_tokens
from mmlu_fast.engine.model.gguf.word_rules import WORD_RULES
from tests.engine.test_checkpoints import edit_json
from tests.engine.test_streaming import CPU
from tests.tiny import CHAT, VOCABULARY, assert_scores, logprobs_of, make_model, make_tokenizer, own_logprobs, saved

SAMPLE = [f"{question.text}\n{'  '.join(question.choices)}" for question in load_questions("sample").questions]
ODD = [
    "It's  1,024.5   km½",
    " é 漢字 🙂",
    "a\n\n\tb       c",
    " " * 37 + "d",
    "<s>one</s> two<end_of_turn>three <unk>",
]
TEXT = "\n\n".join([*SAMPLE, *ODD])
WORDS = "\n\n".join(
    [
        *ODD,
        "We'VE 1234567 of McCoy's (x+y)/2.\n/z -abc $5",
        "漢字とカナ，한글 abc漢 Привет हिन्दी",
        "A. one\r\nB. two ?!\n\nAnswer: ",
    ]
)


def with_another_rule(model, folder, tokenizer_class):
    """Saves a tokenizer whose file splits text as no class of transformers does. Returns the file's tokenizer."""
    tokenizer = make_tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Replace("What", "Which")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex("e"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    edit_json(saved(model, tokenizer, folder) / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    return tokenizer


@pytest.mark.parametrize(("model_type", "stated"), [("llama", "GPT2Tokenizer"), ("qwen2", "PreTrainedTokenizerFast")])
def test_tokens_are_those_of_tokenizer_json(tmp_path, model_type, stated):
    model = make_model(model_type)
    tokenizer = with_another_rule(model, tmp_path, stated)
    expected, auto = tokenizer.encode(TEXT), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert auto.encode(TEXT) != expected
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for handle in ModelHandle(tmp_path), ModelHandle(loaded), ModelHandle(model, tmp_path):
        assert handle.tokenizer.encode(TEXT) == expected
        assert (handle.tokenizer.eos_token, handle.tokenizer.chat_template) == ("</s>", CHAT)
    assert ModelHandle(tmp_path, auto).tokenizer is auto
    assert_scores(evaluate(tmp_path, **CPU), own_logprobs(model, tokenizer))


def test_auto_tokenizer_gives_lm_evals_tokens(llama, tmp_path):
    with_another_rule(llama, tmp_path, "GPT2Tokenizer")
    expected = own_logprobs(llama, transformers.AutoTokenizer.from_pretrained(tmp_path))
    assert_scores(evaluate(tmp_path, auto_tokenizer=True, **CPU), expected)
    flags = ["--data=sample", "--subjects=anatomy,astronomy", "--limit=4", "--shots=2", "--device=cpu"]
    assert main(["run", str(tmp_path), "--auto-tokenizer", f"--output={tmp_path / 'run'}", *flags]) == 0
    assert_scores(load_result(tmp_path / "run"), expected)


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("google/flan-t5-small", marks=pytest.mark.slow),
    ],
)
def test_published_tokenizers_keep_all_but_their_classes_rules(pretrained, name):
    ours, auto = ModelHandle(pretrained(name)).tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    assert ours.encode(TEXT) == Tokenizer.from_pretrained(name).encode(TEXT).ids
    for setting in ("special_tokens_map", "chat_template", "model_max_length", "name_or_path"):
        assert getattr(ours, setting) == getattr(auto, setting)
    assert set(ours.all_special_ids) == set(auto.all_special_ids)


def test_a_chat_template_that_only_a_processor_would_find(llama, tokenizer, tmp_path):
    expected = logprobs_of(evaluate(llama, tokenizer, chat=True, **CPU))
    (saved(llama, tokenizer, tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))
    assert_scores(evaluate(tmp_path, chat=True, **CPU), expected)
    processor = SimpleNamespace(tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path), chat_template=CHAT)
    assert ModelHandle(llama, processor).tokenizer.chat_template == CHAT
    assert processor.tokenizer.chat_template is None


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece processor with Llama 2's settings."""
    sentencepiece, trained = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXT.splitlines()[: -len(ODD) * 3], *["a" + " " * 9 + "b"] * 20]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["<end_of_turn>"],
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


def gguf_file(tokenizer, folder, **options):
    pytest.importorskip("gguf")
    from tests.gguf_files import write_gguf

    return write_gguf(make_model("llama"), tokenizer, folder / "model.gguf", **options)


def llama_cpp_tokens(path, text=TEXT):
    if not shutil.which("llama-tokenize"):
        pytest.skip("needs llama.cpp's llama-tokenize")
    command = ["llama-tokenize", "--model", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def test_a_sentencepiece_file_picks_up_nothing_beside_it(pieces, llama, tokenizer, tmp_path):
    ours = ModelHandle(gguf_file(pieces, saved(llama, tokenizer, tmp_path))).tokenizer
    texts = [text.replace("  ", " ") for text in SAMPLE] + ODD[1:2]
    assert ours(texts).input_ids == pieces.encode(texts, add_bos=True)
    assert ours.batch_decode(pieces.encode(texts)) == texts
    assert ours.chat_template is None


@pytest.mark.parametrize(
    "stated", [{}, {"add_space_prefix": False}, {"add_space_prefix": True, "add_bos_token": False}]
)
def test_sentencepiece_tokens_are_llama_cpps(pieces, tmp_path, stated):
    path = gguf_file(pieces, tmp_path, **{f"tokenizer.ggml.{key}": value for key, value in stated.items()})
    assert ModelHandle(path).tokenizer.encode(TEXT) == llama_cpp_tokens(path)


@pytest.fixture(scope="module")
def across_words():
    """Its merges were learnt with no rule for words, so a word that ends elsewhere changes the tokens."""
    backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        max_token_length=4,
        show_progress=False,
    )
    backend.train_from_iterator([WORDS], trainer)
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **names)


@pytest.mark.parametrize("rule", WORD_RULES)
def test_byte_level_tokens_are_llama_cpps(across_words, tmp_path, rule):
    path = gguf_file(across_words, tmp_path, rule=rule)
    text = WORDS  # but for the words of the next test
    if rule in ("gpt-4o", "llama4", "tekken", "kimi-k2"):
        text = text.replace("हिन्दी", "")
    if rule == "kimi-k2":
        text = text.replace("McCoy", "")
    assert ModelHandle(path).tokenizer.encode(text) == llama_cpp_tokens(path, text)


@pytest.mark.parametrize(
    ("rule", "text", "words"),
    [
        ("gpt-4o", "हिन्दी", ["हिन्दी"]),
        ("kimi-k2", "McCoy", ["Mc", "Coy"]),
        ("deepseek-v3", "(~M", ["(~", "M"]),
        ("qwen35", "e\u0301", ["é"]),
    ],
)
def test_words_are_the_models_own_where_llama_cpp_departs_from_them(across_words, tmp_path, rule, text, words):
    backend = ModelHandle(gguf_file(across_words, tmp_path, rule=rule)).tokenizer.backend_tokenizer
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    assert [text[start:stop] for _, (start, stop) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


def test_gemma_4s_tokens_are_llama_cpps(pieces, tmp_path):
    tokens = [pieces.id_to_piece(i) for i in range(VOCABULARY)]
    known = set(tokens)
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    merges = [" ".join(pair) for pair in halves if known.issuperset(pair)]
    stated = {"model": "gemma4", "merges": merges, "add_space_prefix": False, "add_bos_token": False}
    path = gguf_file(pieces, tmp_path, **{f"tokenizer.ggml.{key}": value for key, value in stated.items()})
    text = TEXT.removesuffix("<unk>")
    assert ModelHandle(path).tokenizer.encode(text) == llama_cpp_tokens(path, text)


def test_gpt_oss_goes_on_after_the_end_of_its_thinking():
    tokens = ["a", "<|end|>", "<|return|>", "<|call|>"]
    assert end_of_turn_tokens({"tokenizer.ggml.tokens": tokens}) == [2, 3]
    assert end_of_turn_tokens({"tokenizer.ggml.tokens": tokens[:2]}) == [1]


def test_a_gguf_files_turn_ends_at_tokens_that_it_states_or_only_names(pieces, tmp_path):
    path = gguf_file(pieces, tmp_path, **{"tokenizer.ggml.eot_token_id": 300})
    expected = [pieces.eos_id(), pieces.piece_to_id("<end_of_turn>"), 300]
    assert ModelHandle(path).checkpoint.generation_config.eos_token_id == expected
