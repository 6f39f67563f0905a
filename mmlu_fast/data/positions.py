"""Questions whose choices cannot be moved, since one of them refers to the others by their places."""

import re
from collections.abc import Sequence

_PLACES = re.compile(
    r"\b(?:all|none|both|neither|either|any|each|one|two|some)\b[\w ]{0,24}\b(?:above|below|preceding|foregoing)\b"
    r"(?! +(?:the|an?|its|their|\d)\b| +\d)",  # as in "all values above 5"
    re.I,
)
_NUMBERS = re.compile(r"(?:both |only )?(?:options|choices|answers) [1-9](?:, ?[1-9])*,? (?:and|or|&) [1-9]\b", re.I)
_LETTER = r"(?:\([a-j]\)|\b[a-j]\b[.)]?)"
_LETTERS = re.compile(
    rf"(?:(?:both|either|neither|only|all of|options?|choices?|answers?|statements?) +)*(?P<letters>(?:{_LETTER},? +)*"
    rf"{_LETTER},? *(?:\b(?:and|or|nor|but not)\b|&) *{_LETTER})"
    r"(?: +(?:only|both|above|(?:are|is) (?:both |all )?(?:correct|true|right|false|wrong)))*(?:[.;].*)?",
    re.I | re.S,
)


def refers_to_other_choices(choice: str) -> bool:
    """As "none of the above" does."""
    return bool(_PLACES.search(choice))


def refers_to_positions(choices: Sequence[str]) -> bool:
    """As "all of the above" and "A and B" do. Letters count only where they can name other choices."""
    for position, choice in enumerate(choices):
        found = _LETTERS.fullmatch(choice.strip())
        named = {ord(x) - ord("a") for x in re.findall(r"\b[a-j]\b", found["letters"].lower())} if found else {position}
        if (
            refers_to_other_choices(choice)
            or _NUMBERS.match(choice.strip())
            or (position not in named and max(named) < len(choices))
        ):
            return True
    return False
