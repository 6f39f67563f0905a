"""The plain loop over a scorer's answers, which ranks and a journal wrap if there are any."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.shared_run import SharedRun
from mmlu_fast.queries import Answer, Share
from mmlu_fast.scorers.scorer import PlannedRun, Submission


def answer_all(
    run: PlannedRun, submission: Submission, shared: SharedRun | None, *, progress: bool
) -> dict[int, Answer]:
    """Every prompt's answer, by its number."""
    answers, share = (shared.saved_answers, shared.share) if shared else ({}, Share())
    with (
        closing(ProgressBar()) as bar,
        closing(run.answers(share, bar if progress and share.rank == 0 else None)) as arriving,
    ):
        batches = _once_ready(arriving, submission)
        for batch in shared.pooled_and_saved(batches) if shared else batches:
            answers.update((answer.number, answer) for answer in batch)
    return answers


def _once_ready(batches: Iterable[list[Answer]], submission: Submission) -> Iterator[list[Answer]]:
    """The same batches, but none before all the prompts are known to be sound. The work does not wait for that."""
    held = []
    for batch in batches:
        held.append(batch)
        if submission.ready:
            yield from held
            held.clear()
    yield from held
