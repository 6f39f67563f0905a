"""Which column is which, from the names that people give them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import quoted
from mmlu_fast.errors import DataError, warn

# In order of preference, as `column_key` writes them.
_NAMES = {
    "question": ("question", "questiontext", "questions", "prompt", "stem", "query", "input", "problem", "q"),
    "choices": ("choices", "options", "answerchoices", "answeroptions", "alternatives"),
    "answer": (
        *("answer", "correctanswer", "answerkey", "answerletter", "correctoption", "correctchoice"),
        *("rightanswer", "correct", "answerindex", "answeridx", "answers", "target", "gold", "label", "key"),
    ),
    "subject": ("subject", "subjectname", "category", "topic"),
}
_CHOICE = re.compile(r"(option|choice|answer|opt|)([a-z]|[0-9]{1,2})")
_PASSAGES = ("context", "passage", "article")


@dataclass(frozen=True)
class Columns:
    question: str
    choices: tuple[str, ...]  # a column for each choice, or one column of lists
    answer: str
    subject: str | None
    error_type: str | None  # MMLU-Redux's verdict on the question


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
        for name in wanted:
            if column_key(name) not in by_key:
                raise missing(quoted(name))
        roles[role] = [column_key(name) for name in wanted]
    free = [key for key in by_key if not any(key in keys for keys in roles.values())]
    for role, aliases in _NAMES.items():
        candidates = [key for key in aliases if key in free]
        if role in roles or not candidates:
            continue
        roles[role] = candidates[:1]
        free.remove(candidates[0])
        rivals = [key for key in candidates[1:] if key.startswith(("correct", "right", "gold", "answerkey"))]
        if rivals and "errortype" not in by_key:  # MMLU-Redux's correct_answer is a free-form remark
            raise DataError(
                f"{place}: both {column(candidates[0])!r} and {column(rivals[0])!r} may hold the answer; "
                f"choose with {named('columns', 'answer=' + column(rivals[0]))}"
            )
    if "choices" not in roles and (series := _choice_series(free, place)):
        roles["choices"] = series
        for key in free:
            if key not in series and key.startswith(("option", "choice")):
                warn(f"{place}: column {quoted(by_key[key][0])} is not a choice here; see {named('columns')}")
    for role in ("question", "choices", "answer"):
        if role not in roles:
            raise missing(f"for the {role}")
    for key in _PASSAGES:
        if key in free:
            warn(f"{place}: the model does not see column {column(key)!r}; make it part of the question")
    return Columns(
        question=column(roles["question"][0]),
        choices=tuple(map(column, roles["choices"])),
        answer=column(roles["answer"][0]),
        subject=column(roles["subject"][0]) if "subject" in roles else None,
        error_type=column("errortype") if "errortype" in by_key else None,
    )


def _chosen(by_key: Mapping[str, object], settings: ReadOptions) -> Mapping[str, tuple[str, ...]]:
    """The `columns` option, unless this file has none of its names: the shots may be laid out otherwise."""
    chosen = settings.peek("columns") or {}
    present = any(column_key(name) in by_key for names in chosen.values() for name in names)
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
