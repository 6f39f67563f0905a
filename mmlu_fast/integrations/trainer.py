"""MMLU in the logs of a transformers.Trainer."""

import math
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.errors import ModelError, ResultError, UsageError, check_count
from mmlu_fast.evaluation.ranks import Ranks, launched_ranks
from mmlu_fast.evaluation.run import run_task
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.result import Result
from mmlu_fast.scorers.local import LocalScorer

_LEAST_PROBABILITY = 1e-38  # float32's, below which one is rounded to 0


class MMLUCallback(TrainerCallback):
    """Evaluates the trainer's model every so many steps: `trainer.add_callback(MMLUCallback(trainer, every=500))`

    With `every=None` it follows the trainer's own evaluations. Further arguments are `evaluate`'s for data and prompts.
    The questions are read and tokenised once, here, so that a mistake shows before training starts. The latest Result
    is kept as `.result`.
    """

    def __init__(
        self,
        trainer: Any,
        every: int | None,
        tokenizer: Any = None,
        *,
        name: str = "mmlu",
        output: str | os.PathLike[str] | None = None,
        pack_tokens: int | None = None,
        trust_hooks: bool = False,
        **options: Any,
    ) -> None:
        if not hasattr(trainer, "log"):
            raise UsageError(
                "the first argument is the Trainer: trainer.add_callback(MMLUCallback(trainer, every=500))"
            )
        check_count("every", every)
        _refuse_sharding(trainer)
        self._trainer, self._every, self._output = trainer, every, None if output is None else Path(output).expanduser()
        self._engine = EngineOptions(pack_tokens=pack_tokens, trust_hooks=trust_hooks)
        task = TaskOptions.of(**{"logprobs": False} | options)
        questions = task.load()
        scorer = self._scorer(trainer.processing_class if tokenizer is None else tokenizer)
        self._task, self._tokenizer = Task(task, questions, scorer), scorer.tokenizer
        self._prefix = f"eval_{name if questions.is_mmlu or name != 'mmlu' else 'not_mmlu'}_"
        self._series = self._output.name if self._output else Path(trainer.args.output_dir).name
        self._decides = self._is_best_metric(trainer.args, name)
        self._submission = scorer.submit(self._task.prompts, fingerprint=launched_ranks()[1] > 1)
        self._submission.facts()
        if self._output:
            self._output.mkdir(parents=True, exist_ok=True)
        self.result: Result | None = None
        self._scored: int | None = None  # the step that `result` is of
        self._first_step: int | None = None  # while training lasts

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = {path.name for path in self._output.glob("step-*")} if self._output else set()
        if state.global_step == 0 and saved - {f"step-{self._scored}" if self._scored == 0 else ""}:
            raise ResultError(
                f"{self._output} holds another training's steps. It is left as it is; choose another output"
            )
        self._first_step, self._scored = state.global_step, None
        # Callbacks that read an evaluation's metrics, as early stopping does, must come after this one.
        handler = self._trainer.callback_handler
        flow, *others = (callback for callback in handler.callbacks if callback is not self)
        handler.callbacks = [flow, self, *others]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._every and state.global_step % self._every == 0:
            self._score(state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._first_step is None:  # outside training, the weights may have changed at the same step
            self._scored = None
        at_start = args.eval_on_start and state.global_step == self._first_step
        if self._decides or at_start or not self._every or self._scored == state.global_step:
            self._score(state, control)
            metrics.update(self._metrics())  # the trainer reads the best metric from this same mapping

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:  # before the best checkpoint may take the last one's place
            self._score(state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        best = args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step
        if not best:
            self._score(state, control)
        elif best != self._scored:  # it is not logged, since the log's step is another's
            self._run(best)
        self._first_step = None

    def _score(self, state: Any, control: Any) -> None:
        if self._scored != state.global_step:
            self._run(state.global_step)
            due = control.should_log  # logging clears it, which would lose this step's loss
            self._trainer.log(self._metrics())
            control.should_log = due

    def _run(self, step: int) -> None:
        scorer = self._scorer(self._tokenizer)  # anew, since the model may have been moved or wrapped
        gpus = [scorer.engine.device] if scorer.engine.device.type == "cuda" else []
        with Ranks(None) as ranks, torch.random.fork_rng(gpus):
            result = run_task(self._task, scorer, ranks, submission=self._submission, training=(self._series, step))
        self.result, self._scored = replace(result, model=result.model.called(f"{self._series}, step {step}")), step
        if self._output and ranks.rank == 0:
            self.result.save(self._output / f"step-{step}", overwrite=True)  # a resumed training repeats steps

    def _metrics(self) -> dict[str, float]:
        result = self.result
        assert result
        metrics = {"accuracy": result.accuracy, "stderr": result.estimate.stderr if result.estimate else result.stderr}
        if right := [max(q.probs[q.answer], _LEAST_PROBABILITY) for q in result.questions if q.probs]:
            metrics["logprob"] = fmean(map(math.log, right))
        if right := [q.logprobs[q.answer] for q in result.questions if q.logprobs]:
            metrics["vocabulary_logprob"] = fmean(right)
        metrics |= {category: score.accuracy for category, score in result.categories.items()}
        return {self._prefix + name: value for name, value in metrics.items()}

    def _is_best_metric(self, args: Any, name: str) -> bool:
        """A metric that is meant to be ours and never will be logged is refused now, not after some training."""
        wanted, task = "eval_" + (args.metric_for_best_model or "").removeprefix("eval_"), self._task
        metric_names = ["accuracy", "stderr", *["logprob"] * (not task.protocol.reader.generates)]
        metric_names += [
            *["vocabulary_logprob"] * task.settings.logprobs,
            *dict.fromkeys(task.data.categories.values()),
        ]
        keys = [self._prefix + key for key in metric_names]
        meant_as_ours = [f"eval_{name}_{key}" for key in (*metric_names, "logprob", "vocabulary_logprob")]
        if wanted not in keys and wanted in meant_as_ours:
            raise UsageError(f"metric_for_best_model is {wanted!r}, but this callback logs {', '.join(keys)}")
        return wanted in keys

    def _scorer(self, tokenizer: Any) -> LocalScorer:
        return LocalScorer(Engine(ModelHandle(self._trainer.model, tokenizer), self._engine))


def _refuse_sharding(trainer: Any) -> None:
    """The trainer shards the weights only when training starts, so the model itself does not show it yet."""
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    uses_fsdp = trainer.args.fsdp or trainer.is_fsdp_enabled
    if uses_fsdp or (deepspeed is not None and deepspeed.zero_stage == 3):
        raise ModelError(
            f"{'FSDP' if uses_fsdp else 'DeepSpeed ZeRO-3'} shards the model's weights across processes, so the "
            "callback cannot score it. Save checkpoints, and run `mmlu-fast sweep` on the trainer's output folder"
        )
