"""Did a change hurt? Two runs on the same questions, compared question by question."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from mmlu_fast.analysis.accuracy import SIGNIFICANCE
from mmlu_fast.analysis.lm_eval_samples import find_samples, read_samples
from mmlu_fast.analysis.notebook import tables_html
from mmlu_fast.analysis.paired_statistics import difference_interval, holm, kl_divergence, mcnemar
from mmlu_fast.analysis.pairing import Pair, Side, differing_settings, pair_questions, side_of
from mmlu_fast.analysis.runs import RunSource
from mmlu_fast.analysis.tables import Table, p_value_text, percent, points, tables_as_text
from mmlu_fast.errors import UsageError
from mmlu_fast.results.record import Record, grouped
from mmlu_fast.results.storage import RESULT_FILE, load_record


@dataclass(frozen=True)
class Difference:
    count: int
    accuracy_a: float
    accuracy_b: float
    difference: float  # b minus a, as a fraction
    interval: tuple[float, float]  # 95%
    p_value: float  # exact McNemar
    adjusted_p_value: float  # Holm's, among the subjects or among the categories
    gained: int  # wrong in a, right in b
    lost: int
    changed: int  # a different pick, whether right or wrong
    kl_divergence: float | None  # the mean KL(a ‖ b) among the choices, in nats

    @property
    def significant(self) -> bool:
        return self.adjusted_p_value < SIGNIFICANCE


@dataclass(frozen=True)
class Flip:
    """A question that just one of the runs gets right."""

    subject: str
    index: int
    answer: int
    prediction_a: int | None
    prediction_b: int | None


@dataclass(frozen=True, repr=False)
class Comparison(Difference):
    name_a: str
    name_b: str
    differing_settings: dict[str, tuple[Any, Any]]
    categories: dict[str, Difference]
    subjects: dict[str, Difference]
    flips: tuple[Flip, ...]

    def is_worse(self, by_points: float = 0.0) -> bool:
        """Whether b's accuracy is more than `by_points` percentage points below a's."""
        if not 0 <= by_points < math.inf:
            raise UsageError(f"the allowed drop must be 0 or more percentage points, not {by_points}")
        return round(-100 * self.difference - by_points, 9) > 0  # a drop of exactly the allowance passes

    def to_dict(self) -> dict[str, Any]:
        """Every field, as strict JSON can hold it."""
        record = asdict(self)
        for part in (record, *record["categories"].values(), *record["subjects"].values()):
            if part["kl_divergence"] == math.inf:
                part["kl_divergence"] = "inf"
        return record

    def flip_table(self) -> Table:
        rows = [
            [
                flip.subject,
                str(flip.index),
                *(
                    "-" if x is None else ascii_uppercase[x]
                    for x in (flip.answer, flip.prediction_a, flip.prediction_b)
                ),
                "gained" if flip.prediction_b == flip.answer else "lost",
            ]
            for flip in self.flips
        ]
        return Table("Flipped answers", ["", "Row", "Right", "a", "b", ""], rows)

    def _details(self) -> list[Table]:
        note = "* marks a difference that is significant at 5% after Holm's correction for multiple tests."
        tables = [_table("By subject", self.subjects, note), _table("By category", self.categories)]
        return [table for table in tables if table.rows]

    def _headline(self) -> list[Table]:
        direction = "better than" if self.difference > 0 else "worse than"
        facts = [
            ["Questions", f"{self.count:,}"],
            ["Accuracy of a %", percent(self.accuracy_a, 2)],
            ["Accuracy of b %", percent(self.accuracy_b, 2)],
            ["Difference, b minus a, points", points(self.difference, 2)],
            ["95% interval", _interval_text(self)],
            ["p, exact McNemar", p_value_text(self.p_value)],
            ["Gained: wrong in a, right in b", f"{self.gained:,}"],
            ["Lost: right in a, wrong in b", f"{self.lost:,}"],
            ["Answers changed in any way", f"{self.changed:,}"],
            ["KL(a || b) among the choices, nats", _divergence_text(self)],
        ]
        verdict = f"b is {direction} a." if self.significant else "The difference cannot be told from noise."
        settings = [[name, str(a), str(b)] for name, (a, b) in self.differing_settings.items()]
        tables = [
            Table("Settings that differ", ["", "a", "b"], settings),
            Table(f"{self.name_a} (a) against {self.name_b} (b)", [], facts, verdict),
        ]
        return [table for table in tables if table.rows]

    def __str__(self) -> str:
        return tables_as_text([*self._details(), *self._headline()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return tables_html(self._headline()[::-1], self._details())


def compare(a: RunSource, b: RunSource) -> Comparison:
    """Compare run `b` with the baseline `a`.

    Each is a Result, a saved result, or the output of `lm_eval --log_samples`. Raises ResultError unless
    both are on the same questions.
    """
    first, second = _open(a), _open(b)
    pairs = pair_questions(first, second)
    categories = second.categories | first.categories  # one grouping for both sides, a's where they disagree
    by_category = grouped(pairs, lambda pair: categories.get(pair[0].subject))
    return Comparison(
        **vars(_difference(pairs)),
        name_a=first.name,
        name_b=second.name,
        differing_settings=differing_settings(first, second),
        categories=_corrected(dict(sorted(by_category.items()))),
        subjects=_corrected(grouped(pairs, lambda pair: pair[0].subject)),
        flips=tuple(
            Flip(x.subject, x.index, x.answer, x.prediction, y.prediction) for x, y in pairs if x.correct != y.correct
        ),
    )


def _open(source: RunSource) -> Side:
    if isinstance(source, Record):
        return side_of(source)
    path = Path(source).expanduser()
    if not (path / RESULT_FILE).exists() and (files := find_samples(path)):
        return read_samples(files)
    return side_of(load_record(path))


def _difference(pairs: Sequence[Pair]) -> Difference:
    count = len(pairs)
    gained = sum(b.correct and not a.correct for a, b in pairs)
    lost = sum(a.correct and not b.correct for a, b in pairs)
    divergences = [value for pair in pairs if (value := kl_divergence(*pair)) is not None]
    p_value = mcnemar(gained, lost)
    return Difference(
        count=count,
        accuracy_a=sum(a.correct for a, _ in pairs) / count,
        accuracy_b=sum(b.correct for _, b in pairs) / count,
        difference=(gained - lost) / count,
        interval=difference_interval(gained, lost, count),
        p_value=p_value,
        adjusted_p_value=p_value,
        gained=gained,
        lost=lost,
        changed=sum(a.prediction != b.prediction for a, b in pairs),
        kl_divergence=fmean(divergences) if divergences else None,
    )


def _corrected(groups: dict[str, list[Pair]]) -> dict[str, Difference]:
    differences = [_difference(pairs) for pairs in groups.values()]
    adjusted = holm([difference.p_value for difference in differences])
    return {
        name: replace(difference, adjusted_p_value=p_value)
        for name, difference, p_value in zip(groups, differences, adjusted, strict=True)
    }


def _table(title: str, differences: dict[str, Difference], note: str = "") -> Table:
    header = ["", "a %", "b %", "b - a", "95% interval", "Gained", "Lost", "KL", "p", "Holm p", ""]
    rows = [
        [
            name,
            percent(row.accuracy_a),
            percent(row.accuracy_b),
            points(row.difference, 2),
            _interval_text(row),
            str(row.gained),
            str(row.lost),
            _divergence_text(row),
            p_value_text(row.p_value),
            p_value_text(row.adjusted_p_value),
            "*" if row.significant else "",
        ]
        for name, row in sorted(differences.items(), key=lambda entry: entry[1].difference)
    ]
    return Table(title, header, rows, note)


def _interval_text(difference: Difference) -> str:
    return " to ".join(points(limit, 2) for limit in difference.interval)


def _divergence_text(difference: Difference) -> str:
    return "-" if difference.kl_divergence is None else f"{difference.kl_divergence:.3g}"
