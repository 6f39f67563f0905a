"""One run of a task: a plain loop over a scorer's answers, which ranks and a journal wrap if there are any."""

import os
import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

from mmlu_fast import __version__
from mmlu_fast.errors import recorded_warnings, warn
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.shared_run import SharedRun
from mmlu_fast.evaluation.task import Task
from mmlu_fast.queries import Answer, Share
from mmlu_fast.result import Result
from mmlu_fast.results.record import Stats
from mmlu_fast.scorers.scorer import Scorer, Submission


def run_task(
    task: Task,
    scorer: Scorer,
    ranks: Ranks,
    *,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    submission: Submission | None = None,
    started: float | None = None,
) -> Result:
    """`submission` is the task's prompts, if the scorer has already been given them."""
    started, is_shared = started or time.perf_counter(), output is not None or ranks.size > 1
    with ExitStack() as stack:
        warnings = stack.enter_context(recorded_warnings(task.data.warnings, silent=ranks.rank > 0))
        submission = submission or stack.enter_context(closing(scorer.submit(task.prompts, fingerprint=is_shared)))
        if task.prompter.chat:
            task.prompter.chat.announce()
        scorer.admit(submission)  # a budget that is too small is refused before any folder is made
        shared = stack.enter_context(SharedRun(task, scorer, submission, ranks, output)) if is_shared else None
        if shared and shared.finished:
            for message in shared.finished.warnings:
                warn(message)
            stats = replace(shared.finished.stats, computed_tokens=0, seconds=time.perf_counter() - started)
            return Result.of(replace(shared.finished, stats=stats))

        answers = dict(shared.saved) if shared else {}
        scratch = None if output is None or not shared else (Path(output).expanduser(), str(shared.model.fingerprint))
        share = Share(frozenset(answers), ranks.rank, ranks.size, scratch)
        with closing(ProgressBar()) as bar:
            ask = scorer.generate if task.protocol.generates else scorer.score
            with closing(ask(share, bar if progress and ranks.rank == 0 else None)) as own:
                batches = _once_ready(own, submission)
                for batch in shared.pooled_and_saved(batches) if shared else batches:
                    answers.update((answer.number, answer) for answer in batch)

        questions, facts = task.results(answers), submission.facts()
        reports = ranks.gather("done", [asdict(scorer.stats()), warnings])
        for message in [message for _, theirs in reports for message in theirs]:
            warn(message)
        task.protocol.review(questions)
        if facts.shortened:
            how = "losing shots first" if task.protocol.drops_shots else "losing their first tokens"
            limit = task.settings.max_length
            warn(f"{facts.shortened:,} of {len(questions):,} prompts were shortened to {limit:,} tokens, {how}")
        result = Result(
            questions,
            replace(scorer.identity(), fingerprint=shared.model.fingerprint if shared else None),
            replace(task.data_info, tokens_fingerprint=facts.fingerprint),
            task.settings,
            replace(
                _together([Stats(**stats) for stats, _ in reports]),
                prompt_tokens=facts.tokens,
                shortened_prompts=facts.shortened,
                seconds=time.perf_counter() - started,
            ),
            versions=dict(library_versions()),
            warnings=tuple(warnings),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        if shared:
            shared.finish(result)
        return result


def _once_ready(batches: Iterable[list[Answer]], submission: Submission) -> Iterator[list[Answer]]:
    """The same batches, but none before all the prompts are known to be sound. The work does not wait for that."""
    held = []
    for batch in batches:
        held.append(batch)
        if submission.ready:
            yield from held
            held.clear()
    yield from held


def _together(stats: list[Stats]) -> Stats:
    busiest = max(stats, key=lambda own: own.computed_tokens)
    tokens, peak = sum(own.computed_tokens for own in stats), max(own.peak_memory for own in stats)
    return replace(busiest, computed_tokens=tokens, peak_memory=peak)


@cache
def library_versions() -> dict[str, str]:
    versions = {"mmlu_fast": __version__, "python": platform.python_version()}
    for name in ("torch", "triton", "transformers", "tokenizers"):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
