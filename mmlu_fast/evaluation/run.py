"""One run of a task: from its prompts, through a scorer's answers, to its Result."""

import os
import platform
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib import metadata

from mmlu_fast import __version__
from mmlu_fast.errors import recorded_warnings, warn
from mmlu_fast.evaluation.answers import answer_all
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.reference import Reference
from mmlu_fast.evaluation.shared_run import SharedRun
from mmlu_fast.evaluation.task import Task
from mmlu_fast.result import Result
from mmlu_fast.results.record import ModelInfo, Stats
from mmlu_fast.scorers.scorer import Scorer, Submission
from mmlu_fast.terminal import printable

_SLOW_TO_HASH = 2**33  # bytes: a few seconds from a fast disk


def run_task(
    task: Task,
    scorer: Scorer,
    ranks: Ranks,
    *,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    submission: Submission | None = None,
    started: float | None = None,
    reference: Reference | None = None,
    name: str | None = None,
    training: tuple[str, int] | None = None,
) -> Result:
    """`submission` is the task's prompts, if the scorer has already been given them.

    `training` names the run that the model is a checkpoint of, and its step.
    """
    started, is_shared = started or time.perf_counter(), output is not None or ranks.size > 1
    with ExitStack() as stack:
        warnings = stack.enter_context(recorded_warnings(task.data.warnings, silent=ranks.rank > 0))
        by_tokens = is_shared or reference is not None
        submission = submission or stack.enter_context(closing(scorer.submit(task.prompts, fingerprint=by_tokens)))
        task.announce()
        if progress and ranks.rank == 0:
            ProgressBar().note(printable(f"Read {task.data.reading}"))
        run = scorer.plan(submission)  # a budget that is too small is refused before any folder is made
        shared = None
        if is_shared:
            if progress and ranks.rank == 0:
                announce_hashing(scorer.identity())
            base = reference.identity if reference else None
            shared = stack.enter_context(SharedRun(task, scorer, submission, ranks, output=output, reference=base))
        finished = shared.finished if shared else None
        measured_from = None
        if reference and not finished:  # before the recheck, which loads the model
            measured_from = reference.attach(scorer, run, submission, ranks, progress)
        if shared:
            shared.recheck(partial(reference.states_for, scorer, submission) if reference else None, progress=progress)
        if shared and finished:
            for message in finished.warnings:
                warn(message)
            renamed = replace(finished, model=finished.model.called(name).at(training))
            if renamed != finished:
                shared.finish(renamed)
            stats = replace(finished.stats, computed_tokens=0, seconds=time.perf_counter() - started)
            return Result.of(replace(renamed, stats=stats))

        answers = answer_all(run, submission, shared, progress=progress)
        questions, facts = task.results(answers), submission.facts()
        counts = [answer.tokens for answer in answers.values() if answer.tokens]  # of the prompt, and generated
        if facts.tokens is None:  # a server counts them as it answers
            shortened = {id(task.items[number][0]) for number, answer in answers.items() if answer.shortened}
            facts = facts._replace(tokens=sum(prompt for prompt, _ in counts), shortened=len(shortened))
        reports = ranks.gather("done", [asdict(run.stats()), warnings])
        for message in [message for _, theirs in reports for message in theirs]:
            warn(message)
        task.protocol.reader.review(questions)
        if facts.shortened:
            how = "losing shots first" if task.protocol.definition.drop_shots else "losing their first tokens"
            limit = "fit" if scorer.context_length is None else f"{task.prompts.wanted.max_length:,} tokens"
            warn(f"{facts.shortened:,} of {len(questions):,} prompts were shortened to {limit}, {how}")
        for message in facts.warnings:
            warn(message)
        model = shared.with_fingerprints(scorer.identity()) if shared else scorer.identity()
        result = Result(
            questions=questions,
            model=model.called(name).at(training),
            data=replace(task.data_info, tokens_fingerprint=facts.fingerprint),
            settings=task.settings,
            stats=replace(
                over_all_ranks([Stats(**stats) for stats, _ in reports]),
                prompt_tokens=facts.tokens or 0,
                generated_tokens=sum(generated for _, generated in counts) if counts else None,
                shortened_prompts=facts.shortened,
                cut_questions=facts.cut_questions or None,
                seconds=time.perf_counter() - started,
            ),
            versions=dict(library_versions()),
            warnings=tuple(warnings),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            reference=measured_from,
        )
        if shared:
            shared.finish(result)
        return result


def announce_hashing(model: ModelInfo) -> None:
    """Say why a large model's run begins with a pause. A served model, or one from the hub, is not read for this."""
    if not (model.server or model.revision) and (size := model.weight_bytes or 0) > _SLOW_TO_HASH:
        ProgressBar().note(f"Hashing {size / 2**30:,.0f} GiB of weights, by which this run is known")


def over_all_ranks(stats: list[Stats]) -> Stats:
    """The stats of a run, from those of its ranks."""
    busiest = max(stats, key=lambda rank: rank.computed_tokens)
    tokens, peak = sum(rank.computed_tokens for rank in stats), max(rank.peak_memory for rank in stats)
    return replace(busiest, computed_tokens=tokens, peak_memory=peak)


@cache
def library_versions() -> dict[str, str]:
    versions = {"mmlu_fast": __version__, "python": platform.python_version()}
    for name in ("torch", "triton", "transformers", "tokenizers"):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
