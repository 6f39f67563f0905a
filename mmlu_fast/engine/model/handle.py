"""A model as the caller gave it, loaded or by name: all that can be known before its weights are read."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from mmlu_fast.engine.model.checkpoint import Checkpoint
from mmlu_fast.engine.model.gguf.checkpoint import GgufCheckpoint
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.revision import Candidates, possible_commits, tokenizer_commit
from mmlu_fast.engine.model.tokenizer import advising_a_tokenizer, given_tokenizer, load_tokenizer
from mmlu_fast.errors import ModelError, UsageError, warn
from mmlu_fast.queries import Query

_UNSET_LENGTH = int(1e20)  # a tokenizer with no limit reports 1e30
_GGUF_PADDING = re.compile(r"\[PAD\d+\]")  # llama.cpp's converter names the rows that pad a head


class ModelHandle:
    """A model with its config and its tokenizer. It has either a `checkpoint` or a `loaded` model.

    The arguments are those of `evaluate`. Without `needs_tokenizer`, none is loaded.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        download: bool = True,
        auto_tokenizer: bool = False,
        needs_tokenizer: bool = True,
    ) -> None:
        self.checkpoint: Checkpoint | None = None
        self.loaded: LanguageModel | None = None
        self._candidates: Candidates | None = None  # for a loaded model from the hub, if no revision is given
        self._tokenizer_is_a_guess = False
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if self.name.endswith(".gguf") and not os.path.isdir(self.name):
                self.checkpoint = GgufCheckpoint(self.name, revision)
            else:
                self.checkpoint = Checkpoint(self.name, revision, trust_remote_code, download)
            self.config, self.revision = self.checkpoint.config, self.checkpoint.commit
        else:
            self.loaded = LanguageModel(model)
            self.config, self.revision = self.loaded.config, revision
            source = self.config.name_or_path
            self.name = source or type(self.loaded.base if self.loaded.bare is None else self.loaded.bare).__name__
            if source and not os.path.isdir(source) and not revision:
                self._candidates = possible_commits(self.loaded)
                self.revision = self._candidates.commits[0] if len(self._candidates.commits) == 1 else None

        self.tokenizer: Any
        is_name = isinstance(tokenizer, str | os.PathLike)
        if not needs_tokenizer:
            self.tokenizer = None if is_name else tokenizer
        elif tokenizer is not None and not is_name:
            self.tokenizer = given_tokenizer(tokenizer)
        elif tokenizer is None and isinstance(self.checkpoint, GgufCheckpoint):
            with advising_a_tokenizer():
                self.tokenizer = self.checkpoint.tokenizer(auto_tokenizer=auto_tokenizer)
        else:
            source, revision = (os.fspath(tokenizer), None) if is_name else self._tokenizer_source()
            self.tokenizer = load_tokenizer(
                source, revision=revision, trust_remote_code=trust_remote_code, auto_tokenizer=auto_tokenizer
            )

    def _tokenizer_source(self) -> tuple[str, str | None]:
        """The name and the revision of the tokenizer that belongs to the model."""
        if self.checkpoint:
            adapter = self.checkpoint.adapter
            if adapter and adapter.has_tokenizer:
                return adapter.name, adapter.revision
            return self.checkpoint.name, self.checkpoint.revision
        if self._candidates is None:
            return self.config.name_or_path, self.revision
        commit = tokenizer_commit(self.name, self._candidates)
        self._tokenizer_is_a_guess = commit is None
        return self.name, commit

    def announce(self) -> None:
        """Give the warnings that belong in a run's result."""
        if self._tokenizer_is_a_guess:
            warn(
                f"{self.name} is not in the hub's usual cache, so it is not known which revision was loaded, and the "
                "tokenizer is that of its main branch. Pass revision, or the tokenizer"
            )

    @property
    def encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def decoder_start(self) -> int | None:
        """The token that an encoder-decoder's answer starts from."""
        if not self.encoder_decoder:
            return None
        decoder = self.config.get_text_config(decoder=True)
        for config, key in (
            (self.config, "decoder_start_token_id"),
            (decoder, "decoder_start_token_id"),
            (decoder, "bos_token_id"),
            (decoder, "pad_token_id"),
        ):
            if (token := getattr(config, key, None)) is not None:
                return token
        raise ModelError(f"the config of {self.name} has no decoder_start_token_id")

    def context_length(self) -> int:
        """The most tokens that the model takes, by lm-eval's rule."""
        return self.stated_context_length() or 2048

    def stated_context_length(self) -> int | None:
        """None if neither its config nor its tokenizer gives a limit."""
        config = getattr(self.config, "text_config", None) or self.config
        stated = [getattr(config, name, None) for name in ("n_positions", "max_position_embeddings", "n_ctx")]
        stated.append(getattr(self.tokenizer, "model_max_length", None))
        return next((int(n) for n in stated if n is not None and 0 < n < _UNSET_LENGTH), None)

    @property
    def vocabulary_size(self) -> int:
        """The rows of the model's embeddings, with any padding."""
        if self.loaded and isinstance(weight := getattr(self.loaded.embedding, "weight", None), torch.Tensor):
            return len(weight)
        if self.checkpoint and self.checkpoint.adapter_vocabulary:
            return self.checkpoint.adapter_vocabulary
        return self.config.get_text_config(decoder=True).vocab_size

    @cached_property
    def token_count(self) -> int:
        """How many of those rows stand for the tokenizer's tokens. The rest pad the head to a round size."""
        return 1 + max(self._tokens)

    @cached_property
    def _tokens(self) -> dict[int, str]:
        """The text of each token that the model has a row for. GGUF files spell some of SentencePiece's spaces."""
        size, vocabulary = self.vocabulary_size, self.tokenizer.get_vocab()
        return {
            token_id: text.replace("▁", " ")
            for text, token_id in vocabulary.items()
            if token_id < size and not _GGUF_PADDING.fullmatch(text)
        }

    def vocabulary_difference(self, other: "ModelHandle") -> str | None:
        """Why the two models' logits cannot be compared token by token, or None if they can."""
        if self.encoder_decoder != other.encoder_decoder:
            return "only one of them is an encoder-decoder"
        if self.vocabulary_size != other.vocabulary_size:
            smaller, larger = sorted((self, other), key=lambda handle: handle.vocabulary_size)
            # Only padding may be left out of the comparison, or a special token such as the one for an image.
            extra = range(smaller.vocabulary_size, larger.token_count)
            added = larger.tokenizer.added_tokens_decoder if extra else {}
            if not all(token_id in added and added[token_id].special for token_id in extra):
                return f"their vocabularies have {self.token_count:,} and {other.token_count:,} tokens"
        ours, theirs = self._tokens, other._tokens
        if unlike := sorted(i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]):
            first = unlike[0]
            return (
                f"their vocabularies differ in {len(unlike):,} tokens; {first} is {ours[first]!r} and {theirs[first]!r}"
            )
        return None

    def check_ids(self, queries: Sequence[Query]) -> None:
        """Raise if a query has a token that the model lacks. Many tokenizers have a few such, which go unused."""
        size = self.vocabulary_size
        contexts = {id(part): part for query in queries for part in (query.beginning, query.ending)}
        continuations = {ids for choices in {query.continuations for query in queries} for ids in choices}
        largest = np.concatenate([*contexts.values(), *continuations]).max()
        if largest >= size:
            query = next(q for q in queries if np.concatenate([q.context, *q.continuations]).max() >= size)
            raise ModelError(
                f"the tokenizer gives ids up to {largest} (first too large in {query.label}), but the model's "
                f"vocabulary has {size}. Pass the tokenizer that belongs to the model"
            )

    def check_structure(self, model: LanguageModel, longest: int) -> None:
        """Raise if the model cannot score an answer, or a prompt of `longest` tokens."""
        if self.encoder_decoder and hasattr(model.base, "prepare_decoder_input_ids_from_labels"):
            starts = model.base.prepare_decoder_input_ids_from_labels(torch.tensor([[4, 5], [6, 7]]))[:, 0]
            if starts[0] != starts[1]:
                raise ModelError(
                    f"{self.name} starts its decoder from a language code in its labels, as mBART does, and "
                    "an answer has none"
                )
        context = self.context_length()
        tables = [m for name, m in model.base.named_modules() if "wpe" in name or "embed_positions" in name]
        if longest > context and any(isinstance(table, nn.Embedding) for table in tables):
            raise UsageError(
                f"a prompt has {longest} tokens, but the model has learnt only {context} positions. "
                f"max_length must be at most {context}"
            )
