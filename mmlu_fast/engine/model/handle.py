"""A model as the caller gave it, loaded or by name: all that can be known before its weights are read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from mmlu_fast.engine.model.checkpoint import Checkpoint, explained
from mmlu_fast.engine.model.gguf_checkpoint import GgufCheckpoint
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.revision import possible_commits
from mmlu_fast.errors import ModelError, UsageError, warn
from mmlu_fast.queries import Query

_ADVICE = "Pass one as tokenizer (--tokenizer)"
_UNSET_LENGTH = int(1e20)  # a tokenizer with no limit reports 1e30


class ModelHandle:
    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        download: bool = True,
        needs_tokenizer: bool = True,
    ) -> None:
        self.checkpoint: Checkpoint | None = None
        self.loaded: LanguageModel | None = None
        self._tokenizer_is_a_guess = False
        self.tokenizer: Any
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            checkpoint: Checkpoint
            if self.name.endswith(".gguf") and not os.path.isdir(self.name):
                checkpoint = GgufCheckpoint(self.name, revision)
                with _advising_a_tokenizer():
                    tokenizer = checkpoint.tokenizer() if tokenizer is None and needs_tokenizer else tokenizer
            else:
                checkpoint = Checkpoint(self.name, revision, trust_remote_code, download)
            self.checkpoint = checkpoint
            self.config, self.revision = checkpoint.config, checkpoint.commit
            own = checkpoint.adapter if checkpoint.adapter and checkpoint.own_tokenizer else None
            source, revision = own or (checkpoint.name, checkpoint.revision)
        else:
            self.loaded = LanguageModel(model)
            self.config, source = self.loaded.config, self.loaded.config.name_or_path
            self.name = source or type(self.loaded.base if self.loaded.bare is None else self.loaded.bare).__name__
            commits = possible_commits(self.loaded) if source and not os.path.isdir(source) else None
            self.revision = revision = revision or (commits[0] if commits and len(commits) == 1 else None)
            self._tokenizer_is_a_guess = tokenizer is None and commits is not None and not revision
        if not needs_tokenizer:
            self.tokenizer, self._tokenizer_is_a_guess = (
                None if isinstance(tokenizer, str | os.PathLike) else tokenizer,
                False,
            )
            return
        if isinstance(tokenizer, str | os.PathLike):
            source, revision, tokenizer = os.fspath(tokenizer), None, None
        self.tokenizer = _load_tokenizer(source, revision, trust_remote_code) if tokenizer is None else tokenizer
        if not all(hasattr(self.tokenizer, name) for name in ("encode", "bos_token_id")):
            self.tokenizer = getattr(self.tokenizer, "tokenizer", None)  # a multimodal model's processor
            if self.tokenizer is None:
                raise ModelError(
                    f"the tokenizer must be a transformers tokenizer or a name, not {type(tokenizer).__name__}"
                )

    def announce(self) -> None:
        if self._tokenizer_is_a_guess:
            warn(
                f"it is not known which revision of {self.name} was loaded, so the tokenizer is that of its main "
                "branch. Pass revision, or the tokenizer"
            )

    @property
    def encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def decoder_start(self) -> int | None:
        if not self.encoder_decoder:
            return None
        decoder = self.config.get_text_config(decoder=True)
        stated = [getattr(config, "decoder_start_token_id", None) for config in (self.config, decoder)]
        for start in (
            *stated,
            getattr(decoder, "bos_token_id", None),
            getattr(decoder, "pad_token_id", None),
        ):
            if start is not None:
                return start
        raise ModelError(f"the config of {self.name} has no decoder_start_token_id")

    def context_length(self) -> int:
        """lm-eval's rule."""
        config = getattr(self.config, "text_config", None) or self.config
        stated = [getattr(config, name, None) for name in ("n_positions", "max_position_embeddings", "n_ctx")]
        stated.append(getattr(self.tokenizer, "model_max_length", None))
        return next((int(n) for n in stated if n is not None and 0 < n < _UNSET_LENGTH), 2048)

    @property
    def vocabulary_size(self) -> int:
        weight = getattr(self.loaded.embedding, "weight", None) if self.loaded else None
        stated = (self.checkpoint and self.checkpoint.adapter_vocabulary) or self.config.get_text_config(
            decoder=True
        ).vocab_size
        return len(weight) if isinstance(weight, torch.Tensor) else stated

    def vocabulary_difference(self, other: "ModelHandle") -> str | None:
        """Why the two models' logits cannot be compared one for one."""
        if self.encoder_decoder != other.encoder_decoder:
            return "only one of them is an encoder-decoder"
        if self.vocabulary_size != other.vocabulary_size:
            return f"their vocabularies have {self.vocabulary_size:,} and {other.vocabulary_size:,} tokens"
        # GGUF files spell some of SentencePiece's spaces as plain ones, and name the rows that pad a head.
        ours, theirs = ({i: t.replace("▁", " ") for t, i in h.tokenizer.get_vocab().items()} for h in (self, other))
        if unlike := sorted(i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]):
            first = unlike[0]
            return (
                f"their vocabularies differ in {len(unlike):,} tokens; {first} is {ours[first]!r} and {theirs[first]!r}"
            )
        return None

    def check_ids(self, queries: Sequence[Query]) -> None:
        """The ids in use are what counts: many tokenizers have a few more than their model."""
        size = self.vocabulary_size
        contexts = {id(part): part for query in queries for part in (query.beginning, query.ending)}
        continuations = {ids for own in {query.continuations for query in queries} for ids in own}
        largest = np.concatenate([*contexts.values(), *continuations]).max()
        if largest >= size:
            query = next(q for q in queries if np.concatenate([q.context, *q.continuations]).max() >= size)
            raise ModelError(
                f"the tokenizer gives ids up to {largest} (first too large in {query.label}), but the model's "
                f"vocabulary has {size}. Pass the tokenizer that belongs to the model"
            )

    def check_structure(self, model: LanguageModel, longest: int) -> None:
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


@contextmanager
def _advising_a_tokenizer() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}\n{_ADVICE}") from error


def _load_tokenizer(source: str, revision: str | None, trust_remote_code: bool) -> Any:
    if not source:
        raise ModelError(f"the model was not loaded by name, so its tokenizer is unknown. {_ADVICE}")
    with _advising_a_tokenizer(), explained(f"load the tokenizer of {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code
        )
    # With no tokenizer files, transformers makes one that knows only its special tokens.
    if (
        not set(tokenizer.encode("Answer", add_special_tokens=False)) - set(tokenizer.all_special_ids)
        or len(tokenizer) < len(tokenizer.all_special_ids) + 8
    ):
        raise ModelError(f"{source} has no tokenizer files. {_ADVICE}")
    return tokenizer
