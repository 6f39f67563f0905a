"""`load_questions`: read a split, choose among its questions, and find their shots."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from mmlu_fast.data.identity import genuine_subjects
from mmlu_fast.data.options import DataOptions, ReadOptions, check_options, named, nearest
from mmlu_fast.data.questions import Question, QuestionSet
from mmlu_fast.data.rows import Row
from mmlu_fast.data.sources import open_source
from mmlu_fast.data.sources.family import MMLU
from mmlu_fast.data.sources.source import Source, split_name
from mmlu_fast.data.subjects import (
    DEFAULT_SUBJECT,
    SCHEMES,
    group_subjects,
    mmlu_subjects,
    select_subjects,
    subject_key,
    wanted_names,
)
from mmlu_fast.errors import DataError, UsageError, check_count, warn


def load_questions(
    data: Any = "cais/mmlu",
    *,
    split: str = "test",
    subjects: str | Iterable[str] | None = None,
    limit: int | None = None,
    scheme: str = "lm-eval",
    **options: Unpack[DataOptions],
) -> QuestionSet:
    """The questions of one split, ordered by subject and then by row, with each subject's shots.

    `data` is a hub data set, a folder, an archive, a file, "sample", a Dataset or a list of dicts.
    `subjects` names subjects or categories, `limit` keeps the first questions of each subject, and
    `scheme` ("lm-eval" or "original") decides the categories.
    """
    settings = check_options(options)
    wanted = wanted_names(subjects)
    check_count(named("limit"), limit)
    if scheme not in list(SCHEMES):
        raise UsageError(f"scheme must be {' or '.join(map(repr, SCHEMES))}, not {scheme!r}")
    shots_data = settings.use("shots_data")

    with open_source(data, settings, "data") as source:
        split = _choose_split(source, split)
        by_subject = _by_subject(source.rows(split))
        is_grouped = source.member is None or source.member.has_mmlu_subjects
        categories, subcategories = group_subjects(by_subject if is_grouped else (), scheme)
        selected = select_subjects(wanted, by_subject, categories, source.name)
        by_subject = {subject: by_subject[subject] for subject in selected}
        is_mmlu = _is_mmlu(source, split, by_subject)
        if shots_data is not None:
            shots = _given_shots(shots_data, settings, by_subject)
        elif split == "dev":
            shots = dict(by_subject)
        else:
            shots = _share_out(source.rows("dev"), selected) if "dev" in source.splits else {}

    name = "MMLU" if is_mmlu else source.name
    rows = [row for group in by_subject.values() for row in group]
    sound_only = any(row.error_type is not None for row in rows) and settings.use("sound_only")
    settings.refuse_unused(name)
    questions = tuple(
        question for subject in selected for question in _questions(subject, by_subject[subject], sound_only)[:limit]
    )
    if not questions:
        raise DataError(f"{named('sound_only')} leaves no question of {name}: none has the error_type 'ok'")
    kept = dict.fromkeys(question.subject for question in questions)
    if emptied := [subject for subject in selected if subject not in kept]:
        warn(f"{named('sound_only')} leaves no question of {', '.join(emptied)}")
    whole = sum(subject.test_questions for subject in mmlu_subjects().values())
    return QuestionSet(
        name=f"{name} (sound questions)" if sound_only else name,
        source=source.origin,
        is_mmlu=is_mmlu,
        is_whole_test=is_mmlu and split == "test" and len(questions) == whole,
        split=split,
        questions=questions,
        examples={subject: _questions(subject, shots[subject]) for subject in kept if shots},
        categories={subject: categories[subject] for subject in kept if subject in categories},
        subcategories={subject: subcategories[subject] for subject in kept if subject in subcategories},
    )


def _choose_split(source: Source, asked: object) -> str:
    if not isinstance(asked, str):
        raise UsageError(f"{named('split')} must be a name such as 'test', not {asked!r}")
    split = split_name(asked)
    if source.member and split == source.member.shots_split:
        split = "dev"  # the name under which a question is kept out of its own shots
    if split in source.splits:
        return split
    if source.is_single and split == "test":
        return next(iter(source.splits))
    if source.is_single:
        raise UsageError(f"{named('split')} does not apply to {source.name}, which is a single table")
    raise UsageError(
        f"{named('split')}: {source.name} has no split {asked!r}.{nearest(split, source.splits)} "
        f"It has: {', '.join(sorted(source.splits))}"
    )


def _by_subject(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Spellings that differ only in case or spacing are one subject, under the commonest of them."""
    unnamed = [row for row in rows if row.subject is None]
    if 0 < len(unnamed) < len(rows):
        warn(f"{unnamed[0].place}: no subject; {len(unnamed)} such row(s) count as {DEFAULT_SUBJECT}")
    commonest: dict[str, str] = {}
    spellings = {
        subject: commonest.setdefault(subject_key(subject), subject)
        for subject, _ in Counter(row.subject or DEFAULT_SUBJECT for row in rows).most_common()
    }
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(spellings[row.subject or DEFAULT_SUBJECT], []).append(row)
    return groups


def _questions(subject: str, rows: Sequence[Row], sound_only: bool = False) -> tuple[Question, ...]:
    return tuple(
        Question(subject, index, row.text, row.choices, row.answer)
        for index, row in enumerate(rows)
        if not sound_only or (row.error_type or "").strip().lower() == "ok"
    )


def _is_mmlu(source: Source, split: str, by_subject: Mapping[str, Sequence[Row]]) -> bool:
    if source.member:
        return source.member is MMLU and split != "auxiliary_train"
    if split == "validation" and "test" in source.splits and by_subject.keys() <= mmlu_subjects().keys():
        # There are no digests of this split, so the test split beside it vouches for it.
        return by_subject.keys() <= genuine_subjects(_by_subject(source.rows("test")), "test")
    genuine = genuine_subjects(by_subject, split)
    others = sorted(by_subject.keys() - genuine)
    if genuine and others:
        warn(f"{source.name} is not reported as MMLU: {len(others)} subject(s) differ, such as {others[0]}")
    return not others


def _given_shots(data: Any, settings: ReadOptions, by_subject: Mapping[str, Sequence[Row]]) -> dict[str, list[Row]]:
    for_shots = replace(settings, sheet_option="shots_sheet").fixing(data_revision=None)
    with open_source(data, for_shots, "shots_data") as source:
        if "dev" not in source.splits and (source.member or len(source.splits) > 1):
            raise DataError(f"{named('shots_data')}: {source.name} has no dev split to take shots from")
        split = "dev" if "dev" in source.splits else next(iter(source.splits))
        rows = source.rows(split)
        named_after = source.splits[split]()[0].subject if source.is_single else None
    if named_after and subject_key(named_after) not in {*map(subject_key, by_subject), *mmlu_subjects()}:
        # The name my_dev.csv states no subject.
        rows = [replace(row, subject=None) if row.subject == named_after else row for row in rows]
    shots = _share_out(rows, by_subject)
    if not any(shots.values()):
        raise DataError(
            f"{named('shots_data')}: {source.name} has shots for none of the subjects "
            f"({', '.join(list(by_subject)[:5])}). Give it those subjects, or none, which serves them all"
        )
    for subject, group in by_subject.items():
        given_away = {(shot.text, shot.choices) for shot in shots[subject]}
        leaked = [row for row in group if (row.text, row.choices) in given_away]
        if leaked and not source.member:
            warn(f"{leaked[0].place}: this question is also a shot, which gives its answer away")
            break
    return shots


def _share_out(rows: Sequence[Row], subjects: Iterable[str]) -> dict[str, list[Row]]:
    """Each subject's shots: its own, then those that name no subject."""
    groups: dict[str | None, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.subject and subject_key(row.subject), []).append(row)
    return {subject: groups.get(subject_key(subject), []) + groups.get(None, []) for subject in subjects}
