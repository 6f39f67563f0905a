"""Which variant is safe? Several runs against one base, in one table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mmlu_fast.analysis.comparison import Comparison, compare_pair, open_sides
from mmlu_fast.analysis.notebook import tables_html
from mmlu_fast.analysis.pairing import overlapping, side_of
from mmlu_fast.analysis.runs import RunSource
from mmlu_fast.analysis.sweep import Sweep
from mmlu_fast.analysis.tables import Table, bytes_text, nats, percent, points
from mmlu_fast.errors import ResultError, UsageError
from mmlu_fast.results.record import distinct_labels, grouped


@dataclass(frozen=True, repr=False)
class Variants:
    """A sequence of Comparisons that share their `a`."""

    base: str  # labels, which tell apart runs of one name
    labels: tuple[str, ...]
    comparisons: tuple[Comparison, ...]

    def __len__(self) -> int:
        return len(self.comparisons)

    def __getitem__(self, position: int) -> Comparison:
        return self.comparisons[position]

    def __iter__(self) -> Iterator[Comparison]:
        return iter(self.comparisons)

    def failures(self, **limits: float | None) -> list[str]:
        """`Comparison.failures`, for each run."""
        return [line for label, own in self._labelled() for line in own.failures(**limits, names=(self.base, label))]

    def to_dict(self) -> dict[str, Any]:
        return {"base": self.base, "runs": [{"label": label} | own.to_dict() for label, own in self._labelled()]}

    def to_markdown(self) -> str:
        return self.table().markdown()

    def table(self) -> Table:
        first, whole = self[0], [own.divergence is not None for own in self]
        header = ["", "Weights", "Accuracy %", "Difference", "95% interval", "Changed %"]
        header += ["KL", "Same top %"] * any(whole) + ["KL among choices"] * (not all(whole))
        rows = [[self.base, bytes_text(first.weight_bytes_a), percent(first.accuracy_a, 2), *[""] * (len(header) - 3)]]
        for label, own in self._labelled():
            row = [label, bytes_text(own.weight_bytes_b), percent(own.accuracy_b, 2), points(own.difference, 2)]
            row += [own.interval_text, percent(own.changed / own.count)]
            if any(whole):
                row += (
                    [nats(own.divergence.mean), percent(own.divergence.top_agreement)] if own.divergence else ["-"] * 2
                )
            rows.append(row + [nats(own.kl_divergence)] * (not all(whole)))
        return Table(f"Against {self.base}, on {first.count:,} questions", header, rows, self._note(any(whole)), 0)

    def _note(self, has_whole_kl: bool) -> str:
        note = "Differences are in percentage points, and KL is a mean in nats. "
        if has_whole_kl:
            note += "KL and the top token are over the whole vocabulary."
        else:
            note += "For KL over the whole vocabulary, run with --reference."
        for label, own in self._labelled():
            if own.divergence and not own.reference_is_a:
                note += f" The KL of {label} is from {own.reference}, not from the base."
            if unlike := [name for name in ("protocol", "shots", "chat", "tokens") if name in own.differing_settings]:
                note += f" {label} also differs in its {' and '.join(unlike)}."
        return note

    def _labelled(self) -> Iterator[tuple[str, Comparison]]:
        return zip(self.labels, self.comparisons, strict=True)

    def __str__(self) -> str:
        return self.table().text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return tables_html([self.table()], [])


def compare(
    a: RunSource, b: RunSource | Sequence[RunSource], *others: RunSource, overlap: bool = False
) -> Comparison | Variants:
    """Compare run `b` with the baseline `a`. Several runs, a list or a folder of them give Variants.

    Each is a Result, a saved result, or the output of `lm_eval --log_samples`. Raises ResultError unless
    all are on the same questions, or `overlap` asks for those that they share.
    """
    listed = isinstance(b, list | tuple)
    sources: list[Any] = [*b, *others] if isinstance(b, list | tuple) else [b, *others]
    (base, *surplus), sides = open_sides(a), [side for source in sources for side in open_sides(source)]
    if surplus or not sides:
        raise UsageError(
            f"the base must be one run, and {a} holds several" if surplus else "there is no run to compare"
        )
    if overlap:
        base, *sides = overlapping([base, *sides])
    if len(sides) == 1 and not listed:
        return compare_pair(base, sides[0])
    if len(sides) > len(sources):  # a sweep's folder may hold the base too
        sides = [side for side in sides if side != base]
    (own, *labels), comparisons = distinct_labels([side.model for side in (base, *sides)]), []
    for label, side in zip(labels, sides, strict=True):
        try:
            comparisons.append(compare_pair(base, side))
        except ResultError as error:
            raise ResultError(f"{own} (a) against {label} (b): {error}") from error
    return Variants(own, tuple(labels), tuple(comparisons))


def variants_of(sweep: Sweep) -> list[Variants]:
    """For each number of shots: runs with one reference, and runs of one size of which some are quantised."""
    found = []
    for shots in sweep.shots:
        runs = [(curve.label, curve.runs[shots]) for curve in sweep.curves if shots in curve.runs]
        references = [run.reference for _, run in runs if run.reference]
        for members in grouped(runs, lambda entry: (entry[1].reference or entry[1].model).parameters).values():
            votes = Counter({label: sum(map(run.model.has_weights_of, references)) for label, run in members})
            members.sort(key=lambda entry: (-votes[entry[0]], -(entry[1].model.weight_bytes or 0)))
            (base, first), *rest = members
            if rest and any(run.reference or run.model.quantisation for _, run in members):
                pairs = tuple(compare_pair(side_of(first), side_of(run)) for _, run in rest)
                found.append(Variants(base, tuple(label for label, _ in rest), pairs))
    return found
