import math
from types import SimpleNamespace

import pytest
import transformers

from mmlu_fast import evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.errors import MMLUFastError
from mmlu_fast.integrations.trainer import MMLUCallback
from mmlu_fast.prompts.prompter import Prompter
from tests.tiny import assert_scores, logprobs_of, make_model

QUESTIONS = {"data": "sample", "limit": 2, "shots": 1}


def make_trainer(tokenizer, folder, **arguments):
    steps = {"max_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    rows = [{"input_ids": list(range(n, n + 9)), "labels": list(range(n, n + 9))} for n in range(4, 20)]
    return transformers.Trainer(
        make_model("llama", attention_dropout=0.3),
        transformers.TrainingArguments(folder, **steps | quiet | arguments),
        train_dataset=rows,
        eval_dataset=rows[:2],
        processing_class=tokenizer,
    )


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.filterwarnings("error:self-check")
@pytest.mark.parametrize("arguments", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_logs_every_n_steps_and_leaves_training_alone(tokenizer, tmp_path, monkeypatch, arguments):
    without = make_trainer(tokenizer, tmp_path, **arguments)
    without.train()
    trainer = make_trainer(tokenizer, tmp_path, **arguments)
    callback = MMLUCallback(trainer, every=2, name="quiz", logprobs=True, **QUESTIONS)
    trainer.add_callback(callback)
    with monkeypatch.context() as patch:
        patch.delattr(Prompter, "prompt")  # nothing is tokenised again
        trainer.train()

    assert logged(trainer, "loss") == logged(without, "loss") and len(logged(trainer, "loss")) == 4
    final = evaluate(without.model, tokenizer, progress=False, **QUESTIONS)
    assert_scores(callback.result, logprobs_of(final))
    assert callback.result.stats.path == "fused"
    assert (
        list(logged(trainer, "eval_quiz_stem")) == [2, 4] and logged(trainer, "eval_quiz_accuracy")[4] == final.accuracy
    )


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1, "subjects": ["anatomie"]}])
def test_a_mistake_shows_before_training(tokenizer, tmp_path, options):
    with pytest.raises(MMLUFastError, match=r"every|anatomy"):
        MMLUCallback(make_trainer(tokenizer, tmp_path), data="sample", **options)


@pytest.mark.parametrize("sharding", ["FSDP by argument", "FSDP by launcher", "ZeRO-3"])
def test_weights_that_will_be_sharded_are_refused_before_training(tokenizer, tmp_path, sharding):
    """Neither starts in one process on a CPU, so the trainer is given the state that each leaves in it."""
    trainer, plugin = make_trainer(tokenizer, tmp_path), SimpleNamespace(zero_stage=2)
    trainer.accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=plugin))
    MMLUCallback(trainer, 2, **QUESTIONS)
    trainer.args.fsdp = sharding == "FSDP by argument"
    trainer.is_fsdp_enabled = sharding == "FSDP by launcher"
    plugin.zero_stage = 3 if sharding == "ZeRO-3" else 2
    with pytest.raises(MMLUFastError, match=f"{sharding.split()[0]} shards the model's weights"):
        MMLUCallback(trainer, 2, **QUESTIONS)


def test_the_start_and_the_end_are_scored_and_saved(tokenizer, tmp_path):
    trainer = make_trainer(tokenizer, tmp_path, eval_on_start=True, max_steps=5)
    start = evaluate(trainer.model, tokenizer, data="sample", subset=12, shots=1, progress=False)
    trainer.add_callback(MMLUCallback(trainer, 3, data="sample", subset=12, shots=1, output=tmp_path / "mmlu"))
    trainer.train()
    logprobs = logged(trainer, "eval_not_mmlu_logprob")
    assert list(logprobs) == [0, 3, 5] == [load_result(tmp_path / f"mmlu/step-{n}").model.step for n in logprobs]
    assert logprobs[0] == pytest.approx(sum(math.log(q.probs[q.answer]) for q in start.questions) / 12, abs=1e-4)
    assert logged(trainer, "eval_not_mmlu_stderr")[0] == start.estimate.stderr
    assert main(["report", str(tmp_path / "mmlu"), "-o", str(tmp_path / "r.html"), "--mistakes", "0"]) == 0
    assert "Accuracy against the step" in (tmp_path / "r.html").read_text()
    with pytest.raises(MMLUFastError, match="another training's steps"):
        trainer.train()


@pytest.mark.parametrize("every", [None, 100])
def test_it_chooses_the_best_model_and_stops_early(tokenizer, tmp_path, every):
    best = {"metric_for_best_model": "quiz_logprob", "load_best_model_at_end": True, "max_steps": 30}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(tokenizer, tmp_path, **best, **steps)
    trainer.add_callback(transformers.EarlyStoppingCallback(2))  # before ours, as Trainer(callbacks=...) puts it
    trainer.add_callback(callback := MMLUCallback(trainer, every, name="quiz", **QUESTIONS))
    trainer.train()
    logprobs, state = logged(trainer, "eval_quiz_logprob"), trainer.state
    assert state.best_metric == max(logprobs.values()) == logprobs[state.best_global_step]
    assert state.global_step == state.best_global_step + 2 < 30 and callback.result.model.step == state.best_global_step
    assert trainer.evaluate()["eval_quiz_logprob"] == pytest.approx(state.best_metric, abs=1e-5)


def test_a_best_metric_that_will_never_come_is_refused_at_once(tokenizer, tmp_path):
    trainer = make_trainer(tokenizer, tmp_path, metric_for_best_model="mmlu_accuracy")
    with pytest.raises(MMLUFastError, match="logs eval_not_mmlu_accuracy"):
        MMLUCallback(trainer, 2, **QUESTIONS)
