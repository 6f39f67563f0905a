"""A run that is shared: with an earlier attempt through its folder, or with other ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from mmlu_fast.errors import RankError
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.task import Task
from mmlu_fast.queries import Answer, Share
from mmlu_fast.results.journal import TOKENS, Journal, first_difference, run_identity
from mmlu_fast.results.record import ModelInfo, Record
from mmlu_fast.results.storage import RESULT_FILE, record_from_json, record_to_json
from mmlu_fast.scorers.scorer import Scorer, Submission


class SharedRun:
    """All must be in the same run. The tokens are compared last, when they are known, so that work need not wait."""

    def __init__(
        self, task: Task, scorer: Scorer, submission: Submission, ranks: Ranks,
        output: str | os.PathLike[str] | None, reference: ModelInfo | None = None,
    ) -> None:  # fmt: skip
        self._task, self._scorer, self._submission, self._ranks, self._output = task, scorer, submission, ranks, output
        self.model = replace(scorer.identity(), fingerprint=None if output is None else scorer.fingerprint())
        self._reference = reference
        self.finished: Record | None = None
        self.saved: dict[int, Answer] = {}
        self._journal: Journal | None = None

    def __enter__(self) -> Self:
        task, ranks = self._task, self._ranks
        with ExitStack() as stack:
            if self._output is not None and ranks.rank == 0:
                identity = run_identity(self.model, task.data_info, task.settings, self._reference)
                self._journal = journal = stack.enter_context(Journal(self._output, identity))
                self.finished, self.saved = journal.finished, {entry[0]: Answer(*entry) for entry in journal.entries}
                if self.finished or self._reference:  # which is refused before the reference's long run
                    journal.add_tokens(self._submission.facts().fingerprint)
            if ranks.size > 1:
                self._agree()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def share(self) -> Share:
        scratch = None if self._output is None else (Path(self._output).expanduser(), str(self.model.fingerprint))
        return Share(frozenset(self.saved), self._ranks.rank, self._ranks.size, scratch)

    def pooled_and_saved(self, batches: Iterable[list[Answer]]) -> Iterator[list[Answer]]:
        """Every rank's answers, each batch once it is in the journal."""
        batches = iter(batches)
        first = next(batches, [])  # by now the tokens are known
        tokens = self._submission.facts().fingerprint
        if self._journal:
            self._journal.add_tokens(tokens)
        for sender, theirs, batch in self._ranks.pooled(tokens, chain([first], batches)):
            self._require_same(sender, {TOKENS: tokens}, {TOKENS: theirs})
            if self._journal and batch:
                self._journal.append([entry if any(entry[4:]) else entry[:4] for entry in batch])
            yield [Answer(*entry) for entry in batch]

    def finish(self, result: Record) -> None:
        if self._journal:
            self._journal.finish(result)

    def _agree(self) -> None:
        """Compare the ranks' runs, and pass on what rank 0 has found done: maybe all of it."""
        model = replace(self.model, fingerprint=self._scorer.fingerprint(portable=True))
        reference = self._reference and replace(self._reference, fingerprint=None)  # its own run compares that
        identity = run_identity(model, self._task.data_info, self._task.settings, reference)
        own = identity, self.finished and record_to_json(self.finished), list(self.saved.values())
        reports = self._ranks.gather("start", own)
        for rank, (theirs, _, _) in enumerate(reports):
            self._require_same(rank, identity, theirs)
        _, finished, entries = reports[0]
        self.finished = finished and record_from_json(finished, Path(RESULT_FILE))
        self.saved = {entry[0]: Answer(*entry) for entry in entries}

    def _require_same(self, rank: int, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        if difference := first_difference(ours, theirs):
            raise RankError(
                f"rank {rank} was given another run than rank {self._ranks.rank}: they differ in {difference}"
            )
