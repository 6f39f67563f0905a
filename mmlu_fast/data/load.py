"""`load_questions`: read a split, choose among its questions, and find their shots."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from mmlu_fast.data.identity import genuine_subjects
from mmlu_fast.data.leaks import find_repairs, revealing_shots
from mmlu_fast.data.options import DataOptions, ReadOptions, check_options, named, nearest
from mmlu_fast.data.questions import Question, QuestionSet
from mmlu_fast.data.rows import Row, Table
from mmlu_fast.data.sources import open_source
from mmlu_fast.data.sources.family import MMLU
from mmlu_fast.data.sources.source import Source
from mmlu_fast.data.splits import split_name
from mmlu_fast.data.subjects import (
    DEFAULT_SUBJECT,
    SCHEMES,
    group_subjects,
    mmlu_subjects,
    select_subjects,
    subject_key,
    wanted_names,
)
from mmlu_fast.data.subset import check_subset, draw
from mmlu_fast.errors import DataError, UsageError, check_count, warn


def load_questions(
    data: Any = "cais/mmlu",
    *,
    split: str = "test",
    subjects: str | Iterable[str] | None = None,
    limit: int | None = None,
    subset: float | None = None,
    seed: int = 0,
    scheme: str = "lm-eval",
    **options: Unpack[DataOptions],
) -> QuestionSet:
    """The questions of one split, ordered by subject and then by row, with each subject's shots.

    `data` is a hub data set, a folder, an archive, a file, "sample", a Dataset or a list of dicts.
    `subjects` names subjects or categories, `limit` keeps the first questions of each subject, `subset` draws
    a number or a fraction of them by `seed`, and `scheme` ("lm-eval" or "original") decides the categories.
    `seed` also orders the choices where their order in the file would give the answer away.
    """
    settings = check_options(options)
    wanted = wanted_names(subjects)
    check_count(named("limit"), limit)
    check_subset(subset, seed, limit)
    if scheme not in list(SCHEMES):
        raise UsageError(f"scheme must be {' or '.join(map(repr, SCHEMES))}, not {scheme!r}")
    shots_data, as_is = settings.use("shots_data"), settings.use("data_as_is")

    with open_source(data, settings.fixing(wanted_subjects=wanted), "data") as source:
        only = frozenset(_mmlu_selection(wanted, scheme)) if _are_mmlu_names(wanted, scheme) else None
        split, table = _read_split(source, split, only)
        if table.passed_over and not _is_exactly(table, only, split):
            table = source.read(split)  # other questions are judged beside the rest of their split
        whole_split, skipped = _by_subject(table.rows), list(table.skipped)
        is_grouped = source.member is None or source.member.has_mmlu_subjects
        categories, subcategories = group_subjects(whole_split if is_grouped else (), scheme)
        if source.may_lack_files and not as_is:
            _require_subjects(source, split, whole_split, _mmlu_selection(wanted, scheme))
        selected = select_subjects(wanted, whole_split, categories, source.name)
        by_subject = {subject: whole_split[subject] for subject in selected}
        is_mmlu = _is_mmlu(source, split, by_subject)
        has_published_shots = source.member is not None
        if shots_data is not None:
            shots, skipped_shots, has_published_shots = _given_shots(shots_data, settings, by_subject)
            skipped += skipped_shots
        elif split == "dev":
            shots = dict(by_subject)
        else:
            shots, skipped_shots = _dev_shots(source, selected, as_is=bool(as_is))
            skipped += skipped_shots

    # A published set keeps its flaws, so that its score is everybody else's.
    is_published = is_mmlu or source.member is not None
    has_published_shots = has_published_shots or genuine_subjects(shots, "dev") == shots.keys()
    notes = []
    if not as_is:
        repairs = find_repairs({} if is_published else whole_split, seed)
        notes = repairs.described(by_subject)
        by_subject = repairs.apply(by_subject)
        shots = shots if has_published_shots else repairs.apply(shots)

    name = "MMLU" if is_mmlu else source.name
    rows = [row for group in by_subject.values() for row in group]
    sound_only = any(row.error_type is not None for row in rows) and settings.use("sound_only")
    settings.refuse_unused(name)
    if skipped:
        warn(f"{len(skipped):,} row(s) cannot be read and are left out, the first being {skipped[0]}")
    everything = {subject: _questions(subject, by_subject[subject], sound_only) for subject in selected}
    questions = tuple(question for own in everything.values() for question in own[:limit])
    if not questions:
        raise DataError(f"{named('sound_only')} leaves no question of {name}: none has the error_type 'ok'")
    if emptied := [subject for subject, own in everything.items() if not own]:
        warn(f"{named('sound_only')} leaves no question of {', '.join(emptied)}")
    questions = draw(questions, subset, seed) if subset else questions
    kept = dict.fromkeys(question.subject for question in questions)
    examples = {subject: _questions(subject, shots[subject]) for subject in kept if shots}
    withheld = {} if as_is or (is_published and has_published_shots) else revealing_shots(questions, examples)
    if withheld:
        notes.append(f"{len(withheld):,} question(s) kept out of their own shots")
    others = "" if source.is_single else ", ".join(sorted(source.splits.keys() - {split}))
    others = others and f" (it also has {others})"
    row_count = len(table.rows) + table.passed_over
    whole = sum(subject.test_questions for subject in mmlu_subjects().values())
    return QuestionSet(
        name=f"{name} (sound questions)" if sound_only else name,
        source=source.origin,
        is_mmlu=is_mmlu,
        is_whole_test=is_mmlu and split == "test" and len(questions) == whole,
        split=split,
        questions=questions,
        examples=examples,
        categories={subject: categories[subject] for subject in kept if subject in categories},
        subcategories={subject: subcategories[subject] for subject in kept if subject in subcategories},
        sizes={subject: len(own) for subject, own in everything.items() if own},
        reading=f"{row_count:,} {split} rows of {source.origin}{others}: " + "; ".join([table.reading, *notes]),
        skipped_rows=tuple(skipped),
        withheld_shots=withheld,
    )


def _read_split(source: Source, asked: object, only: frozenset[str] | None) -> tuple[str, Table]:
    if not isinstance(asked, str):
        raise UsageError(f"{named('split')} must be a name such as 'test', not {asked!r}")
    split = split_name(asked)
    if source.member and split == source.member.shots_split:
        split = "dev"  # the name under which a question is kept out of its own shots
    if source.is_single:
        if (table := source.read(split)).has_splits or split in source.splits:
            return split, table
        if split == "test":
            return next(iter(source.splits)), table
        raise UsageError(f"{named('split')} does not apply to {source.name}, which is a single table")
    if split in source.splits:
        return split, source.read(split, only)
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
        test = source.read("test", frozenset(by_subject))
        return by_subject.keys() <= genuine_subjects(_by_subject(test.rows), "test")
    genuine = genuine_subjects(by_subject, split)
    others = sorted(by_subject.keys() - genuine)
    if genuine and others:
        warn(f"{source.name} is not reported as MMLU: {len(others)} subject(s) differ, such as {others[0]}")
    return not others


def _are_mmlu_names(wanted: Sequence[str] | None, scheme: str) -> bool:
    """Whether `subjects` is given, and holds nothing but MMLU's subjects and categories."""
    categories, _ = group_subjects(mmlu_subjects(), scheme)
    return wanted is not None and set(map(subject_key, wanted)) <= {*categories, *categories.values()}


def _is_exactly(table: Table, subjects: frozenset[str] | None, split: str) -> bool:
    """Whether the table holds MMLU's own questions of these subjects, and nothing else."""
    by_subject: dict[str, list[Row]] = {}
    for row in table.rows:
        by_subject.setdefault(row.subject or DEFAULT_SUBJECT, []).append(row)
    return by_subject.keys() == subjects == genuine_subjects(by_subject, split)


def _mmlu_selection(wanted: Sequence[str] | None, scheme: str) -> list[str]:
    """Those of MMLU's subjects that `subjects` asks for, by name or by category."""
    keys = wanted and set(map(subject_key, wanted))
    categories, _ = group_subjects(mmlu_subjects(), scheme)
    return [subject for subject, category in categories.items() if not keys or keys & {subject, category}]


def _require_subjects(source: Source, split: str, present: Collection[str], expected: Iterable[str]) -> None:
    """Refuse a cache with no listing, unless it is of MMLU or a relative and has the `expected` subjects."""
    if source.member is None:
        problem = "nothing shows that the cache has all of it"
    elif not present:
        problem = f"the cache lacks its {split} split"
    elif source.member.has_mmlu_subjects and (missing := [name for name in expected if name not in present]):
        problem = f"the cache lacks {len(missing)} subject(s) of its {split} split, such as {missing[0]}"
    else:
        return
    raise DataError(
        f"the hub cannot be reached for {source.name}, and {problem}. Run once with a network, "
        f"or pass {named('data_as_is', True)} to score what is there"
    )


def _dev_shots(source: Source, subjects: Sequence[str], *, as_is: bool) -> tuple[dict[str, list[Row]], list[str]]:
    """Each subject's shots from the data's own dev split, and the rows that were skipped."""
    dev = source.read("dev", frozenset(map(subject_key, subjects))) if "dev" in source.splits else None
    shots = _share_out(dev.rows, subjects) if dev else {}
    if source.may_lack_files and not as_is and source.member and source.member.shots_split:
        _require_subjects(source, "dev", [subject for subject, rows in shots.items() if rows], subjects)
    return shots, dev.skipped if dev else []


def _given_shots(
    data: Any, settings: ReadOptions, by_subject: Mapping[str, Sequence[Row]]
) -> tuple[dict[str, list[Row]], list[str], bool]:
    """Each subject's shots from `shots_data`, the rows that were skipped, and whether it is one of the family."""
    for_shots = replace(settings, sheet_option="shots_sheet").fixing(
        data_revision=None, asked_subjects=sorted(map(subject_key, by_subject))
    )
    with open_source(data, for_shots, "shots_data") as source:
        if "dev" not in source.splits and (source.member or len(source.splits) > 1):
            raise DataError(f"{named('shots_data')}: {source.name} has no dev split to take shots from")
        split = "dev" if "dev" in source.splits else next(iter(source.splits))
        table = source.read("dev" if source.is_single else split)
        rows, skipped = table.rows, table.skipped
        named_after = source.splits[split]()[0].subject if source.is_single else None
    if source.may_lack_files and not settings.peek("data_as_is"):
        expected = mmlu_subjects().keys() & set(map(subject_key, by_subject))
        _require_subjects(source, split, _by_subject(rows), sorted(expected))
    if named_after and subject_key(named_after) not in {*map(subject_key, by_subject), *mmlu_subjects()}:
        # The name my_dev.csv states no subject.
        rows = [row._replace(subject=None) if row.subject == named_after else row for row in rows]
    shots = _share_out(rows, by_subject)
    if not any(shots.values()):
        raise DataError(
            f"{named('shots_data')}: {source.name} has shots for none of the subjects "
            f"({', '.join(list(by_subject)[:5])}). Give it those subjects, or none, which serves them all"
        )
    return shots, skipped, source.member is not None


def _share_out(rows: Sequence[Row], subjects: Iterable[str]) -> dict[str, list[Row]]:
    """Each subject's shots: its own, then those that name no subject."""
    groups: dict[str | None, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.subject and subject_key(row.subject), []).append(row)
    return {subject: groups.get(subject_key(subject), []) + groups.get(None, []) for subject in subjects}
