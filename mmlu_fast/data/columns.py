"""Which column is which, from the names that people give them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from mmlu_fast.data.answers import looks_like_question
from mmlu_fast.data.choices import choice_scores
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import joined_lines, quoted
from mmlu_fast.errors import DataError

# Columns that map each choice to a score: BIG-bench's and TruthfulQA's.
_SCORED_CHOICES = ("targetscores", "mc1targets", "mc2targets")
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
    "choices": ("choices", "options", "answerchoices", "answeroptions", "alternatives", "endings", *_SCORED_CHOICES),
    "answer": (
        *("answer", "correctanswer", "answerkey", "answerletter", "correctoption", "correctchoice", "rightanswer"),
        *("correct", "answerindex", "answeridx", "answers", "target", "gold", "label", "key", "cop", "answerchoice"),
    ),
    "subject": ("subject", "subjectname", "category", "topic"),
}
_CHOICE = re.compile(r"(option|choice|answer|opt?|)([a-z]|[0-9]{1,2})")
_WRONG_ANSWER = re.compile(r"((incorrect|wrong)(answer|choice|option)?|distract[oe]r)([a-z]|[0-9]{1,2})?")
_NEARLY_A_CHOICE = re.compile(r"(option|choice)[\W_]*([a-z]|[0-9]+)(?![a-z])", re.I)
_PASSAGES = ("passage", "context", "article")
# Text that follows from the answer, or says where a row is from.
_NOT_FOR_THE_MODEL = re.compile(
    r"^(exp|cot\w*|notes?|comments?|source)$|expla|rational|solution|reason|topic|domain|label"
)


@dataclass(frozen=True)
class Columns:
    question: tuple[str, ...]  # joined by line ends
    adds_passage: bool  # the first of those, though it was not asked for
    # A column for each choice, or one column that holds them all. With none, they are within the question's text.
    choices: tuple[str, ...]
    other_choices: tuple[str, ...]  # columns that may hold them too
    next_choice: str | None  # a column such as "Option E (if any)" after A to D
    labels: str | None  # the choices' own, beside their texts
    answers: tuple[str, ...]  # all that may hold it; none where the choices have scores
    subject: str | None
    error_type: str | None  # MMLU-Redux's verdict on the question
    unread: tuple[str, ...]

    @property
    def right_choice(self) -> str | None:
        """The column of choices that holds every right answer, where the wrong ones have other columns."""
        is_a_choice = len(self.choices) > 1 and len(self.answers) == 1 and self.answers[0] in self.choices
        return self.answers[0] if is_a_choice else None


def column_key(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def is_header(cells: Sequence[object], settings: ReadOptions) -> bool:
    """Whether the row names the question, the choices and the answer, or two of them and is no question itself."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    keys = {column_key(text) for text in texts if len(text) < 200}
    chosen = settings.peek("columns") or {}
    found = {
        role: bool(keys & {*_NAMES[role], *map(column_key, chosen.get(role, ()))})
        for role in ("question", "choices", "answer")
    }
    labels = {match[2] for match in map(_CHOICE.fullmatch, keys) if match}
    found["choices"] |= any(labels >= pair for pair in ({"a", "b"}, {"0", "1"}, {"1", "2"}))
    found["choices"] |= any(map(_WRONG_ANSWER.fullmatch, keys))
    if sum(found.values()) != 2:
        return all(found.values())
    # A question's own choices may be words such as "input" and "key".
    has_prose = any(text.endswith("?") or text.count(" ") >= 3 for text in texts)
    return not (has_prose and looks_like_question(cells))


def scored_choice_fields(fields: Mapping[str, object], settings: ReadOptions) -> list[str]:
    """The fields of a row that map its choices to scores.

    Under a general name such as `choices`, {"1": 10, "2": 20} may as well map labels to choices. It does if the row
    has an answer.
    """
    mappings = [name for name, value in fields.items() if not isinstance(value, list) and choice_scores(value)]
    if not mappings:
        return []
    chosen = settings.peek("columns") or {}
    other_keys = {column_key(name) for name in fields if name not in mappings}
    has_answer = "answer" in chosen or not other_keys.isdisjoint(_NAMES["answer"])
    names = _SCORED_CHOICES if has_answer else (*_NAMES["choices"], *map(column_key, chosen.get("choices", ())))
    return [name for name in mappings if column_key(name) in names]


def refuse_bad_scores(fields: Mapping[str, object], place: str) -> None:
    """For a row whose columns cannot be told, name the cause if that is a score such as NaN or "n/a"."""
    for name, value in fields.items():
        if column_key(name) in _SCORED_CHOICES and isinstance(value, Mapping):
            for choice, score in value.items():
                if isinstance(score, str | float) and not choice_scores({choice: score}):
                    raise DataError(f"{place}: in {name!r}, the score of {quoted(str(choice))} is not a finite number")


def find_columns(names: Sequence[str], place: str, settings: ReadOptions) -> Columns:
    """What each column means. Whether the cells bear that out is seen row by row."""
    by_key: dict[str, list[str]] = {}
    for name in filter(str.strip, names):
        by_key.setdefault(column_key(name), []).append(name)

    def column(key: str) -> str:
        if len(by_key[key]) > 1:
            raise DataError(f"{place}: two columns are called {quoted(by_key[key][0])}; rename one")
        return by_key[key][0]

    # First the columns that the caller names, then those with a usual name.
    roles: dict[str, list[str]] = {}
    for role, wanted in _chosen(by_key, settings).items():
        whole = column_key("+".join(wanted))  # a column's own name may have a plus
        roles[role] = [whole] if role == "question" and whole in by_key else list(map(column_key, wanted))
        for name, key in zip(wanted, roles[role], strict=False):
            if key not in by_key:
                raise missing_column(quoted(name), names, place)
    chosen_roles = set(roles)
    free = {key: spellings[0] for key, spellings in by_key.items() if not any(key in keys for keys in roles.values())}
    other_choices: list[str] = []
    for role in _NAMES:
        if role in roles or not (candidates := _candidates(role, free)):
            continue
        # MMLU-Redux's correct_answer is a free-form remark.
        roles[role] = candidates if role == "answer" and "errortype" not in by_key else candidates[:1]
        other_choices += candidates[1:] if role == "choices" else []
        free = {key: name for key, name in free.items() if key not in roles[role]}

    # Then the choices, if no one column holds them all.
    next_choice = None
    if "choices" not in roles and (series := _choice_series(list(free), place)):
        roles["choices"], next_choice = series, _next_choice(series, free)
    wrong = sorted(filter(_WRONG_ANSWER.fullmatch, free))
    if "choices" not in roles and "answer" in roles and wrong:
        if len(roles["answer"]) > 1:
            options = named("columns", *(f"answer={column(key)}" for key in roles["answer"]))
            raise DataError(f"{place}: several columns may hold the right answer. Choose with {options}")
        roles["choices"] = [*roles["answer"], *wrong]
    choices = roles.get("choices", [])

    parent = column(choices[0]).rpartition(".")[0] if choices else ""
    labels = next(
        (key for key in (column_key(f"{parent}.{x}") for x in ("label", "labels")) if parent and key in free), None
    )
    if labels and "answer" not in roles:  # then they mark the right choice
        roles["answer"], labels = [labels], None
    if "question" not in roles:
        raise missing_column("for the question", names, place)
    if "answer" not in roles and len(choices) != 1:  # one column of choices may have scores
        raise missing_column("for the answer", names, place)
    passages = [] if "question" in chosen_roles else [key for key in _PASSAGES if key in free][:1]
    roles["question"] = [*passages, *roles["question"]]
    used = {labels, "errortype", "split", *(key for keys in roles.values() for key in keys)}
    return Columns(
        question=tuple(map(column, roles["question"])),
        adds_passage=bool(passages),
        choices=tuple(map(column, choices)),
        other_choices=tuple(map(column, other_choices)),
        next_choice=next_choice,
        labels=labels and column(labels),
        answers=tuple(map(column, roles.get("answer", ()))),
        subject=column(roles["subject"][0]) if "subject" in roles else None,
        error_type=column("errortype") if "errortype" in by_key else None,
        unread=tuple(spellings[0] for key, spellings in by_key.items() if key not in used),
    )


def missing_column(what: str, names: Sequence[str], place: str) -> DataError:
    return DataError(
        f"{place}: no column {what} among {', '.join(map(quoted, names[:40]))}. Call them question, "
        f"A, B, ... (or choices) and answer, or say which is which with {named('columns')}"
    )


def may_belong_to_question(name: str, value: object, shown: Sequence[str]) -> bool:
    """Whether a cell of an unread column is prose that the model is not shown. Some scripts have no spaces."""
    value = None if _meaning(name, "choices") in _NAMES["choices"] else joined_lines(value)
    if not isinstance(value, str) or not (text := value.strip()) or _NOT_FOR_THE_MODEL.search(key := column_key(name)):
        return False
    is_prose = text.count(" ") >= 2 or "\n" in text or (len(text) >= 12 and not text.isascii())
    return (is_prose or key in _PASSAGES) and not any(text in own for own in shown)


def _candidates(role: str, free: Mapping[str, str]) -> list[str]:
    """The keys of the columns with a usual name for a role, the likeliest first. `free` gives names by key."""
    aliases = _NAMES[role]
    candidates = [key for alias in aliases for key, name in free.items() if _meaning(name, role) == alias]
    # What lies within some other field counts only where nothing else serves.
    outer = [
        key for key in candidates if column_key(free[key].partition(".")[0]) in (key, *_NAMES["question"], *aliases)
    ]
    return outer or candidates


def _next_choice(series: Sequence[str], free: Mapping[str, str]) -> str | None:
    """The name of a column that begins like the choice after the last of the series."""
    last = _CHOICE.fullmatch(series[-1])
    assert last
    following = str(int(last[2]) + 1) if last[2].isdigit() else chr(ord(last[2]) + 1)
    beginnings = {name: _NEARLY_A_CHOICE.match(name.strip()) for name in free.values()}
    return next((name for name, found in beginnings.items() if found and found[2].lower() == following), None)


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
