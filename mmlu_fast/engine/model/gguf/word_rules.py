"""How byte-level BPE splits text into words before it merges. A GGUF file gives only the rule's name."""

from typing import NamedTuple


class WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    normalises: bool = False  # to NFC, as in the model's training; older files do not say so
    keeps_known_words: bool = False  # a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_CLITICS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _cased_words(*, ending: str = "", within: str = "") -> str:
    """Words that end where a capital follows a small letter."""
    upper, lower = f"[{_UPPER}{within}]", f"[{_LOWER}{within}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA = rf"{_CLITICS}|{_LEAD}\p{{L}}+|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN = rf"{_CLITICS}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CLITICS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_cased_words()}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_cased_words(ending=f'{_CLITICS}?')}|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
_KIMI_WORDS = _cased_words(ending=f"{_CLITICS}?", within=r"&&[^\p{Han}]")
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"

# DeepSeek-V2's letters are those with a case, but for these.
_NOT_DEEPSEEK_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f"
    "\U00010570-\U000105bc\U00010d50-\U00010d8f\U00016e40-\U0001dfff"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_DEEPSEEK_LETTERS}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

WORD_RULES = {
    "gpt-2": WordRule((_GPT2,)),
    "smollm": WordRule((_DIGIT, _GPT2)),
    "llama-bpe": WordRule((_LLAMA,), keeps_known_words=True, adds_bos=True),
    "llama3": WordRule((_LLAMA,), keeps_known_words=True, adds_bos=True),
    "llama4": WordRule((_GPT4O,), keeps_known_words=True),
    "qwen2": WordRule((_QWEN,), normalises=True),
    "deepseek-r1-qwen": WordRule((_QWEN,), normalises=True),
    "qwen35": WordRule((_QWEN35,), normalises=True),
    "tekken": WordRule((_TEKKEN,), keeps_known_words=True, adds_bos=True),
    "gpt-4o": WordRule((_GPT4O,), keeps_known_words=True),
    "glm4": WordRule((_LLAMA,), keeps_known_words=True),
    "deepseek-llm": WordRule(_DEEPSEEK_V2),
    "deepseek-v3": WordRule(_DEEPSEEK_V3),
    "kimi-k2": WordRule((_KIMI,), keeps_known_words=True),
}
