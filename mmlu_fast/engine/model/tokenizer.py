"""Loading a tokenizer by name, with the tokens that its files define."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.checkpoint import BUILT_IN_TYPES, explained
from mmlu_fast.errors import ModelError

_ADVICE = "Pass one as tokenizer (--tokenizer)"


@contextmanager
def advising_a_tokenizer() -> Iterator[None]:
    """Add to an error that the caller can bring a tokenizer."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}\n{_ADVICE}") from error


def load_tokenizer(source: str, *, revision: str | None, trust_remote_code: bool, auto_tokenizer: bool) -> Any:
    """The tokenizer in a folder or on the hub. With `auto_tokenizer`, its tokens are left as `AutoTokenizer`'s."""
    if not source:
        raise ModelError(f"the model was not loaded by name, so its tokenizer is unknown. {_ADVICE}")
    with advising_a_tokenizer(), explained(f"load the tokenizer of {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code, config=_config_for(source, revision)
        )
        if not auto_tokenizer:
            tokenizer = _as_its_file_defines(tokenizer, source, revision)
        # Multimodal checkpoints may keep the template here, where only their processor looks.
        has_no_template = getattr(tokenizer, "chat_template", "") is None
        if has_no_template and (path := internals.optional_file(source, "chat_template.json", revision)):
            tokenizer.chat_template = json.loads(path.read_text(encoding="utf-8"))["chat_template"]
    if _knows_only_special_tokens(tokenizer):
        raise ModelError(f"{source} has no tokenizer files. {_ADVICE}")
    return tokenizer


def given_tokenizer(given: Any) -> Any:
    """The caller's tokenizer, or the one inside a multimodal model's processor. Neither is changed."""
    if hasattr(given, "encode") and hasattr(given, "bos_token_id"):
        return given
    if (tokenizer := getattr(given, "tokenizer", None)) is None:
        raise ModelError(f"the tokenizer must be a transformers tokenizer or a name, not {type(given).__name__}")
    if getattr(tokenizer, "chat_template", "") is None and getattr(given, "chat_template", None):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = given.chat_template
    return tokenizer


def _config_for(source: str, revision: str | None) -> Any:
    """None lets transformers read the model's config, which fails for Kimi's. A blank one leaves the choice of class to
    the tokenizer's files.
    """
    path = internals.optional_file(source, "config.json", revision)
    model_type = json.loads(path.read_text(encoding="utf-8")).get("model_type") if path else None
    return transformers.PreTrainedConfig() if model_type in BUILT_IN_TYPES else None


def _as_its_file_defines(tokenizer: Any, source: str, revision: str | None) -> Any:
    """transformers' class for a model takes the vocabulary from tokenizer.json, and brings its own normaliser and
    pre-tokenizer. The generic class reads the whole file, but does not know the model's usual special tokens.

    Remote code and mistral-common are their publishers' own definition of the tokens, and are left alone.
    """
    if not type(tokenizer).__module__.startswith("transformers.models."):
        return tokenizer
    if (path := internals.optional_file(source, "tokenizer.json", revision)) is None:
        return tokenizer
    exact = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent, **tokenizer.special_tokens_map)
    exact.name_or_path, exact.chat_template = tokenizer.name_or_path, tokenizer.chat_template
    return exact


def _knows_only_special_tokens(tokenizer: Any) -> bool:
    """transformers makes such a one when it finds no tokenizer files."""
    special = set(tokenizer.all_special_ids)
    return set(tokenizer.encode("Answer", add_special_tokens=False)) <= special or len(tokenizer) < len(special) + 8
