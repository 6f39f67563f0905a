"""The figures. They are built without pyplot, so they need no display and leave its state alone."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mmlu_fast.analysis.accuracy import breakdown_of
from mmlu_fast.analysis.calibration import Calibration, calibration_of
from mmlu_fast.analysis.published import EXPERT_ACCURACY
from mmlu_fast.analysis.sweep import Sweep
from mmlu_fast.analysis.tables import parameters_text
from mmlu_fast.analysis.variants import Variants
from mmlu_fast.errors import ResultError, import_extra
from mmlu_fast.results.record import Record
from mmlu_fast.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b5b95", "#8c8c00")
_MARKERS = "osD^v"
_INK, _GREY = "#1c2430", "#8a93a0"
_WIDTH = 5.0  # inches: half of a wide page, and still legible on a phone
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": _INK,
    "text.usetex": False,
    "text.parse_math": True,  # which is what makes `\$` a dollar sign
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.labelcolor": _INK,
    "ytick.labelcolor": _INK,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.fonttype": "none",  # text stays text, and the viewer's fonts cover scripts that DejaVu lacks
    "svg.hashsalt": "mmlu-fast",
}


def subject_chart(result: Record) -> "Figure":
    """Subjects from best to worst, with 95% intervals and the lines for chance and for experts."""
    subjects = sorted(breakdown_of(result).subjects.items(), key=lambda entry: entry[1].accuracy)
    estimates = [estimate for _, estimate in subjects]
    rows = range(len(subjects))
    colours, legend = _category_colours(result)
    with _axes(1.5 + 0.15 * len(subjects)) as axes:
        bars = axes.barh(rows, [100 * e.accuracy for e in estimates], 0.74, color=[colours[n] for n, _ in subjects])
        for bar, estimate in zip(bars, estimates, strict=True):
            bar.set_alpha(0.35 if estimate.versus_chance == "near" else 1)
        if breakdown_of(result).near_chance:
            legend.append(("pale: near chance", _patch(_GREY, alpha=0.35)))
        lows, highs = ([100 * estimate.interval[end] for estimate in estimates] for end in (0, 1))
        axes.hlines(rows, lows, highs, color=_INK, linewidth=0.7)
        # Chance is drawn row by row, since the number of choices can vary by subject.
        (chance,) = axes.plot(
            [100 * estimate.chance for estimate in estimates for _ in range(2)],
            [row + side for row in rows for side in (-0.5, 0.5)],
            "--",
            color=_INK,
            linewidth=1,
        )
        legend.append(("chance", chance))
        if result.data.is_mmlu:
            legend.append(("experts (estimated)", axes.axvline(100 * EXPERT_ACCURACY, color=_INK, linestyle=":")))
        axes.set_yticks(rows, [_literal(name.replace("_", " ")) for name, _ in subjects], fontsize=8)
        axes.set(xlim=(0, 100), ylim=(-0.7, len(subjects) - 0.3), xlabel="Accuracy %, with 95% interval")
        axes.set_xticks(range(0, 101, 25))
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", labeltop=len(subjects) > 20)
        axes.yaxis.grid(False)
        return _with_legend(axes, legend)


def confidence_plot(result: Record) -> "Figure":
    """Each subject's accuracy against its mean confidence, as in the MMLU paper."""
    subjects = _calibration(result).subjects
    colours, legend = _category_colours(result)
    with _axes(4.6) as axes:
        legend.append(_diagonal(axes, "Mean confidence in a subject %"))
        axes.scatter(
            [100 * subject.confidence for subject in subjects.values()],
            [100 * subject.accuracy for subject in subjects.values()],
            s=30,
            c=[colours[name] for name in subjects],
            edgecolors="white",
            linewidths=0.5,
            clip_on=False,
            zorder=3,
        )
        return _with_legend(axes, legend)


def reliability_diagram(result: Record) -> "Figure":
    """Accuracy against confidence in ECE's bins, over the share of the questions in each."""
    calibration = _calibration(result)
    confidences = [100 * part.confidence for part in calibration.bins]
    with _axes(4.6) as axes:
        diagonal = _diagonal(axes, "Confidence %")
        shares = [100 * part.count / calibration.count for part in calibration.bins]
        bars = axes.bar(confidences, shares, 3.5, color="#c9d3df")
        accuracies = [100 * part.accuracy for part in calibration.bins]
        (line,) = axes.plot(confidences, accuracies, "o-", color=_COLOURS[0], markersize=5, clip_on=False, zorder=3)
        return _with_legend(axes, [("accuracy in a bin", line), ("% of questions", bars), diagonal])


def shots_plot(sweep: Sweep) -> "Figure":
    with _axes(3.7) as axes:
        axes.set(xlabel="Shots", xticks=sweep.shots)
        return _curves(axes, [(curve.label, list(curve.runs.items())) for curve in sweep.curves])


def scale_plot(sweep: Sweep) -> "Figure":
    sized = [(curve.parameters, curve.runs) for curve in sweep.curves if curve.parameters]
    series = [(f"{k}-shot", [(size, runs[k]) for size, runs in sized if k in runs]) for k in sweep.shots]
    with _axes(3.7) as axes:
        axes.set(xlabel="Parameters", xscale="log")
        ticks = [sized[0][0]]
        for size, _ in sized:  # labels closer than a ninth of the axis would overlap
            if size / ticks[-1] > (sized[-1][0] / sized[0][0]) ** (1 / 9):
                ticks.append(size)
        axes.set_xticks(ticks, [parameters_text(size) for size in ticks])
        axes.minorticks_off()
        return _curves(axes, [(label, runs) for label, runs in series if runs])


def steps_plot(sweep: Sweep) -> "Figure":
    with _axes(3.7) as axes:
        axes.set(xlabel="Step")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        return _curves(axes, sweep.trainings)


def divergence_plot(variants: Variants) -> "Figure | None":
    whole = any(own.divergence for own in variants)
    if whole:
        kls = [each.divergence.mean if each.divergence else None for each in variants]
    else:
        kls = [each.kl_divergence for each in variants]
    measured = list(zip(variants.labels, [each.weight_bytes_b for each in variants], kls, strict=True))
    if not any(size and _is_on_a_log_axis(kl) for _, size, kl in measured):
        return None
    over = "the vocabulary" if whole else "the choices"
    return kl_against_size(measured, over=over, base_bytes=variants[0].weight_bytes_a)


def kl_against_size(
    measured: Sequence[tuple[str, int | None, float | None]],
    *,
    over: str,
    base_bytes: int | None,
    noise_floor: float | None = None,
) -> "Figure":
    """A point for each label, bytes and KL. A KL of 0 or infinity is given in the legend instead."""
    shown = [(label, size, kl) for label, size, kl in measured if size and kl is not None]
    unit, per = ("GB", 1e9) if any(size >= 1e9 for _, size, _ in shown) else ("MB", 1e6)
    with _axes(3.7) as axes:
        axes.set(xlabel=f"Weights, {unit}", ylabel=f"Mean KL over {over}, nats", yscale="log")
        legend: list[tuple[str, Any]] = []
        for number, (label, size, kl) in enumerate(shown):
            style: Any = {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}
            if _is_on_a_log_axis(kl):
                legend.append((label, axes.plot([size / per], [kl], linestyle="", markersize=7, **style)[0]))
            else:
                legend.append((f"{label}: KL is {kl:g}", _patch("none")))
        if base_bytes:
            legend.append(("the base's size", axes.axvline(base_bytes / per, color=_GREY, linestyle="--")))
        if noise_floor:
            legend.append(("noise floor", axes.axhline(noise_floor, color=_GREY, linestyle=":")))
        return _with_legend(axes, legend)


def _is_on_a_log_axis(kl: float | None) -> bool:
    return kl is not None and 0 < kl < math.inf


RESULT_PLOTS: dict[str, Callable[[Record], "Figure"]] = {
    "subjects": subject_chart,
    "confidence": confidence_plot,
    "reliability": reliability_diagram,
}


def result_figures(result: Record) -> dict[str, "Figure"]:
    """Every figure that the run has the data for."""
    kinds = RESULT_PLOTS if calibration_of(result) else ["subjects"]
    return {kind: RESULT_PLOTS[kind](result) for kind in kinds}


def sweep_figures(sweep: Sweep) -> dict[str, "Figure"]:
    """A curve for whichever of step, shots and size varies."""
    figures = {}
    if any(len(runs) > 1 for _, runs in sweep.trainings):
        figures["steps"] = steps_plot(sweep)
    if any(len(curve.runs) > 1 for curve in sweep.curves):
        figures["shots"] = shots_plot(sweep)
    if len({curve.parameters for curve in sweep.curves if curve.parameters}) > 1:
        figures["scale"] = scale_plot(sweep)
    return figures


def render(figure: "Figure", image_format: str) -> bytes:
    """The figure as "png" or "svg"."""
    image = io.BytesIO()
    with import_extra("matplotlib", "analysis").rc_context(_STYLE), warnings.catch_warnings():
        if image_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {"Date": None} if image_format == "svg" else None
        figure.savefig(image, format=image_format, dpi=200, metadata=metadata)
    return image.getvalue()


@contextmanager
def _axes(height: float) -> Iterator["Axes"]:
    with import_extra("matplotlib.style", "analysis").context(["default", _STYLE]):
        figure = import_extra("matplotlib.figure", "analysis").Figure((_WIDTH, height), layout="constrained")
        yield figure.add_subplot()


def _literal(text: str) -> str:
    """A user's string as a label: short, and with nothing that matplotlib or XML would act on."""
    text = printable(text).replace("\ufffe", "").replace("\uffff", "")
    text = text if len(text) <= 36 else f"{text[:15]}…{text[-20:]}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")  # legends skip "_name"


def _calibration(result: Record) -> Calibration:
    if (calibration := calibration_of(result)) is None:
        raise ResultError(f"the {result.settings.protocol} protocol gives no probabilities, so no calibration")
    return calibration


def _patch(colour: str, alpha: float = 1.0) -> Any:
    return import_extra("matplotlib.patches", "analysis").Patch(facecolor=colour, alpha=alpha)


def _category_colours(result: Record) -> tuple[dict[str, str], list[tuple[str, Any]]]:
    """A colour for each subject, and the legend's entries. Too many categories get one colour."""
    if not 0 < len(result.categories) <= len(_COLOURS):
        return dict.fromkeys(result.subjects, _COLOURS[0]), []
    palette = dict(zip(result.categories, _COLOURS, strict=False))
    colours = {name: palette.get(result.data.categories.get(name, ""), _GREY) for name in result.subjects}
    return colours, [(category.replace("_", " "), _patch(colour)) for category, colour in palette.items()]


def _diagonal(axes: "Axes", label: str) -> tuple[str, Any]:
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel=label, ylabel="Accuracy %")
    return "calibrated", axes.plot([0, 100], [0, 100], "--", color=_GREY, linewidth=1)[0]


def _curves(axes: "Axes", series: list[tuple[str, list[tuple[int, Record]]]]) -> "Figure":
    legend: list[tuple[str, Any]] = []
    for number, (label, runs) in enumerate(series):
        line = axes.errorbar(
            [position for position, _ in runs],
            [100 * run.accuracy for _, run in runs],
            [100 * run.stderr for _, run in runs],
            color=_COLOURS[number % len(_COLOURS)],
            marker=_MARKERS[number % len(_MARKERS)],
            markersize=4,
            elinewidth=0.8,
        )
        legend.append((label, line[0]))
    _, any_run = series[0][1][0]
    legend.append(("chance", axes.axhline(100 * breakdown_of(any_run).total.chance, color=_GREY, linestyle="--")))
    axes.set_ylabel("Accuracy % ± standard error")
    return _with_legend(axes, legend)


def _with_legend(axes: "Axes", entries: list[tuple[str, Any]]) -> "Figure":
    figure: Any = axes.figure
    labels = [_literal(label) for label, _ in entries]
    columns = max(1, min(4, 72 // (max(map(len, labels)) + 5)))  # about 72 characters fit across
    figure.legend(
        [handle for _, handle in entries],
        labels,
        loc="outside upper center",
        ncols=columns,
        columnspacing=1.2,
        handlelength=1.5,
    )
    figure.set_figheight(figure.get_figheight() + 0.17 * max(0, -(-len(labels) // columns) - 2))
    return figure
