"""Tokenising many texts with a common beginning, with the same tokens as tokenising each one whole.

A beginning's tokens cannot simply be reused, since its last ones depend on what follows. So its last few
characters (the tail) are tokenised again with what follows, and the two are joined only where they
overlap in identical tokens. Such a join is a *seam*. Samples are then compared with whole texts; one
difference turns seams off.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

_OVERLAP = 2  # identical tokens that a join must have
_TAILS = (8, 24, 96)  # characters, tried in turn
_TEXT_TAIL = 4096  # characters, between the pieces of a long text
_SAMPLE_EVERY = 512
_BATCH = 1024  # texts at once: the tokenizer's own record of one is many times the size of its ids

Text = tuple[str, str]  # a beginning that others share, and an ending
Context = tuple[np.ndarray, np.ndarray]  # the same in tokens
Endings = tuple[str, ...]
Ids = tuple[tuple[int, ...], ...]


class Continuations(NamedTuple):
    ids: Ids
    spans_join: bool = False  # for one of them, the text's last tokens are other than they are alone


class _Seam(NamedTuple):
    tail: str
    tail_ids: tuple[int, ...]
    agreed: int  # the tail's last tokens that are also the text's last

    def join(self, ids: list[int]) -> tuple[int, list[int]] | None:
        """Given the tokens of the tail and more: how many of the text's tokens to drop, and what to add."""
        kept = _common_length(self.tail_ids, ids)
        dropped = len(self.tail_ids) - kept
        return (dropped, ids[kept:]) if self.agreed - dropped >= _OVERLAP else None


class NoSeam(Exception):
    """Two pieces of a text have no tokens in common at which they could be joined."""


class PrefixTokenizer:
    def __init__(self, tokenizer: Any, *, keep_closing_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.uses_seams = True
        bos = tokenizer.bos_token_id
        self.start_id: int | None = tokenizer.eos_token_id if bos is None else bos
        self._start_text = None if self.start_id is None else tokenizer.decode([self.start_id])
        marked, bare = self._encode("Answer", True), self._encode("Answer", False)
        ends = [i + len(bare) for i in range(len(marked)) if marked[i : i + len(bare)] == bare]
        self.opening_ids = marked[: ends[0] - len(bare)] if ends and bare else []
        self.closing_ids = marked[ends[0] :] if ends and bare else []
        self._keeps_closing = keep_closing_tokens
        self._tails: dict[str, tuple[int, ...]] = {}
        self._counter = count()

    def whole(self, text: str) -> list[int]:
        """With the default special tokens, unless the text brings its own BOS."""
        ids = self._encode(text, self._wants_special(text))
        return ids if self._keeps_closing else ids[: len(ids) - len(self._closing_for(text))]

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens."""
        backend: Any = getattr(self.tokenizer, "backend_tokenizer", None)
        if self.uses_seams and hasattr(backend, "encode_batch_fast"):
            batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
            return [
                found.ids for batch in batches for found in backend.encode_batch_fast(batch, add_special_tokens=False)
            ]
        return [self._encode(text, False) for text in texts]

    def bare_in_pieces(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of one long text, part after part, without special tokens. It may raise NoSeam."""
        tail = ""
        held: list[int] = []  # the latest tokens, which the next piece may still change
        for piece in pieces:
            ids = self._encode(tail + piece, False)
            if tail:
                tail_ids = tuple(self._encode(tail, False))
                seam = _Seam(tail=tail, tail_ids=tail_ids, agreed=_common_length(tail_ids[::-1], held[::-1]))
                if (join := seam.join(ids)) is None:
                    raise NoSeam
                dropped, added = join
                ids = held[: len(held) - dropped] + added
            tail = (tail + piece)[-_TEXT_TAIL:]
            settled, held = ids[:-_TEXT_TAIL], ids[-_TEXT_TAIL:]
            yield settled
        yield held

    def contexts(self, beginning: str, endings: Sequence[str]) -> list[Context]:
        """`whole` for the beginning with each of the endings. The contexts hold one copy of what they share."""
        found = self._joined(beginning, endings) if self.uses_seams and len(endings) > 3 else None
        if found is None:
            wholes = (self.whole(beginning + ending) for ending in endings)
            first = np.array(next(wholes), np.int32)
            stem = first if len(endings) == 1 else np.array(self.whole(beginning)[: -4 * _OVERLAP], np.int32)
            found = [_after(stem, whole) for whole in chain([first.tolist()], wholes)]
        return found

    def continuations(
        self, texts: Sequence[Text], contexts: Sequence[Context], endings: Sequence[Endings]
    ) -> list[Continuations]:
        """For each text and each of its endings, the tokens of the two together beyond the text's own."""
        seams = [self._seam(text, context, _OVERLAP) for text, context in zip(texts, contexts, strict=True)]
        cases = {(seam, texts_after) for seam, texts_after in zip(seams, endings, strict=True) if seam}
        pieces = list({seam.tail + ending for seam, texts_after in cases for ending in texts_after})
        encoded = dict(zip(pieces, self.bare(pieces), strict=True))
        quick: dict[tuple[_Seam | None, Endings], Continuations] = {}  # one answer for all the texts that end alike
        for case, texts_after in cases:
            if all(joins := [case.join(encoded[case.tail + ending]) for ending in texts_after]):
                beyond = tuple(tuple(join[1][join[0] :]) for join in joins if join)
                quick[case, texts_after] = Continuations(beyond, any(join and join[0] for join in joins))
        found = []
        for text, context, texts_after, seam in zip(texts, contexts, endings, seams, strict=True):
            ids = quick.get((seam, texts_after))
            if ids is None or next(self._counter) % _SAMPLE_EVERY == 0:
                before, wholes = (
                    np.concatenate(context).tolist(),
                    [self.whole("".join((*text, e))) for e in texts_after],
                )
                spans = any(whole[: len(before)] != before for whole in wholes)
                slow = Continuations(tuple(tuple(whole[len(before) :]) for whole in wholes), spans)
                if ids not in (None, slow):
                    self.uses_seams = False
                    return self.continuations(texts, contexts, endings)
                ids = slow
            found.append(ids)
        return found

    def _joined(self, beginning: str, endings: Sequence[str]) -> list[Context] | None:
        closing = self._closing_for(beginning) if self._keeps_closing else []
        shared = np.array(self.whole(beginning), np.int32)
        shared = shared[: len(shared) - len(closing)]
        if (seam := self._seam((beginning, ""), (shared, shared[:0]), 3 * _OVERLAP)) is None:
            return None
        stem, loose = shared[: -seam.agreed], shared[-seam.agreed :].tolist()  # only the loose ones can be dropped
        found = []
        for ending, ids in zip(endings, self.bare([seam.tail + ending for ending in endings]), strict=True):
            if join := seam.join(ids):
                found.append((stem, np.array(loose[: len(loose) - join[0]] + join[1] + closing, np.int32)))
            else:
                found.append(_after(stem, self.whole(beginning + ending)))
        samples = {*range(0, len(endings), _SAMPLE_EVERY), max(range(len(endings)), key=lambda i: len(endings[i]))}
        self.uses_seams = all(np.concatenate(found[i]).tolist() == self.whole(beginning + endings[i]) for i in samples)
        return found if self.uses_seams else None

    def _seam(self, text: Text, context: Context, least: int) -> _Seam | None:
        for size in _TAILS if self.uses_seams else ():
            tail = text[1][-size:] if len(text[1]) >= size else (text[0][-size:] + text[1])[-size:]
            if tail not in self._tails:
                self._tails[tail] = tuple(self.bare([tail])[0])
            tail_ids = self._tails[tail]
            last = context[1][-len(tail_ids) :].tolist()
            if len(last) < len(tail_ids):
                last = context[0][-len(tail_ids) :].tolist() + last
            if (agreed := _common_length(tail_ids[::-1], last[::-1])) >= least:
                return _Seam(tail, tail_ids, agreed)
        return None

    def _wants_special(self, text: str) -> bool:
        return not (self._start_text and text.startswith(self._start_text))

    def _closing_for(self, text: str) -> list[int]:
        return self.closing_ids if self._wants_special(text) else []

    def _encode(self, text: str, special: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def _after(known: np.ndarray, whole: list[int]) -> Context:
    """The tokens, with `known` as their beginning if it is that."""
    beginning = known if whole[: len(known)] == known.tolist() else known[:0]
    return beginning, np.array(whole[len(beginning) :], np.int32)


def _common_length(a: Sequence[int], b: list[int]) -> int:
    if b[: len(a)] == list(a):
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
