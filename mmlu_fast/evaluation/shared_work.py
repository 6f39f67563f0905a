"""Work that is shared: with an earlier attempt through its folder, or with other ranks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Generic, Self, TypeVar

from mmlu_fast.errors import RankError
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.queries import Answer, Share
from mmlu_fast.results import migrations
from mmlu_fast.results.identity import TOKENS, RunIdentity, SavedRun
from mmlu_fast.results.journal import Journal, another_run, answer_to_json, remove_saved_waves
from mmlu_fast.results.storage import ResultFormat

_Result = TypeVar("_Result")


class SharedWork(Generic[_Result]):
    """Entering it refuses a folder or a rank that has another run. Call `refuse_or_go_on` before using what was saved.

    Args:
        output: the run's folder, which only rank 0 reads and writes.
        result_format, items: as for a Journal.
    """

    def __init__(
        self,
        identity: RunIdentity,
        ranks: Ranks,
        *,
        output: str | os.PathLike[str] | None,
        result_format: ResultFormat,
        items: Sequence[migrations.Item] = (),
    ) -> None:
        self._identity, self._ranks, self._result_format, self._items = identity, ranks, result_format, items
        self._folder = None if output is None else Path(output).expanduser()
        self._journal: Journal | None = None
        self._saved: SavedRun | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._folder and self._ranks.rank == 0:
                journal = Journal(self._folder, self._identity, self._items, self._result_format)
                self._journal = stack.enter_context(journal)
                self._saved = journal.saved
                if self._saved:
                    self._require_saved_tokens(journal.folder, self._saved.identity)
            if self._ranks.size > 1:
                self._agree()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def finished(self) -> _Result | None:
        return self._saved.finished if self._saved else None

    @property
    def saved_answers(self) -> dict[int, Answer]:
        return {answer.number: answer for answer in self._saved.answers} if self._saved else {}

    @property
    def share(self) -> Share:
        return Share(
            done=frozenset(self.saved_answers),
            rank=self._ranks.rank,
            ranks=self._ranks.size,
            output=(self._folder, str(self._identity.model.fingerprint)) if self._folder else None,
        )

    def refuse_or_go_on(self, difference: str | None) -> None:
        """`difference` is how this rank's model differs from the one that gave the saved answers, if it does."""
        if difference:
            assert self._saved
            raise another_run(self._folder or "rank 0's output folder", difference, self._saved.identity)
        if self._folder and not (self._identity.model.is_fully_fingerprinted or self.saved_answers or self.finished):
            remove_saved_waves(self._folder)  # with no answers to check, nothing shows which code computed them
        self._ranks.gather("rechecked", None)  # so that nothing is saved before every rank has passed

    def pooled_and_saved(self, batches: Iterable[list[Answer]]) -> Iterator[list[Answer]]:
        """Every rank's answers, each batch once it is in the journal."""
        batches = iter(batches)
        first = next(batches, [])  # by now the tokens are known; a new run's work did not wait for them
        tokens = self._tokens_fingerprint()
        if self._journal:
            self._journal.identity = replace(self._identity, tokens_fingerprint=tokens)
        own = ([answer_to_json(answer) for answer in batch] for batch in chain([first], batches))
        for sender, their_tokens, entries in self._ranks.pooled(tokens, own):
            if their_tokens != tokens:
                raise self._another_run_on(sender, TOKENS)
            answers = [Answer(**entry) for entry in entries]
            if self._journal and answers:
                self._journal.append(answers)
            yield answers

    def finish(self, result: _Result) -> None:
        if self._journal:
            self._journal.finish(result)

    def _tokens_fingerprint(self) -> str | None:
        """For a run whose tokens are not known at its start. It may wait for them."""
        return None

    def _require_saved_tokens(self, folder: Path, saved: RunIdentity) -> None:
        """For the same: refuse a folder with other tokens."""

    def _agree(self) -> None:
        """Compare the ranks' runs, and pass on what rank 0 has found done: maybe all of it."""
        stored = self._result_format
        saved = self._saved and {
            "identity": asdict(self._saved.identity),
            "answers": [answer_to_json(answer) for answer in self._saved.answers],
            "finished": self._saved.finished and stored.to_json(self._saved.finished),
        }
        reports = self._ranks.gather("start", {"identity": asdict(self._identity), "saved": saved})
        for rank, report in enumerate(reports):
            if difference := self._identity.difference_from(RunIdentity.from_json(report["identity"])):
                raise self._another_run_on(rank, difference)
        if found := reports[0]["saved"]:
            self._saved = SavedRun(
                identity=RunIdentity.from_json(found["identity"]),
                answers=[Answer(**entry) for entry in found["answers"]],
                finished=found["finished"] and stored.from_json(found["finished"], Path(stored.file)),
            )

    def _another_run_on(self, rank: int, difference: str) -> RankError:
        return RankError(f"rank {rank} was given another run than rank {self._ranks.rank}: they differ in {difference}")
