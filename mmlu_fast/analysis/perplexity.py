"""What `perplexity` returns: one model's result or several, with their table, plot and gate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from mmlu_fast.analysis.accuracy import SIGNIFICANCE
from mmlu_fast.analysis.gate import Measured, over_their_limits, require_limits
from mmlu_fast.analysis.notebook import tables_html
from mmlu_fast.analysis.plots import kl_against_size
from mmlu_fast.analysis.tables import Table, bytes_text, nats, percent
from mmlu_fast.errors import ResultError, import_extra
from mmlu_fast.results.perplexity_record import LogMean, PerplexityRecord, exp_or_infinity
from mmlu_fast.results.perplexity_storage import FORMAT_VERSION, description_of, summary_of
from mmlu_fast.results.record import distinct_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Report:
    """The forms in which some models' results on one text are shown. They have the same reference, or none."""

    noise_floor: PerplexityRecord | None

    def _records(self) -> Sequence[PerplexityRecord]:
        raise NotImplementedError

    def table(self) -> Table:
        first = self._records()[0]
        settings, reference = first.settings, first.reference
        title = f"Perplexity on {first.text.name}, in chunks of {settings.context:,} tokens"
        header = ["", "Weights", "Perplexity"]
        rows = [
            [label, bytes_text(each.model.weight_bytes), _with_error(each.perplexity, each.stderr), *_kl_cells(each)]
            for label, each in self._labelled()
        ]
        if reference is None or (base := first.reference_perplexity) is None:
            return Table(title, header, rows, self._note())
        header += ["Ratio", "Mean KL", "Median KL", "99% KL", "Same top %"]
        base_cells = [bytes_text(reference.weight_bytes), _with_error(base.value, base.stderr), *[""] * 5]
        above = [[f"{reference.name} (reference)", *base_cells]]
        if floor := self.noise_floor:
            above.append([f"noise floor ({floor.model.dtype})", "", "", *_kl_cells(floor)])
        return Table(title, header, above + rows, self._note(), marked=0)

    def to_markdown(self) -> str:
        """The table, for a model card."""
        return self.table().markdown()

    def to_dict(self) -> dict[str, Any]:
        """The table's figures and how they were obtained, as strict JSON can hold them."""
        floor = self.noise_floor
        return {
            "format": "mmlu-fast perplexity table",
            "format_version": FORMAT_VERSION,
            "runs": [{"label": label} | summary_of(each) | description_of(each) for label, each in self._labelled()],
            "noise_floor": floor and summary_of(floor) | description_of(floor),
        }

    def plot(self) -> "Figure":
        """A matplotlib figure of mean KL against the size of the weights. A KL of 0 or infinity gets no point."""
        reference, floor = self._records()[0].reference, self.noise_floor
        if reference is None:
            raise ResultError("the plot is of KL, which needs a reference")
        points = [
            (label, each.model.weight_bytes, each.divergence.mean if each.divergence else None)
            for label, each in self._labelled()
        ]
        noise = floor.divergence.mean if floor and floor.divergence else None
        return kl_against_size(points, over="the vocabulary", base_bytes=reference.weight_bytes, noise_floor=noise)

    def failures(
        self,
        *,
        worse: float | None = None,
        may_be_worse: float | None = None,
        changed: float | None = None,
        kl: float | None = None,
    ) -> list[str]:
        """A sentence for each limit that a model passes.

        Args:
            worse: the per cent by which its perplexity may be above the reference's.
            may_be_worse: the same, at the upper bound of the ratio's 95% interval.
            changed: the per cent of top tokens that may differ from the reference's.
            kl: its mean KL, in nats.
        """
        if not require_limits(worse=worse, may_be_worse=may_be_worse, changed=changed, kl=kl):
            return []
        sentences = []
        for label, each in self._labelled():
            ratio, divergence = each.ratio, each.divergence
            if not (ratio and divergence and each.reference):
                raise ResultError(f"the limits are on the distance from a reference, and {label} was run with none")
            highest = 1.0 if may_be_worse is None else _upper_bound(ratio, chunks=len(each.chunks))
            measured = [
                Measured(worse, 100 * (ratio.value - 1), "{b} has a perplexity {:.4g}% above that of {a}"),
                Measured(may_be_worse, 100 * (highest - 1), "{b} may have a perplexity {:.4g}% above that of {a}"),
                Measured(changed, 100 * (1 - divergence.top_agreement), "{b} changes {:.4g}% of the top tokens"),
                Measured(kl, divergence.mean, "{b} has a mean KL of {:.4g} nats from {a}"),
            ]
            sentences += over_their_limits(measured, a=each.reference.name, b=label)
        return sentences

    def _labelled(self) -> Iterator[tuple[str, PerplexityRecord]]:
        records = self._records()
        return zip(distinct_labels([each.model for each in records]), records, strict=True)

    def _note(self) -> str:
        records, floor = self._records(), self.noise_floor
        first = records[0]
        dtypes = " and ".join(dict.fromkeys(each.model.dtype for each in records))
        if len({each.text.fingerprint for each in records}) > 1:
            counts = ", ".join(f"{each.tokens:,} for {label}" for label, each in self._labelled())
            note = f"The models' tokenizers differ, so their perplexities cannot be compared. Tokens scored: {counts}."
        else:
            note = f"{first.tokens:,} tokens were scored, in {_chunks_text(first)}."
        note += f" The models ran in {dtypes}" + (
            f", the reference in {first.reference.dtype}" if first.reference else ""
        )
        note += ". ± is a standard error over chunks."
        if first.reference:
            note += " The ratio is of perplexities, and KL is from the reference, in nats."
        if floor:
            note += f" The noise floor is the reference itself in {floor.model.dtype}, on {_chunks_text(floor)}:"
            note += " what rounding to 16 bits alone gives."
        return note

    def __str__(self) -> str:
        return self.table().text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return tables_html([self.table()], [])


@dataclass(frozen=True, repr=False, kw_only=True)
class PerplexityResult(PerplexityRecord, _Report):
    noise_floor: PerplexityRecord | None = None  # the reference's own weights in another dtype, on a few chunks

    @classmethod
    def of(cls, record: PerplexityRecord, *, noise_floor: PerplexityRecord | None) -> Self:
        members = {field.name: getattr(record, field.name) for field in fields(PerplexityRecord)}
        return cls(**members, noise_floor=noise_floor)

    def _records(self) -> Sequence[PerplexityRecord]:
        return [self]


class Perplexities(_Report, Sequence[PerplexityResult]):
    """Several models' results, in the order in which the models were given."""

    def __init__(self, results: Sequence[PerplexityResult]) -> None:
        self._results, self.noise_floor = results, results[0].noise_floor

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, position: Any) -> Any:
        return self._results[position]

    def _records(self) -> Sequence[PerplexityRecord]:
        return self._results


def _upper_bound(ratio: LogMean, *, chunks: int) -> float:
    """Of Student's 95% interval. One chunk shows no spread, and so gives no bound."""
    if chunks < 2:
        return math.inf
    standard_errors = import_extra("scipy.stats", "analysis").t.isf(SIGNIFICANCE / 2, chunks - 1)
    return exp_or_infinity(ratio.log + standard_errors * ratio.log_stderr)


def _kl_cells(result: PerplexityRecord) -> list[str]:
    ratio, divergence = result.ratio, result.divergence
    if not (ratio and divergence):
        return []
    return [
        _with_error(ratio.value, ratio.stderr, style=".4f"),
        _with_error(divergence.mean, divergence.stderr, style=_three_figures(divergence.mean)),
        nats(divergence.median),
        nats(divergence.p99),
        percent(divergence.top_agreement),
    ]


def _three_figures(value: float) -> str:
    """A format that shows three figures of this value, and its error to the same decimal place."""
    return f".{2 - math.floor(math.log10(value))}f" if 1e-5 <= value < 1000 else ".3g"


def _with_error(value: float, stderr: float, *, style: str = ".3f") -> str:
    if value >= 1e6:  # a broken model's
        style = ".3g"
    return format(value, style) + (f" ± {stderr:{style}}" if math.isfinite(stderr) else "")


def _chunks_text(result: PerplexityRecord) -> str:
    return "one chunk" if len(result.chunks) == 1 else f"{len(result.chunks):,} chunks"
