"""The engine's run over some chunks of a text."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from mmlu_fast.engine import Engine, QueryStream, Run
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.prompts.chunks import Chunks
from mmlu_fast.queries import Share, Wanted
from mmlu_fast.scorers.scorer import Answers


def plan_run(engine: Engine, chunks: Chunks, *, states: bool) -> Run:
    """A budget that is too small is refused here, before any weight is read. With `states`, answers bring theirs."""
    wanted = Wanted(max_length=chunks.settings.context, probs=False, states=states, running_text=True)
    return Run(engine, QueryStream(chunks.query_groups, count=chunks.settings.chunks, wanted=wanted))


def score_chunks(
    run: Run,
    chunks: Chunks,
    numbers: Collection[int],
    *,
    progress: bool = False,
    rank: int = 0,
    output: tuple[Path, str] | None = None,
) -> Answers:
    """The answers for the chunks with these numbers. `rank` and `output` say where a streamed wave is saved."""
    numbers = set(numbers)
    share = Share(done=set(chunks.numbers) - numbers, rank=rank, output=output)
    with closing(ProgressBar()) as bar, closing(run.score(share, bar if progress else None)) as batches:
        for batch in batches:
            yield [answer for answer in batch if answer.number in numbers]  # a saved wave may hold others
