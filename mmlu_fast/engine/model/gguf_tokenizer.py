"""The tokenizer in a GGUF file. The file only names the rule that splits text, so an unknown name is an error."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mmlu_fast.errors import ModelError

_CONTROL, _USER_DEFINED = 3, 4
_CLITICS, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA = rf"{_CLITICS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN = _LLAMA.replace("{1,3}", "")
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_SPLITS = {"llama-bpe": _LLAMA, "llama3": _LLAMA, "qwen2": _QWEN, "deepseek-r1-qwen": _QWEN, "tekken": _TEKKEN}


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Any:
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if stated.get("model") == "llama":  # SentencePiece
        tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        adds_bos = True
    elif stated.get("model") == "gpt2":
        ends = {
            f"{end}_token": stated["tokens"][stated[key]]
            for end in ("bos", "eos")
            if (key := f"{end}_token_id") in stated
        }
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=_byte_pairs(stated), **ends)
        adds_bos = _SPLITS.get(stated["pre"]) in (_LLAMA, _TEKKEN)
    else:
        raise ModelError(f"{path} has no tokenizer that mmlu_fast can read ({stated.get('model')})")
    adds_bos = stated.get("add_bos_token", adds_bos) and tokenizer.bos_token is not None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="bos $A" if adds_bos else "$A",
        special_tokens=[{"id": "bos", "ids": [tokenizer.bos_token_id], "tokens": [tokenizer.bos_token]}] * adds_bos,
    )
    tokenizer.chat_template = stated.get("tokenizer.chat_template")
    return tokenizer


def _byte_pairs(stated: Mapping[str, Any]) -> Tokenizer:
    rule, tokens = stated.get("pre"), stated["tokens"]
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in _SPLITS)]
    if rule in _SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(_SPLITS[rule]), "isolated"))
    elif rule == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif rule != "gpt-2":
        raise ModelError(f"its tokenizer splits text by a rule that mmlu_fast does not know, {rule!r}")
    merges = [(first, second) for first, _, second in (merge.partition(" ") for merge in stated["merges"])]
    whole_words = _SPLITS.get(rule) in (_LLAMA, _TEKKEN)
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, ignore_merges=whole_words))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if _SPLITS.get(rule) == _QWEN:
        inner.normalizer = normalizers.NFC()
    marked = zip(tokens, stated.get("token_type", ()), strict=False)
    inner.add_tokens(
        [
            AddedToken(t, special=kind == _CONTROL, normalized=False)
            for t, kind in marked
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    return inner
