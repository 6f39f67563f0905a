"""MMLU in the logs of a transformers.Trainer."""

from typing import Any

import torch
from transformers import TrainerCallback

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.errors import UsageError, check_count
from mmlu_fast.evaluation.ranks import Ranks, launched_ranks
from mmlu_fast.evaluation.run import run_task
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.result import Result
from mmlu_fast.scorers.local import LocalScorer


class MMLUCallback(TrainerCallback):
    """Evaluates the trainer's model every so many steps: `trainer.add_callback(MMLUCallback(trainer, every=500))`

    Further arguments are `evaluate`'s for data and prompts. The questions are read and tokenised once,
    here, so that a mistake shows before training starts. The latest Result is kept as `.result`.
    """

    def __init__(
        self,
        trainer: Any,
        every: int,
        tokenizer: Any = None,
        *,
        name: str = "mmlu",
        pack_tokens: int | None = None,
        trust_hooks: bool = False,
        **options: Any,
    ) -> None:
        if not hasattr(trainer, "log"):
            raise UsageError(
                "the first argument is the Trainer: trainer.add_callback(MMLUCallback(trainer, every=500))"
            )
        check_count("every", every or 0)
        self._trainer, self._every, self._name = trainer, every, name
        self._engine = EngineOptions(pack_tokens=pack_tokens, trust_hooks=trust_hooks)
        task = TaskOptions.of(**{"logprobs": False} | options)
        questions = task.load()
        scorer = self._scorer(trainer.processing_class if tokenizer is None else tokenizer)
        self._task, self._tokenizer = Task(task, questions, scorer), scorer.tokenizer
        self._submission = scorer.submit(self._task.prompts, fingerprint=launched_ranks()[1] > 1)
        self._submission.facts()
        self.result: Result | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._every:
            return
        scorer = self._scorer(self._tokenizer)  # anew, since the model may have been moved or wrapped
        gpus = [scorer.engine.device] if scorer.engine.device.type == "cuda" else []
        with Ranks(None) as ranks, torch.random.fork_rng(gpus):
            self.result = result = run_task(self._task, scorer, ranks, submission=self._submission)
        name = f"eval_{self._name if result.data.is_mmlu or self._name != 'mmlu' else 'not_mmlu'}"
        metrics = {f"{name}_{category}": score.accuracy for category, score in result.categories.items()}
        due = control.should_log  # logging clears it, which would lose this step's loss
        self._trainer.log({f"{name}_accuracy": result.accuracy, **metrics})
        control.should_log = due

    def _scorer(self, tokenizer: Any) -> LocalScorer:
        return LocalScorer(Engine(ModelHandle(self._trainer.model, tokenizer), self._engine))
