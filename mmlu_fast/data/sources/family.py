"""MMLU and its relatives on the hub: what their files do not say about themselves."""

from dataclasses import dataclass, field

from mmlu_fast.data.rows import Quirks


@dataclass(frozen=True)
class Member:
    repo: str
    name: str
    pinned: str  # the commit read by default, so that a score does not move when the repository does
    shots_split: str | None = "dev"
    has_mmlu_subjects: bool = True
    quirks: Quirks = field(default_factory=Quirks)


# Some of MMLU's choices are the word None, which tools that guess at missing values turn into an empty cell.
_LOST_NONE = Quirks(lost_choice="None")

MMLU = Member("cais/mmlu", "MMLU", "c30699e8356da336a370243923dbaf21066bb9fe")
FAMILY = (
    MMLU,
    Member(
        "TIGER-Lab/MMLU-Pro",
        "MMLU-Pro",
        "b189ec765aa7ed75c8acfea42df31fdae71f97be",
        shots_split="validation",
        has_mmlu_subjects=False,
        quirks=Quirks(padding="N/A", strips_choices=True),  # a stray space nearly always marks the right one
    ),
    Member(
        "edinburgh-dawg/mmlu-redux-2.0", "MMLU-Redux 2.0", "372ea425445d51e1ba1188c56e5e893f8138621f", shots_split=None
    ),
    Member("CohereLabs/Global-MMLU", "Global-MMLU", "0e619dbeb34206cd48705a1a0ea7fb21cae09993", quirks=_LOST_NONE),
    Member("openai/MMMLU", "MMMLU", "325a01dc3e173cac1578df94120499aaca2e2504", shots_split=None, quirks=_LOST_NONE),
)


def find_member(repo: str) -> Member | None:
    name = repo.lower().replace("cohereforai/", "coherelabs/")  # the owner's former name is still in wide use
    return next((member for member in FAMILY if member.repo.lower() == name), None)
