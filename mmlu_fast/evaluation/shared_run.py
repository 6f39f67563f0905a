"""A run that has several ranks or an output folder, and the checks by which its saved answers may be used again."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mmlu_fast.engine import greedy_generation_config
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.recheck import Recheck, StatesFor, answers_of
from mmlu_fast.evaluation.shared_work import SharedWork
from mmlu_fast.evaluation.task import Task
from mmlu_fast.results import migrations
from mmlu_fast.results.identity import TOKENS, RunIdentity
from mmlu_fast.results.journal import another_run
from mmlu_fast.results.record import ModelInfo, Record
from mmlu_fast.results.storage import EVALUATION
from mmlu_fast.scorers.local import LocalScorer
from mmlu_fast.scorers.scorer import Scorer, Submission


class SharedRun(SharedWork[Record]):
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
        self._task, self._scorer, self._submission = task, scorer, submission
        model = replace(scorer.identity(), fingerprint=fingerprint or scorer.fingerprint())
        if task.protocol.reader.generates and isinstance(scorer, LocalScorer):
            model = replace(model, generation_config=greedy_generation_config(scorer.engine.handle))
        identity = RunIdentity(
            settings=task.settings, data_fingerprint=task.data_info.fingerprint, model=model, reference=reference
        )
        super().__init__(identity, ranks, output=output, result_format=EVALUATION, items=task.items)

    def recheck(self, states_for: StatesFor | None = None, *, progress: bool) -> None:
        """Refuse saved work that this model, or its reference, would not repeat. Each rank checks its own copy."""
        self.refuse_or_go_on(self._difference_in_behaviour(states_for, progress=progress))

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

    def _tokens_fingerprint(self) -> str | None:
        return self._submission.facts().fingerprint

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


def earlier_tokens_fingerprint(task: Task, scorer: Scorer) -> str | None:
    """That of the prompts which an earlier release made for this task, if it made more of them than we do."""
    items = migrations.every_rotation(task.items) if task.settings.permute else task.items
    if len(items) == len(task.items):
        return None
    with closing(scorer.submit(task.prompts_for(dict(enumerate(items))), fingerprint=True)) as submission:
        return submission.facts().fingerprint


def _fingerprints_suffice(now: ModelInfo | None, saved: ModelInfo | None) -> bool:
    return all(model.is_fully_fingerprinted for model in (now, saved) if model)
