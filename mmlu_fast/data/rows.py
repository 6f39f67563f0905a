"""From one file's records to checked questions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any, NamedTuple

from mmlu_fast.data import limits
from mmlu_fast.data.answers import WrittenAnswer, answer_text, check_readable, reconcile_answers
from mmlu_fast.data.choices import choice_scores, read_choices, right_and_wrong, unpack_choices, without_labels
from mmlu_fast.data.columns import (
    Columns,
    find_columns,
    may_belong_to_question,
    missing_column,
    refuse_bad_scores,
    scored_choice_fields,
)
from mmlu_fast.data.inline_choices import split_question
from mmlu_fast.data.nesting import flattened
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import Record, cell_text, is_blank, joined_lines, quoted
from mmlu_fast.data.splits import rows_of_split
from mmlu_fast.data.subjects import without_file_suffix
from mmlu_fast.errors import DataError, warn

_MOST_NAMED = 5  # columns, in a message
_SKIP = f"To leave such rows out, pass {named('skip_bad_rows', True)}"


class Row(NamedTuple):
    place: str
    subject: str | None
    text: str
    choices: tuple[str, ...]
    answer: int
    error_type: str | None
    is_unordered: bool = False  # the file keeps right and wrong answers apart, so their order gives the answer away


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
    passed_over: int = 0  # rows of subjects that were not asked for, which are counted and not read


class _Draft(NamedTuple):
    """A row whose answer is yet to be read, which takes the whole file."""

    row: Row
    answers: dict[str, WrittenAnswer]  # by column; empty where the row's answer is known already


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
    rows, answer_column = _answered(drafts, settings)
    return Table(rows, reader.reading(answer_column, unlabelled), skipped, has_splits)


class _RowReader:
    def __init__(self, settings: ReadOptions, subject: str | None, quirks: Quirks) -> None:
        self._settings, self._subject, self._quirks = settings, subject, quirks
        self._layouts: dict[tuple[str, ...], Columns] = {}
        self._first_layout: Columns | None = None  # of a row that had its choices where the layout says
        self._places = defaultdict[str, list[str]](list)  # of the rows with each kind of oddity
        self._unread = Counter[str]()  # the filled cells of each column that is not read
        self._prose = defaultdict[str, list[str]](list)  # the places of those that hold prose

    @property
    def has_layout(self) -> bool:
        return self._first_layout is not None

    def draft(self, record: Record) -> _Draft:
        place = record.place
        if record.problem:
            raise DataError(f"{place}: {record.problem}")
        scored = [] if self._quirks.known else scored_choice_fields(record.fields, self._settings)
        fields = flattened(record.fields, whole=scored)
        if (names := tuple(fields)) not in self._layouts:
            try:
                self._layouts[names] = find_columns(names, place, self._settings)
            except DataError:
                refuse_bad_scores(record.fields, place)
                raise
        columns = self._layouts[names]
        scores = choice_scores(fields[columns.choices[0]]) if columns.choices and columns.choices[0] in scored else None
        if not (columns.answers or scores):
            raise missing_column("for the answer", names, place)

        parts = [cell_text(joined_lines(fields[name]), place, "the question") for name in columns.question]
        inline = None if columns.choices else split_question(parts[-1], place)
        if not (columns.choices or inline):
            raise missing_column("for the choices, and no lettered choices in the question,", names, place)
        self._first_layout = self._first_layout or columns
        if inline:
            parts[-1], cells = inline
        else:
            cells = list(scores) if scores else self._choice_cells(fields, columns, record)
        text, choices = self._question(parts, columns, place), self._choices(cells, place)
        _refuse_other_choices(fields, columns, place)

        answers, right = {}, 0
        if not columns.right_choice:
            answers = self._answers(fields, columns, choices, scores, record)
        elif self._settings.peek("data_as_is"):  # the choices keep the order of their columns
            right = min(columns.choices.index(columns.right_choice), len(choices) - 1)
            choices = (*choices[1 : right + 1], choices[0], *choices[right + 1 :])
        subject = cell_text(fields[columns.subject], place, "the subject") if columns.subject else ""
        for name in () if self._quirks.known else columns.unread:
            self._unread[name] += not is_blank(fields[name])
            if may_belong_to_question(name, fields[name], (text, *choices)):
                self._prose[name].append(place)
        row = Row(
            place=place,
            subject=without_file_suffix(" ".join(subject.split())) or self._subject,
            text=text,
            choices=choices,
            answer=right,
            error_type=cell_text(fields[columns.error_type], place, "error_type") if columns.error_type else None,
            is_unordered=bool(columns.right_choice),
        )
        return _Draft(row, answers)

    def announce(self, count: int) -> None:
        """Warn of what the `count` rows that were read have shown."""
        columns = self._first_layout
        assert columns
        if places := self._places["repaired"]:
            warn(f"{places[0]}: an empty choice is read as {self._quirks.lost_choice!r} ({len(places)} such rows)")
        if 0 < 20 * len(places := self._places["shortened"]) <= count:  # more likely a loss than a design
            if missing := self._places["missing in pandas"]:
                raise DataError(
                    f"{missing[0]}: the last choice is a missing value, which is what pandas makes of a choice such "
                    'as None or NA. Read the table with keep_default_na=False, or call fillna("") if it is truly empty'
                )
            warn(f"{places[0]}: the last choice is empty and left out, as in only {len(places)} row(s)")
        for layout in dict.fromkeys(self._layouts.values()):
            if layout.adds_passage and (places := self._places.pop(f"passage in {layout.question[0]}", [])):
                passage, remedy = layout.question[0], named("columns", f"question={layout.question[-1]}")
                warn(f"{places[0]}: column {passage!r} is put before the question. To leave it out, pass {remedy}")
        if unseen := [name for name, places in self._prose.items() if 2 * len(places) > self._unread[name]]:
            more = f" and {len(unseen) - _MOST_NAMED} more" if len(unseen) > _MOST_NAMED else ""
            remedy = named("columns", "question=" + "+".join([unseen[0], *columns.question]))
            warn(
                f"{self._prose[unseen[0]][0]}: the model does not see column{'s' * (len(unseen) > 1)} "
                f"{', '.join(map(quoted, unseen[:_MOST_NAMED]))}{more}. To show it one, pass {remedy}"
            )

    def reading(self, answer_column: str | None, unlabelled: bool) -> str:
        columns = self._first_layout
        assert columns
        roles = [
            f"question={'+'.join(columns.question)}",
            f"choices={'+'.join(columns.choices)}" if columns.choices else "choices from the question's text",
            f"answer={answer_column or columns.right_choice}",
        ]
        if columns.subject or self._subject:
            roles.append(f"subject={columns.subject}" if columns.subject else "subject by the file's name")
        notes = ["the choices' own labels removed"] if unlabelled else []
        if unread := [name for name, filled in self._unread.items() if filled]:
            more = f" and {len(unread) - _MOST_NAMED} more" if len(unread) > _MOST_NAMED else ""
            notes.append(f"not used: {', '.join(unread[:_MOST_NAMED])}{more}")
        return "; ".join([", ".join(roles), *notes])

    def _question(self, parts: list[str], columns: Columns, place: str) -> str:
        if not parts[-1].strip() and (columns.adds_passage or not "".join(parts).strip()):
            raise DataError(f"{place}: the question is empty")
        if columns.adds_passage and parts[0].strip():
            if columns.question[0].strip().lower() != "passage" and parts[0].strip() in parts[-1]:
                return parts[-1]  # which quotes its context already
            self._places[f"passage in {columns.question[0]}"].append(place)
        return "\n".join(part for part in parts if part.strip())

    def _choice_cells(self, fields: Mapping[str, Any], columns: Columns, record: Record) -> list[Any]:
        """A cell for each choice. Where a column holds the right one, that comes first."""
        cells = {name: fields[name] for name in columns.choices}
        if record.from_pandas and fields[columns.choices[-1]] is None:
            self._places["missing in pandas"].append(record.place)
        if columns.right_choice:
            if len(cells) > 2 and any(map(is_blank, cells.values())):
                self._places["shortened"].append(record.place)
            return right_and_wrong(cells.pop(columns.right_choice), cells, record.place)
        return unpack_choices(fields[columns.choices[0]], record.place) if len(cells) == 1 else list(cells.values())

    def _choices(self, cells: list[Any], place: str) -> tuple[str, ...]:
        quirks = self._quirks
        if quirks.lost_choice and any(map(is_blank, cells)):
            cells = [quirks.lost_choice if is_blank(cell) else cell for cell in cells]
            self._places["repaired"].append(place)
        while quirks.padding and len(cells) > 2 and cells[-1] == quirks.padding:
            cells.pop()
        if cells and is_blank(cells[-1]):
            self._places["shortened"].append(place)
        choices = read_choices(cells, place)
        return tuple(choice.strip() for choice in choices) if quirks.strips_choices else choices

    def _answers(
        self,
        fields: Mapping[str, Any],
        columns: Columns,
        choices: tuple[str, ...],
        scores: Mapping[str, float] | None,
        record: Record,
    ) -> dict[str, WrittenAnswer]:
        answers, labels, faults = {}, fields[columns.labels] if columns.labels else None, []
        if scores:
            answers[columns.choices[0]] = WrittenAnswer(_best_scored(scores, record.place), choices, record.place)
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


def _best_scored(scores: Mapping[str, float], place: str) -> str:
    """The letter of the choice with the highest score."""
    values = list(scores.values())
    if (tied := values.count(max(values))) > 1:
        raise DataError(f"{place}: {tied} choices share the highest score, and only one can be right")
    return f"({ascii_uppercase[values.index(max(values))]})"


def _refuse_other_choices(fields: Mapping[str, Any], columns: Columns, place: str) -> None:
    for name in columns.other_choices:
        other = fields[name]
        if isinstance(other, list | tuple | Mapping) and len(other) > 1 and other != fields[columns.choices[0]]:
            options = named("columns", f"choices={name}", f"choices={columns.choices[0]}")
            raise DataError(f"{place}: two columns may hold the choices, and they differ. Choose with {options}")
    if columns.next_choice and not is_blank(fields[columns.next_choice]):
        without = "choices=" + "+".join(columns.choices)
        options = named("columns", f"{without}+{columns.next_choice}", without)
        raise DataError(f"{place}: column {quoted(columns.next_choice)} may be one more choice. Choose with {options}")


def _answered(drafts: list[_Draft], settings: ReadOptions) -> tuple[list[Row], str | None]:
    """The rows with their answers, and the column that those were read from."""
    written = [draft.answers for draft in drafts if draft.answers]
    if not written:
        settings.use("answer_format")  # a column of right answers holds texts, and the caller may say so
        return [draft.row for draft in drafts], None
    column, positions = reconcile_answers(written, settings)
    remaining = iter(positions)
    return [row._replace(answer=next(remaining)) if answers else row for row, answers in drafts], column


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
