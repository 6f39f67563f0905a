"""Published MMLU scores, from the paper and its authors' leaderboard (github.com/hendrycks/test)."""

from collections.abc import Sequence
from dataclasses import replace

from mmlu_fast.analysis.tables import Table, percent
from mmlu_fast.results.record import Record

EXPERT_ACCURACY = 0.898

_CATEGORIES = {
    "humanities": "Humanities",
    "social_sciences": "Social sciences",
    "stem": "STEM",
    "other": "Other",
}
# Name, setting, the whole test, and the categories in the order above.
_ROWS: list[tuple[str, str, float, Sequence[float | None]]] = [
    ("Experts", "estimated", EXPERT_ACCURACY, [None] * 4),
    ("Chinchilla 70B", "few-shot", 0.675, [0.636, 0.793, 0.549, 0.739]),
    ("Gopher 280B", "few-shot", 0.600, [0.562, 0.719, 0.474, 0.661]),
    ("UnifiedQA 11B", "transfer", 0.489, [0.456, 0.566, 0.402, 0.546]),
    ("GPT-3 175B", "few-shot", 0.439, [0.408, 0.504, 0.367, 0.488]),
    ("Crowd workers", "", 0.345, [None] * 4),
    ("flan-t5-base", "original, 5-shot", 0.342, [0.340, 0.381, 0.276, 0.370]),
    ("flan-t5-small", "original, 5-shot", 0.295, [0.299, 0.309, 0.275, 0.297]),
    ("Random", "", 0.25, [0.25] * 4),
]


def with_anatomy_in(result: Record, category: str) -> Record:
    """The paper and lm-eval group MMLU alike, but for anatomy: `other` in one and `stem` in the other."""
    if not result.data.is_mmlu or "anatomy" not in result.data.categories:
        return result
    return replace(result, data=replace(result.data, categories=result.data.categories | {"anatomy": category}))


def published_table(result: Record) -> Table | None:
    """The run among the published rows; None unless it is of the whole test, as they are."""
    if not result.data.is_whole_test:
        return None
    scores = {name: score.accuracy for name, score in with_anatomy_in(result, "other").categories.items()}
    own = (
        result.model.name,
        result.setup,
        result.accuracy,
        [scores.get(name) for name in _CATEGORIES],
    )
    ranked = sorted([own, *_ROWS], key=lambda row: -row[2])
    rows = [[name, percent(total), *map(percent, parts), how] for name, how, total, parts in ranked]
    note = (
        "Accuracy in per cent. Models are from the MMLU authors' leaderboard (github.com/hendrycks/test), "
        "people from their paper. Prompts differ between rows, so small gaps mean little. "
        'Every row, this run\'s too, counts anatomy under "Other" as the paper does.'
    )
    return Table(
        "Among published results",
        ["", "All", *_CATEGORIES.values(), "Setting"],
        rows,
        note,
        ranked.index(own),
    )
