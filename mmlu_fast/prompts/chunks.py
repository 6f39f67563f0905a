"""A running text as chunks of tokens, by llama.cpp's rules for perplexity."""

import copy
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mmlu_fast.data.text import Text
from mmlu_fast.errors import DataError
from mmlu_fast.prompts.prefix_tokenizer import NoSeam, PrefixTokenizer
from mmlu_fast.queries import Query
from mmlu_fast.results.perplexity_record import TextInfo, TextSettings

_GROUP_TOKENS = 8192  # a stage is a whole number of groups
_SAMPLE_TOKENS = 4096


class Chunks:
    """The first `most` chunks of `context` tokens, or all of them. What is left over at the end is dropped.

    If the tokenizer adds a BOS, that replaces each chunk's first token.
    """

    def __init__(self, text: Text, tokenizer: Any, *, context: int, most: int | None) -> None:
        opening, ids = _tokenised(text, tokenizer, enough=most and most * context)
        if not (count := len(ids) // context):
            hint = "Give a file as a Path, not a str" if text.may_be_a_path else "Give more text, or a shorter context"
            raise DataError(f"{text.label} has {len(ids):,} tokens, fewer than one chunk of {context:,}. {hint}")
        self.settings = TextSettings(context=context, chunks=min(count, most or count))
        self.tokens = ids[: self.settings.chunks * context].reshape(-1, context)  # int32
        opening = opening[: context // 2]
        self.tokens[:, : len(opening)] = opening
        self.info = TextInfo(name=text.name, fingerprint=hashlib.sha256(self.tokens.data).hexdigest())

    @property
    def numbers(self) -> range:
        return range(self.settings.chunks)

    @cached_property
    def query_groups(self) -> list[list[Query]]:
        """A query for each chunk. The tokens after its middle one are the continuation, and so are scored."""
        first_scored = self.settings.context - self.settings.scored_tokens
        integers = np.arange(self.tokens.max() + 1).astype(object)  # one object for each id, however often it stands
        no_prefix = self.tokens[0, :0]
        queries = [
            Query(
                number=number,
                label=f"chunk {number}",
                beginning=no_prefix,
                ending=chunk[:first_scored],
                continuations=(tuple(integers[chunk[first_scored:]]),),
            )
            for number, chunk in enumerate(self.tokens)
        ]
        size = max(1, _GROUP_TOKENS // self.settings.context)
        return [queries[start : start + size] for start in range(0, len(queries), size)]

    def sample(self, numbers: Sequence[int]) -> list[int]:
        """A few of these chunks, evenly spread: about 4,096 tokens, and at least two chunks if there are two."""
        count = min(len(numbers), max(2, _SAMPLE_TOKENS // self.settings.context))
        return [numbers[place * len(numbers) // count] for place in range(count)]


def _tokenised(text: Text, tokenizer: Any, *, enough: int | None) -> tuple[list[int], np.ndarray]:
    """The special tokens that open a text, and the text's tokens with those. It may stop once there are `enough`."""
    literal = copy.copy(tokenizer)
    literal.split_special_tokens = True  # in the text, "<unk>" or "</s>" is plain characters
    encoder = PrefixTokenizer(literal, keep_closing_tokens=False)

    def joined(pieces: Iterable[str]) -> np.ndarray:
        ids = array("i", encoder.opening_ids)
        for part in encoder.bare_in_pieces(pieces):
            ids.extend(part)
            if enough and len(ids) >= enough:
                break
        return np.frombuffer(ids, np.int32)

    try:
        return encoder.opening_ids, joined(text.pieces())
    except NoSeam:  # a word of thousands of characters lies across two pieces
        return encoder.opening_ids, joined(["".join(text.pieces())])
    finally:
        tokenizer.encode("a")  # the copy shares the caller's back end, whose switch this sets back
