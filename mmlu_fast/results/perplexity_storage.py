"""A PerplexityRecord as one versioned, strict JSON file. docs/perplexity.md describes the format."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mmlu_fast.queries import floats_from_text
from mmlu_fast.results.perplexity_record import ChunkResult, LogMean, PerplexityRecord
from mmlu_fast.results.storage import (
    PERPLEXITY_FILE,
    Flaw,
    ResultFormat,
    check_agreement,
    reported_as_damage,
    require_format,
    strict_json,
    strict_number,
    validated,
)

FORMAT = "mmlu-fast perplexity"
FORMAT_VERSION = 1


def summary_of(result: PerplexityRecord) -> dict[str, Any]:
    """The figures, as strict JSON can hold them. A standard error that is not defined is null."""

    def number(value: float) -> float | str | None:
        return None if math.isnan(value) else strict_number(value)

    def estimate(mean: LogMean | None) -> dict[str, Any] | None:
        return {"value": number(mean.value), "stderr": number(mean.stderr)} if mean else None

    divergence = result.divergence
    return {
        "perplexity": number(result.perplexity),
        "stderr": number(result.stderr),
        "tokens": result.tokens,
        "reference_perplexity": estimate(result.reference_perplexity),
        "ratio": estimate(result.ratio),
        "divergence": divergence and {name: number(value) for name, value in asdict(divergence).items()},
    }


def description_of(result: PerplexityRecord) -> dict[str, Any]:
    """All that is stored beside the figures and the chunks."""
    names = [field.name for field in fields(PerplexityRecord) if field.name != "chunks"]
    return json.loads(strict_json({name: getattr(result, name) for name in names}))


def _to_json(result: PerplexityRecord) -> str:
    """ASCII, with the headline first and then one chunk a line."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "summary": summary_of(result)} | description_of(result)
    rows = ",\n".join(f"    {strict_json(chunk)}" for chunk in result.chunks)
    return strict_json(head, indent=2).removesuffix("\n}") + f',\n  "chunks": [\n{rows}\n  ]\n}}'


def _from_json(text: str | bytes, path: Path) -> PerplexityRecord:
    with reported_as_damage(path):
        document = json.loads(text)
        require_format(document, path, name=FORMAT, newest=FORMAT_VERSION)
        result = validated(document, PerplexityRecord)
        _check(result)
        check_agreement(document, {"summary": summary_of(result)}, source="chunks")
        return result


def _check(result: PerplexityRecord) -> None:
    """What types cannot say."""
    if result.settings.scored_tokens < 1:
        raise Flaw("leaves no token to score", "settings", "context")
    indices = [chunk.index for chunk in result.chunks]
    if not indices or indices != sorted(set(indices)) or indices[-1] >= result.settings.chunks:
        raise Flaw("are missing, repeated or out of order", "chunks")
    for position, chunk in enumerate(result.chunks):
        if problem := _problem_of(chunk, tokens=result.settings.scored_tokens, has_reference=bool(result.reference)):
            raise Flaw(problem, "chunks", position)


def _problem_of(chunk: ChunkResult, *, tokens: int, has_reference: bool) -> str | None:
    if {value is not None for value in (chunk.reference_logprob, chunk.kl, chunk.same_top)} != {has_reference}:
        return "must have reference_logprob, kl and same_top exactly if there is a reference"
    if not math.isfinite(chunk.logprob + (chunk.reference_logprob or 0)):
        return "has a log-probability that is not finite"
    if chunk.kl is not None:
        kl = floats_from_text(chunk.kl)
        if len(kl) != tokens or not (kl >= 0).all() or (chunk.same_top or 0) > tokens:
            return f"needs a KL of 0 or more for each of its {tokens} tokens, and a same_top of no more than that"
    return None


PERPLEXITY = ResultFormat(file=PERPLEXITY_FILE, to_json=_to_json, from_json=_from_json)
