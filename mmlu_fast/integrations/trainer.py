"""MMLU in the logs of a transformers.Trainer."""

from typing import Any

import torch
from transformers import TrainerCallback

from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.placement import EngineOptions, Placement
from mmlu_fast.errors import UsageError, check_count
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.run import Run
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.result import Result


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
        **options: Any,
    ) -> None:
        if not hasattr(trainer, "log"):
            raise UsageError(
                "the first argument is the Trainer: trainer.add_callback(MMLUCallback(trainer, every=500))"
            )
        check_count("every", every or 0)
        self._trainer, self._every, self._name = trainer, every, name
        self._engine = EngineOptions(pack_tokens=pack_tokens)
        task = TaskOptions.of(**{"logprobs": False} | options)
        questions = task.load()
        handle = ModelHandle(trainer.model, trainer.processing_class if tokenizer is None else tokenizer)
        self._task, self._tokenizer = Task(task, questions, handle), handle.tokenizer
        self._task.whole()
        self.result: Result | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._every:
            return
        placement = Placement(ModelHandle(self._trainer.model, self._tokenizer), self._engine)
        gpus = [placement.device] if placement.device.type == "cuda" else []
        with Ranks(None) as ranks, torch.random.fork_rng(gpus):
            self.result = result = Run(self._task, placement, ranks).result()
        name = f"eval_{self._name if result.data.is_mmlu or self._name != 'mmlu' else 'not_mmlu'}"
        metrics = {f"{name}_{category}": score.accuracy for category, score in result.categories.items()}
        due = control.should_log  # logging clears it, which would lose this step's loss
        self._trainer.log({f"{name}_accuracy": result.accuracy, **metrics})
        control.should_log = due
