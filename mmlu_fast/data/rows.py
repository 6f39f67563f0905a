"""From one file's records to checked questions."""

from collections.abc import Iterable
from dataclasses import dataclass

from mmlu_fast.data import limits
from mmlu_fast.data.answers import WrittenAnswer, resolve_answers
from mmlu_fast.data.choices import read_choices, unpack_choices
from mmlu_fast.data.columns import Columns, find_columns
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.records import Record, cell_text, is_blank
from mmlu_fast.data.subjects import without_file_suffix
from mmlu_fast.errors import DataError, warn


@dataclass(frozen=True)
class Row:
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


def read_rows(
    records: Iterable[Record], name: str, settings: ReadOptions, subject: str | None, quirks: Quirks
) -> list[Row]:
    """`subject` serves the rows that name none."""
    layouts: dict[tuple[str, ...], Columns] = {}
    answers, rest, repaired, shortened = [], [], [], []
    for count, record in enumerate(records, 1):
        limits.check_rows(name, count)
        fields, place = record.fields, record.place
        if all(map(is_blank, fields.values())):
            continue
        names = tuple(fields)
        if names not in layouts:
            layouts[names] = find_columns(names, place, settings)
        columns = layouts[names]
        text = cell_text(fields[columns.question], place, "the question")
        answer = cell_text(fields[columns.answer], place, "the answer").strip()
        if not text.strip() or not answer:
            raise DataError(f"{place}: the {'answer' if text.strip() else 'question'} is empty")
        cells = [fields[column] for column in columns.choices]
        if len(cells) == 1:
            cells = unpack_choices(cells[0], place)
        if quirks.lost_choice and any(map(is_blank, cells)):
            cells = [quirks.lost_choice if is_blank(cell) else cell for cell in cells]
            repaired.append(place)
        while quirks.padding and len(cells) > 2 and cells[-1] == quirks.padding:
            cells.pop()
        if cells and is_blank(cells[-1]):
            shortened.append(place)
        own = cell_text(fields[columns.subject], place, "the subject") if columns.subject else ""
        verdict = cell_text(fields[columns.error_type], place, "error_type") if columns.error_type else None
        answers.append(WrittenAnswer(answer, read_choices(cells, place), place, record.hint))
        rest.append((without_file_suffix(" ".join(own.split())) or subject, text, verdict))
    if not answers:
        raise DataError(f"{name} holds no questions")
    if repaired:
        warn(f"{repaired[0]}: an empty choice is read as {quirks.lost_choice!r} ({len(repaired)} such rows)")
    if 0 < 20 * len(shortened) <= len(answers):  # so rare that it is more likely a loss than a design
        warn(f"{shortened[0]}: the last choice is empty and left out, as in only {len(shortened)} row(s)")
    positions = resolve_answers(answers, settings)
    return [
        Row(answer.place, own, text, answer.choices, position, verdict)
        for answer, position, (own, text, verdict) in zip(answers, positions, rest, strict=True)
    ]
