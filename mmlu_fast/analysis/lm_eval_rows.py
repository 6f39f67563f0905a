"""One line of an lm-eval samples file, as a question and what the model picked."""

import math
import re
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from mmlu_fast.results.record import QuestionResult

_TASK_AFFIXES = re.compile(r"^mmlu_(?:pro_|(?:cot_)?llama_)?|_(?:continuation|generative)$")


class NoChoices(ValueError):
    """The task is of another kind, such as perplexity or free answers."""


class WrongTarget(ValueError):
    pass


def logged_question(task: str, sample: dict[str, Any], by_text: bool) -> QuestionResult:
    """`by_text` takes a target such as "2" for a choice's text, and not for its position."""
    doc, responses = {name.lower(): value for name, value in sample["doc"].items()}, sample["filtered_resps"]
    requests = list(sample["arguments"].values())
    if len(responses) == 1 and isinstance(responses[0], str) and isinstance(requests[0]["arg_1"], dict):
        outcome = _generated(sample, _choices(doc))
    elif len(responses) > 1 and all(isinstance(response, list) and len(response) == 2 for response in responses):
        outcome = _scored(sample, _choices(doc), requests, by_text)
    elif len(responses) == len(requests) == 1:
        raise NoChoices("it has no choices")
    else:
        raise ValueError(f"it has {len(responses)} answers for {len(requests)} requests")
    is_mmlu = "mmlu" in task
    subject = (doc.get("subject") or doc.get("category")) if is_mmlu else None
    texts = (doc[name] for name in ("question", "query", "sentence", "ctx", "goal") if isinstance(doc.get(name), str))
    return QuestionResult(
        subject=str(subject or _TASK_AFFIXES.sub("", task)),
        index=int(sample["doc_id"]),
        text=next(texts, None) or str(requests[0]["arg_0"]),
        **outcome,
    )


def _scored(
    sample: dict[str, Any], choices: Sequence[str], requests: list[dict[str, str]], by_text: bool
) -> dict[str, Any]:
    responses = sample["filtered_resps"]
    if "acc_mutual_info" in sample:  # which appends each choice's score without the question
        responses = responses[: len(responses) // 2]
    logprobs = tuple(float(response[0]) for response in responses)
    scored = [request["arg_1"].strip() for request in requests[: len(logprobs)]]
    if len(scored) != len(logprobs):
        raise ValueError(f"it has {len(logprobs)} scores for {len(scored)} choices")
    if any(map(math.isnan, logprobs)) or not math.isfinite(best := max(logprobs)):
        raise ValueError(f"its scores are {list(logprobs)}")
    if len(scored) > len(ascii_uppercase) or sample.get("acc", 0) not in (0, 1):
        raise NoChoices("it has over 26 choices, or several right ones")
    prediction, target = logprobs.index(best), str(sample["target"]).strip()
    if target not in scored and re.fullmatch(r"\[\d+(, *\d+)*\]", target) and not (target := target[1:-1]).isdigit():
        raise NoChoices("it has several right answers")
    is_position = target.isdigit() and not by_text
    meant = [int(target)] if is_position and int(target) < len(scored) else []
    meant += [position for position, text in enumerate(scored) if text == target and not is_position]
    if len({request["arg_0"] for request in requests[: len(scored)]}) > 1:  # as in WinoGrande, the contexts differ
        scored = [request["arg_0"].rpartition("\n\n")[2] for request in requests[: len(scored)]]
    by_length = [logprob / len(text) if text else -math.inf for logprob, text in zip(logprobs, scored, strict=True)]
    is_doubtful = "acc" not in sample and target.isdigit() and target in scored
    judged, metric = (by_length.index(max(by_length)), "acc_norm") if is_doubtful else (prediction, "acc")
    agreeing = [answer for answer in meant if sample.get(metric, judged == answer) == (judged == answer)]
    if not agreeing:
        raise WrongTarget(f"its target {target!r} does not agree with its scores and its logged accuracy")
    weights = [math.exp(logprob - best) for logprob in logprobs]
    is_lettered = scored == list(ascii_uppercase[: len(scored)])
    return {
        "choices": tuple(choices if len(choices) == len(scored) else scored),
        "answer": agreeing[0],
        "prediction": prediction,
        "probs": tuple(weight / sum(weights) for weight in weights),
        "logprobs": logprobs,
        "prediction_norm": None if is_lettered else _as_logged(by_length, agreeing[0], sample.get("acc_norm")),
    }


def _as_logged(scores: list[float], answer: int, right: float | None) -> int:
    """lm-eval divides by a choice's length with its white space, which the log does not keep apart."""
    allowed = [i for i in range(len(scores)) if right is None or (i == answer) == bool(right)]
    return max(allowed, key=scores.__getitem__)


def _generated(sample: dict[str, Any], choices: Sequence[str]) -> dict[str, Any]:
    """It is right exactly where lm-eval says so."""
    answer, picked = (_named(str(text), choices) for text in (sample["target"], sample["filtered_resps"][0]))
    verdict = next((sample[name] for name in ("exact_match", *sample.get("metrics", ())) if name in sample), None)
    if answer is None or verdict not in (0, 1):
        raise NoChoices("its answers are free text, not one of some choices")
    raw = sample.get("resps") or [sample["filtered_resps"]]
    prediction = answer if verdict else None if picked == answer else picked
    return {
        "choices": tuple(choices),
        "answer": answer,
        "prediction": prediction,
        "probs": None,
        "logprobs": None,
        "generation": str(raw[0][0]),
    }


def _named(text: str, choices: Sequence[str]) -> int | None:
    bare, texts = text.strip().strip("().$*:").upper(), [choice.strip() for choice in choices]
    letters = list(ascii_uppercase[: len(choices)])
    return letters.index(bare) if bare in letters else texts.index(text.strip()) if text.strip() in texts else None


def _choices(doc: dict[str, Any]) -> list[str]:
    """Their texts, from the columns that MMLU and its relatives use, or none."""
    for name in ("choices", "options"):
        found = doc[name].get("text") if isinstance(doc.get(name), dict) else doc.get(name)
        if isinstance(found, list):
            texts = list(map(str, found))
            while name == "options" and len(texts) > 2 and texts[-1] == "N/A":  # MMLU-Pro's padding
                texts.pop()
            return texts
    prefix = "option_" if "option_a" in doc else ""
    return [str(doc[prefix + letter]) for letter in ascii_lowercase if prefix + letter in doc]
