"""What a run would show a model, and what it would cost."""

from contextlib import closing
from dataclasses import asdict
from typing import Any

from mmlu_fast.engine import estimate_run
from mmlu_fast.errors import UsageError
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.prompts.chat import Chat
from mmlu_fast.prompts.prompter import Prompter, settle_shots
from mmlu_fast.scorers.local import LocalScorer, tokenised


def preview_prompt(options: TaskOptions, row: int, scorer: LocalScorer | None) -> dict[str, Any]:
    data, protocol = options.load(), options.prompt_protocol
    found = [question for question in data.questions if question.index == row]
    if len(subjects := {question.subject for question in data.questions}) > 1:
        raise UsageError(f"that is a category; name one of its subjects, such as {min(subjects)}")
    if not found:
        raise UsageError(f"{min(subjects)} has no row {row}; its rows go from 0 to {data.questions[-1].index}")
    whole = asdict(protocol.definition)
    if scorer is None:
        if options.max_length:
            raise UsageError("--max-length depends on a tokenizer; pass --model")
        chat, shots = Chat(options.chat_template_args or {}), settle_shots(options.shots, protocol, data)
        prompt = Prompter(data, protocol, shots, chat if options.chat else None, options.system_prompt).prompt(
            0, found[0]
        )
        return {"prompt": prompt.text, "scored": [{"text": text} for text in prompt.continuations], "protocol": whole}

    task, tokenizer = Task(options, data, scorer), scorer.tokenizer
    ((prompt, query),) = tokenised(scorer.encoder, [task.prompter.prompt(0, found[0])], task.prompts)
    cut = max(0, query.fed_tokens(scorer.encoder_decoder) - task.prompts.wanted.max_length)
    return {
        "prompt": prompt.text,
        "token_ids": query.context[cut:].tolist(),
        "tokens_cut": cut,
        "protocol": whole,
        "scored": [
            {"text": tokenizer.decode(ids), "token_ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
            for ids in map(list, query.continuations[: len(prompt.continuations)])
        ],
    }


def preview_run(task: Task, scorer: LocalScorer) -> dict[str, Any]:
    with closing(scorer.submit(task.prompts)) as submission:
        prompts, engine = submission.facts(), estimate_run(scorer.engine, submission.queries)
    asked = {"data": task.data.name, "questions": len(task.data.questions)}
    asked |= {"shortened_prompts": prompts.shortened, "prompt_tokens": prompts.tokens}
    return {name: value for name, value in ({"model": scorer.name} | asked | engine).items() if value}
