"""The tokenizer in a GGUF file, which splits text as llama.cpp does.

For byte-level BPE the file only names the rule that splits text into words, so an unknown name is an error.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mmlu_fast.engine.model.gguf.keys import cannot_follow
from mmlu_fast.engine.model.gguf.word_rules import WORD_RULES, WordRule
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
    "<|eot|>",
    "<|eom|>",
    "<|return|>",
    "<|call|>",
    "<turn|>",
    "<|tool_response>",
    "[EOS]",
    "[EOT]",
}
# Keys that we follow, or that take no part in splitting a prompt.
_KNOWN_KEYS = re.compile(
    r"model|pre|tokens|token_type(_count)?|scores|merges|\w+_token_ids?|add_\w+_token|add_space_prefix|normalizer\.nfc"
    r"|clean_spaces|suppress_tokens|remove_extra_whitespaces|precompiled_charsmap"
)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path, *, auto_tokenizer: bool = False) -> Any:
    """With `auto_tokenizer`, a SentencePiece vocabulary is left to `AutoTokenizer`, which reads the folder too."""
    stated = _tokenizer_settings(metadata)
    _require_known_keys(stated)
    if stated.get("model") == "llama":
        if auto_tokenizer:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        else:
            tokenizer = _with_special_tokens(_sentencepiece(stated), stated)
        adds_bos = True
    elif stated.get("model") == "gemma4":
        stated["add_bos_token"] = adds_bos = True  # llama.cpp overrides the first files, which say otherwise
        tokenizer = _with_special_tokens(_bpe_of_pieces(stated, _stated_merges(stated), adds_space=False), stated)
    elif stated.get("model") == "gpt2":
        if (rule := WORD_RULES.get(stated.get("pre", ""))) is None:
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
    ids.update(stated.get("eos_token_ids", ()))
    is_harmony = {"<|return|>", "<|call|>"} <= set(stated.get("tokens", ()))  # there, <|end|> only ends the thinking
    end_of_turn = _END_OF_TURN - {"<|end|>"} if is_harmony else _END_OF_TURN
    for token_id, (token, token_type) in enumerate(_typed_tokens(stated)):
        # In Gemma's and Qwen's vocabularies, "</s>" is ordinary text.
        if token in end_of_turn or (token == "</s>" and token_type == _CONTROL):
            ids.add(token_id)
    return sorted(ids)


def _tokenizer_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    stated = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return _SENTENCEPIECE_DEFAULTS | stated if stated.get("model") == "llama" else stated


def _require_known_keys(stated: Mapping[str, Any]) -> None:
    for key, value in stated.items():
        if key == "metaspace.prepend_scheme":  # for SentencePiece, llama.cpp goes by add_space_prefix
            is_harmless = stated.get("model") == "llama" or value == "never"
        else:
            is_harmless = key.startswith("normalizer.") and value is False
        if not (is_harmless or _KNOWN_KEYS.fullmatch(key)):
            raise cannot_follow(f"tokenizer.ggml.{key}", value)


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


def _vocabulary(stated: Mapping[str, Any]) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(stated["tokens"])}


def _stated_merges(stated: Mapping[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in stated["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _sentencepiece(stated: Mapping[str, Any]) -> Tokenizer:
    merges = _merges_by_score(_vocabulary(stated), stated.get("scores") or [0.0] * len(stated["tokens"]))
    return _bpe_of_pieces(stated, merges, adds_space=stated.get("add_space_prefix", True))


def _bpe_of_pieces(stated: Mapping[str, Any], merges: list[tuple[str, str]], *, adds_space: bool) -> Tokenizer:
    """BPE over the whole text's characters, which spells those that it lacks in bytes."""
    unknown = stated["tokens"][stated["unknown_token_id"]] if "unknown_token_id" in stated else None
    backend = Tokenizer(models.BPE(_vocabulary(stated), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalise: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decode: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:  # at the start of the text, and after each special token
        normalise.insert(0, normalizers.Prepend(_SPACE))
        decode.append(decoders.Strip(" ", left=1))
    if stated.get("normalizer.nfc"):
        normalise.insert(0, normalizers.NFC())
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


def _byte_level_bpe(stated: Mapping[str, Any], rule: WordRule) -> Tokenizer:
    backend = Tokenizer(models.BPE(_vocabulary(stated), _stated_merges(stated), ignore_merges=rule.keeps_known_words))
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if stated.get("normalizer.nfc", rule.normalises):
        backend.normalizer = normalizers.NFC()
    return backend
