"""One model's part in a study: from what its folder holds, through its chunks' scores, to its record."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from mmlu_fast.engine import Engine
from mmlu_fast.errors import recorded_warnings, warn
from mmlu_fast.evaluation.perplexity.chunk_run import plan_run, score_chunks
from mmlu_fast.evaluation.perplexity.reference import TextReference
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.recheck import changed_chunks
from mmlu_fast.evaluation.run import library_versions, over_all_ranks
from mmlu_fast.evaluation.shared_work import SharedWork
from mmlu_fast.prompts.chunks import Chunks
from mmlu_fast.queries import Answer
from mmlu_fast.results.identity import RunIdentity
from mmlu_fast.results.perplexity_record import ChunkResult, PerplexityRecord
from mmlu_fast.results.perplexity_storage import PERPLEXITY
from mmlu_fast.results.record import Stats
from mmlu_fast.scorers.local import model_info, run_stats
from mmlu_fast.scorers.scorer import Answers


class Variant:
    """Enter its `shared` work, have the reference compute its `reference_chunks`, and then call `measure`.

    Args:
        numbers: the chunks that it is scored on. Rank r of n takes every n-th chunk of the text, from chunk r.
        name: what results call it, if not its own.
        fingerprint: of its weights; it is needed with a `folder` or several ranks.
    """

    def __init__(
        self,
        engine: Engine,
        chunks: Chunks,
        ranks: Ranks,
        *,
        numbers: Sequence[int],
        reference: TextReference | None,
        name: str | None,
        fingerprint: str | None,
        folder: Path | None,
    ) -> None:
        self._engine, self._chunks, self._ranks, self._numbers = engine, chunks, ranks, numbers
        self._reference, self._name = reference, name
        self.info = replace(model_info(engine), fingerprint=fingerprint).called(name)
        identity = RunIdentity(
            settings=chunks.settings,
            data_fingerprint=chunks.info.fingerprint,
            model=self.info,
            reference=reference.info if reference else None,
        )
        self.shared = SharedWork[PerplexityRecord](identity, ranks, output=folder, result_format=PERPLEXITY)

    @property
    def reference_chunks(self) -> list[int]:
        """Those for which this rank needs the reference: to compare with, or to see that it has not changed."""
        assert self._reference
        return self._pending() + ([] if self._reference.info.is_fully_fingerprinted else list(self._saved_sample()))

    def measure(self, *, progress: bool) -> PerplexityRecord:
        started, ranks = time.perf_counter(), self._ranks
        with recorded_warnings(silent=ranks.rank > 0) as warnings:
            self.shared.refuse_or_go_on(self._difference_in_behaviour())
            if finished := self.shared.finished:
                return self._reused(finished, seconds=time.perf_counter() - started)

            results = self._saved()
            with closing(self._answers(progress=progress)) as batches:
                for answer in chain.from_iterable(self.shared.pooled_and_saved(batches)):
                    results[answer.number] = _result_of(answer)
            reports = ranks.gather("done", [asdict(self._stats), warnings])
            for message in [message for _, theirs in reports for message in theirs]:
                warn(message)

        settings, reference = self._chunks.settings, self._reference
        record = PerplexityRecord(
            chunks=tuple(results[number] for number in self._numbers),
            model=replace(model_info(self._engine), fingerprint=self.info.fingerprint).called(self._name),
            text=self._chunks.info,
            settings=settings,
            stats=replace(
                over_all_ranks([Stats(**stats) for stats, _ in reports]),
                prompt_tokens=len(self._numbers) * (settings.context - 1),
                seconds=time.perf_counter() - started,
            ),
            versions=dict(library_versions()),
            warnings=(*(reference.warnings if reference else ()), *warnings),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            reference=reference.info if reference else None,
        )
        self.shared.finish(record)
        return record

    def _answers(self, *, progress: bool) -> Answers:
        engine, pending = self._engine, self._pending()
        run = plan_run(engine, self._chunks, states=self._reference is not None)
        rank, output = self._ranks.rank, self.shared.share.output
        batches = score_chunks(run, self._chunks, pending, progress=progress, rank=rank, output=output)
        yield from self._reference.compared(batches, engine, run) if self._reference and pending else batches
        self._stats = run_stats(engine, run)

    def _reused(self, finished: PerplexityRecord, *, seconds: float) -> PerplexityRecord:
        for message in finished.warnings:
            warn(message)
        name, given_as = self.info.name, self.info.given_as
        renamed = replace(finished, model=replace(finished.model, name=name, given_as=given_as), text=self._chunks.info)
        if renamed != finished:
            self.shared.finish(renamed)
        return replace(renamed, stats=replace(finished.stats, computed_tokens=0, seconds=seconds))

    def _saved(self) -> dict[int, ChunkResult]:
        if finished := self.shared.finished:
            return {chunk.index: chunk for chunk in finished.chunks}
        return {number: _result_of(answer) for number, answer in self.shared.saved_answers.items()}

    def _pending(self) -> list[int]:
        saved, ranks = self._saved(), self._ranks
        return [number for number in self._numbers if number not in saved and number % ranks.size == ranks.rank]

    def _saved_sample(self) -> dict[int, ChunkResult]:
        saved = self._saved()
        return {number: saved[number] for number in self._chunks.sample(sorted(saved))}

    def _difference_in_behaviour(self) -> str | None:
        """No hash covers a loaded model's code, or hooks. Such a model scores a few of the saved chunks again."""
        sample, reference, tokens = self._saved_sample(), self._reference, self._chunks.settings.scored_tokens
        if sample and reference and not reference.info.is_fully_fingerprinted:
            before = {number: chunk.reference_logprob or 0.0 for number, chunk in sample.items()}
            now = {number: reference.logprob_of(number) for number in sample}
            if changed := changed_chunks(before, now, tokens=tokens, model=reference.info):
                return f"reference (scored again, {changed} of {len(sample)} chunks get another score from it)"
        if sample and not self.info.is_fully_fingerprinted:
            batches = score_chunks(plan_run(self._engine, self._chunks, states=False), self._chunks, sample)
            before = {number: chunk.logprob for number, chunk in sample.items()}
            now = {answer.number: _result_of(answer).logprob for answer in chain.from_iterable(batches)}
            if changed := changed_chunks(before, now, tokens=tokens, model=self.info):
                return f"behaviour (config, hooks or patches): {changed} of {len(sample)} chunks get another score"
        return None


def _result_of(answer: Answer) -> ChunkResult:
    assert answer.logprobs
    return ChunkResult(
        index=answer.number,
        logprob=answer.logprobs[0],
        reference_logprob=answer.reference_logprob,
        kl=answer.chunk_kl,
        same_top=answer.same_top,
    )
