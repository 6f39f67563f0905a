"""MMLU's 57 subjects, their groups, and choosing among a data set's subjects."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from mmlu_fast.data.options import named, nearest
from mmlu_fast.errors import UsageError

DEFAULT_SUBJECT = "general_knowledge"
# Where each scheme departs from the authors' categories.
SCHEMES: Mapping[str, Mapping[str, str]] = {"lm-eval": {"anatomy": "stem"}, "original": {}}


@dataclass(frozen=True)
class Subject:
    subcategory: str
    category: str
    test_questions: int
    digests: Mapping[str, str]  # by split, as identity.digest gives them


@cache
def mmlu_subjects() -> Mapping[str, Subject]:
    lines = files("mmlu_fast.data").joinpath("subjects.csv").read_text("utf-8").splitlines()
    return {
        row["subject"]: Subject(
            row["subcategory"],
            row["category"],
            int(row["test_questions"]),
            {"test": row["test_digest"], "dev": row["dev_digest"]},
        )
        for row in csv.DictReader(lines)
    }


def subject_key(name: str) -> str:
    """The same for `World Religions` and `world_religions`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold())


def without_file_suffix(name: str) -> str:
    """MMMLU has subjects such as `anatomy_test.csv_sw-KE.csv`."""
    match = re.fullmatch(r"(.+?)(?:_test(?![a-z]).*|\.csv)", name)
    return match[1] if match and (name.endswith(".csv") or match[1] in mmlu_subjects()) else name


def group_subjects(names: Iterable[str], scheme: str) -> tuple[dict[str, str], dict[str, str]]:
    """The categories and subcategories of those subjects that MMLU has."""
    known = {name: key for name in names if (key := subject_key(name)) in mmlu_subjects()}
    return (
        {name: SCHEMES[scheme].get(key, mmlu_subjects()[key].category) for name, key in known.items()},
        {name: mmlu_subjects()[key].subcategory for name, key in known.items()},
    )


def wanted_names(subjects: object) -> list[str] | None:
    if subjects is None:
        return None
    items = [name for name in subjects.split(",") if name.strip()] if isinstance(subjects, str) else subjects
    names = list(items) if isinstance(items, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{named('subjects')} must name at least one subject or category, not {subjects!r}")
    return names


def select_subjects(
    wanted: Iterable[str] | None, present: Collection[str], categories: Mapping[str, str], data_name: str
) -> list[str]:
    if wanted is None:
        return sorted(present, key=subject_key)
    members: dict[str, list[str]] = {}
    for subject, category in categories.items():
        members.setdefault(category, []).append(subject)
    members |= {subject_key(subject): [subject] for subject in present}
    chosen = set()
    for name in wanted:
        key = subject_key(name)
        if key not in members:
            raise UsageError(
                f"{named('subjects')}: {data_name} has no subject or category {name.strip()!r}."
                + nearest(key, members)
                + (f" It has: {', '.join(members)}" if len(members) <= 70 else "")
            )
        chosen.update(members[key])
    return sorted(chosen, key=subject_key)
