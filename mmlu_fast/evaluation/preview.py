"""What a run would show a model, and what it would cost."""

from contextlib import suppress
from typing import Any

import numpy as np

from mmlu_fast.engine.agreement import Unfit, trial
from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.llama_shape import LlamaShape
from mmlu_fast.engine.model import dtype_name
from mmlu_fast.engine.packs import Tree, split_tree
from mmlu_fast.engine.paths import PATHS, why_no_tree, why_unshared
from mmlu_fast.engine.placement import Placement
from mmlu_fast.errors import UsageError
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.prompts.prompter import examples_for, settle_shots
from mmlu_fast.prompts.protocols import find_protocol


def preview_prompt(options: TaskOptions, row: int, handle: ModelHandle | None) -> dict[str, Any]:
    data, protocol = options.load(), find_protocol(options.protocol)
    found = [question for question in data.questions if question.index == row]
    if len(subjects := {question.subject for question in data.questions}) > 1:
        raise UsageError(f"that is a category; name one of its subjects, such as {min(subjects)}")
    if not found:
        raise UsageError(f"{min(subjects)} has no row {row}; its rows go from 0 to {data.questions[-1].index}")
    question = found[0]
    labels = () if protocol.answers == "generated" else protocol.labels(question)
    if handle is None:
        if options.chat or options.max_length:
            raise UsageError("--chat and --max-length depend on a tokenizer; pass --model")
        shots = examples_for(question, data)[: settle_shots(options.shots, protocol, data)]
        prompt = protocol.prompt(question, [protocol.turn(shot) for shot in shots])
        return {"prompt": prompt, "scored": [{"text": f" {label}"} for label in labels]}

    prompter, tokenizer = Task(options, data, handle).prompter, handle.tokenizer
    (query,) = prompter.queries([(question, 0)])
    cut = max(0, query.fed_tokens(handle.encoder_decoder) - prompter.max_length)
    return {
        "prompt": prompter.fitted_text(question),
        "token_ids": query.context[cut:].tolist(),
        "tokens_cut": cut,
        "scored": [
            {"text": tokenizer.decode(ids), "token_ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
            for ids in query.continuations[: len(labels)]
        ],
    }


def preview_run(task: Task, placement: Placement) -> dict[str, Any]:
    requests, model = task.whole(), placement.structure
    plan = placement.plan(requests.longest, from_config=True)
    path, reason = _expected_path(placement, requests.longest)
    sequences = np.arange(len(requests.lengths))
    waves = split_tree(requests, sequences, plan.wave_tokens or int(requests.offsets[-1]))
    facts = {
        "model": placement.handle.name,
        "parameters": model.base.num_parameters(),
        "device": str(placement.device),
        "dtype": dtype_name(placement.dtype),
        "expected_path": path,
        "why_no_faster": reason,
        "weights": "streamed" if plan.streamed else "resident",
        "weight_size_bytes": sum(parameter.nbytes for parameter in model.base.parameters()),
        "estimated_peak_bytes": plan.peak,
        "host_memory_bytes": plan.host_bytes if placement.device.type != "cpu" else None,
        "data": task.data.name,
        "questions": len(task.data.questions),
        "longest_prompt": requests.longest,
        "shortened_prompts": task.shortened(),
        "prompt_tokens": task.prompt_tokens(),
        "computed_tokens": sum(len(Tree(requests, wave)) for wave in waves) if path in PATHS[:2] else None,
        "pack_tokens": plan.pack_tokens,
        "waves": len(waves) if plan.streamed else None,
    }
    return {name: value for name, value in facts.items() if value}


def _expected_path(placement: Placement, longest: int) -> tuple[str, str | None]:
    """From the structure alone. The self-check, which needs weights, may still step down."""
    model = placement.structure
    path, reason = "plain", why_unshared(model, longest)
    if not reason:
        path, reason = "cached", why_no_tree(model)
    if not reason:
        path, reason = "tree", "its layers are not Llama-shaped"
        with suppress(Unfit), trial("reading its layers"):
            shape = LlamaShape(model.device)
            for layer in model.layers or ():
                shape.read(layer)
            path, reason = "fused", None
    return max(path, placement.fastest, key=PATHS.index), reason
