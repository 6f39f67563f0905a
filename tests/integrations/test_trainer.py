import pytest
import transformers

from mmlu_fast import evaluate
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
        transformers.TrainingArguments(folder, **steps, **quiet, **arguments),
        train_dataset=rows,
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
