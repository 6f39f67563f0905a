"""Text for a terminal, where users' strings must stay text."""

import re
from collections.abc import Sequence

# Control characters and the marks that reorder a line.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with whatever a terminal would obey written as an escape, apart from the characters in `keep`."""
    return _ACTIVE.sub(lambda m: m[0] if m[0] in keep else m[0].encode("unicode_escape").decode(), text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right. An empty row is a blank line."""
    from tabulate import tabulate  # `--help` loads this module, and has to be instant

    cells = [[printable(cell) for cell in row] for row in rows]
    alignment = ["left", *["right"] * (max(map(len, cells)) - 1)]
    return tabulate(cells, tablefmt="plain", colalign=alignment, disable_numparse=True, missingval="")
