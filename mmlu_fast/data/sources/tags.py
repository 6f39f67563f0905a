"""Versions and languages in the names of files, where they would pass for subjects."""

import locale
import re
from collections.abc import Collection, Sequence

from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.splits import SPLIT_WORDS
from mmlu_fast.data.subjects import subject_key
from mmlu_fast.errors import UsageError

# A tag ends the name, or is followed only by the split.
_AT_THE_END = rf"(?=$|[-_. ](?:{SPLIT_WORDS})$)"
_VERSION = re.compile(rf"(?:^|[-_. ])(?:v|ver|version)[-_. ]?(?P<tag>[0-9]+(?:[._][0-9]+)*){_AT_THE_END}", re.I)
_NUMBER_AFTER_SPLIT = re.compile(rf"(?P<split>{SPLIT_WORDS})[-_. ](?P<tag>[0-9]+(?:\.[0-9]+)+)", re.I)
_LANGUAGE_CODES = "|".join(sorted({alias[:2] for alias in locale.locale_alias if alias[2:3] == "_"}))
_LANGUAGE = re.compile(rf"(?:^|[-_. ])(?P<tag>(?:{_LANGUAGE_CODES})(?:[-_][a-z]{{2}})?){_AT_THE_END}", re.I)
_LIKELIER_SUBJECTS = {"cs", "hr", "it", "ml", "os"}  # than Czech, Croatian, Italian, Malayalam and Ossetian


def without_version(stem: str) -> tuple[str, str | None]:
    """("test", "1.3") for `test-v1.3`, and ("law_dev", "2") for `law_v2_dev`."""
    if found := _NUMBER_AFTER_SPLIT.fullmatch(stem):
        return found["split"], found["tag"]
    return _without(_VERSION, stem)


def without_languages(stems: Collection[str], settings: ReadOptions) -> dict[str, tuple[str, str]]:
    """Each name without its language, and that language. Empty unless all of them end in one, as `test_de` does."""
    parsed = {}
    for stem in stems:
        rest, language = _without(_LANGUAGE, stem)
        if language is None:
            return {}
        parsed[stem] = rest, language
    names = {_without_split(stem) for stem in stems}
    languages = {subject_key(language) for _, language in parsed.values()}
    subjects = {*map(subject_key, settings.peek("wanted_subjects") or ()), *(settings.peek("asked_subjects") or ())}
    is_one_longer_name = len(names) == 1 and names != languages  # such as `who_is`
    if languages <= _LIKELIER_SUBJECTS or names & subjects or is_one_longer_name:
        return {}
    return parsed


def choose_language(languages: Sequence[str], place: str, settings: ReadOptions, hint: str = "") -> str | None:
    """The one that `language` asks for. None where there is nothing to choose."""
    if not languages:
        return None
    wanted = settings.use("language")
    if wanted is None:
        if len(languages) == 1:
            return None
        raise UsageError(f"{place} needs a {named('language')}, one of: {', '.join(languages)}{hint}")
    tags = {language: language.lower().replace("_", "-") for language in languages}
    tag = wanted.strip().lower().replace("_", "-")
    matches = [language for language in languages if tags[language] == tag] or [
        # "de" stands for "DE-DE" and the reverse, but "pt-PT" never for "PT-BR".
        language
        for language in languages
        if tags[language].startswith(f"{tag}-") or tag.startswith(f"{tags[language]}-")
    ]
    if len(matches) != 1:
        raise UsageError(f"{named('language')}: {place} has no {wanted!r}; choose among: {', '.join(languages)}")
    return matches[0]


def _without(tag: re.Pattern[str], stem: str) -> tuple[str, str | None]:
    if not (found := tag.search(stem)):
        return stem, None
    return (stem[: found.start()] + stem[found.end() :]).lstrip("-_. "), found["tag"]


def _without_split(stem: str) -> str:
    return subject_key(re.sub(rf"^(?:{SPLIT_WORDS})[-_. ]|[-_. ](?:{SPLIT_WORDS})$", "", stem, flags=re.I))
