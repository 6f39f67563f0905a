"""The plain record of one model's perplexity on a text: what is stored, and the figures that follow from it.

Tokens of one passage are not independent, so every standard error is that of a mean over chunks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmlu_fast.queries import floats_from_text
from mmlu_fast.results.record import Divergence, ModelInfo, Stats, quantile


@dataclass(frozen=True)
class TextSettings:
    context: int  # the tokens in a chunk
    chunks: int  # that the text was cut into

    @property
    def scored_tokens(self) -> int:
        """In each chunk: those after its middle one."""
        return self.context - self.context // 2 - 1


@dataclass(frozen=True)
class TextInfo:
    name: str
    fingerprint: str  # SHA-256 of the chunks' tokens


@dataclass(frozen=True, slots=True)
class ChunkResult:
    index: int
    logprob: float  # the sum over its scored tokens, in nats
    # With a reference:
    reference_logprob: float | None = None
    kl: str | None = None  # KL(reference ‖ model) at each scored token: float32 in base 64
    same_top: int | None = None  # at how many of them the two have the same top token


@dataclass(frozen=True)
class TextDivergence(Divergence):
    """Of the scored tokens' KL from the reference, in nats."""

    stderr: float  # of the mean
    top_agreement_stderr: float


@dataclass(frozen=True)
class LogMean:
    """A perplexity or a ratio of two: the exponential of a mean over chunks."""

    log: float
    log_stderr: float  # NaN for a single chunk

    @property
    def value(self) -> float:
        return exp_or_infinity(self.log)

    @property
    def stderr(self) -> float:
        return self.value * self.log_stderr


@dataclass(frozen=True, repr=False, kw_only=True)
class PerplexityRecord:
    chunks: tuple[ChunkResult, ...]
    model: ModelInfo
    text: TextInfo
    settings: TextSettings
    stats: Stats
    versions: dict[str, str]
    warnings: tuple[str, ...]
    created: str  # ISO 8601, UTC
    reference: ModelInfo | None = None

    @property
    def tokens(self) -> int:
        """How many were scored."""
        return len(self.chunks) * self.settings.scored_tokens

    @property
    def perplexity(self) -> float:
        return self._perplexity.value

    @property
    def stderr(self) -> float:
        return self._perplexity.stderr

    @cached_property
    def reference_perplexity(self) -> LogMean | None:
        losses = [-chunk.reference_logprob for chunk in self.chunks if chunk.reference_logprob is not None]
        return LogMean(*self._per_token(losses)) if losses else None

    @cached_property
    def ratio(self) -> LogMean | None:
        """This model's perplexity over the reference's. It is paired by chunk, so its error is far below theirs."""
        gaps = [chunk.reference_logprob - chunk.logprob for chunk in self.chunks if chunk.reference_logprob is not None]
        return LogMean(*self._per_token(gaps)) if gaps else None

    @property
    def kl(self) -> np.ndarray | None:
        """float32 [chunks, scored tokens of a chunk]."""
        rows = [floats_from_text(chunk.kl) for chunk in self.chunks if chunk.kl is not None]
        return np.stack(rows) if rows else None

    @cached_property
    def divergence(self) -> TextDivergence | None:
        if (kl := self.kl) is None:
            return None
        mean, stderr = self._per_token(kl.sum(axis=1, dtype=np.float64).tolist())
        top_agreement, top_agreement_stderr = self._per_token([chunk.same_top or 0 for chunk in self.chunks])
        ascending = kl.ravel()
        ascending.sort()
        return TextDivergence(
            mean=mean,
            median=quantile(ascending, 0.5),
            p99=quantile(ascending, 0.99),
            top_agreement=top_agreement,
            stderr=stderr,
            top_agreement_stderr=top_agreement_stderr,
        )

    @cached_property
    def _perplexity(self) -> LogMean:
        return LogMean(*self._per_token([-chunk.logprob for chunk in self.chunks]))

    def _per_token(self, chunk_sums: Sequence[float]) -> tuple[float, float]:
        """The mean for a scored token, and its standard error."""
        count, tokens = len(chunk_sums), self.settings.scored_tokens
        mean = math.fsum(chunk_sums) / count
        variance = math.fsum((total - mean) ** 2 for total in chunk_sums) / (count - 1) if count > 1 else math.nan
        return mean / tokens, math.sqrt(variance / count) / tokens


def exp_or_infinity(exponent: float) -> float:
    """A broken model's loss can be too large for `math.exp`."""
    with np.errstate(over="ignore"):
        return float(np.exp(exponent))
