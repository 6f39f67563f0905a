"""Accuracy against shots and against model size."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mmlu_fast.analysis.tables import Table, nats, parameters_text, percent, tables_as_text
from mmlu_fast.errors import UsageError
from mmlu_fast.results.record import Record, distinct_labels, grouped, shots_text


@dataclass(frozen=True)
class Curve:
    """One model at one or more numbers of shots."""

    label: str
    parameters: int | None
    runs: dict[int, Record]  # by shots, ascending


@dataclass(frozen=True)
class Sweep:
    """Runs on the same questions under the same protocol, which may therefore share a table or a plot."""

    title: str
    curves: list[Curve]  # the smallest model first

    @property
    def shots(self) -> list[int]:
        return sorted({shots for curve in self.curves for shots in curve.runs})

    @property
    def trainings(self) -> list[tuple[str, list[tuple[int, Record]]]]:
        """For each training run and number of shots: a label, and its results by step."""
        runs = [run for curve in self.curves for run in curve.runs.values() if run.model.step is not None]
        return [
            (
                str(series) + f", {shots_text(shots)}" * (len(self.shots) > 1),
                sorted(((run.model.step or 0, run) for run in members), key=lambda entry: entry[0]),
            )
            for (series, shots), members in grouped(runs, lambda run: (run.model.series, run.settings.shots)).items()
        ]

    def table(self) -> Table:
        def accuracy(run: Record | None) -> str:
            return "-" if run is None else f"{percent(run.accuracy, 2)} ± {percent(run.stderr, 2)}"

        def kl(run: Record | None) -> str:
            return nats(run.divergence.mean if run and run.divergence else None)

        referenced = [(curve.label, run) for curve in self.curves for run in curve.runs.values() if run.reference]
        shots_with_kl = sorted({run.settings.shots for _, run in referenced})
        header = ["Model", "Parameters", *map(shots_text, self.shots), *(f"KL, {shots_text(k)}" for k in shots_with_kl)]
        rows = [
            [
                curve.label,
                parameters_text(curve.parameters),
                *(accuracy(curve.runs.get(k)) for k in self.shots),
                *(kl(curve.runs.get(k)) for k in shots_with_kl),
            ]
            for curve in self.curves
        ]
        return Table(self.title, header, rows, "Accuracy in per cent ± its standard error." + _kl_note(referenced))


def _kl_note(referenced: Sequence[tuple[str, Record]]) -> str:
    """Says which reference each labelled run's KL is from."""
    by_reference = grouped(referenced, lambda entry: entry[1].reference and entry[1].reference.name)
    sources = [
        f"from {name}" + (f" for {', '.join(dict(runs))}" if len(by_reference) > 1 else "")
        for name, runs in by_reference.items()
    ]
    return f" KL is a mean over the whole vocabulary, in nats, {'; '.join(sources)}." if sources else ""


def sweep_table(results: Sequence[Record]) -> str:
    """A row for each model, by size, and a column for each number of shots. It needs no SciPy."""
    if not results:
        raise UsageError("a sweep table needs at least one result")
    return tables_as_text(sweep.table() for sweep in sweeps_of(results))


def sweeps_of(results: Sequence[Record]) -> list[Sweep]:
    def conditions(result: Record) -> object:
        # The data's fingerprint will not do: it covers the shots.
        questions = frozenset((q.subject, q.index, q.text, q.choices, q.answer) for q in result.questions)
        settings = result.settings
        own = "." in settings.protocol or settings.protocol == "custom"  # two such may share a name
        return (
            questions,
            settings.protocol,
            own and json.dumps(settings.definition),
            settings.chat,
            settings.system_prompt,
        )

    sweeps = []
    for members in grouped(results, conditions).values():
        first = members[0]
        title = (
            f"{first.data.name}, {first.data.split} split, {first.total.count:,} questions: "
            f"{first.settings.protocol} protocol{', chat' if first.settings.chat else ''}"
        )
        sweeps.append(Sweep(title, _curves(members)))
    return sweeps


def _curves(results: Sequence[Record]) -> list[Curve]:
    repeats: Counter[object] = Counter()

    def identity(result: Record) -> object:
        """A repeated run starts a curve of its own, so that it hides no other."""
        settings = result.settings
        setup = (result.model, settings.max_length, json.dumps(settings.chat_template_args, default=str))
        repeats[setup, settings.shots] += 1
        return setup, repeats[setup, settings.shots]

    groups = list(grouped(results, identity).values())
    curves = [
        Curve(
            label, runs[0].model.parameters, {r.settings.shots: r for r in sorted(runs, key=lambda r: r.settings.shots)}
        )
        for label, runs in zip(distinct_labels([runs[0].model for runs in groups]), groups, strict=True)
    ]

    def order(curve: Curve) -> tuple[bool, int, bool, str, int]:
        model = next(iter(curve.runs.values())).model
        return curve.parameters is None, curve.parameters or 0, not model.series, model.series or "", model.step or 0

    return sorted(curves, key=order)
