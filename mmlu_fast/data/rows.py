"""From one file's records to checked questions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmlu_fast.data import limits
from mmlu_fast.data.answers import WrittenAnswer, answer_text, check_readable, reconcile_answers
from mmlu_fast.data.choices import read_choices, unpack_choices, without_labels
from mmlu_fast.data.columns import Columns, find_columns, may_belong_to_question
from mmlu_fast.data.nesting import flattened
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import Record, cell_text, is_blank, joined_lines, quoted
from mmlu_fast.data.splits import rows_of_split
from mmlu_fast.data.subjects import without_file_suffix
from mmlu_fast.errors import DataError, warn

_SKIP = f"To leave such rows out, pass {named('skip_bad_rows', True)}"


class Row(NamedTuple):
    place: str
    subject: str | None
    text: str
    choices: tuple[str, ...]
    answer: int
    error_type: str | None


@dataclass(frozen=True)
class Quirks:
    """Known faults of a published data set."""

    lost_choice: str | None = None  # what an empty choice stood for
    padding: str | None = None  # fills the end of a short list of choices
    strips_choices: bool = False
    known: bool = False  # its layout is, so its other columns need no word


class Table(NamedTuple):
    rows: list[Row]
    reading: str  # which columns were taken for what
    skipped: list[str]  # what is wrong with each row that was left out
    has_splits: bool  # a column divides it


class _Draft(NamedTuple):
    """A row whose answer is yet to be read, which takes the whole file."""

    row: Row
    answers: dict[str, WrittenAnswer]  # by column


def read_rows(
    records: Iterable[Record], name: str, settings: ReadOptions, subject: str | None, quirks: Quirks, split: str
) -> Table:
    """`subject` serves the rows that name none, and `split` chooses among rows that name theirs."""
    found = []
    for count, record in enumerate(records, 1):
        limits.check_rows(name, count)
        if record.problem or not all(map(is_blank, record.fields.values())):
            found.append(record)
    found, has_splits = rows_of_split(found, name, split)
    reader, drafts, skipped = _RowReader(settings, subject, quirks), [], []
    skips = settings.use("skip_bad_rows")
    for record in found:
        try:
            drafts.append(reader.draft(record))
        except DataError as error:
            if not skips:  # where no row has had columns that can be read, skipping is no remedy
                raise (
                    DataError(f"{error}. {_SKIP}")
                    if reader.has_layout or (record.problem and len(found) > 1)
                    else error
                ) from None
            skipped.append(str(error))
    if not drafts:
        raise DataError(f"{name} holds no questions" + (f" that can be read: {skipped[0]}" if skipped else ""))
    reader.announce(len(drafts))
    drafts, unlabelled = _unlabelled(drafts)
    column, positions = reconcile_answers([draft.answers for draft in drafts], settings)
    rows = [row._replace(answer=position) for (row, _), position in zip(drafts, positions, strict=True)]
    return Table(rows, reader.reading(column, unlabelled), skipped, has_splits)


class _RowReader:
    def __init__(self, settings: ReadOptions, subject: str | None, quirks: Quirks) -> None:
        self._settings, self._subject, self._quirks = settings, subject, quirks
        self._layouts: dict[tuple[str, ...], Columns] = {}
        self._notes: dict[str, list[str]] = {}  # the places of each
        self._unread, self._prose = Counter[str](), dict[str, list[str]]()

    @property
    def has_layout(self) -> bool:
        return bool(self._layouts)

    def draft(self, record: Record) -> _Draft:
        place, fields = record.place, flattened(record.fields)
        if record.problem:
            raise DataError(f"{place}: {record.problem}")
        if (names := tuple(fields)) not in self._layouts:
            self._layouts[names] = find_columns(names, place, self._settings)
        columns = self._layouts[names]
        parts = [cell_text(joined_lines(fields[name]), place, "the question") for name in columns.question]
        if not parts[-1].strip() and (columns.adds_passage or not "".join(parts).strip()):
            raise DataError(f"{place}: the question is empty")
        if columns.adds_passage and parts[0].strip():
            self._notes.setdefault("passage", []).append(place)
        choices = self._choices([fields[name] for name in columns.choices], place)
        if record.from_pandas and fields[columns.choices[-1]] is None:
            self._notes.setdefault("missing in pandas", []).append(place)
        for name in columns.other_choices:
            if (
                isinstance(other := fields[name], list | tuple)
                and len(other) > 1
                and other != fields[columns.choices[0]]
            ):
                options = named("columns", f"choices={name}", f"choices={columns.choices[0]}")
                raise DataError(f"{place}: two columns may hold the choices, and they differ. Choose with {options}")
        answers = self._answers(fields, columns, choices, record)
        own = cell_text(fields[columns.subject], place, "the subject") if columns.subject else ""
        verdict = cell_text(fields[columns.error_type], place, "error_type") if columns.error_type else None
        text = "\n".join(part for part in parts if part.strip())
        for name in () if self._quirks.known else columns.unread:
            self._unread[name] += not is_blank(fields[name])
            if may_belong_to_question(name, fields[name], (text, *choices)):
                self._prose.setdefault(name, []).append(place)
        subject = without_file_suffix(" ".join(own.split())) or self._subject
        return _Draft(Row(place, subject, text, choices, 0, verdict), answers)

    def announce(self, count: int) -> None:
        columns = next(iter(self._layouts.values()))
        if places := self._notes.get("repaired"):
            warn(f"{places[0]}: an empty choice is read as {self._quirks.lost_choice!r} ({len(places)} such rows)")
        if 0 < 20 * len(places := self._notes.get("shortened", [])) <= count:  # more likely a loss than a design
            if missing := self._notes.get("missing in pandas"):
                raise DataError(
                    f"{missing[0]}: the last choice is a missing value, which is what pandas makes of a choice such "
                    'as None or NA. Read the table with keep_default_na=False, or call fillna("") if it is truly empty'
                )
            warn(f"{places[0]}: the last choice is empty and left out, as in only {len(places)} row(s)")
        if places := self._notes.get("passage"):
            remedy = named("columns", f"question={columns.question[-1]}")
            warn(f"{places[0]}: column 'passage' is put before the question. To leave it out, pass {remedy}")
        for name, places in self._prose.items():
            if 2 * len(places) > self._unread[name]:
                remedy = named("columns", "question=" + "+".join([name, *columns.question]))
                warn(f"{places[0]}: the model does not see column {quoted(name)}. If it should, pass {remedy}")

    def reading(self, answer: str, unlabelled: bool) -> str:
        columns = next(iter(self._layouts.values()))
        roles = {"question": columns.question, "choices": columns.choices, "answer": [answer]}
        parts = [f"{role}={'+'.join(names)}" for role, names in roles.items()]
        parts += (
            [f"subject={columns.subject}"] if columns.subject else ["subject by the file's name"] * bool(self._subject)
        )
        unread = [name for name, filled in self._unread.items() if filled]
        more = [*["the choices' own labels removed"] * unlabelled, *["not used: " + ", ".join(unread)] * bool(unread)]
        return "; ".join([", ".join(parts), *more])

    def _choices(self, cells: list[Any], place: str) -> tuple[str, ...]:
        quirks, cells = self._quirks, unpack_choices(cells[0], place) if len(cells) == 1 else cells
        if quirks.lost_choice and any(map(is_blank, cells)):
            cells = [quirks.lost_choice if is_blank(cell) else cell for cell in cells]
            self._notes.setdefault("repaired", []).append(place)
        while quirks.padding and len(cells) > 2 and cells[-1] == quirks.padding:
            cells.pop()
        if cells and is_blank(cells[-1]):
            self._notes.setdefault("shortened", []).append(place)
        choices = read_choices(cells, place)
        return tuple(choice.strip() for choice in choices) if quirks.strips_choices else choices

    def _answers(
        self, fields: Mapping[str, Any], columns: Columns, choices: tuple[str, ...], record: Record
    ) -> dict[str, WrittenAnswer]:
        answers, labels, faults = {}, fields[columns.labels] if columns.labels else None, []
        for name in columns.answers[: 1 if self._quirks.known else None]:
            try:
                if text := answer_text(fields[name], labels, len(choices), record.place):
                    answers[name] = WrittenAnswer(text, choices, record.place, record.hint)
            except DataError as error:
                faults.append(error)
        if not answers:
            raise faults[0] if faults else DataError(f"{record.place}: the answer is empty")
        check_readable(answers.values(), choices)
        return answers


def _unlabelled(drafts: list[_Draft]) -> tuple[list[_Draft], bool]:
    """Where most rows' choices carry their own letters. In a few rows those are more likely initials."""
    bare = [without_labels(draft.row.choices) for draft in drafts]
    if 2 * sum(own is not None for own in bare) <= len(drafts):
        return drafts, False
    redone = []
    for (row, answers), own in zip(drafts, bare, strict=True):
        texts = dict(zip((choice.strip() for choice in row.choices), own or row.choices, strict=True))
        choices = own or row.choices
        answers = {
            name: replace(x, text=texts.get(x.text, x.text).strip(), choices=choices) for name, x in answers.items()
        }
        redone.append(_Draft(row._replace(choices=choices), answers))
    return redone, True
