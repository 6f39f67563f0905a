"""Did a change hurt? Two runs on the same questions, compared question by question."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from mmlu_fast.analysis.accuracy import SIGNIFICANCE
from mmlu_fast.analysis.gate import Measured, over_their_limits, require_limits
from mmlu_fast.analysis.lm_eval_samples import find_samples, read_samples
from mmlu_fast.analysis.notebook import tables_html
from mmlu_fast.analysis.paired_statistics import difference_interval, holm, kl_divergence, mcnemar
from mmlu_fast.analysis.pairing import Pair, Side, differing_settings, pair_questions, side_of
from mmlu_fast.analysis.runs import RunSource, load_runs
from mmlu_fast.analysis.tables import (
    Table,
    bytes_text,
    nats,
    p_value_text,
    percent,
    points,
    tables_as_markdown,
    tables_as_text,
)
from mmlu_fast.errors import ResultError, UsageError
from mmlu_fast.results.record import Divergence, Record, grouped
from mmlu_fast.results.storage import RESULT_FILE, divergence_record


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

    @property
    def interval_text(self) -> str:
        return " to ".join(points(limit, 2) for limit in self.interval)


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
    weight_bytes_a: int | None = None
    weight_bytes_b: int | None = None
    divergence: Divergence | None = None  # b's own, from its `reference`
    reference: str | None = None
    reference_is_a: bool = False

    def is_worse(self, by_points: float = 0.0) -> bool:
        """Whether b's accuracy is more than `by_points` percentage points below a's."""
        if not 0 <= by_points < math.inf:
            raise UsageError(f"the allowed drop must be 0 or more percentage points, not {by_points}")
        return round(-100 * self.difference - by_points, 9) > 0  # a drop of exactly the allowance passes

    def failures(
        self,
        *,
        worse: float | None = None,
        may_be_worse: float | None = None,
        changed: float | None = None,
        kl: float | None = None,
        names: tuple[str, str] = ("a", "b"),
    ) -> list[str]:
        """A sentence for each limit that b passes: points, points at the interval's bound, per cent, and mean nats."""
        require_limits(worse=worse, may_be_worse=may_be_worse, changed=changed, kl=kl)
        a, b = names
        if kl is not None and not self.reference_is_a:
            has = f"its KL from {self.reference}, not from {a}" if self.divergence else "no KL over the vocabulary"
            raise ResultError(f"{b} has {has}. Run it with --reference {self.name_a}")
        at_the_bound = "{b} may be {:.4g} points worse than {a}, at the interval's bound"
        mean_kl = self.divergence.mean if self.divergence else 0
        measured = [
            Measured(worse, -100 * self.difference, "{b} is {:.4g} points worse than {a}"),
            Measured(may_be_worse, -100 * self.interval[0], at_the_bound),
            Measured(changed, 100 * self.changed / self.count, "{b} changes {:.4g}% of the answers"),
            Measured(kl, mean_kl, "{b} has a mean KL of {:.4g} nats from {a}"),
        ]
        return over_their_limits(measured, a=a, b=b)

    def to_markdown(self) -> str:
        """The headline, and then the categories and the subjects."""
        return tables_as_markdown([*self._headline()[::-1], *self._details()[::-1]])

    def to_dict(self) -> dict[str, Any]:
        """Every field, as strict JSON can hold it."""
        record: dict[str, Any] = asdict(self) | {"divergence": divergence_record(self.divergence)}
        for part in (record, *record["categories"].values(), *record["subjects"].values()):
            if part["kl_divergence"] == math.inf:
                part["kl_divergence"] = "inf"
        return record

    def flip_table(self, label: str = "") -> Table:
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
        return Table(
            f"{label}: Flipped answers" if label else "Flipped answers", ["", "Row", "Right", "a", "b", ""], rows
        )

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
            ["95% interval", self.interval_text],
            ["p, exact McNemar", p_value_text(self.p_value)],
            ["Gained: wrong in a, right in b", f"{self.gained:,}"],
            ["Lost: right in a, wrong in b", f"{self.lost:,}"],
            ["Answers changed in any way", f"{self.changed:,}"],
            ["KL(a || b) among the choices, nats", nats(self.kl_divergence)],
        ]
        if self.divergence:
            origin = "a" if self.reference_is_a else self.reference
            facts.append([f"KL({origin} || b) over the vocabulary, nats", nats(self.divergence.mean)])
            facts.append(["Same top token %", percent(self.divergence.top_agreement)])
        if self.weight_bytes_a or self.weight_bytes_b:
            facts += [
                ["Weights of a", bytes_text(self.weight_bytes_a)],
                ["Weights of b", bytes_text(self.weight_bytes_b)],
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


def compare_pair(first: Side, second: Side) -> Comparison:
    pairs = pair_questions(first, second)
    categories = second.categories | first.categories  # one grouping for both sides, a's where they disagree
    by_category = grouped(pairs, lambda pair: categories.get(pair[0].subject))
    reference = second.record.reference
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
        weight_bytes_a=first.model.weight_bytes,
        weight_bytes_b=second.model.weight_bytes,
        divergence=second.record.divergence,
        reference=reference.name if reference else None,
        reference_is_a=first.model.has_weights_of(reference) if reference else False,
    )


def open_sides(source: RunSource) -> list[Side]:
    """One run of either tool, or a folder of ours."""
    if not isinstance(source, Record):
        path = Path(source).expanduser()
        if not (path / RESULT_FILE).exists() and (files := find_samples(path)):
            return [read_samples(files)]
    return list(map(side_of, load_runs(source, needs_all=True)))  # a gate must not pass over a run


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
            row.interval_text,
            str(row.gained),
            str(row.lost),
            nats(row.kl_divergence),
            p_value_text(row.p_value),
            p_value_text(row.adjusted_p_value),
            "*" if row.significant else "",
        ]
        for name, row in sorted(differences.items(), key=lambda entry: entry[1].difference)
    ]
    return Table(title, header, rows, note)
