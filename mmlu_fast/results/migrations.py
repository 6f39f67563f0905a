"""Reading what earlier releases stored. No other module knows their formats, and tests/releases/ has samples.

Version 0.1.0 was released twice, as fe309a1 and as 8b21a63. Both wrote journals of version 1, and results that load as
they are. What has changed since is how a run is identified, how its prompts are numbered, and some defaults.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from mmlu_fast.queries import Answer
from mmlu_fast.results.identity import DATA, TOKENS, RunIdentity, SavedRun
from mmlu_fast.results.record import ModelInfo, Settings

Item = tuple[Any, int]  # a question, and the rotation of its choices

# An entry of a version 1 journal is a list of these, which may stop after the fourth.
_ENTRY_FIELDS = (
    "number",
    "probs",
    "logprobs",
    "generation",
    "divergence",
    "state",
    "cut_off",
    "missing",
    "tokens",
    "shortened",
)


def read_journal_v1(run: dict[str, Any], entries: Sequence[list[Any]], items: Sequence[Item]) -> SavedRun:
    """`run` is from the journal's first line, and `items` are what is asked today, in the order of their numbers."""
    settings = {field.name: run[field.name] for field in fields(Settings) if field.name in run}
    definition = {
        key.removeprefix("protocol (its ").removesuffix(")"): value
        for key, value in run.items()
        if key.startswith("protocol (its ")
    }
    reference = None
    if stored := run.get("reference (its presence, weights or dtype)"):
        fingerprint, dtype = stored
        reference = ModelInfo(name="", parameters=None, dtype=dtype, fingerprint=fingerprint)
    identity = RunIdentity(
        settings=Settings(**settings, definition=definition or None),
        data_fingerprint=run["data (questions or shots)"],
        model=ModelInfo(name="", parameters=None, dtype=run["dtype"], fingerprint=run["model (weights or config)"]),
        reference=reference,
        tokens_fingerprint=run["tokens (tokenizer or chat template)"],
    )
    answers = [Answer(**dict(zip(_ENTRY_FIELDS, entry, strict=False))) for entry in entries]
    if settings.get("permute"):
        answers = _renumbered(answers, items)
    return SavedRun(current_identity(identity), answers)


def current_identity(stored: RunIdentity) -> RunIdentity:
    """A stored identity as it would be recorded today."""
    if not isinstance(stored.settings, Settings):  # version 0.1.0 had no perplexity
        return stored
    return replace(
        stored,
        settings=_with_max_new_tokens(stored.settings),
        model=_without_checksum(stored.model),
        reference=stored.reference and _without_checksum(stored.reference),
    )


def every_rotation(items: Sequence[Item]) -> list[Item]:
    """The items of a run with permute=True in version 0.1.0, which its tokens' fingerprint covers.

    It scored and then discarded the rotations of questions with a choice such as "all of the above".
    """
    return [(question, turn) for question, first in items if first == 0 for turn in range(len(question.choices))]


def ways_to_continue(saved: RunIdentity, difference: str) -> list[str]:
    """Sentences for a refusal that a changed default may have caused, which name the argument that undoes it."""
    if not isinstance(saved.settings, Settings):
        return []
    ways = []
    is_served = not saved.model.dtype
    # A server applies the chat template itself, so there the change shows only in its answers.
    signs_of_other_prompts = (
        (TOKENS, "chat_template_args", "behaviour") if is_served else (TOKENS, "chat_template_args")
    )
    if saved.settings.chat and difference.startswith(signs_of_other_prompts):
        ways.append(
            'If it was begun by version 0.1.0, which left thinking on and a dropped system prompt out, chat="as-is" '
            "(--chat-as-is) continues it"
        )
    if difference == TOKENS and not is_served:
        ways.append(
            "If it was begun by version 0.1.0, which took AutoTokenizer's tokens and not those of tokenizer.json, "
            "auto_tokenizer=True (--auto-tokenizer) continues it"
        )
    if difference == DATA:
        ways.append(
            "If it was begun by version 0.1.0 on your own questions, data_as_is=True (--data-as-is) continues it: that "
            "version left in what gives an answer away, and took a version or a language in a file's name for a "
            'subject. It also left out a column called context or article, as columns="question=NAME" (--columns) does'
        )
    return ways


def _renumbered(answers: Sequence[Answer], items: Sequence[Item]) -> list[Answer]:
    numbers = {(id(question), turn): number for number, (question, turn) in enumerate(items)}
    new_numbers = {
        old: numbers[id(question), turn]
        for old, (question, turn) in enumerate(every_rotation(items))
        if (id(question), turn) in numbers
    }
    return [answer._replace(number=new_numbers[answer.number]) for answer in answers if answer.number in new_numbers]


def _without_checksum(model: ModelInfo) -> ModelInfo:
    """Version 0.1.0 took checksums of weights that are not computed any more. Such a model is judged by its answers."""
    is_served = not model.dtype  # a server's fingerprint has not changed
    names_its_method = ":" in (model.fingerprint or "")
    return model if is_served or names_its_method else replace(model, fingerprint=None)


def _with_max_new_tokens(settings: Settings) -> Settings:
    """Under `unifiedqa` and protocols like it, version 0.1.0 left max_new_tokens out unless the caller gave it."""
    definition = settings.definition
    if definition is None and settings.protocol == "unifiedqa":  # fe309a1 did not store its protocols
        definition = {"answer": "overlap", "max_new_tokens": 100}
    if settings.max_new_tokens or not definition or definition["answer"] != "overlap":
        return settings
    half_of_the_context = min(2048, (settings.max_length or 4096) // 2)
    return replace(settings, max_new_tokens=definition["max_new_tokens"] or half_of_the_context)
