"""A run that is shared: with an earlier attempt through its folder, or with other ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Self

from mmlu_fast.engine import greedy_generation_config
from mmlu_fast.errors import RankError
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.recheck import Recheck, StatesFor, answers_of
from mmlu_fast.evaluation.task import Task
from mmlu_fast.queries import Answer, Share
from mmlu_fast.results import migrations
from mmlu_fast.results.identity import TOKENS, RunIdentity, SavedRun
from mmlu_fast.results.journal import Journal, another_run, answer_to_json, remove_saved_waves
from mmlu_fast.results.record import ModelInfo, Record
from mmlu_fast.results.storage import RESULT_FILE, record_from_json, record_to_json
from mmlu_fast.scorers.local import LocalScorer
from mmlu_fast.scorers.scorer import Scorer, Submission


class SharedRun:
    """Entering it refuses a folder or a rank that has another run. Call `recheck` before using what was saved.

    Args:
        output: the run's folder, which only rank 0 reads and writes.
        reference: the model that this one is measured against.
        fingerprint: the model's, if its weights have been hashed already.
    """

    def __init__(
        self,
        task: Task,
        scorer: Scorer,
        submission: Submission,
        ranks: Ranks,
        *,
        output: str | os.PathLike[str] | None,
        reference: ModelInfo | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self._task, self._scorer, self._submission, self._ranks = task, scorer, submission, ranks
        self._folder = None if output is None else Path(output).expanduser()
        model = replace(scorer.identity(), fingerprint=fingerprint or scorer.fingerprint())
        if task.protocol.reader.generates and isinstance(scorer, LocalScorer):
            model = replace(model, generation_config=greedy_generation_config(scorer.engine.handle))
        self._identity = RunIdentity(
            settings=task.settings, data_fingerprint=task.data_info.fingerprint, model=model, reference=reference
        )
        self._journal: Journal | None = None
        self._saved: SavedRun | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._folder and self._ranks.rank == 0:
                self._journal = stack.enter_context(Journal(self._folder, self._identity, self._task.items))
                self._saved = self._journal.saved
                if self._saved:
                    self._require_saved_tokens(self._journal.folder, self._saved.identity)
            if self._ranks.size > 1:
                self._agree()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def finished(self) -> Record | None:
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

    def recheck(self, states_for: StatesFor | None = None, *, progress: bool) -> None:
        """Refuse saved work that this model, or its reference, would not repeat. Each rank checks its own copy."""
        if difference := self._difference_in_behaviour(states_for, progress=progress):
            assert self._saved
            raise another_run(self._folder or "rank 0's output folder", difference, self._saved.identity)
        if self._folder and not (self._identity.model.is_fully_fingerprinted or self.saved_answers or self.finished):
            remove_saved_waves(self._folder)  # with no answers to check, nothing shows which code computed them
        self._ranks.gather("rechecked", None)  # so that nothing is saved before every rank has passed

    def pooled_and_saved(self, batches: Iterable[list[Answer]]) -> Iterator[list[Answer]]:
        """Every rank's answers, each batch once it is in the journal."""
        batches = iter(batches)
        first = next(batches, [])  # by now the tokens are known; a new run's work did not wait for them
        tokens = self._submission.facts().fingerprint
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

    def with_fingerprints(self, model: ModelInfo) -> ModelInfo:
        """A description of the model, with all that a later attempt will know it by."""
        if self._folder is None:
            return model
        known = self._identity.model
        return replace(
            model,
            fingerprint=known.fingerprint,
            generation_config=known.generation_config,
            probe_logprobs=known.probe_logprobs,
        )

    def finish(self, result: Record) -> None:
        if self._journal:
            self._journal.finish(result)

    def _require_saved_tokens(self, folder: Path, saved: RunIdentity) -> None:
        if saved.tokens_fingerprint in (None, self._submission.facts().fingerprint):
            return
        if saved.tokens_fingerprint != earlier_tokens_fingerprint(self._task, self._scorer):
            raise another_run(folder, TOKENS, saved)

    def _difference_in_behaviour(self, states_for: StatesFor | None, *, progress: bool) -> str | None:
        model, reference, saved = self._identity.model, self._identity.reference, self._saved
        recheck = Recheck(self._task, self._scorer, model, progress=progress and self._ranks.rank == 0)
        saved_probes = saved.identity.model.probe_logprobs if saved else None
        will_save_texts = self._folder and model.generation_config is not None and not self.finished
        if saved_probes or (will_save_texts and not model.is_fully_fingerprinted):
            probes = recheck.probe_logprobs()
            self._identity = replace(self._identity, model=replace(model, probe_logprobs=saved_probes or probes))
            if saved_probes:
                return recheck.compare_probes(saved_probes, probes)
        if saved is None:
            return None
        answers = answers_of(saved.finished, self._task) if saved.finished else saved.answers
        if not _fingerprints_suffice(reference, saved.identity.reference):
            return recheck.compare_answers(answers, reference, states_for)
        if not _fingerprints_suffice(model, saved.identity.model):
            return recheck.compare_answers(answers)
        return None

    def _agree(self) -> None:
        """Compare the ranks' runs, and pass on what rank 0 has found done: maybe all of it."""
        saved = self._saved and {
            "identity": asdict(self._saved.identity),
            "answers": [answer_to_json(answer) for answer in self._saved.answers],
            "finished": self._saved.finished and record_to_json(self._saved.finished),
        }
        reports = self._ranks.gather("start", {"identity": asdict(self._identity), "saved": saved})
        for rank, report in enumerate(reports):
            if difference := self._identity.difference_from(RunIdentity.from_json(report["identity"])):
                raise self._another_run_on(rank, difference)
        if found := reports[0]["saved"]:
            self._saved = SavedRun(
                identity=RunIdentity.from_json(found["identity"]),
                answers=[Answer(**entry) for entry in found["answers"]],
                finished=found["finished"] and record_from_json(found["finished"], Path(RESULT_FILE)),
            )

    def _another_run_on(self, rank: int, difference: str) -> RankError:
        return RankError(f"rank {rank} was given another run than rank {self._ranks.rank}: they differ in {difference}")


def earlier_tokens_fingerprint(task: Task, scorer: Scorer) -> str | None:
    """That of the prompts which an earlier release made for this task, if it made more of them than we do."""
    items = migrations.every_rotation(task.items) if task.settings.permute else task.items
    if len(items) == len(task.items):
        return None
    with closing(scorer.submit(task.prompts_for(dict(enumerate(items))), fingerprint=True)) as submission:
        return submission.facts().fingerprint


def _fingerprints_suffice(now: ModelInfo | None, saved: ModelInfo | None) -> bool:
    return all(model.is_fully_fingerprinted for model in (now, saved) if model)
