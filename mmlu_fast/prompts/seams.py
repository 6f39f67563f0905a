"""Tokenising many texts with a common beginning, with the same tokens as tokenising each one whole.

A beginning's tokens cannot simply be reused, since its last ones depend on what follows. So its last few
characters (the tail) are tokenised again with what follows, and the two are joined only where they
overlap in identical tokens. Samples are then compared with whole texts; one difference turns seams off.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_OVERLAP = 2  # identical tokens that a join must have
_TAILS = (8, 24, 96)  # characters, tried in turn
_GROUP_KEY = 200  # texts that agree this far are tokenised together
_SAMPLE_EVERY = 512


class _Seam(NamedTuple):
    tail: str
    tail_ids: list[int]
    agreed: int  # the tail's last tokens that are also the text's last

    def join(self, ids: list[int]) -> tuple[int, list[int]] | None:
        """Given the tokens of the tail and more: how many of the text's tokens to drop, and what to add."""
        kept = _common_length(self.tail_ids, ids)
        dropped = len(self.tail_ids) - kept
        return (dropped, ids[kept:]) if self.agreed - dropped >= _OVERLAP else None


class SeamTokenizer:
    def __init__(self, tokenizer: Any, *, keep_closing_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.uses_seams = True
        bos = tokenizer.bos_token_id
        self.start_id: int | None = tokenizer.eos_token_id if bos is None else bos
        self._start_text = None if self.start_id is None else tokenizer.decode([self.start_id])
        marked, bare = self._encode("Answer", True), self._encode("Answer", False)
        ends = [i + len(bare) for i in range(len(marked)) if marked[i : i + len(bare)] == bare]
        self.closing_ids = marked[ends[0] :] if ends and bare else []
        self._keeps_closing = keep_closing_tokens
        self._tails: dict[str, list[int]] = {}

    def whole(self, text: str) -> list[int]:
        """With the default special tokens, unless the text brings its own BOS."""
        ids = self._encode(text, self._wants_special(text))
        return ids if self._keeps_closing else ids[: len(ids) - len(self._closing_for(text))]

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self.uses_seams and hasattr(backend, "encode_batch_fast"):
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]  # type: ignore[union-attr]
        return [self._encode(text, False) for text in texts]

    def contexts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`whole` for each text."""
        groups: dict[str, list[int]] = {}
        for i, text in enumerate(texts):
            groups.setdefault(text[:_GROUP_KEY], []).append(i)
        found: dict[int, np.ndarray] = {}
        for members in groups.values():
            if self.uses_seams and len(members) > 3:
                found.update(zip(members, self._group([texts[i] for i in members]), strict=True))
        if not self.uses_seams:
            found = {}
        rest = [i for i in range(len(texts)) if i not in found]
        found.update(zip(rest, self._wholes([texts[i] for i in rest]), strict=True))
        return [found[i] for i in range(len(texts))]

    def continuations(
        self, texts: Sequence[str], contexts: Sequence[np.ndarray], endings: Sequence[Sequence[str]]
    ) -> list[list[list[int]]]:
        """For each text and each of its endings, the tokens of the two together beyond the text's own."""
        seams = [self._seam(text, ids, _OVERLAP) for text, ids in zip(texts, contexts, strict=True)]
        pieces = list({seam.tail + e for seam, own in zip(seams, endings, strict=True) if seam for e in own})
        encoded = dict(zip(pieces, self.bare(pieces), strict=True))
        found = []
        for i, (text, ids, own, seam) in enumerate(zip(texts, contexts, endings, seams, strict=True)):
            joins = [seam and seam.join(encoded[seam.tail + ending]) for ending in own]
            quick = [join[1][join[0] :] for join in joins if join]
            if len(quick) < len(own) or i % _SAMPLE_EVERY == 0:
                slow = [self.whole(text + ending)[len(ids) :] for ending in own]
                if len(quick) == len(own) and quick != slow:
                    self.uses_seams = False
                    return self.continuations(texts, contexts, endings)
                quick = slow
            found.append(quick)
        return found

    def _group(self, texts: Sequence[str]) -> list[np.ndarray]:
        beginning = os.path.commonprefix(texts)
        closing = self._closing_for(beginning) if self._keeps_closing else []
        shared = np.array(self.whole(beginning), np.int32)
        shared = shared[: len(shared) - len(closing)]
        if (seam := self._seam(beginning, shared, 3 * _OVERLAP)) is None:
            return self._wholes(texts)
        found = []
        for text, ids in zip(texts, self.bare([seam.tail + text[len(beginning) :] for text in texts]), strict=True):
            if join := seam.join(ids):
                found.append(np.concatenate([shared[: len(shared) - join[0]], np.array(join[1] + closing, np.int32)]))
            else:
                found.append(np.array(self.whole(text), np.int32))
        samples = {*range(0, len(texts), _SAMPLE_EVERY), max(range(len(texts)), key=lambda i: len(texts[i]))}
        self.uses_seams = all(found[i].tolist() == self.whole(texts[i]) for i in samples)
        return found

    def _seam(self, text: str, ids: np.ndarray, least: int) -> _Seam | None:
        for size in _TAILS if self.uses_seams else ():
            if (tail := text[-size:]) not in self._tails:
                self._tails[tail] = self.bare([tail])[0]
            tail_ids = self._tails[tail]
            agreed = _common_length(tail_ids[::-1], ids[::-1][: len(tail_ids)].tolist())
            if agreed >= least:
                return _Seam(tail, tail_ids, agreed)
        return None

    def _wholes(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(self.whole(text), np.int32) for text in texts]

    def _wants_special(self, text: str) -> bool:
        return not (self._start_text and text.startswith(self._start_text))

    def _closing_for(self, text: str) -> list[int]:
        return self.closing_ids if self._wants_special(text) else []

    def _encode(self, text: str, special: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def _common_length(a: list[int], b: list[int]) -> int:
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
