"""Lining up two runs, question by question and setting by setting."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from string import ascii_uppercase
from typing import Any

from mmlu_fast.errors import ResultError
from mmlu_fast.results.record import ModelInfo, QuestionResult, Record

Pair = tuple[QuestionResult, QuestionResult]


@dataclass(frozen=True)
class Side:
    """What a comparison needs of a run, whichever tool made it."""

    name: str
    questions: tuple[QuestionResult, ...]
    categories: dict[str, str]
    settings: dict[str, Any]  # None where the tool does not record it
    fingerprint: str | None = None
    record: Record = field(kw_only=True, repr=False)

    @property
    def model(self) -> ModelInfo:
        return replace(self.record.model, dtype="lm-eval") if self.record.stats.path == "lm-eval" else self.record.model


def side_of(result: Record) -> Side:
    model, settings = result.model, result.settings
    recorded = {
        "model": model.name,
        "revision": model.revision,
        "dtype": model.dtype or None,
        # Older results record neither, and a server tells no dtype.
        "quantisation": model.quantisation or (model.weight_bytes and model.dtype and "none") or None,
        "harness": "lm-eval" if result.stats.path == "lm-eval" else "mmlu-fast",
        "protocol": settings.protocol,
        "shots": settings.shots,
        "chat": settings.chat,
        "chat_template_args": settings.chat_template_args,
        "chat_date": settings.chat_date,
        "system_instruction": settings.system_prompt or "none",
        "max_new_tokens": settings.max_new_tokens,
        "server": model.server,
        "shots as turns": True if settings.chat else None,
        "max_length": settings.max_length,
        "shortened prompts": result.stats.shortened_prompts,
        "logprobs": settings.logprobs,
        "permute": settings.permute,
        "path": result.stats.path,
        "device": result.stats.device or None,
    }
    recorded |= {f"protocol's {key}": repr(value) for key, value in (settings.definition or {}).items()}
    recorded |= {f"{name} version": version for name, version in result.versions.items()}
    return Side(model.name, result.questions, result.data.categories, recorded, result.data.fingerprint, record=result)


def differing_settings(a: Side, b: Side) -> dict[str, tuple[Any, Any]]:
    """The settings that both runs record and that differ."""
    both = {name: (value, b.settings.get(name)) for name, value in a.settings.items()}
    if a.settings["protocol"] != b.settings["protocol"]:  # then that says it all
        both = {name: pair for name, pair in both.items() if not name.startswith("protocol's")}
    if a.settings["shots"] == b.settings["shots"] and a.fingerprint and b.fingerprint:
        both["fingerprint of questions and shots"] = (a.fingerprint[:16], b.fingerprint[:16])
        if (a.model.server is None) == (b.model.server is None):  # a server's is of the text
            ours, theirs = (own.data.tokens_fingerprint for own in (a.record, b.record))
            both["tokens"] = (ours and ours[:16], theirs and theirs[:16])
    for subject in dict.fromkeys(question.subject for question in a.questions):
        both[f"category of {subject}"] = (a.categories.get(subject), b.categories.get(subject))
    return {name: pair for name, pair in both.items() if None not in pair and pair[0] != pair[1]}


def overlapping(sides: list[Side]) -> list[Side]:
    """Each with only the questions that all have."""
    shared = set.intersection(*({(q.subject, q.index) for q in side.questions} for side in sides))
    if not shared:
        raise ResultError("the runs have no question in common")
    if all(len(side.questions) == len(shared) for side in sides):
        return sides
    narrowed = []
    for side in sides:
        questions = tuple(q for q in side.questions if (q.subject, q.index) in shared)
        narrowed.append(
            replace(side, questions=questions, fingerprint=None, record=replace(side.record, questions=questions))
        )
    return narrowed


def pair_questions(a: Side, b: Side) -> list[Pair]:
    """Match by subject and row, and refuse unless each pair is the same question."""
    in_a, in_b = ({(q.subject, q.index): q for q in side.questions} for side in (a, b))
    problems = [
        _surplus(name, [key for key in own if key not in other])
        for name, own, other in (("a", in_a, in_b), ("b", in_b, in_a))
        if own.keys() - other.keys()
    ]
    pairs = [(question, in_b[key]) for key, question in in_a.items() if key in in_b]
    unlike = [(pair[0], how) for pair in pairs if (how := _content_difference(*pair))]
    if unlike:
        first, how = unlike[0]
        others = f" (and {len(unlike) - 1:,} more differ)" if len(unlike) > 1 else ""
        problems.append(f"row {first.index} of {first.subject} has {how}{others}")
    if problems:
        raise ResultError(
            f"the runs are on different questions: {'; '.join(problems)}. "
            "Run both with the same data, split, subjects and limit"
            + (", or compare those that they share with overlap=True (--overlap)" if pairs and not unlike else "")
        )
    return pairs


def _surplus(name: str, keys: list[tuple[str, int]]) -> str:
    counts = Counter(subject for subject, _ in keys)
    first_rows = dict(reversed(keys))
    listed = [f"{size:,} of {subject} from row {first_rows[subject]}" for subject, size in counts.items()]
    more = f" and those of {len(listed) - 3} more subjects" if len(listed) > 3 else ""
    return f"only {name} has {', '.join(listed[:3])}{more}"


def _content_difference(a: QuestionResult, b: QuestionResult) -> str | None:
    if len(a.choices) != len(b.choices):
        return f"{len(a.choices)} choices in a and {len(b.choices)} in b"
    names = ["the text", *(f"choice {letter}" for letter in ascii_uppercase)]
    for name, *texts in zip(names, (a.text, *a.choices), (b.text, *b.choices), strict=False):
        # Copies of one data set differ in their line ends and outer white space.
        first, second = (text.strip().replace("\r\n", "\n") for text in texts)
        if first != second:
            alike = next(i for i in count() if first[i : i + 1] != second[i : i + 1])
            start = max(0, alike - 20)
            return f"{name} {first[start : start + 60]!r} in a and {second[start : start + 60]!r} in b"
    if a.answer != b.answer:
        return f"the right answer {ascii_uppercase[a.answer]} in a and {ascii_uppercase[b.answer]} in b"
    return None
