"""The model that others are measured against. It runs first; only its last hidden states and its head are kept."""

import gc
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle, ReferenceStates
from mmlu_fast.errors import ModelError, UsageError, said_of
from mmlu_fast.evaluation.answers import answer_all
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.shared_run import SharedRun, earlier_tokens_fingerprint
from mmlu_fast.evaluation.task import Task
from mmlu_fast.queries import PromptSet
from mmlu_fast.results.journal import REFERENCE_FOLDER
from mmlu_fast.results.record import ModelInfo
from mmlu_fast.scorers.local import LocalRun, LocalScorer
from mmlu_fast.scorers.scorer import PlannedRun, Scorer, Submission


class Reference:
    def __init__(
        self,
        model: Any,
        beside: LocalScorer,
        options: EngineOptions,
        loading: Mapping[str, Any],
        output: str | os.PathLike[str] | None,
    ) -> None:
        """`options` and `loading` are those of the model `beside` it. Its states are journalled under `output`."""
        loading = {name: loading[name] for name in ("trust_remote_code", "download")}
        with said_of("the reference"):
            self._handle = open_reference(model, beside.tokenizer, loading)
            self._options = options.for_reference(self._handle)
        self._output = None if output is None else Path(output).expanduser()
        self._found: dict[str, ReferenceStates] = {}  # by the tokens' fingerprint
        self._tasks: Sequence[Task] = ()
        self._measured: ModelInfo | None = None

    def require_comparable(self, scorers: Sequence[LocalScorer], task: Task) -> None:
        if task.protocol.reader.generates:
            raise UsageError(f"a reference is compared by its probabilities, and {task.protocol.name} gives none")
        for scorer in scorers:
            require_same_vocabulary(scorer.engine.handle, self._handle)

    def expect(self, tasks: Sequence[Task]) -> None:
        """One model's runs, which come next. Once one needs states all get theirs, since that model stays loaded."""
        self._tasks = tasks

    @cached_property
    def identity(self) -> ModelInfo:
        """What is known with no weights fetched."""
        with said_of("the reference"):
            engine = Engine(self._handle, self._options)
            fingerprint = None if self._output is None else engine.fingerprint
            return ModelInfo(self._handle.name, None, engine.dtype_name, fingerprint=fingerprint)

    def attach(
        self, scorer: Scorer, run: PlannedRun, submission: Submission, ranks: Ranks, progress: bool
    ) -> ModelInfo:
        """Give a scorer's run the states for its prompts, and describe the reference."""
        assert isinstance(scorer, LocalScorer) and isinstance(run, LocalRun)
        if (tokens := str(submission.facts().fingerprint)) not in self._found:
            with said_of("the reference"):
                self._run(scorer, ranks, progress)
            release_weights()
        assert self._measured
        run.reference = self._found[tokens]
        return self._measured

    def states_for(self, scorer: Scorer, submission: Submission, some: PromptSet) -> ReferenceStates:
        """The states of `some` of a submission's prompts. Unless all are at hand, only those are computed."""
        assert isinstance(scorer, LocalScorer)
        if found := self._found.get(str(submission.facts().fingerprint)):
            return found
        with said_of("the reference"):
            found = self._run_only(some, scorer)
        release_weights()
        return found

    def discard_journals(self) -> None:
        """For when every run that needs them is saved."""
        if self._output:
            shutil.rmtree(self._output / REFERENCE_FOLDER, ignore_errors=True)

    def _scorer(self, beside: LocalScorer) -> LocalScorer:
        scorer = LocalScorer(Engine(self._handle, self._options))
        scorer.encoder = beside.encoder  # tokenizers with one vocabulary may still split a text in two ways
        return scorer

    def _run_only(self, prompts: PromptSet, beside: LocalScorer) -> ReferenceStates:
        scorer = self._scorer(beside)
        with closing(scorer.submit(prompts)) as submission:
            run = scorer.plan(submission)
            return run.as_reference(answer_all(run, submission, None, progress=False), None)

    def _run(self, beside: LocalScorer, ranks: Ranks, progress: bool) -> None:
        scorer = self._scorer(beside)
        head = next((found.head for found in self._found.values()), None)
        for task in self._tasks:
            with ExitStack() as stack:
                submission = stack.enter_context(closing(scorer.submit(task.prompts, fingerprint=True)))
                if (tokens := str(submission.facts().fingerprint)) in self._found:
                    continue
                run = scorer.plan(submission)
                shared = None
                if self._output or ranks.size > 1:
                    folder = self._output and _journal_folder(self._output / REFERENCE_FOLDER, tokens, task, scorer)
                    shared = stack.enter_context(
                        SharedRun(task, scorer, submission, ranks, output=folder, fingerprint=self.identity.fingerprint)
                    )
                    shared.recheck(progress=progress)
                if progress and ranks.rank == 0:
                    ProgressBar().note(f"First the reference, {task.settings.shots}-shot")
                answers = answer_all(run, submission, shared, progress=progress)
                self._found[tokens] = run.as_reference(answers, head)
                head = self._found[tokens].head
        self._measured = replace(scorer.identity(), fingerprint=self.identity.fingerprint)


def open_reference(model: Any, spare_tokenizer: Any, loading: Mapping[str, Any]) -> ModelHandle:
    """With its own tokenizer if it has one, so that the vocabularies can be compared."""
    try:
        return ModelHandle(model, **loading)
    except ModelError:  # any other fault comes again
        return ModelHandle(model, spare_tokenizer, **loading)


def require_same_vocabulary(model: ModelHandle, reference: ModelHandle) -> None:
    if why := model.vocabulary_difference(reference):
        raise ModelError(f"{model.name} cannot be compared with the reference {reference.name}: {why}")


def _journal_folder(journals: Path, tokens: str, task: Task, scorer: Scorer) -> Path:
    """It is named after the tokens' fingerprint, since a sweep's runs with the same prompts share it."""
    folder = journals / tokens[:16]
    if journals.exists() and not folder.exists():
        earlier = earlier_tokens_fingerprint(task, scorer)
        if earlier and (journals / earlier[:16]).exists():
            return journals / earlier[:16]
    return folder


def release_weights() -> None:
    """One model's weights go before the next one's come."""
    gc.collect()
    torch.cuda.empty_cache()
