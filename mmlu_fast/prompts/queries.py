"""Text to the tokens that are scored, by lm-eval's rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmlu_fast.errors import ModelError, UsageError
from mmlu_fast.prompts.seams import SeamTokenizer


class Query(NamedTuple):
    """A context, and the alternatives that may follow it."""

    label: str  # how an error names it
    context: np.ndarray  # int32
    continuations: Sequence[Sequence[int]]
    lost_shots: bool = False

    def fed_tokens(self, encoder_decoder: bool) -> int:
        """The longest input that scoring it gives to the model, before any cut."""
        return len(self.context) + (0 if encoder_decoder else max(map(len, self.continuations)) - 1)

    def check_lengths(self, max_length: int) -> None:
        for number, ids in enumerate(self.continuations):
            if not 0 < len(ids) <= max_length:
                which = f"choice {number}" if len(self.continuations) > 1 else "the continuation"
                raise UsageError(
                    f"{self.label}: {which} has {len(ids)} tokens of its own; it needs 1 to {max_length} (max_length)"
                )


class QueryEncoder:
    def __init__(self, tokenizer: Any, *, encoder_decoder: bool) -> None:
        self.encoder_decoder = encoder_decoder
        self.tokens = SeamTokenizer(tokenizer, keep_closing_tokens=encoder_decoder)

    def cautions(self) -> list[str]:
        if self.encoder_decoder or not self.tokens.closing_ids:
            return []
        closing = self.tokens.tokenizer.decode(self.tokens.closing_ids)
        return [f"the tokenizer ends every text with {closing!r}; it is left off, since the answer follows the prompt"]

    def encode(self, labels: Sequence[str], texts: Sequence[str], endings: Sequence[Sequence[str]]) -> list[Query]:
        stripped = [text.rstrip() for text in texts]
        moved = [[text[len(kept) :] + e for e in own] for text, kept, own in zip(texts, stripped, endings, strict=True)]
        contexts = self.tokens.contexts(stripped)
        if self.encoder_decoder:
            alone = {ending: self.alone(ending) for ending in set().union(*moved)}
            continuations = [[alone[ending] for ending in own] for own in moved]
        else:
            continuations = self.tokens.continuations(stripped, contexts, moved)
        return [
            Query(label, context, tokens) if text and len(context) else self._unprompted(label, own)
            for label, text, own, context, tokens in zip(labels, texts, moved, contexts, continuations, strict=True)
        ]

    def alone(self, text: str) -> list[int]:
        return self.tokens.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _unprompted(self, label: str, endings: Sequence[str]) -> Query:
        """With no context, the BOS (or else the EOS) stands in, unless the continuation starts with it."""
        start = self.tokens.start_id
        if start is None:
            raise ModelError(f"{label} has an empty context, and the tokenizer has no BOS or EOS to stand in")
        continuations = [ids[ids[:1] == [start] :] for ids in map(self.alone, endings)]
        return Query(label, np.array([start], np.int32), continuations)
