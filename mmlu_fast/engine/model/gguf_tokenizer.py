"""The tokenizer in a GGUF file, which splits text as llama.cpp does.

For byte-level BPE the file only names the rule that splits text into words, so an unknown name is an error.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mmlu_fast.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
_SPACE = "▁"  # as SentencePiece writes it
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# Few files state the token that ends a turn, so llama.cpp knows it by its text. These are our architectures'.
_END_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
}

_CLITICS, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA = rf"{_CLITICS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN = _LLAMA.replace("{1,3}", "")
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Rule(NamedTuple):
    pattern: str | None = None  # of a word; None for GPT-2's
    splits_digits: bool = False  # one by one, before the pattern
    normalises: bool = False  # to NFC, as in the model's training; llama.cpp leaves this out
    keeps_known_words: bool = False  # a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_RULES = {
    "gpt-2": _Rule(),
    "smollm": _Rule(splits_digits=True),
    "llama-bpe": _Rule(_LLAMA, keeps_known_words=True, adds_bos=True),
    "llama3": _Rule(_LLAMA, keeps_known_words=True, adds_bos=True),
    "qwen2": _Rule(_QWEN, normalises=True),
    "deepseek-r1-qwen": _Rule(_QWEN, normalises=True),
    "tekken": _Rule(_TEKKEN, keeps_known_words=True, adds_bos=True),
}


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path, *, auto_tokenizer: bool = False) -> Any:
    """With `auto_tokenizer`, a SentencePiece vocabulary is left to `AutoTokenizer`, which reads the folder too."""
    stated = _tokenizer_settings(metadata)
    if stated.get("model") == "llama":
        if auto_tokenizer:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        else:
            tokenizer = _with_special_tokens(_sentencepiece(stated), stated)
        adds_bos = True
    elif stated.get("model") == "gpt2":
        if (rule := _RULES.get(stated.get("pre", ""))) is None:
            raise ModelError(f"its tokenizer splits text by a rule that mmlu_fast does not know, {stated.get('pre')!r}")
        tokenizer = _with_special_tokens(_byte_level_bpe(stated, rule), stated)
        adds_bos = rule.adds_bos
    else:
        raise ModelError(f"{path} has no tokenizer that mmlu_fast can read ({stated.get('model')})")

    if stated.get("add_bos_token", adds_bos) and tokenizer.bos_token is not None:
        bos = {"id": "bos", "ids": [tokenizer.bos_token_id], "tokens": [tokenizer.bos_token]}
        template = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])
    else:
        template = processors.TemplateProcessing(single="$A")
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.chat_template = metadata.get("tokenizer.chat_template")
    return tokenizer


def end_of_turn_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens at which generation stops."""
    stated = _tokenizer_settings(metadata)
    ids = {stated[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in stated}
    for token_id, (token, token_type) in enumerate(_typed_tokens(stated)):
        # In Gemma's and Qwen's vocabularies, "</s>" is ordinary text.
        if token in _END_OF_TURN or (token == "</s>" and token_type == _CONTROL):
            ids.add(token_id)
    return sorted(ids)


def _tokenizer_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    stated = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return _SENTENCEPIECE_DEFAULTS | stated if stated.get("model") == "llama" else stated


def _typed_tokens(stated: Mapping[str, Any]) -> list[tuple[str, int]]:
    tokens = stated.get("tokens", [])
    return list(zip(tokens, stated.get("token_type") or [_NORMAL] * len(tokens), strict=True))


def _with_special_tokens(backend: Tokenizer, stated: Mapping[str, Any]) -> Any:
    """As a transformers tokenizer, in which tokens that are not normal are found in the text before it is split."""
    added = []
    for token, token_type in _typed_tokens(stated):
        is_special = token_type in (_CONTROL, _UNKNOWN) or token in _END_OF_TURN
        if is_special or token_type == _USER_DEFINED:
            added.append(AddedToken(token, special=is_special, normalized=False))
    backend.add_tokens(added)
    named = {
        f"{role}_token": stated["tokens"][stated[f"{role}_token_id"]]
        for role in ("bos", "eos")
        if f"{role}_token_id" in stated
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def _sentencepiece(stated: Mapping[str, Any]) -> Tokenizer:
    tokens = stated["tokens"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = _merges_by_score(vocabulary, stated.get("scores") or [0.0] * len(tokens))
    unknown = tokens[stated["unknown_token_id"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalise: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", True):  # at the start of the text, and after each special token
        normalise.insert(0, normalizers.Prepend(_SPACE))
        decode.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(normalise), decoders.Sequence(decode)
    return backend


def _merges_by_score(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score.

    Among equals it takes the leftmost pair, so a run of spaces grows from its start: longer left halves come first.
    """
    ranked = [
        (-scores[token_id], -cut, token[:cut], token[cut:])
        for token, token_id in vocabulary.items()
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _byte_level_bpe(stated: Mapping[str, Any], rule: _Rule) -> Tokenizer:
    vocabulary = {token: token_id for token_id, token in enumerate(stated["tokens"])}
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in stated["merges"])]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.keeps_known_words))
    steps: list[Any] = []
    if rule.splits_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if rule.pattern:
        steps.append(pre_tokenizers.Split(Regex(rule.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.pattern is None))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if rule.normalises:
        backend.normalizer = normalizers.NFC()
    return backend
