"""Which column is which, from the names that people give them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import joined_lines, quoted
from mmlu_fast.errors import DataError, warn

# In order of preference, as `column_key` writes them.
_NAMES = {
    "question": (
        "question",
        "questiontext",
        "questions",
        "prompt",
        "stem",
        "query",
        "input",
        "problem",
        "q",
        "ctx",
        "questionstem",
    ),
    "choices": ("choices", "options", "answerchoices", "answeroptions", "alternatives", "endings"),
    "answer": (
        *("answer", "correctanswer", "answerkey", "answerletter", "correctoption", "correctchoice", "rightanswer"),
        *("correct", "answerindex", "answeridx", "answers", "target", "gold", "label", "key", "cop", "answerchoice"),
    ),
    "subject": ("subject", "subjectname", "category", "topic"),
}
_CHOICE = re.compile(r"(option|choice|answer|opt?|)([a-z]|[0-9]{1,2})")
_NEARLY_A_CHOICE = re.compile(r"(option|choice)[\W_]*([a-z]|[0-9]+)(?![a-z])", re.I)
_PASSAGES = ("context", "passage", "article")
# Text that follows from the answer, or says where a row is from.
_NOT_FOR_THE_MODEL = re.compile(
    r"^(exp|cot\w*|notes?|comments?|source)$|expla|rational|solution|reason|topic|domain|label"
)


@dataclass(frozen=True)
class Columns:
    question: tuple[str, ...]  # joined by line ends
    adds_passage: bool  # the first of those, though it was not asked for
    choices: tuple[str, ...]  # a column for each choice, or one column of lists
    other_choices: tuple[str, ...]  # columns that may hold them too
    labels: str | None  # the choices' own, beside their texts
    answers: tuple[str, ...]  # all that may hold it
    subject: str | None
    error_type: str | None  # MMLU-Redux's verdict on the question
    unread: tuple[str, ...]


def column_key(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def is_header(cells: Sequence[object], settings: ReadOptions) -> bool:
    """Whether the row names the question, the choices and the answer, or two of them and holds no prose."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    keys = {column_key(text) for text in texts if len(text) < 200}
    chosen = settings.peek("columns") or {}
    found = {
        role: bool(keys & {*_NAMES[role], *map(column_key, chosen.get(role, ()))})
        for role in ("question", "choices", "answer")
    }
    labels = {match[2] for match in map(_CHOICE.fullmatch, keys) if match}
    found["choices"] |= any(labels >= pair for pair in ({"a", "b"}, {"0", "1"}, {"1", "2"}))
    # A question's own choices may be words such as "input" and "key".
    has_prose = any(text.endswith("?") or text.count(" ") >= 3 for text in texts)
    return sum(found.values()) >= (3 if has_prose else 2)


def find_columns(names: Sequence[str], place: str, settings: ReadOptions) -> Columns:
    by_key: dict[str, list[str]] = {}
    for name in filter(str.strip, names):
        by_key.setdefault(column_key(name), []).append(name)

    def column(key: str) -> str:
        if len(by_key[key]) > 1:
            raise DataError(f"{place}: two columns are called {quoted(by_key[key][0])}; rename one")
        return by_key[key][0]

    def missing(what: str) -> DataError:
        return DataError(
            f"{place}: no column {what} among {', '.join(map(quoted, names[:40]))}. Call them question, "
            f"A, B, ... (or choices) and answer, or say which is which with {named('columns')}"
        )

    roles: dict[str, list[str]] = {}
    for role, wanted in _chosen(by_key, settings).items():
        whole = column_key("+".join(wanted))  # a column's own name may have a plus
        roles[role] = [whole] if role == "question" and whole in by_key else list(map(column_key, wanted))
        for name, key in zip(wanted, roles[role], strict=False):
            if key not in by_key:
                raise missing(quoted(name))
    free, chosen = [key for key in by_key if not any(key in keys for keys in roles.values())], set(roles)
    other_choices: list[str] = []
    for role, aliases in _NAMES.items():
        candidates = [key for alias in aliases for key in free if _meaning(by_key[key][0], role) == alias]
        # What lies within some other field counts only where nothing else serves.
        own = [
            key
            for key in candidates
            if column_key(by_key[key][0].partition(".")[0]) in (key, *_NAMES["question"], *aliases)
        ]
        candidates = own or candidates
        if role == "choices" and role not in roles:
            other_choices = candidates[1:]
        if candidates and role not in roles:
            # MMLU-Redux's correct_answer is a free-form remark.
            roles[role] = candidates if role == "answer" and "errortype" not in by_key else candidates[:1]
            free = [key for key in free if key not in roles[role]]
    if "choices" not in roles and (series := _choice_series(free, place)):
        roles["choices"] = series
        for key in free:
            if key not in series and _NEARLY_A_CHOICE.match(by_key[key][0].strip()):
                warn(f"{place}: column {quoted(by_key[key][0])} is not a choice here; see {named('columns')}")
    parent = column(roles["choices"][0]).rpartition(".")[0] if "choices" in roles else ""
    labels = next(
        (key for key in (column_key(f"{parent}.{x}") for x in ("label", "labels")) if parent and key in free), None
    )
    if labels and "answer" not in roles:  # then they mark the right choice
        roles["answer"], labels = [labels], None
    for role in ("question", "choices", "answer"):
        if role not in roles:
            raise missing(f"for the {role}")
    if adds_passage := "passage" in free and "question" not in chosen:
        roles["question"].insert(0, "passage")
    used = {labels, "errortype", "split", *(key for keys in roles.values() for key in keys)}
    return Columns(
        question=tuple(map(column, roles["question"])),
        adds_passage=adds_passage,
        choices=tuple(map(column, roles["choices"])),
        other_choices=tuple(map(column, other_choices)),
        labels=labels and column(labels),
        answers=tuple(map(column, roles["answer"])),
        subject=column(roles["subject"][0]) if "subject" in roles else None,
        error_type=column("errortype") if "errortype" in by_key else None,
        unread=tuple(names[0] for key, names in by_key.items() if key not in used),
    )


def may_belong_to_question(name: str, value: object, shown: Sequence[str]) -> bool:
    """Whether a cell of an unread column is prose that the model is not shown. Some scripts have no spaces."""
    value = None if _meaning(name, "choices") in _NAMES["choices"] else joined_lines(value)
    if not isinstance(value, str) or not (text := value.strip()) or _NOT_FOR_THE_MODEL.search(key := column_key(name)):
        return False
    is_prose = text.count(" ") >= 2 or "\n" in text or (len(text) >= 12 and not text.isascii())
    return (is_prose or key in _PASSAGES) and not any(text in own for own in shown)


def _meaning(name: str, role: str) -> str:
    """A nested question or list of choices goes by its last name, or by the one before if that is `text`."""
    *parents, last = name.removesuffix(".text").split(".")
    return column_key(
        last if parents and last and role in ("question", "choices") and " " not in name else name.removesuffix(".text")
    )


def _chosen(by_key: Mapping[str, object], settings: ReadOptions) -> Mapping[str, tuple[str, ...]]:
    """The `columns` option, unless this file has none of its names: the shots may be laid out otherwise."""
    chosen = settings.peek("columns") or {}
    present = any(column_key(name) in by_key for names in chosen.values() for name in (*names, "+".join(names)))
    return settings.use("columns") if present else {}


def _choice_series(keys: Sequence[str], place: str) -> list[str]:
    """The keys of columns such as A, B, C or option_1, option_2, in the order of their labels."""
    groups: dict[bool, list[tuple[int, str]]] = {}
    for key in keys:
        if match := _CHOICE.fullmatch(key):
            label = match[2]
            rank = int(label) if label.isdigit() else ascii_lowercase.index(label) + 1
            groups.setdefault(label.isdigit(), []).append((rank, key))
    series = [sorted(group) for group in groups.values() if len(group) >= 2]
    if not series:
        return []
    ranks = [rank for rank, _ in series[0]]
    if len(series) > 1 or ranks[0] > 1 or ranks != list(range(ranks[0], ranks[0] + len(ranks))):
        found = ", ".join(key for group in series for _, key in group)
        raise DataError(
            f"{place}: the choice columns ({found}) do not run A, B, C or 1, 2, 3 without a gap or a repeat; "
            f"rename them, or list them with {named('columns')}"
        )
    return [key for _, key in series[0]]
