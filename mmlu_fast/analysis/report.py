"""The report: one HTML file that needs nothing else, and its figures as files."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

from mmlu_fast import __version__
from mmlu_fast.analysis import findings
from mmlu_fast.analysis.accuracy import breakdown_of
from mmlu_fast.analysis.calibration import calibration_of
from mmlu_fast.analysis.letters import robustness_of
from mmlu_fast.analysis.plots import divergence_plot, render, result_figures, sweep_figures
from mmlu_fast.analysis.published import published_table
from mmlu_fast.analysis.runs import RunSource, load_runs
from mmlu_fast.analysis.sweep import Sweep, sweeps_of
from mmlu_fast.analysis.tables import nats, percent, points
from mmlu_fast.analysis.variants import Variants, variants_of
from mmlu_fast.errors import UsageError, import_extra
from mmlu_fast.results.record import Record
from mmlu_fast.results.storage import write_atomically
from mmlu_fast.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGE = Path(__file__).with_name("page")


def write_report(runs: RunSource | Iterable[RunSource], path: str | os.PathLike[str], *, mistakes: int = 500) -> Path:
    """Write the report on one run or several. With `mistakes=0` it holds no question text."""
    if mistakes < 0:
        raise UsageError(f"mistakes must be 0 or more, not {mistakes}")
    sweeps = _sweeps(runs)
    labelled = _labelled(sweeps)
    script = (_PAGE / "report.js").read_text(encoding="utf-8")
    page = _template().render(
        sweeps=[(sweep.table(), _embedded(sweep_figures(sweep))) for sweep in sweeps if len(labelled) > 1],
        variants=[(own.table(), _embedded(_variant_figures(own))) for sweep in sweeps for own in variants_of(sweep)],
        runs=[_run_view(label, result, mistakes) for label, result in labelled],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
    target = Path(path).expanduser()
    write_atomically(target, page)
    return target


def save_plots(
    runs: RunSource | Iterable[RunSource], folder: str | os.PathLike[str], image_format: str = "png"
) -> list[Path]:
    """Write each of the report's figures in `folder`, as "png" or "svg"."""
    if image_format not in ("png", "svg"):
        raise UsageError(f'the image format must be "png" or "svg", not {image_format!r}')
    sweeps = _sweeps(runs)
    labelled = _labelled(sweeps)
    paths = []

    def save(prefix: str, figures: dict[str, "Figure"]) -> None:
        for kind, figure in figures.items():
            paths.append(Path(folder).expanduser() / f"{prefix}{kind}.{image_format}")
            write_atomically(paths[-1], render(figure, image_format))

    for number, sweep in enumerate(sweeps, 1):
        save(f"sweep-{number}-" if len(sweeps) > 1 else "", sweep_figures(sweep))
    families = [own for sweep in sweeps for own in variants_of(sweep)]
    for number, variants in enumerate(families, 1):
        save(f"variants-{number}-" if len(families) > 1 else "", _variant_figures(variants))
    for number, (label, result) in enumerate(labelled, 1):
        name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{label} {result.settings.shots}-shot")[-80:].strip("-")
        save(f"{number}-{name}-" if len(labelled) > 1 else "", result_figures(result))
    return paths


def _sweeps(runs: RunSource | Iterable[RunSource]) -> list[Sweep]:
    results = load_runs(runs)
    if not results:
        raise UsageError("a report needs at least one run")
    return sweeps_of(results)


def _variant_figures(variants: Variants) -> dict[str, "Figure"]:
    return {"divergence": figure} if (figure := divergence_plot(variants)) else {}


def _labelled(sweeps: list[Sweep]) -> list[tuple[str, Record]]:
    return [(curve.label, run) for sweep in sweeps for curve in sweep.curves for run in curve.runs.values()]


def _template() -> Any:
    jinja2 = import_extra("jinja2", "analysis")

    def shown(value: object) -> object:
        """Escape control characters in plain strings; markup, a subclass of str, is our own."""
        return printable(value.replace("\r\n", "\n"), keep="\n\t") if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "points": points, "nats": nats, "interval": findings.interval_text}
    environment.globals["letters"] = ascii_uppercase
    return environment.get_template("report.html")


def _embedded(figures: dict[str, "Figure"]) -> dict[str, str]:
    # As images, the figures cannot clash with each other's ids or with the page's styles.
    return {
        kind: "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
        for kind, figure in figures.items()
    }


def _run_view(label: str, result: Record, mistakes: int) -> dict[str, Any]:
    wrong = [question for question in result.questions if not question.correct]
    return {
        "label": label,
        "result": result,
        "breakdown": breakdown_of(result),
        "overall_calibration": calibration_of(result),
        "robustness": robustness_of(result),
        "figures": _embedded(result_figures(result)),
        "method": findings.method_facts(result),
        "accuracy": findings.accuracy_tables(result)[1:],  # the total is the page's headline
        "calibration": findings.calibration_tables(result),
        "letters": findings.letter_table(result),
        "rotations": findings.rotation_tables(result),
        "divergence": findings.divergence_tables(result),
        "published": published_table(result),
        "wrong": len(wrong),
        "mistakes": sorted(wrong, key=lambda question: -(question.confidence or 0))[:mistakes],
    }
