"""What file names say: each file's split, subject and language."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath, PurePosixPath
from typing import NamedTuple

from mmlu_fast.data.formats import SUFFIXES
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.sources.source import File, Part
from mmlu_fast.data.sources.tags import choose_language, without_languages, without_version
from mmlu_fast.data.splits import SPLIT_WORDS, split_name
from mmlu_fast.data.subjects import mmlu_subjects, subject_key
from mmlu_fast.errors import DataError, warn

Splits = dict[str, Callable[[], Sequence[Part]]]

_SPLIT_ALONE = re.compile(rf"({SPLIT_WORDS})(?:-[0-9]+(?:-of-[0-9]+.*)?)?", re.I)
_SUBJECT_AND_SPLIT = re.compile(r"(.+)_(test|dev|val|validation)", re.I)
_WITH_A_SPLIT = re.compile(
    rf"(?P<before>.+?)[-_. ](?P<last>{SPLIT_WORDS})|(?P<first>{SPLIT_WORDS})[-_. ](?P<after>.+)", re.I
)
_GENERAL_NAMES = {"shots", "examples", "fewshot", "few_shot", "questions", "data"}
_SHARD = re.compile(r"(?:data|part|shard|chunk)?[-_]?[0-9]+(?:-of-[0-9]+.*)?", re.I)
_SHARD_NUMBER = re.compile(r"(?P<series>.*?)(?<![0-9])(?P<number>[0-9]+)-of-(?P<count>[0-9]+)")
_COPY = re.compile(
    r"(.+?)(?: \([0-9]+\)|(?: -)? copy(?: [0-9]+| \([0-9]+\))?)", re.I
)  # as browsers and desktops name one
_UNREADABLE = (".xls", ".ods", ".numbers", ".docx")  # which may well hold questions
_LANGUAGE = re.compile(r"(?:mmlu_)?((?:[a-z]{2}|fil)(?:[-_][a-z]{2})?)", re.I)
_NOT_DATA = re.compile(r"(^|/)(\.[^./]|~\$|__MACOSX/)|(^|/)(dataset_infos?|dataset_dict|state)\.json$")


class _Name(NamedTuple):
    path: PurePosixPath  # without ".gz"
    file: File
    stem: str  # the part of the file's name that may give a split and a subject
    version: str | None = None


@dataclass(frozen=True)
class _Entry:
    path: PurePosixPath
    file: File
    split: str | None
    subject: str | None
    language: str | None
    own_name: str | None  # of its file, where that says nothing else
    version: str | None

    @property
    def is_table(self) -> bool:
        return self.path.suffix.lower() in SUFFIXES


def file_parts(name: str, read: Callable[[], bytes], settings: ReadOptions) -> Splits:
    """A file given by itself. Only the authors' SUBJECT_SPLIT naming says anything about it."""
    stem = PurePath(name.removesuffix(".gz")).stem
    match = _SUBJECT_AND_SPLIT.fullmatch(stem)
    subject = match[1] if match else stem if _is_asked(stem, settings) else None
    if subject and match and not settings.peek("data_as_is"):
        subject, _ = without_version(subject)
        subject = None if without_languages([subject], settings) else subject
    part = Part(name, read, subject or None)
    return {split_name(match[2]) if match else "test": lambda: [part]}


def tree_parts(files: Mapping[str, File], place: str, settings: ReadOptions) -> tuple[Splits, str | None]:
    """The splits of a folder, an archive or a repository, and the language chosen."""
    as_is = settings.peek("data_as_is")
    paths = {name: PurePosixPath(name.removesuffix(".gz")) for name in files if not _NOT_DATA.search(name)}
    names = [_Name(path, files[name], path.stem) for name, path in paths.items()]
    names, language_by_name = (names, None) if as_is else _without_tags(names, place, settings)
    entries = _with_named_splits(list(map(_entry, names)))
    tables = [entry for entry in entries if entry.is_table]
    if not tables:
        raise DataError(f"{place} holds no files of questions ({', '.join(SUFFIXES)})")
    language = choose_language(sorted({entry.language for entry in tables if entry.language}), place, settings)
    tables = [entry for entry in tables if not language or entry.language == language]
    # cais/mmlu has every question twice: under its subject and under all/.
    if whole := [entry for entry in tables if entry.path.parent.name == "all" and entry.split and not entry.subject]:
        tables = [entry for entry in tables if entry in whole or entry.subject not in mmlu_subjects()]
    tables = _with_folders_as_subjects(tables, settings.peek("wanted_subjects") or ())
    by_split: dict[str, list[_Entry]] = {}
    has_test = any(entry.split == "test" for entry in tables)
    for entry in tables:
        if entry.split or not has_test:
            by_split.setdefault(entry.split or "test", []).append(entry)
    strays = [
        entry
        for entry in entries
        if (not language or entry.language in (None, language)) and _is_stray(entry, has_test)
    ]
    by_file = any(len({entry.own_name for entry in group} - {None}) > 1 for group in by_split.values())
    own_names = {entry.own_name for entry in tables if entry.own_name}
    subjects = {x for x in own_names if (by_file and subject_key(x) not in _GENERAL_NAMES) or _is_asked(x, settings)}
    splits: Splits = {}
    for split, group in by_split.items():
        group = [replace(x, subject=x.subject or (x.own_name if x.own_name in subjects else None)) for x in group]
        splits[split] = partial(_parts, group, strays, split, as_is=bool(as_is))
    return splits, language or language_by_name


def _without_tags(names: list[_Name], place: str, settings: ReadOptions) -> tuple[list[_Name], str | None]:
    """The files of one language, with no version or language in their stems, and that language if it was chosen."""
    untagged = []
    for name in names:
        stem, version = without_version(name.path.stem)
        untagged.append(name._replace(stem=stem, version=version))
    stems = {name.stem for name in untagged if name.path.suffix.lower() in SUFFIXES and not _is_nameless(name.stem)}
    if any(stem.startswith("mmlu_") and _LANGUAGE.fullmatch(stem) for stem in stems):
        return untagged, None  # MMMLU's naming, which `_entry` reads
    parsed = without_languages(stems, settings)
    languages = sorted({language for _, language in parsed.values()})
    language = choose_language(languages, place, settings, f". If these are subjects, list them in {named('subjects')}")
    kept = []
    for name in untagged:
        stem, its_language = parsed.get(name.stem, (name.stem, None))
        if language is None or its_language in (None, language):
            kept.append(name._replace(stem=stem))
    return kept, language


def _with_folders_as_subjects(tables: list[_Entry], wanted: Sequence[str]) -> list[_Entry]:
    """`law/test.csv` and `art/test.csv` could as well be versions, so it takes `subjects` to say that they are not."""
    folders = [
        None if x.subject else next((own for own in x.path.parent.parts[::-1] if not _SPLIT_ALONE.fullmatch(own)), None)
        for x in tables
    ]
    tested = {subject_key(own) for x, own in zip(tables, folders, strict=True) if own and x.split in ("test", None)}
    if len(tested) < 2 or tested.isdisjoint(map(subject_key, wanted)):
        return tables
    return [replace(x, subject=x.subject or own) for x, own in zip(tables, folders, strict=True)]


def _is_stray(entry: _Entry, has_test: bool) -> bool:
    """Whether it may hold questions, and is in no split."""
    if entry.is_table:
        return has_test and not entry.split
    return bool(entry.split) or entry.path.suffix.lower() in _UNREADABLE


def _is_asked(name: str, settings: ReadOptions) -> bool:
    """Whether a file of shots has the name of a subject of the questions."""
    return subject_key(name) in (settings.peek("asked_subjects") or ())


def _with_named_splits(entries: list[_Entry]) -> list[_Entry]:
    """`law-dev` and `train_law` name a split where another file is of `law` too. A lone `dev_ops` does not."""
    found = [None if x.split else _WITH_A_SPLIT.fullmatch(x.own_name or "") for x in entries]
    names = [
        (own["before"] or own["after"]) if own else x.subject or x.own_name
        for x, own in zip(entries, found, strict=True)
    ]
    counts = Counter(name for name, entry in zip(names, entries, strict=True) if entry.is_table)
    return [
        replace(entry, split=split_name(own["last"] or own["first"]), subject=name, own_name=None)
        if own and counts[name] > 1
        else entry
        for entry, own, name in zip(entries, found, names, strict=True)
    ]


def _is_nameless(stem: str) -> bool:
    return not stem or any(form.fullmatch(stem) for form in (_SPLIT_ALONE, _SHARD))


def _entry(name: _Name) -> _Entry:
    stem, folders = name.stem, list(reversed(name.path.parent.parts))
    if match := _SUBJECT_AND_SPLIT.fullmatch(stem):
        subject, word, own = match[1], match[2], None
    else:
        own = None if _is_nameless(stem) else re.sub(r"^[a-z]*mmlu[-_](?=.)", "", stem, flags=re.I)
        subject = next((part for part in (own, *folders) if part in mmlu_subjects()), None)
        word = next((found[1] for part in (stem, *folders) if (found := _SPLIT_ALONE.fullmatch(part))), None)
    tagged = [*folders, stem] if stem.startswith("mmlu_") else folders
    language = next((found[1] for part in tagged if (found := _LANGUAGE.fullmatch(part))), None)
    own = None if own == language else own
    if subject and language and subject.lower() == language.lower():  # cs/cs_test.csv
        language = None
    return _Entry(
        path=name.path,
        file=name.file,
        split=split_name(word) if word else None,
        subject=subject,
        language=language,
        own_name=own,
        version=name.version,
    )


def _parts(entries: Sequence[_Entry], strays: Sequence[_Entry], split: str, *, as_is: bool) -> list[Part]:
    if not as_is:
        _refuse_missing_shards(entries)
        _refuse_copies(entries)
    first: dict[str | None, _Entry] = {}
    for entry in entries:
        other = first.setdefault(entry.subject, entry)
        same_stem = other.path.stem == entry.path.stem
        if other is not entry and (
            other.path.parent != entry.path.parent or same_stem or other.version != entry.version
        ):
            raise DataError(
                f"{other.file.name} and {entry.file.name} may be two versions of the same {split} questions; "
                f"give {named('data')} the one file or folder that you mean"
                + ("" if entry.subject else f". If each folder is a subject, list them in {named('subjects')}")
            )
    if all(entry.subject in mmlu_subjects() for entry in entries):  # copies of MMLU have lists of their own nearby
        strays = [stray for stray in strays if stray.path.parent in {entry.path.parent for entry in entries}]
    if skipped := [stray.file.name for stray in strays if (stray.split or "test") == split]:
        more = f" and {len(skipped) - 5} more" if len(skipped) > 5 else ""
        warn(f"not read as part of the {split} split, for its name or type: {', '.join(skipped[:5])}{more}")
    return [Part(entry.file.name, entry.file.read, entry.subject) for entry in entries]


def _refuse_missing_shards(entries: Sequence[_Entry]) -> None:
    """A name such as `test-00000-of-00002` says how many files there are."""
    series: dict[tuple[PurePosixPath, str, int], list[_Entry]] = {}
    for entry in entries:
        if shard := _SHARD_NUMBER.match(entry.path.stem):
            series.setdefault((entry.path.parent, shard["series"], int(shard["count"])), []).append(entry)
    for (_, _, count), shards in series.items():
        if len(shards) < count:
            raise DataError(
                f"{shards[0].file.name} is one of {count:,} shards, and only {len(shards):,} can be found. "
                f"Fetch the rest, or pass {named('data_as_is', True)} to score what is there"
            )


def _refuse_copies(entries: Sequence[_Entry]) -> None:
    """`law (1).csv` beside `law.csv` would count each question twice."""
    by_path = {entry.path: entry for entry in entries}
    for entry in entries:
        if (copy := _COPY.fullmatch(entry.path.stem)) and (original := by_path.get(entry.path.with_stem(copy[1]))):
            raise DataError(
                f"{entry.file.name} looks like a copy of {original.file.name}. Remove or rename one, "
                f"or pass {named('data_as_is', True)} to score both"
            )
